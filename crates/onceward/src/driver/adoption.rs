//! Finding the record of a call whose identity a deploy has changed, though it is still the same call.
//!
//! Suppose the journal has `ship(Order(id=7))`, and `Order` has since gained a field with a default. The digest of
//! today's call is another one, so it matches nothing. Before it is taken for a new or a changed call, its arguments are
//! compared with those of the recorded calls of its name. A lease does not bring those, so they are read when needed.

use std::sync::Arc;
use std::time::Duration;

use onceward_core::run::{self, CallKind, CallRecord};
use onceward_core::{Agreement, Comparable, Error, Result, Seq, Value};

use super::call::Call;
use super::divergence;
use super::state::{Activity, Admission, Blocked, State};
use crate::operation::Entries;

/// How long the agent's other tasks get to claim their own calls, before one of those is adopted by a guess.
const BEFORE_GUESSING: Duration = Duration::from_millis(50);

/// A recorded call that has been read for comparing.
pub(super) struct Candidate {
    seq: Seq,
    call: run::Call,
    args: Comparable,
}

impl State {
    /// What a call needs before it may go on as the recorded call that it has claimed.
    pub(super) fn admission_of(&mut self, record: &mut CallRecord) -> Admission {
        self.candidates.remove(&record.seq);
        if !(record.excused && record.ordered) {
            return Admission::Admitted;
        }
        // Unless it is late, it takes its old place in the order at once.
        record.excused = self.replay.is_late(record);
        Admission::Excused { late: record.excused }
    }
}

impl Call {
    /// For an SDK whose recorded values do not say which of their fields hold defaults. `marked` gives the arguments
    /// with such fields marked, and is called only if those may be needed. Call this before the call is started.
    pub fn compare_loosely(&self, marked: impl FnOnce() -> Option<Value>) {
        let is_needed = {
            let state = self.shared.state.lock();
            state.slots.get(&self.id).filter(|slot| slot.admission == Admission::Unmatched).is_some_and(|slot| {
                slot.call.key.kind == CallKind::Effect
                    || state.replay.candidates(&slot.call.key, Seq(0)).next().is_some()
            })
        };
        let loosely = is_needed.then(marked).flatten().and_then(|it| it.masked().ok());
        self.slot(|slot| slot.loosely = loosely).ok();
    }

    /// Gives a call that has no match the record of one whose arguments agree with its own, if there is one.
    pub(super) async fn adopt(&self) -> Result<()> {
        while let Some((candidate, agreement)) = self.best_candidate().await? {
            let (today, ordered) = self.slot(|slot| (slot.call.clone(), slot.call.ordered))?;
            let is_a_guess = agreement != Agreement::Same || candidate.call.key.qualified != today.key.qualified;
            if is_a_guess && ordered && !self.shared.state.lock().has_guessed {
                tokio::time::sleep(BEFORE_GUESSING).await;
            }
            let Some(has_ended) = self.take(&candidate, is_a_guess) else { continue };
            return match agreement {
                // It would be made with other arguments than those that were approved, or first sent.
                Agreement::Drifted(path) if today.key.kind == CallKind::Effect && !has_ended => {
                    let wait = divergence::drifted(candidate.seq, &candidate.call, &today, &path);
                    Err(self.wait_for_ever(Blocked::Wait(Box::new(wait))).await)
                }
                _ => Ok(()),
            };
        }
        Ok(())
    }

    /// The first candidate that is the same call, or else the first that has only drifted.
    async fn best_candidate(&self) -> Result<Option<(Arc<Candidate>, Agreement)>> {
        let (mut after, mut parsed, mut drifted) = (Seq(0), None, None);
        while let Some((seq, args)) = self.next_candidate(after) {
            let candidate = self.read(seq).await?;
            let today = match parsed.take() {
                Some(today) => today,
                None => args.comparable()?,
            };
            match candidate.args.compare(&today) {
                Agreement::Same => return Ok(Some((candidate, Agreement::Same))),
                Agreement::Different => {}
                agreement => drop(drifted.get_or_insert((candidate, agreement))),
            }
            (after, parsed) = (seq, Some(today));
        }
        Ok(drifted)
    }

    /// The next candidate that is worth reading, and the arguments to compare it with.
    fn next_candidate(&self, after: Seq) -> Option<(Seq, Value)> {
        let state = self.shared.state.lock();
        let slot = state.slots.get(&self.id).filter(|slot| slot.admission == Admission::Unmatched)?;
        let (key, args) = (&slot.call.key, slot.loosely.as_ref().unwrap_or(&slot.call.args));
        let mut candidates = state.replay.candidates(key, after).peekable();
        let has_tags = candidates.peek().is_some() && args.may_have_tags();
        let may_agree = |it: &&CallRecord| has_tags || it.key.digest == key.digest || it.key.fingerprint.is_some();
        candidates.find(may_agree).map(|record| (record.seq, args.clone()))
    }

    async fn read(&self, seq: Seq) -> Result<Arc<Candidate>> {
        if let Some(known) = self.shared.state.lock().candidates.get(&seq) {
            return Ok(Arc::clone(known));
        }
        let (shared, run) = (&self.shared, self.shared.run.clone());
        let read = async {
            let entries = shared.client.persist(Entries { run, from: seq, limit: 1 }).await?;
            let no_call = || Error::tampered(&shared.run.journal(), seq, "it is taken to open a call, and does not");
            let call = entries.first().and_then(|entry| entry.event.call()).ok_or_else(no_call)?.clone();
            Ok(Arc::new(Candidate { seq, args: call.args.comparable()?, call }))
        };
        // The agent must not take trouble with the store for this call's own error.
        let candidate = read.await.map_err(|error| shared.give_up(error))?;
        shared.state.lock().candidates.insert(seq, Arc::clone(&candidate));
        Ok(candidate)
    }

    /// Makes this call the recorded one, unless another has claimed that meanwhile. Returns whether it has an outcome.
    fn take(&self, candidate: &Candidate, is_a_guess: bool) -> Option<bool> {
        let state = &mut *self.shared.state.lock();
        let mut record = state.replay.adopt(candidate.seq, &state.slots.get(&self.id)?.call.key, is_a_guess)?;
        let (admission, has_ended) = (state.admission_of(&mut record), record.ended.is_some());
        let slot = state.slots.get_mut(&self.id)?;
        (slot.call.key, slot.call.args, slot.admission) = (record.key.clone(), candidate.call.args.clone(), admission);
        state.has_guessed |= is_a_guess;
        state.learn(self.id, record);
        if state.slots.get(&self.id)?.cancelled {
            state.leave_order(self.id);
        }
        state.ring(|slot| slot.activity == Activity::Held || slot.call.key.kind == CallKind::Map);
        Some(has_ended)
    }
}
