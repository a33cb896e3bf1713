//! The operations that change records.

use std::hash::{BuildHasher, RandomState};

use onceward_core::access::Right;
use onceward_core::notice::Notice;
use onceward_core::once::Once;
use onceward_core::record::{Action, Op, Record, Results};
use onceward_core::run::{Aftermath, Run};
use onceward_core::{Draft, Error, Event, JournalId, Outcome, RecordId, Result, RunId, Seq, Timestamp};
use onceward_protocol::{Act, Declare, RecordView};
use onceward_store::{Listing, RecordFilter, Write};
use tokio::sync::{Mutex, MutexGuard};

use crate::Engine;
use crate::journal::Journal;
use crate::random;
use crate::schema::validate;

/// Has this process's writers of one record take turns. Left to race, all but one would load and sign for nothing.
pub(crate) struct Queues([Mutex<()>; 256], RandomState);

impl Default for Queues {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()), RandomState::new())
    }
}

impl Queues {
    async fn join(&self, record: &RecordId) -> MutexGuard<'_, ()> {
        self.0[self.1.hash_one(record) as usize % self.0.len()].lock().await
    }
}

impl Engine {
    pub(crate) async fn declare(&self, Declare { declaration }: Declare) -> Result<Box<RecordView>> {
        // An id that follows from the ref makes it unique, with no index to trust.
        let id = RecordId::of(&match &declaration.reference {
            Some(reference) => self.key.hash_key("record", &[&self.caller.name, reference]).0,
            None => random::bytes()?,
        });
        let terms = match &declaration.contract {
            Some(name) => Some(self.terms(name, None).await.map_err(|error| at_fault("/contract", error))?.1),
            None => None,
        };
        let _turn = self.queues.join(declaration.parent.as_ref().unwrap_or(&id)).await;
        loop {
            let mut journal = self.load_record(&id).await?;
            if journal.state.erased.is_some() {
                self.visible_record(&id).await?;
            }
            let (now, mut writes) = (journal.now(self), Vec::new());
            let created = journal.state.declare(&id, &self.caller, &declaration, terms.as_ref(), now, &self.limits)?;
            if let Some(created) = created {
                self.check_performer(declaration.performer.as_deref()).await?;
                journal.push(self, created, now)?;
                if let Some(parent_id) = &declaration.parent {
                    let mut parent =
                        self.visible_record(parent_id).await.map_err(|error| at_fault("/parent", error))?;
                    parent.push(self, parent.state.delegate(parent_id, &self.caller, &id)?, now)?;
                    writes.extend(self.record_write(parent_id, &mut parent)?);
                }
            } else if !journal.state.is_visible_to(&self.caller) {
                return Err(no_such_record(&id));
            }
            if let Some(view) = self.commit_record(&id, journal, writes).await? {
                return Ok(view);
            }
        }
    }

    pub(crate) async fn act(&self, Act { record: id, action }: Act) -> Result<Box<RecordView>> {
        let _turn = self.queues.join(&id).await;
        loop {
            let mut journal = self.visible_record(&id).await?;
            // A refusal for lateness must not be taken back by a clock that is set back.
            if let Some(expiry) = self.record_write(&id, &mut journal)? {
                self.append(vec![expiry], None).await?;
                continue;
            }
            let (now, mut writes) = (journal.now(self), Vec::new());
            if journal.state.expire(now).is_some() {
                continue;
            }
            if let Some(draft) = journal.state.act(&id, &self.caller, &action, &self.limits, validate)? {
                match &action {
                    Action::Reassign { performer, .. } => self.check_performer(Some(performer)).await?,
                    Action::Tie { run } => writes = self.claim_run(run, &journal).await?,
                    _ => {}
                }
                journal.push(self, draft, now)?;
            }
            if journal.state.awaits_rules() {
                let (results, unfinished) = self.results(&journal.state).await?;
                let verdict = journal.state.judge(&results, unfinished.as_ref())?;
                verdict.map(|verdict| journal.push(self, verdict, now)).transpose()?;
            }
            if let Some(view) = self.commit_record(&id, journal, writes).await? {
                return Ok(view);
            }
        }
    }

    /// Writes down the expiry or the stall of some of the records for which that is due, and returns how many.
    pub(crate) async fn expire_records(&self) -> Result<usize> {
        let overdue = RecordFilter { now: self.clock.now(), overdue: true, ..RecordFilter::default() };
        let mut expired = 0;
        for (_, id) in self.store.records(overdue, 100).await? {
            let mut journal = self.load_record(&id).await?;
            let now = journal.now(self);
            journal.state.flag(now).map(|stall| journal.push(self, stall, now)).transpose()?;
            if let Some(write) = self.record_write(&id, &mut journal)? {
                expired += usize::from(self.append(vec![write], None).await?);
            }
        }
        Ok(expired)
    }

    /// Loads a record, and stages its expiry if that is due.
    pub(crate) async fn load_record(&self, id: &RecordId) -> Result<Journal<Record>> {
        let mut journal = Journal::<Record>::load(self, id.journal()).await?;
        let now = journal.now(self);
        journal.state.expire(now).map(|expiry| journal.push(self, expiry, now)).transpose()?;
        Ok(journal)
    }

    pub(crate) async fn visible_record(&self, id: &RecordId) -> Result<Journal<Record>> {
        let journal = self.load_record(id).await?;
        match &journal.state.erased {
            _ if !journal.state.is_visible_to(&self.caller) => Err(no_such_record(id)),
            Some(erasure) => Err(erasure.refusal(&id.journal())),
            None => Ok(journal),
        }
    }

    fn record_write(&self, id: &RecordId, journal: &mut Journal<Record>) -> Result<Option<Write>> {
        let notice =
            journal.last_staged().and_then(|kind| Notice::of_record(id, &journal.state, kind, journal.tip.time));
        journal.bookmark(self)?;
        let listing = Some(Listing::Record(journal.state.standing()));
        let notices = notice.iter().map(|notice| serde_json::json!(notice).to_string()).collect();
        Ok(journal.take_write().map(|write| Write { listing, notices, ..write }))
    }

    /// Syncs the record with `others`. Returns nothing if they must be decided again.
    async fn commit_record(
        &self,
        id: &RecordId,
        mut journal: Journal<Record>,
        others: Vec<Write>,
    ) -> Result<Option<Box<RecordView>>> {
        let writes = self.record_write(id, &mut journal)?.into_iter().chain(others).collect();
        let view = self.view_alone(id, &journal).await?;
        Ok(self.append(writes, self.idempotency_record_of(id.journal(), &view)?).await?.then_some(view))
    }

    /// Work that is proposed to a misspelt name would wait for ever. In a store's own process, a name needs no key.
    async fn check_performer(&self, performer: Option<&str>) -> Result<()> {
        let Some(name) = performer.filter(|_| self.is_remote) else { return Ok(()) };
        let key = self.api_key(name).await?;
        match key.is_live() && key.grant.is_some_and(|(role, _)| role.reach(Right::Work).is_some()) {
            true => Ok(()),
            false => Err(Error::field("/performer", format!("there is no key {name:.64} that can do work"))),
        }
    }

    /// A run is evidence for one record only, and only if it began after the record did.
    async fn claim_run(&self, id: &RunId, record: &Journal<Record>) -> Result<Vec<Write>> {
        let run = self.existing(id).await.map_err(|error| at_fault("/run", error))?.run;
        let key = JournalId::once(self.key.hash_key("tie", &[id.as_str()]));
        let mut claim = Journal::<Once>::load(self, key).await?;
        let started: Timestamp = self.entry(id, Seq(0)).await?.time;
        let problem = match () {
            () if run.state.starter != self.caller.name => {
                format!("was started by {}, and not by you", run.state.starter)
            }
            () if run.state.parent.is_some() => "is a fork, whose effects are partly another run's".to_owned(),
            () if started < record.began => "was started before the record was made".to_owned(),
            () if claim.state.holder.is_some() => "is already tied to another record".to_owned(),
            () => return claim.write(self, [Draft::from(Event::OnceClaimed { run: id.clone(), effect: Seq(0) })]),
        };
        Err(Error::field("/run", format!("run {id} {problem}")))
    }

    /// What the effects that the record's rules name have returned, leaving out any that have been undone, and a
    /// run that may yet add to that.
    async fn results(&self, record: &Record) -> Result<(Results, Option<RunId>)> {
        let (mut results, mut unfinished) = (Results::new(), None);
        let is_named = |name: &str| record.rules().iter().any(|rule| rule.effect.as_deref() == Some(name));
        // An earlier performer's runs count too, though the present one may not read them.
        let notary = Self { caller: onceward_core::access::Caller::local(&self.caller.name), ..self.clone() };
        for id in record.runs.iter().filter(|_| record.reads_effects()) {
            let run = notary.existing(id).await?;
            if !run.run.state.is_at_rest() {
                unfinished = Some(id.clone());
            }
            let (_, mut effects) = notary.aftermath(&run, Aftermath::since(&Run::default()), Seq(0)).await?;
            effects.retain(|effect| is_named(&effect.name));
            for effect in notary.effect_views(&effects).await? {
                let result = if let Outcome::Result(result) = effect.outcome { result } else { Default::default() };
                self.inspection_limits().check_parts(&format!("the result of {}", effect.name), &result)?;
                let (result, revealed) = (result.plain()?, result.revealed()?);
                let rules = record.rules().iter().filter(|rule| rule.effect.as_ref() == Some(&effect.name));
                // What a rule finds is signed into the verdict, and a mask would be judged wrongly.
                let mut pointers =
                    rules.filter_map(|rule| rule.result.as_deref().or((rule.op != Op::Count).then_some("")));
                if let Some(pointer) = pointers.find(|it| result.pointer(it) != revealed.pointer(it)) {
                    return Err(Error::Conflict(format!(
                        "a rule reads {pointer:?} in the result of {}, which holds a secret and cannot go into a verdict; \
                         have the principal cancel this record, and declare one whose rule reads another part",
                        effect.name
                    )));
                }
                results.entry(effect.name).or_default().push(result.into());
            }
        }
        Ok((results, unfinished))
    }
}

fn no_such_record(id: &RecordId) -> Error {
    Error::NotFound(format!(
        "there is no record {:.64} for you; GET /v1/records or `onceward records` lists yours",
        id.0
    ))
}

/// Something that a field names and that is not there is that field's fault.
fn at_fault(field: &str, error: Error) -> Error {
    if matches!(error, Error::NotFound(_)) { Error::field(field, error) } else { error }
}
