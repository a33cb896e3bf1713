//! What models cost.
//!
//! A price is looked for among those that the user has given, then in any newer table of `genai-prices` that the user
//! has supplied, and last in the table that this release was built with.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::OnceLock;

use genai_prices::{Calculator, PriceRequest, UsageKey};
use onceward_core::{Error, Result, Usage, Usd};
use parking_lot::RwLock;
use serde::Deserialize;

use crate::operation::wire;

/// The variable that names files of prices, separated as in `PATH`.
const VARIABLE: &str = "ONCEWARD_PRICES";

static GIVEN: RwLock<BTreeMap<String, Price>> = RwLock::new(BTreeMap::new());
static SUPPLIED: OnceLock<Supplied> = OnceLock::new();

/// The tokens of one request to a model. `input` includes those read from and written to a cache, and `cache_write`
/// those that were written for an hour.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "providers report them under these names")]
#[non_exhaustive]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub cache_write_1h: u64,
    /// The parts of `input` and `output` that are sound, which has its own price.
    pub input_audio: u64,
    pub output_audio: u64,
    /// Uses of the provider's own tools, which have fees.
    pub web_searches: u64,
    pub file_searches: u64,
    pub code_executions: u64,
}

impl Tokens {
    /// A request that used no cache.
    pub fn new(input: u64, output: u64) -> Self {
        Self { input, output, ..Self::default() }
    }

    /// Says how much of the input was `read` from a cache, and `written` to one.
    pub fn cached(self, read: u64, written: u64) -> Self {
        Self { cache_read: read, cache_write: written, ..self }
    }

    pub(crate) fn total(self) -> u64 {
        self.input.saturating_add(self.output)
    }
}

/// A model's price: in dollars for a million tokens, or else `like` another model's.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Price {
    input: Option<f64>,
    output: Option<f64>,
    cache_read: Option<f64>,
    cache_write: Option<f64>,
    cache_write_1h: Option<f64>,
    like: Option<String>,
}

impl Price {
    /// So many dollars for a million tokens in, and for a million out.
    pub fn per_million(input: f64, output: f64) -> Self {
        Self { input: Some(input), output: Some(output), ..Self::default() }
    }

    /// The published price of `model`.
    pub fn like(model: &str) -> Self {
        Self { like: Some(model.to_owned()), ..Self::default() }
    }

    /// The dollars for a million tokens `read` from a cache, and `written` to one. By default they are those of input.
    pub fn cached(self, read: f64, written: f64) -> Self {
        Self { cache_read: Some(read), cache_write: Some(written), ..self }
    }

    fn check(&self, model: &str, tables: &[Calculator]) -> Result<()> {
        let rates = [self.input, self.output, self.cache_read, self.cache_write, self.cache_write_1h];
        let fault = match &self.like {
            Some(_) if rates.iter().any(Option::is_some) => "has both like and rates of its own".to_owned(),
            Some(other) if published(other, None, Tokens::default(), tables).is_err() => {
                format!("is like that of {other:.64}, which has no published price")
            }
            None if self.input.is_none() || self.output.is_none() => {
                "needs both input and output, or else like".to_owned()
            }
            _ if !rates.iter().flatten().all(|rate| (0.0..1e9).contains(rate)) => {
                "must be in dollars for a million tokens, and not negative".to_owned()
            }
            _ => return Ok(()),
        };
        Err(Error::Invalid(format!("the price of {model:.64} {fault}")))
    }

    fn of(&self, tokens: Tokens, tables: &[Calculator]) -> Result<f64, genai_prices::Error> {
        if let Some(other) = &self.like {
            return published(other, None, tokens, tables);
        }
        let cache_write = self.cache_write.or(self.input);
        let parts = [
            (tokens.input.saturating_sub(tokens.cache_read).saturating_sub(tokens.cache_write), self.input),
            (tokens.output, self.output),
            (tokens.cache_read, self.cache_read.or(self.input)),
            (tokens.cache_write.saturating_sub(tokens.cache_write_1h), cache_write),
            (tokens.cache_write_1h, self.cache_write_1h.or(cache_write)),
        ];
        Ok(parts.iter().map(|(count, rate)| *count as f64 * rate.unwrap_or_default() / 1e6).sum())
    }
}

/// What the files that [`VARIABLE`] names hold.
#[derive(Default)]
struct Supplied {
    prices: BTreeMap<String, Price>,
    tables: Vec<Calculator>,
}

impl Supplied {
    fn get() -> Result<&'static Self> {
        if let Some(supplied) = SUPPLIED.get() {
            return Ok(supplied);
        }
        let (paths, mut supplied) = (std::env::var_os(VARIABLE).unwrap_or_default(), Self::default());
        for path in std::env::split_paths(&paths).filter(|path| !path.as_os_str().is_empty()) {
            let unusable =
                |why| Error::Invalid(format!("{VARIABLE} names {}, which cannot be used: {why}", path.display()));
            supplied.read(&path).map_err(unusable)?;
        }
        for (model, price) in &supplied.prices {
            price.check(model, &supplied.tables).map_err(|why| Error::Invalid(format!("in {VARIABLE}, {why}")))?;
        }
        Ok(SUPPLIED.get_or_init(|| supplied))
    }

    /// A list is a table of `genai-prices`, and an object gives prices by the models' names.
    fn read(&mut self, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
        let text = std::fs::read_to_string(path)?;
        let text = text.trim_start_matches('\u{feff}');
        if text.trim_start().starts_with('[') {
            self.tables.push(Calculator::from_json(text)?);
        } else {
            self.prices.extend(wire::parse::<BTreeMap<String, Price>>(text)?);
        }
        Ok(())
    }
}

fn published(
    model: &str,
    provider: Option<&str>,
    tokens: Tokens,
    tables: &[Calculator],
) -> Result<f64, genai_prices::Error> {
    let counts = [
        (UsageKey::INPUT_TOKENS, tokens.input),
        (UsageKey::OUTPUT_TOKENS, tokens.output),
        (UsageKey::CACHE_READ_TOKENS, tokens.cache_read),
        (UsageKey::CACHE_WRITE_TOKENS, tokens.cache_write),
        (UsageKey::CACHE_WRITE_1H_TOKENS, tokens.cache_write_1h),
        (UsageKey::INPUT_AUDIO_TOKENS, tokens.input_audio),
        (UsageKey::OUTPUT_AUDIO_TOKENS, tokens.output_audio),
        (UsageKey::WEB_SEARCHES, tokens.web_searches),
        (UsageKey::STORAGE_SEARCHES, tokens.file_searches),
        (UsageKey::CODE_EXECUTIONS, tokens.code_executions),
    ];
    let usage = genai_prices::Usage::from(counts.map(|(key, count)| (key, count as f64)));
    let request = provider.into_iter().fold(PriceRequest::new(model, &usage), PriceRequest::with_provider_id);
    let newer = tables.iter().find_map(|table| table.calculate(&request).ok());
    Ok(newer.map_or_else(|| Calculator::bundled().calculate(&request), Ok)?.total_price)
}

/// Gives `model` a price, for as long as this process lasts. It takes the place of any published one.
pub fn set_price(model: &str, price: Price) -> Result<()> {
    price.check(model, &Supplied::get()?.tables)?;
    GIVEN.write().insert(model.to_owned(), price);
    Ok(())
}

fn given(model: &str, supplied: &Supplied) -> Option<Price> {
    GIVEN.read().get(model).or(supplied.prices.get(model)).cloned()
}

/// The libraries reckon in floating point, whose error is far below the last place that is kept.
fn exact(dollars: f64) -> Result<Usd> {
    format!("{dollars:.12}").parse()
}

/// What `tokens` come to on `model`. Name its `provider` if several serve it.
pub fn price(model: &str, provider: Option<&str>, tokens: Tokens) -> Result<Usage> {
    let supplied = Supplied::get()?;
    let dollars = match given(model, supplied) {
        Some(price) => price.of(tokens, &supplied.tables),
        None => published(model, provider, tokens, &supplied.tables),
    };
    let unpriced = |why| Error::Invalid(format!("{model:.64} cannot be priced: {why}. {}", how_to_give(model)));
    Ok(Usage::new(Some(exact(dollars.map_err(unpriced)?)?), Some(tokens.total())))
}

/// What `tokens` come to on a model that has several `names`, the most exact first. A price that the user gave for any of
/// them goes before a published one. `provider` is only a hint, as many servers speak another provider's API.
pub(crate) fn price_by_any_name(names: &[&str], provider: Option<&str>, tokens: Tokens) -> Result<Option<Usd>> {
    let supplied = Supplied::get()?;
    let own = names.iter().find_map(|name| given(name, supplied)?.of(tokens, &supplied.tables).ok());
    let of =
        |name: &&str| [provider, None].into_iter().find_map(|it| published(name, it, tokens, &supplied.tables).ok());
    own.or_else(|| names.iter().find_map(of)).map(exact).transpose()
}

pub(crate) fn how_to_give(model: &str) -> String {
    format!(
        "Give its dollars for a million tokens with set_price(\"{model:.200}\", input=…, output=…), or setPrice in \
         TypeScript, or in a file that {VARIABLE} names"
    )
}
