//! Updates of memory: effects on the ledger whose new value comes from a function of the agent's.
//!
//! The engine says which value it needs the function's result for. The SDK is asked for that, and the effect asks to
//! begin again with all the results that may still be needed.

use onceward_core::memory::{Computed, Held, MemoryChange, Updated};
use onceward_core::run::LedgerEffect;
use onceward_core::{Outcome, Result};

use super::OpenCall;
use crate::tasks::bug;
use crate::{CallId, Delivery, Driver};

/// How far an update has come.
#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Updating {
    /// What its function has yet to be given. The last is next.
    pub(super) wanted: Vec<Held>,
    /// Whether that is what its key holds now, so that it replaces the last such value.
    is_current: bool,
    /// Whether the first of its results is for such a value.
    has_current: bool,
}

impl OpenCall {
    fn results_so_far(&mut self) -> Option<&mut Vec<Computed>> {
        let Some(LedgerEffect::Remember(write)) = &mut self.options.ledger_effect else { return None };
        if let MemoryChange::Update(computed) = &mut write.change { Some(computed) } else { None }
    }
}

impl Driver {
    /// Notes that the engine needs to know what an update makes of each of `held`.
    pub(crate) fn want_computed(&mut self, id: CallId, held: Vec<Held>, is_current: bool) {
        if let Some(state) = self.calls.find_mut(id).and_then(|call| call.effect_state().ok()) {
            (state.updating.wanted, state.updating.is_current, state.announced) = (held, is_current, None);
        }
    }

    pub(super) fn computed(&mut self, id: CallId, outcome: Outcome) -> Result<()> {
        let call = self.calls.get_mut(id)?;
        let Updating { wanted, is_current, has_current } = &mut call.effect_state()?.updating;
        let from = wanted.pop().ok_or_else(|| bug("the result of an update that was not asked for"))?.digest();
        let (is_current, replaces) = (*is_current, *is_current && std::mem::replace(has_current, true));
        let results = call.results_so_far().ok_or_else(|| bug("the result of an update for another call"))?;
        let outcome =
            if let Outcome::Error(error) = outcome { Outcome::Error(error.without_passwords()) } else { outcome };
        match is_current {
            true => drop(results.splice(..usize::from(replaces), [Computed { from, outcome }])),
            false => results.push(Computed { from, outcome }),
        }
        Ok(())
    }

    /// What the agent gets of an effect's outcome. Of an update, that is only the new value.
    pub(super) fn as_the_agent_sees(&mut self, id: CallId, mut delivery: Delivery) -> Result<Delivery> {
        if let (Some(_), Outcome::Result(result)) = (self.calls.get_mut(id)?.results_so_far(), &mut delivery.outcome) {
            *result = Updated::read(result)?.after;
        }
        Ok(delivery)
    }
}
