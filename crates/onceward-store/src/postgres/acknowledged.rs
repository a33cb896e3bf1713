//! Noticing that the database has gone back in time, as after a fail-over to a replica that was behind.
//!
//! What a database loses is the end of its log. So if it has the last entry that it acknowledged to this process, it
//! has all the earlier ones. Each commit and each claim names that entry, and the function `vouch` refuses the
//! statement if the entry is gone. That needs no round trip of its own, and works behind a pooler, which hides
//! reconnections.

use onceward_core::{Error, Result, StoreFault, Timestamp};
use parking_lot::Mutex;
use tokio_postgres::types::Type;

use super::pool::Parameter;
use crate::{Setback, Write, bounded};

/// An entry, with the token of the request that wrote it.
#[derive(Clone)]
pub(super) struct Receipt {
    journal: String,
    seq: i64,
    token: i64,
    time: Timestamp,
}

impl Receipt {
    pub(super) fn of(writes: &[Write], token: i64) -> Option<Self> {
        let write = writes.iter().find(|write| !write.entries.is_empty())?;
        Some(Self { journal: write.journal.0.clone(), seq: bounded(write.at.0), token, time: write.time })
    }
}

#[derive(Default)]
pub(super) struct Acknowledged {
    /// The latest receipt. There are more if commits overlapped, so that none has vouched for the others.
    receipts: Mutex<Vec<Receipt>>,
    pub(super) setback: Mutex<Option<Setback>>,
}

/// The arguments of `vouch`.
#[derive(Default)]
pub(super) struct Vouched {
    journals: Vec<String>,
    seqs: Vec<i64>,
    tokens: Vec<i64>,
    latest: Option<Timestamp>,
}

impl Vouched {
    pub(super) fn values(&self) -> [Parameter<'_>; 3] {
        [(&self.journals, Type::TEXT_ARRAY), (&self.seqs, Type::INT8_ARRAY), (&self.tokens, Type::INT8_ARRAY)]
    }
}

impl Acknowledged {
    /// What the next statement must have the database vouch for.
    pub(super) fn so_far(&self) -> Vouched {
        let receipts = self.receipts.lock();
        let (journals, seqs, tokens) = receipts.iter().map(|it| (it.journal.clone(), it.seq, it.token)).collect();
        Vouched { journals, seqs, tokens, latest: receipts.iter().map(|it| it.time).max() }
    }

    /// Takes in a commit that was made after the database had vouched for `earlier`, and so stands for those too.
    pub(super) fn add(&self, receipt: Receipt, earlier: &Vouched) {
        let mut receipts = self.receipts.lock();
        receipts.retain(|it| !earlier.tokens.contains(&it.token));
        receipts.push(receipt);
    }

    /// The outcome of a statement that called `vouch`, or nothing if that refused it.
    pub(super) fn unless_refused<T>(&self, vouched: &Vouched, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(Error::Store { fault: StoreFault::Lost, message }) => {
                let lost = vouched.latest.filter(|_| message.ends_with("lost a commit"));
                *self.setback.lock() = Some(lost.map_or(Setback::Restored, Setback::CommitLost));
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    pub(super) fn forget(&self) {
        self.receipts.lock().clear();
        *self.setback.lock() = None;
    }
}
