//! What calls cost: money, tokens, calls and time. All four are whole numbers, so sums are exact.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;

use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, Millis, is_default};

/// A cheap model's token costs some billionths of a dollar, and its price has a few more digits than that.
const PLACES: u32 = 12;

/// US dollars, to twelve places. It is written as a decimal string.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline, extend("pattern" = r"^[0-9]{1,24}(\.[0-9]{1,24})?$"))]
pub struct Usd(u128);

impl Usd {
    /// No money.
    pub const ZERO: Self = Self(0);
}

impl FromStr for Usd {
    type Err = Error;

    /// Rounds to the last place.
    fn from_str(text: &str) -> Result<Self, Error> {
        let (whole, part) = text.split_once('.').unwrap_or((text, "0"));
        let is_digits =
            |digits: &str, most| (1..=most).contains(&digits.len()) && digits.bytes().all(|it| it.is_ascii_digit());
        let dollars = text.parse::<BigDecimal>().ok().filter(|_| is_digits(whole, 24) && is_digits(part, 24));
        let units = dollars.and_then(|it| {
            (it * BigDecimal::from(10u64.pow(PLACES))).with_scale_round(0, RoundingMode::HalfEven).to_u128()
        });
        units.map(Self).ok_or_else(|| Error::Invalid(format!("{text:.40?} is not an amount of dollars, such as 2.50")))
    }
}

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let one = 10u128.pow(PLACES);
        let part = format!("{:0width$}", self.0 % one, width = PLACES as usize);
        write!(f, "{}.{:0<2}", self.0 / one, part.trim_end_matches('0'))
    }
}

impl TryFrom<String> for Usd {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Usd> for String {
    fn from(usd: Usd) -> Self {
        usd.to_string()
    }
}

/// An amount of each thing. `ms` is time spent executing steps and effects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs, reason = "the type says it")]
#[non_exhaustive]
pub struct Cost {
    #[serde(skip_serializing_if = "is_default")]
    pub usd: Usd,
    #[serde(skip_serializing_if = "is_default")]
    pub tokens: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub calls: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub ms: Millis,
}

/// The most that may be spent of each thing. One that is left out has no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs, reason = "they are those of a cost")]
#[non_exhaustive]
pub struct Budget {
    #[serde(skip_serializing_if = "is_default")]
    pub usd: Option<Usd>,
    #[serde(skip_serializing_if = "is_default")]
    pub tokens: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub calls: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub ms: Option<Millis>,
}

/// What an attempt says that it really used. For what it leaves out, the ceiling that was declared stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[allow(missing_docs, reason = "they are those of a cost")]
#[non_exhaustive]
pub struct Usage {
    pub usd: Option<Usd>,
    pub tokens: Option<u64>,
}

impl Cost {
    /// So many dollars and tokens.
    pub const fn new(usd: Usd, tokens: u64) -> Self {
        Self { usd, tokens, calls: 0, ms: Millis(0) }
    }

    /// The same, and so many calls.
    pub const fn with_calls(self, calls: u64) -> Self {
        Self { calls, ..self }
    }
}

impl Budget {
    /// Limits money.
    pub fn with_usd(self, usd: impl Into<Option<Usd>>) -> Self {
        Self { usd: usd.into(), ..self }
    }

    /// Limits tokens.
    pub fn with_tokens(self, tokens: impl Into<Option<u64>>) -> Self {
        Self { tokens: tokens.into(), ..self }
    }

    /// Limits attempts at steps and effects.
    pub fn with_calls(self, calls: impl Into<Option<u64>>) -> Self {
        Self { calls: calls.into(), ..self }
    }

    /// Limits the time that those execute for.
    pub fn with_time(self, time: impl Into<Option<std::time::Duration>>) -> Self {
        Self { ms: time.into().map(Millis::from), ..self }
    }
}

impl Usage {
    /// What an attempt that never executed has used.
    pub const NOTHING: Self = Self::new(Some(Usd::ZERO), Some(0));

    /// These dollars and tokens, with those of `ceiling` where they are not known.
    pub fn or(self, ceiling: Cost) -> Cost {
        Cost::new(self.usd.unwrap_or(ceiling.usd), self.tokens.unwrap_or(ceiling.tokens))
    }

    /// So many dollars and tokens, where they are known.
    pub const fn new(usd: Option<Usd>, tokens: Option<u64>) -> Self {
        Self { usd, tokens }
    }
}

/// What the four things are called, in the order of [`Cost::parts`].
pub(crate) const THINGS: [&str; 4] = ["money", "tokens", "calls", "time"];

impl Cost {
    pub(crate) fn parts(self) -> [u128; 4] {
        [self.usd.0, self.tokens.into(), self.calls.into(), self.ms.0.into()]
    }

    /// The larger amount of each thing.
    pub fn larger(self, other: Self) -> Self {
        self.combine(other, u128::max)
    }

    fn combine(self, other: Self, how: fn(u128, u128) -> u128) -> Self {
        let [usd, rest @ ..]: [u128; 4] = std::array::from_fn(|at| how(self.parts()[at], other.parts()[at]));
        let [tokens, calls, ms] = rest.map(|number| number.try_into().unwrap_or(u64::MAX));
        Self { usd: Usd(usd.min(10u128.pow(24 + PLACES) - 1)), tokens, calls, ms: Millis(ms) }
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u128::saturating_add)
    }
}

impl Sub for Cost {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u128::saturating_sub)
    }
}

impl From<Cost> for Usage {
    fn from(cost: Cost) -> Self {
        Self::new(Some(cost.usd), Some(cost.tokens))
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let cost =
            |it: Self| Cost { usd: it.usd.unwrap_or_default(), tokens: it.tokens.unwrap_or(0), ..Cost::default() };
        let sum = cost(self) + cost(other);
        Self {
            usd: self.usd.or(other.usd).and(Some(sum.usd)),
            tokens: self.tokens.or(other.tokens).and(Some(sum.tokens)),
        }
    }
}

impl Budget {
    pub(crate) fn parts(self) -> [Option<u128>; 4] {
        [
            self.usd.map(|it| it.0),
            self.tokens.map(Into::into),
            self.calls.map(Into::into),
            self.ms.map(|it| it.0.into()),
        ]
    }

    /// Its limits, with none as nothing.
    pub(crate) fn amounts(self) -> Cost {
        let Self { usd, tokens, calls, ms } = self;
        Cost {
            usd: usd.unwrap_or_default(),
            tokens: tokens.unwrap_or(0),
            calls: calls.unwrap_or(0),
            ms: ms.unwrap_or_default(),
        }
    }

    /// The same things limited, to these amounts.
    pub(crate) fn with(self, to: Cost) -> Self {
        Self {
            usd: self.usd.and(Some(to.usd)),
            tokens: self.tokens.and(Some(to.tokens)),
            calls: self.calls.and(Some(to.calls)),
            ms: self.ms.and(Some(to.ms)),
        }
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |number: u64, thing| format!("{number} {thing}{}", if number == 1 { "" } else { "s" });
        let parts = [
            self.usd.map(|usd| format!("${usd}")),
            self.tokens.map(|tokens| count(tokens, "token")),
            self.calls.map(|calls| count(calls, "call")),
            self.ms.map(|ms| format!("{} s", ms.0 as f64 / 1000.0)),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Display for Cost {
    /// Leaves out what is zero.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn some<T: Default + PartialEq>(amount: T) -> Option<T> {
            Some(amount).filter(|it| !is_default(it))
        }
        Budget { usd: some(self.usd), tokens: some(self.tokens), calls: some(self.calls), ms: some(self.ms) }.fmt(f)
    }
}
