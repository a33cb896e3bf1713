//! Histories between a driver and a server. A report has only the items that the server lacks, and its receipt only
//! names those that the report had.
//!
//! The driver may be wrong about what the server has, as after a restart. The server then refuses the request with
//! [`Value::UNKNOWN_HISTORY`], having done nothing, and the driver sends it whole.

use std::collections::HashMap;

use onceward_core::run::Report;
use onceward_core::{Digest, Error, History, Result, Value};

use crate::{Receipt, ReportCalls, Reported};

/// The histories that the reports of one request have, by their ids. Both ends have these.
#[derive(Default)]
pub struct SharedHistories(HashMap<Digest, History>);

impl SharedHistories {
    /// Those in `reports`.
    pub fn of(reports: &mut [Report]) -> Self {
        let mut shared = Self::default();
        reports.iter_mut().flat_map(Report::recorded_values_mut).for_each(|value| shared.add(value));
        shared
    }

    /// Their ids.
    pub fn ids(&self) -> impl Iterator<Item = Digest> {
        self.0.keys().copied()
    }

    fn add(&mut self, value: &Value) {
        self.0.extend(value.histories().filter(|it| !it.is_empty()).map(|history| (history.id(), history.clone())));
    }
}

impl ReportCalls {
    /// Each item takes memory, however short its text is. This leaves room for the arguments and the result of one call.
    pub const MAX_HISTORY_ITEMS: usize = 2 * History::MAX_ITEMS;

    /// Whether its reports have histories, in any form.
    pub fn has_histories(&mut self) -> bool {
        self.values_mut().any(|value| value.has_histories())
    }

    /// Leaves out the histories that the server `has`, and those that come earlier in the request.
    pub fn abridge(&mut self, has: impl Fn(Digest) -> bool) -> Result<()> {
        let mut earlier = SharedHistories::default();
        self.values_mut().try_for_each(|value| {
            let abridged = value.abridged(|id| earlier.0.contains_key(&id) || has(id))?;
            earlier.add(&std::mem::replace(value, abridged));
            Ok(())
        })
    }

    /// The reverse. `find` gives the histories that the server has.
    pub fn restore(&mut self, mut find: impl FnMut(Digest) -> Option<History>) -> Result<()> {
        let items: usize = self.values_mut().map(|value| value.history_items_in_text()).sum::<Result<_>>()?;
        if items > Self::MAX_HISTORY_ITEMS {
            let most = Self::MAX_HISTORY_ITEMS;
            return Err(Error::Invalid(format!("the histories in one request may have at most {most} items")));
        }
        let mut earlier = SharedHistories::default();
        self.values_mut().try_for_each(|value| {
            *value = value.restored(|id| earlier.0.get(&id).cloned().or_else(|| find(id)))?;
            earlier.add(value);
            Ok(())
        })
    }

    fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.reports.iter_mut().flat_map(Report::recorded_values_mut)
    }
}

impl Reported {
    /// Leaves out the histories that the request had.
    pub fn abridge(&mut self, shared: &SharedHistories) -> Result<()> {
        self.values_mut().try_for_each(|value| value.abridged(|id| shared.0.contains_key(&id)).map(|it| *value = it))
    }

    /// The reverse.
    pub fn restore(&mut self, shared: &SharedHistories) -> Result<()> {
        self.values_mut().try_for_each(|value| value.restored(|id| shared.0.get(&id).cloned()).map(|it| *value = it))
    }

    fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        let records = self.receipts.iter_mut().filter_map(|receipt| match receipt {
            Receipt::Record(record) | Receipt::Begun { record: Some(record), .. } => Some(record.values_mut()),
            _ => None,
        });
        records.flatten()
    }
}
