//! The target of every effect. It counts payments, and knows nothing of journals.

use std::collections::BTreeMap;
use std::time::Duration;

use onceward_core::{Millis, Timestamp};

use crate::witness::{Args, Timeline};

/// How long a request may be on its way.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);
/// How long the bank remembers a key, where it does.
pub(crate) const KEY_WINDOW: Duration = Duration::from_secs(12);

#[derive(Clone, Debug)]
pub(crate) struct Payment {
    pub(crate) timeline: Timeline,
    pub(crate) args: Args,
    pub(crate) key: String,
    pub(crate) keyed: bool,
    /// What it is for, if no other payment in any run may be for the same.
    pub(crate) purpose: Option<Purpose>,
    /// Whether a process sent it after losing its lease. The guarantees do not cover that.
    pub(crate) overdue: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Invoice(u64),
    /// To undo the payment with this receipt.
    Refund(u64),
}

#[derive(Default)]
pub(crate) struct Bank {
    /// A payment's receipt is its position here.
    pub(crate) payments: Vec<(Timestamp, Payment)>,
    pub(crate) on_the_way: BTreeMap<u64, Payment>,
    sent: u64,
    /// How far the clock has been set back. A declared window must leave room for that.
    margin: Millis,
}

impl Bank {
    pub(crate) fn send(&mut self, payment: Payment) -> u64 {
        self.sent += 1;
        self.on_the_way.insert(self.sent, payment);
        self.sent
    }

    pub(crate) fn arrive(&mut self, request: u64, now: Timestamp) {
        let Some(new) = self.on_the_way.remove(&request) else { return };
        let remembered =
            |(at, old): &(Timestamp, Payment)| old.key == new.key && now < *at + KEY_WINDOW.into() + self.margin;
        if !(new.keyed && self.payments.iter().any(remembered)) {
            self.payments.push((now, new));
        }
    }

    /// A request's time on its way is bounded by our own clock, so those on their way arrive before it leaps ahead.
    pub(crate) fn allow_for_jump(&mut self, by_ms: i64, now: Timestamp) {
        if by_ms > 0 {
            self.on_the_way.clone().into_keys().for_each(|request| self.arrive(request, now));
        } else {
            self.margin.0 += by_ms.unsigned_abs();
        }
    }

    pub(crate) fn receipt(&self, key: &str) -> Option<u64> {
        self.payments.iter().position(|(_, payment)| payment.key == key).map(|at| at as u64)
    }

    pub(crate) fn is_expecting(&self, key: &str) -> bool {
        self.on_the_way.values().any(|payment| payment.key == key)
    }

    pub(crate) fn is_refunded(&self, receipt: usize) -> bool {
        self.payments.iter().any(|(_, payment)| payment.purpose == Some(Purpose::Refund(receipt as u64)))
    }
}
