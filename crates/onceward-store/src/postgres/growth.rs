//! The short way for the commonest append: one more entry, and nothing else.
//!
//! The function `grow` makes a batch of those in one statement, for a fraction of what `append` spends on reading its
//! arguments. Only its successes are believed. Whatever it leaves out goes to `append`, which finds out why.

use onceward_core::Result;
use tokio::time::Instant;
use tokio_postgres::types::Type;

use super::acknowledged::Vouched;
use super::committer::Request;
use super::fault;
use super::pool::{Parameter, Pool};
use crate::format::FORMAT;
use crate::{Write, bounded};

/// The arguments of `grow`.
#[derive(Default)]
pub(super) struct Growth<'a> {
    names: Vec<&'a str>,
    seqs: Vec<i64>,
    terms: Vec<i64>,
    times: Vec<i64>,
    tokens: Vec<i64>,
    envelopes: Vec<&'a [u8]>,
    payloads: Vec<&'a [u8]>,
}

impl<'a> Growth<'a> {
    /// Returns nothing unless all of `requests` are that simple.
    pub(super) fn of(requests: &'a [Request]) -> Option<Self> {
        let mut growth = Self::default();
        for Request { writes, idempotency, token, .. } in requests {
            let [
                Write {
                    journal,
                    at,
                    term: Some(term),
                    entries,
                    time,
                    secret: _,
                    parent: None,
                    erases: false,
                    bookmark: None,
                    listing: None,
                    lease: None,
                    chunks,
                    incidents,
                    notices,
                },
            ] = writes.as_slice()
            else {
                return None;
            };
            let is_bare = idempotency.is_none() && chunks.is_empty() && incidents.is_empty() && notices.is_empty();
            let ([(envelope, payload)], "run", 1.., true) = (entries.as_slice(), journal.parts().0, at.0, is_bare)
            else {
                return None;
            };
            growth.names.push(&journal.0);
            growth.seqs.push(bounded(at.0));
            growth.terms.push(bounded(term.0));
            growth.times.push(bounded(time.0));
            growth.tokens.push(*token);
            growth.envelopes.push(envelope);
            growth.payloads.push(payload);
        }
        Some(growth)
    }

    /// Returns the tokens of the requests that have now been made.
    pub(super) async fn commit(&self, pool: &Pool, deadline: Instant, vouched: &Vouched) -> Result<Vec<i64>> {
        let values: [Parameter<'_>; 7] = [
            (&self.names, Type::TEXT_ARRAY),
            (&self.seqs, Type::INT8_ARRAY),
            (&self.terms, Type::INT8_ARRAY),
            (&self.times, Type::INT8_ARRAY),
            (&self.tokens, Type::INT8_ARRAY),
            (&self.envelopes, Type::BYTEA_ARRAY),
            (&self.payloads, Type::BYTEA_ARRAY),
        ];
        let sql =
            format!("SELECT @.grow($1, $2, $3, $4, $5, $6, $7), @.durably({FORMAT}), @.vouch($8, $9, $10), @.now_ms()");
        let rows = pool.query_until(deadline, &sql, &[&values[..], &vouched.values()].concat()).await?;
        rows.first().and_then(|row| row.try_get(0).ok()).ok_or_else(|| fault::unreadable(&pool.address))
    }
}
