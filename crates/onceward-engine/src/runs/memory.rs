//! Reading, writing and erasing memory, from runs and from outside.

use std::collections::BTreeSet;

use onceward_core::access::Right;
use onceward_core::erasure::check_reason;
use onceward_core::memory::{
    Likeness, Memory, MemoryChange, MemoryRuling, MemoryWrite, Namespace, Remembered, Updated,
};
use onceward_core::run::{Origin, Phase, Run};
use onceward_core::{Digest, Entry, Error, Event, JournalId, Outcome, Result, RunId, Seq};
use onceward_protocol::{
    EffectUpdate, EraseMemory, Erasures, MemoryItem, MemoryPage, Recall, Receipt, Remember, Remembering, Wanted, wire,
};

use super::change::Change;
use crate::Engine;
use crate::journal::Journal;
use crate::journal::cache::CacheGuard;
use crate::journal::reader::MAX_PAGE_BYTES;

/// What an item of a page is taken to need besides its key and its value.
const ITEM_BYTES: usize = 64;

/// The journal that a namespace is in now.
pub(crate) struct OpenMemory {
    id: JournalId,
    pub(super) journal: Journal<Memory>,
    guard: Option<CacheGuard<Memory>>,
}

impl OpenMemory {
    /// Call this once whatever was staged has been committed.
    pub(super) fn return_to_cache(self) {
        if let Some(mut guard) = self.guard {
            *guard = Some(self.journal);
        }
    }
}

impl Engine {
    fn memory_key(&self, owner: &str, namespace: &Namespace) -> Result<Digest> {
        namespace.check(&self.limits)?;
        let parts: Vec<_> = [owner].into_iter().chain(namespace.0.iter().map(String::as_str)).collect();
        Ok(self.key.hash_key("memory", &parts))
    }

    async fn open_memory(&self, key: Digest, uses_cache: bool) -> Result<OpenMemory> {
        let mut erasures = 0;
        loop {
            let id = JournalId::memory(key, erasures);
            let (journal, guard) = match uses_cache {
                true => self.memories.fetch(self, id.clone()).await.map(|(journal, guard)| (journal, Some(guard)))?,
                false => (Journal::<Memory>::load(self, id.clone()).await?, None),
            };
            let memory = OpenMemory { id, journal, guard };
            if !memory.journal.state.is_erased {
                return Ok(memory);
            }
            memory.return_to_cache();
            erasures += 1;
        }
    }

    /// Whose memory the caller means.
    async fn memory_owner(&self, run: Option<&RunId>) -> Result<String> {
        let Some(id) = run else { return Ok(self.caller.owner.clone()) };
        let owner = |run: &Run| {
            let is_there = run.phase != Phase::Absent && run.erased.is_none();
            (is_there && self.caller.reaches(Right::Drive, &run.starter)).then(|| run.owner.clone())
        };
        match self.runs.read(self, id.journal(), owner).await? {
            Some(owner) => Ok(owner),
            None => Err(self.no_such_run(id).await),
        }
    }

    pub(crate) async fn recall(&self, Recall { namespace, wanted, run }: Recall) -> Result<MemoryPage> {
        let key = self.memory_key(&self.memory_owner(run.as_ref()).await?, &namespace)?;
        loop {
            let mut memory = self.open_memory(key, true).await?;
            let page = page_of(&memory.journal.state, &wanted);
            // The reader is on record before it has anything, so that an erasure lists it.
            let read = run.as_ref().filter(|_| !page.items.is_empty()).and_then(|it| memory.journal.state.read_by(it));
            let writes = memory.journal.write(self, read.map(Into::into))?;
            if self.append(writes, None).await? {
                memory.return_to_cache();
                return Ok(page);
            }
        }
    }

    pub(crate) async fn remember(&self, Remember { write, run, within }: Remember) -> Result<Remembering> {
        write.check(&self.limits)?;
        let key = self.memory_key(&self.memory_owner(run.as_ref()).await?, &write.namespace)?;
        let is_update = matches!(write.change, MemoryChange::Update(_));
        let for_caller = |reply| match reply {
            Remembering::Done(Outcome::Result(result)) if is_update => {
                Ok(Remembering::Done(Outcome::Result(Updated::read(&result)?.after)))
            }
            reply => Ok(reply),
        };
        match within.zip(run.as_ref()).filter(|_| is_update) {
            Some((within, run)) => for_caller(self.update_in_effect(key, &write, run, within).await?),
            None => self.write_memory(key, &write, run.as_ref(), for_caller).await,
        }
    }

    /// Makes an update for an effect's function, unless an earlier attempt of the effect has made it.
    ///
    /// Each update that is made has an idempotency record, which holds its values before and after. Those at one place in
    /// the function are numbered, as attempts may make different updates there.
    async fn update_in_effect(
        &self,
        key: Digest,
        write: &MemoryWrite,
        run: &RunId,
        EffectUpdate { effect, earlier, has_overwritten }: EffectUpdate,
    ) -> Result<Remembering> {
        let mut number = 0_u32;
        loop {
            let parts = [&key.to_string(), &write.key, &effect, &earlier.to_string(), &number.to_string()];
            let once = self.key.hash_key("effect's update", &parts.map(String::as_str));
            let engine = self.with_idempotency(once, once);
            let made = match engine.unless_answered(wire::parse, engine.write_memory(key, write, Some(run), Ok)).await?
            {
                (Remembering::Done(Outcome::Result(made)), true) => made,
                (reply, _) => return Ok(reply),
            };
            number += 1;
            if has_overwritten {
                continue;
            }
            let memory = self.open_memory(key, true).await?;
            let now = memory.journal.state.get(&write.key).cloned();
            memory.return_to_cache();
            match write.likeness(&Updated::read(&made)?, run, now.as_ref())? {
                Likeness::Same => return Ok(Remembering::Done(Outcome::Result(made))),
                Likeness::Unknown(held) => return Ok(Remembering::Compute(held)),
                Likeness::Unrelated => {}
                Likeness::Alike => {
                    return Err(Error::Conflict(format!(
                        "an earlier attempt of this effect has changed a number in the memory key {:?} by another \
                         amount; make the update from the agent, once the effect has returned",
                        write.key
                    )));
                }
            }
        }
    }

    /// `as_reply` makes the reply, which is stored if the request has an idempotency key.
    async fn write_memory(
        &self,
        key: Digest,
        write: &MemoryWrite,
        run: Option<&RunId>,
        as_reply: impl Fn(Remembering) -> Result<Remembering>,
    ) -> Result<Remembering> {
        loop {
            let mut memory = self.open_memory(key, true).await?;
            let (reply, event) = match memory.journal.state.rule(write, run)? {
                MemoryRuling::Compute(held) => (Remembering::Compute(held), None),
                MemoryRuling::Done(outcome, event) => (as_reply(Remembering::Done(outcome))?, event),
            };
            let is_made = matches!(reply, Remembering::Done(Outcome::Result(_)));
            let idempotency = self.idempotency_record_of(memory.id.clone(), &reply)?.filter(|_| is_made);
            let writes = memory.journal.write(self, event.map(|event| (*event).into()))?;
            if self.append(writes, idempotency).await? {
                memory.return_to_cache();
                return Ok(reply);
            }
        }
    }

    pub(crate) async fn erase_memory(&self, EraseMemory { namespace, reason, owner }: EraseMemory) -> Result<Erasures> {
        check_reason(&reason)?;
        let owner = owner.unwrap_or_else(|| self.caller.owner.clone());
        let key = self.memory_key(&owner, &namespace)?;
        loop {
            let OpenMemory { id, journal, guard: _emptied } = self.open_memory(key, true).await?;
            let mut done = Erasures::default();
            if journal.stored() > Seq(0) {
                for run in self.runs_that_used(&id, journal.stored()).await? {
                    done.relatives.extend((!self.head_of(&run.journal()).await?.erased).then_some(run));
                }
                let erasure = Event::Erased { reason: reason.clone(), parties: vec![owner.clone()] };
                if !self.append(vec![journal.erase(self, erasure)?], None).await? {
                    continue;
                }
                done.erased.push(id);
            }
            return self.scrub().await.map(|()| done);
        }
    }

    async fn runs_that_used(&self, memory: &JournalId, len: Seq) -> Result<BTreeSet<RunId>> {
        let (mut reader, mut runs) = (self.reader_of(memory.clone()).await?, BTreeSet::new());
        reader.only = Some(Memory::KINDS);
        let note = |entry: Entry, _: &_| {
            if let Event::MemoryRead { run }
            | Event::MemoryWritten { run: Some(run), .. }
            | Event::MemoryDeleted { run: Some(run), .. } = entry.event
            {
                runs.insert(run);
            }
            Ok(true)
        };
        reader.scan(Seq(0)..len, note).await.map(|()| runs)
    }
}

fn page_of(memory: &Memory, wanted: &Wanted) -> MemoryPage {
    let item =
        |(key, it): (&String, &Remembered)| MemoryItem { key: key.clone(), value: it.value.clone(), updated: it.time };
    let (prefix, after) = match wanted {
        Wanted::Key(key) => {
            return MemoryPage { items: memory.get(key).map(|it| item((key, it))).into_iter().collect(), next: None };
        }
        Wanted::Keys { prefix, after } => (prefix, after.as_deref()),
    };
    let (mut page, mut bytes) = (MemoryPage { items: Vec::new(), next: None }, 0);
    for found in memory.list(prefix, after).map(item) {
        if bytes >= MAX_PAGE_BYTES {
            page.next = page.items.last().map(|last| last.key.clone());
            break;
        }
        bytes += ITEM_BYTES + found.key.len() + found.value.size();
        page.items.push(found);
    }
    page
}

impl Change<'_> {
    /// The namespace that `write` is to, with what this change has done to it.
    async fn memory(&mut self, write: &MemoryWrite) -> Result<&mut Journal<Memory>> {
        write.check(&self.engine.limits)?;
        let key = self.engine.memory_key(&self.run.state.owner, &write.namespace)?;
        let at = match self.memories.iter().position(|(loaded, _)| *loaded == key) {
            Some(at) => at,
            None => {
                // Two changes that each borrowed two namespaces could wait for each other.
                let memory = self.engine.open_memory(key, self.memories.is_empty()).await?;
                self.memories.push((key, memory));
                self.memories.len() - 1
            }
        };
        Ok(&mut self.memories[at].1.journal)
    }

    /// How `write` relates to the effect that entry `completed` records, which has its name and arguments.
    pub(super) async fn likeness(&mut self, write: &MemoryWrite, completed: &Origin) -> Result<Likeness> {
        // The budgets are borrowed first, as by every change.
        self.load_accounts().await?;
        let now = self.memory(write).await?.state.get(&write.key).cloned();
        // If the work that was thrown away went on to overwrite its own write, a read would not find that. So it is made
        // again. If somebody else has written since, it is not, as that would undo their write.
        let present = now.as_ref().map_or(MemoryChange::Delete, |now| MemoryChange::Put(now.value.clone()));
        let (name, args) = MemoryWrite { change: present.clone(), ..write.clone() }.call()?;
        let is_by_later_leftover = self.run.state.has_later_leftover(completed, name, args.digest()?);
        let likeness = match &write.change {
            change if *change == present => Likeness::Same,
            _ if is_by_later_leftover => Likeness::Unrelated,
            MemoryChange::Update(_) => match self.engine.outcome_in(&completed.run, completed.seq).await? {
                (Outcome::Result(result), _) => {
                    write.likeness(&Updated::read(&result)?, &completed.run, now.as_ref())?
                }
                (Outcome::Error(_), _) => Likeness::Same,
            },
            _ if now.is_some_and(|now| now.run.as_ref() == Some(&completed.run)) => Likeness::Unrelated,
            _ => Likeness::Same,
        };
        let may_stand = matches!(likeness, Likeness::Same | Likeness::Alike);
        Ok(if may_stand && self.has_overwritten(write, completed).await? { Likeness::Unrelated } else { likeness })
    }

    /// Whether the run has overwritten the effect like `write` that entry `completed` records, since that was left behind.
    /// It then cannot stand for `write`, whose change would be lost.
    async fn has_overwritten(&self, write: &MemoryWrite, completed: &Origin) -> Result<bool> {
        let overwrites = |entry: &Entry| match &entry.event {
            Event::EffectBegun { call: Some(call), .. } => write.is_overwritten_by(call),
            _ => Ok(false),
        };
        let (from, stored) = (self.run.state.first_entry_after(&self.id, completed), self.run.stored());
        let (mut reader, mut found) = (self.engine.reader(&self.id).await?, false);
        reader.only = Some(&["effect.begun"]);
        let see = |entry: Entry, _: &_| {
            found |= overwrites(&entry)?;
            Ok(!found)
        };
        reader.scan(from.min(stored)..stored, see).await?;
        self.unstored.iter().filter(|it| it.seq >= from).try_fold(found, |found, entry| Ok(found || overwrites(entry)?))
    }

    /// The receipt for an update whose function has yet to be given what its key holds now.
    pub(super) async fn needs_computing(&mut self, write: &MemoryWrite) -> Result<Option<Receipt>> {
        if write.check(&self.engine.limits).is_err() {
            return Ok(None);
        }
        // The budgets are borrowed first, as by every change.
        self.load_accounts().await?;
        Ok(match self.memory(write).await?.state.rule(write, None)? {
            MemoryRuling::Compute(held) => Some(Receipt::Compute { held: vec![held], is_current: true }),
            MemoryRuling::Done(..) => None,
        })
    }

    pub(super) async fn remember(&mut self, write: &MemoryWrite) -> Result<Outcome> {
        let (engine, now, id) = (self.engine, self.now, self.id.clone());
        let journal = self.memory(write).await?;
        match journal.state.rule(write, Some(&id))? {
            MemoryRuling::Done(outcome, event) => {
                event.map(|event| journal.push(engine, (*event).into(), now)).transpose().map(|_| outcome)
            }
            MemoryRuling::Compute(_) => Err(Error::internal("an update began with no new value")),
        }
    }
}
