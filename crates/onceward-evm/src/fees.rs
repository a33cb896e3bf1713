//! What a transaction offers for each unit of gas, in wei (EIP-1559).

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fees {
    /// The most that it pays.
    pub(crate) most: u128,
    /// How much of that may go to the block's maker.
    pub(crate) tip: u128,
}

impl Fees {
    /// Enough for the base fee to rise through six full blocks.
    pub(crate) fn market(base: u128, tip: u128) -> Self {
        Self { most: base.saturating_mul(2).saturating_add(tip), tip }
    }

    pub(crate) fn within(self, cap: u128) -> Self {
        Self { most: self.most.min(cap), tip: self.tip.min(self.most).min(cap) }
    }

    /// What a replacement should offer, if `cap` leaves room for one. Nodes want both fees a tenth higher.
    pub(crate) fn raised(self, market: Self, cap: u128) -> Option<Self> {
        let more = |fee: u128, part: u128| fee.saturating_add(fee.div_ceil(part).max(1));
        let raised =
            Self { most: more(self.most, 8).max(market.most), tip: more(self.tip, 8).max(market.tip) }.within(cap);
        (raised.most >= more(self.most, 10) && raised.tip >= more(self.tip, 10)).then_some(raised)
    }
}

#[cfg(test)]
mod tests {
    use super::Fees;

    #[test]
    fn each_replacement_offers_a_tenth_more_and_none_passes_the_cap() {
        for (base, tip, cap) in [(0, 0, 50), (7, 1, 100), (30_000_000_000, 1_000_000, 1 << 40)] {
            let market = Fees::market(base, tip);
            let offers: Vec<_> = std::iter::successors(Some(market), |last| last.raised(market, cap)).collect();
            assert!(offers.len() > 5 && offers.iter().all(|it| it.tip <= it.most && it.most <= cap));
            assert!(offers.windows(2).all(|it| it[1].most * 10 >= it[0].most * 11 && it[1].tip * 10 >= it[0].tip * 11));
        }
    }
}
