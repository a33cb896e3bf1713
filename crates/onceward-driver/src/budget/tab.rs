//! What one attempt has run up so far. This is arithmetic only: `attempt` and `inner` talk to the engine about it.

use onceward_core::exchange::Exchange;
use onceward_core::run::Bill;
use onceward_core::{Cost, Millis, Seq, Usage, Usd};

/// An attempt that asks models in a loop shows only so much of what they said.
const MAX_EXCHANGE_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Default)]
pub(super) struct Tab {
    /// What the call itself declared.
    ceiling: Cost,
    reservation: Option<Seq>,
    /// What has been reserved since, for calls inside it.
    additions: Vec<(Seq, Cost)>,
    /// What its function has said that it used.
    usage: Usage,
    /// The ceilings of the calls inside it, where they have not said what they used.
    presumed: Cost,
    exchanges: Vec<Exchange>,
    exchange_bytes: usize,
    /// What it has been charged, once it has ended.
    billed: Option<Cost>,
}

impl Tab {
    pub(super) fn new(ceiling: Option<Cost>, reservation: Option<Seq>) -> Self {
        Self { ceiling: ceiling.unwrap_or_default(), reservation, ..Self::default() }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.billed.is_some()
    }

    /// What it is to be charged. Where it has said nothing, its own ceiling stands, or the ceilings inside it if they
    /// come to more.
    fn total(&self) -> Usage {
        let total = self.usage.or(self.ceiling - self.presumed) + self.presumed;
        Usage::new(
            (self.usage.usd.is_some() || self.presumed.usd != Usd::ZERO).then_some(total.usd),
            (self.usage.tokens.is_some() || self.presumed.tokens != 0).then_some(total.tokens),
        )
    }

    /// How much more must be reserved before a call with this `ceiling` may begin inside it.
    pub(super) fn shortfall(&self, ceiling: Cost) -> Cost {
        let reserved = self.additions.iter().fold(self.ceiling, |sum, (_, more)| sum + *more);
        self.usage.or(Cost::default()) + self.presumed + Cost::new(ceiling.usd, ceiling.tokens) - reserved
    }

    pub(super) fn add_reservation(&mut self, seq: Seq, more: Cost) {
        self.additions.push((seq, more));
    }

    pub(super) fn presume(&mut self, ceiling: Cost) {
        self.presumed = self.presumed + ceiling;
    }

    /// Adds `usage`, which takes the place of as much as was `presumed` for the call that used it.
    pub(super) fn spend(&mut self, usage: Usage, presumed: Cost) {
        (self.usage, self.presumed) = (self.usage + usage, self.presumed - presumed);
    }

    pub(super) fn note(&mut self, exchange: Exchange) {
        self.exchange_bytes += exchange.bytes();
        let fits = self.exchange_bytes <= MAX_EXCHANGE_BYTES;
        self.exchanges.push(if fits { exchange } else { exchange.without_messages() });
    }

    /// Ends the attempt.
    pub(super) fn close(&mut self, took: Millis) -> (Bill, Vec<Exchange>) {
        let (usage, additions) = (self.total(), self.additions.iter().map(|(seq, _)| *seq).collect());
        self.billed = Some(usage.or(self.ceiling));
        let bill = Bill { reservation: self.reservation, additions, usage, took, is_late: false };
        (bill, std::mem::take(&mut self.exchanges))
    }

    /// The bill for what it has used since it ended, beyond what it was charged then.
    pub(super) fn late_bill(&mut self) -> Option<Bill> {
        let (total, billed) = (self.total().or(self.ceiling), self.billed?);
        self.billed = Some(billed.larger(total));
        (total - billed != Cost::default()).then(|| Bill {
            usage: (total - billed).into(),
            is_late: true,
            ..Bill::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(tokens: u64) -> Cost {
        Cost::new(Usd::ZERO, tokens)
    }

    fn used(tokens: u64) -> Usage {
        Usage::new(None, Some(tokens))
    }

    #[test]
    fn ceilings_inside_an_attempt_count_once_they_pass_its_own() {
        let mut tab = Tab::new(Some(tokens(100)), None);
        tab.presume(tokens(60));
        assert_eq!((tab.total(), tab.shortfall(tokens(60))), (used(100), tokens(20)));
        tab.presume(tokens(60));
        assert_eq!(tab.total(), used(120));
        tab.spend(used(5), tokens(60));
        assert_eq!(tab.total(), used(65));
    }

    #[test]
    fn an_attempt_that_has_ended_is_charged_only_what_passes_its_bill() {
        let mut tab = Tab::new(Some(tokens(100)), None);
        assert_eq!(tab.close(Millis(0)).0.usage, Usage::default());
        tab.spend(used(80), Cost::default());
        assert_eq!(tab.late_bill(), None);
        tab.spend(used(50), Cost::default());
        assert_eq!(tab.late_bill().map(|bill| bill.usage), Some(tokens(30).into()));
        assert_eq!(tab.late_bill(), None);
    }
}
