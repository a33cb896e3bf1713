//! The outside world: a target that counts what it is asked to do, and the network in front of it.

use onceward_core::{Epoch, Millis, Timestamp};

use crate::agent::Path;

/// What the sender of a request hears.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Response {
    Paid,
    Declined,
    ComeBack,
    Silence,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Request {
    pub(crate) run: usize,
    pub(crate) epoch: Epoch,
    /// The turn and the line that it is made from.
    pub(crate) place: (u64, Path),
    pub(crate) key: String,
    pub(crate) args: String,
    /// If it has not arrived before this, it never will.
    pub(crate) lost_at: Timestamp,
    /// Whether its sender has stopped waiting for the reply.
    pub(crate) abandoned: bool,
}

/// A payment that has been made.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Payment {
    request: Request,
    at: Timestamp,
    /// Whether an edit or a fork has come since, after which a payment with other arguments is another payment.
    left_behind: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Target {
    pub(crate) on_the_way: Vec<Request>,
    payments: Vec<Payment>,
    /// What others have paid in.
    pub(crate) drift: u64,
}

impl Target {
    pub(crate) fn balance(&self) -> u64 {
        self.drift + self.payments.len() as u64
    }

    pub(crate) fn send(&mut self, request: Request) {
        self.on_the_way.push(request);
        self.on_the_way.sort();
    }

    /// Pays, unless it still remembers the key.
    pub(crate) fn receive(&mut self, request: Request, keyed: Option<Millis>, now: Timestamp) {
        let remembered = |it: &Payment| it.request.key == request.key && keyed.is_some_and(|span| now < it.at + span);
        if !self.payments.iter().any(remembered) {
            self.payments.push(Payment { request, at: now, left_behind: false });
        }
    }

    /// The result of the payment that was made under `key`.
    pub(crate) fn look_up(&self, key: &str) -> Option<String> {
        self.payments.iter().find(|it| it.request.key == key).map(|it| format!("pay({})", it.request.args))
    }

    /// Notes that run `from` goes on from an earlier entry as run `to`, which answers for its payments so far.
    pub(crate) fn rewind(&mut self, from: usize, to: usize) {
        let inherited =
            |it: &Payment| Payment { request: Request { run: to, ..it.request.clone() }, left_behind: true, ..*it };
        let inherited: Vec<_> = self.payments.iter().filter(|it| it.request.run == from).map(inherited).collect();
        self.payments.retain(|it| it.request.run != to);
        self.payments.extend(inherited);
    }

    /// Whether anything has been paid twice: in one run, or in any if they share a business key.
    pub(crate) fn paid_twice(&self, once: bool) -> bool {
        let repeats = |first: &Payment, second: &Payment| {
            let (a, b) = (&first.request, &second.request);
            let same = a.run == b.run && a.place == b.place && (a.args == b.args || !first.left_behind);
            !second.left_behind && (once || same)
        };
        self.payments
            .iter()
            .enumerate()
            .any(|(at, second)| self.payments[..at].iter().any(|first| repeats(first, second)))
    }
}
