//! Binding an action to the record as its caller read it.
//!
//! A performer reads criteria of 10 units, the principal amends them to 1,000, and the performer accepts. It must not
//! be held to what it never saw. So an action that agrees to something names the `revision` that was read. It may leave
//! that out only while nobody else has changed what it agrees to, since every reading then showed the same.

use super::{Action, Record, Verb};
use crate::access::Caller;
use crate::{Error, RecordId, Result, Seq};

impl Record {
    /// The latest entry that changed it, other than a note of progress or of a stall.
    pub fn revision(&self) -> Seq {
        self.entries.last().copied().unwrap_or_default()
    }

    /// What somebody else has changed, in words, if `caller` must therefore name a revision in order to do `verb`.
    pub fn changed_for(&self, caller: &Caller, verb: Verb) -> Option<String> {
        let (by, done) = match verb {
            Verb::Accept => (&self.amended_by, "amended"),
            Verb::Activate | Verb::Reassign => (&self.reassigned_by, "reassigned"),
            _ => return None,
        };
        by.as_ref().filter(|by| **by != caller.name).map(|by| format!("{done} by {by}"))
    }

    /// Refuses an action that may rest on a reading which is out of date.
    pub(super) fn check_read(&self, id: &RecordId, caller: &Caller, action: &Action) -> Result<()> {
        let (Action::Accept { revision } | Action::Activate { revision } | Action::Reassign { revision, .. }) = action
        else {
            return Ok(());
        };
        let verb = action.verb();
        let problem = match revision {
            Some(read) => (*read != self.revision()).then(|| format!("has changed since revision {read}")),
            None => self.changed_for(caller, verb).map(|change| format!("has been {change}")),
        };
        problem.map_or(Ok(()), |problem| {
            Err(Error::Conflict(format!(
                "record {id} {problem}; read it again, and if you still want to {verb} it, give the `revision` \
                 that you read"
            )))
        })
    }
}
