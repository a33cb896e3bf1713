//! What models cost, by the prices that `genai-prices` had when this release was built.

use genai_prices::{PriceRequest, UsageKey};
use onceward_core::{Error, Result, Usage};

/// The tokens of one request to a model. `input` includes those read from and written to a cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "providers report them under these names")]
#[non_exhaustive]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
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
}

/// What `tokens` come to on `model`. Name its `provider` if several serve it.
pub fn price(model: &str, provider: Option<&str>, tokens: Tokens) -> Result<Usage> {
    let counts = [
        (UsageKey::INPUT_TOKENS, tokens.input),
        (UsageKey::OUTPUT_TOKENS, tokens.output),
        (UsageKey::CACHE_READ_TOKENS, tokens.cache_read),
        (UsageKey::CACHE_WRITE_TOKENS, tokens.cache_write),
    ];
    let usage = genai_prices::Usage::from(counts.map(|(key, count)| (key, count as f64)));
    let request = provider.into_iter().fold(PriceRequest::new(model, &usage), PriceRequest::with_provider_id);
    let unpriced =
        |why| Error::Invalid(format!("{model:.64} cannot be priced: {why}; give its cost in dollars instead"));
    // The library reckons in floating point, whose error is far below the last place that is kept.
    let usd = format!("{:.12}", genai_prices::calculate(&request).map_err(unpriced)?.total_price).parse()?;
    Ok(Usage::new(Some(usd), Some(tokens.input.saturating_add(tokens.output))))
}
