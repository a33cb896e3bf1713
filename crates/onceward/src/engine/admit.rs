//! What is checked before an operation is looked at: the caller's role, and for a remote caller, the limits that an SDK
//! in our own process would have kept to.
//!
//! Each pattern here names all the fields of its operation. So a new operation or field does not compile until somebody
//! has decided how it is checked. A field that is matched with `_` is a number or a flag, or is checked for every
//! caller where it is used.

use onceward_core::run::{Amendment, CallKey, Deed, Ending, Fact, Finding, Report, Task};
use onceward_core::workspace::{PIECE_BYTES, Piece};
use onceward_core::{Agreement, Error, Limits, Outcome, Result, RunId, Value, Wait, WaitKind};

use super::Engine;
use crate::operation::*;
use crate::options::check_span;

/// Room for the longest name, and for what a wait's id or a cursor adds to one.
const MAX_LOOK_UP_BYTES: usize = 2 * Limits::CEILING.name_bytes;

/// Checks a name that is only looked up. It may have been stored under higher limits than today's.
fn sought(name: &str) -> Result<()> {
    match name.len() {
        ..=MAX_LOOK_UP_BYTES => Ok(()),
        bytes => {
            Err(Error::Invalid(format!("a name in the request has {bytes} bytes, and nothing has so long a name")))
        }
    }
}

fn existing(run: &RunId) -> Result<()> {
    sought(run.as_str())
}

/// It comes from the code, and not from the user, so it is bound only as names that are looked up are.
fn check_qualified(qualified: &Option<String>) -> Result<()> {
    qualified.as_deref().map_or(Ok(()), sought)
}

impl Engine {
    pub(super) fn admit(&self, operation: &Operation) -> Result<()> {
        let row = operation.row();
        self.caller.check(row.right, row.name)?;
        if self.is_remote { self.check_limits(operation) } else { Ok(()) }
    }

    fn check_limits(&self, operation: &Operation) -> Result<()> {
        use Operation as Op;
        let value = |value: &Value| value.check(&self.limits);
        let new_id = |run: &RunId| RunId::new(run.as_str(), &self.limits).map(drop);
        match operation {
            Op::Start(Start { run, agent: _, qualified, input, queue: _, budget: _ }) => {
                new_id(run).and(check_qualified(qualified)).and(value(input))
            }
            Op::Acquire(Acquire { run, agent: _, qualified, input, queue: _, budget: _, ttl, retry: _, format: _ }) => {
                new_id(run).and(check_qualified(qualified)).and(value(input)).and(check_span("lease", (*ttl).into()))
            }
            Op::AddNote(AddNote { run, epoch: _, agent: _, budget: _, note: _, attachments: _ }) => new_id(run),
            Op::Renew(Renew { run, epoch: _, ttl }) => existing(run).and(check_span("lease", (*ttl).into())),
            Op::ReportCalls(ReportCalls { run, epoch: _, seen: _, reports, stream }) => {
                existing(run)?;
                stream.iter().try_for_each(|batch| self.check_batch(batch))?;
                reports.iter().try_for_each(|report| self.check_report(report))
            }
            Op::UseNonce(UseNonce { run, epoch: _, account: _, intent, act: _, ahead: _ }) => {
                existing(run).and(sought(intent))
            }
            Op::StoreFiles(StoreFiles { run, epoch: _, pieces, manifest: _ }) => {
                existing(run).and(pieces.iter().try_for_each(check_piece))
            }
            Op::End(End { run, epoch: _, ending }) => existing(run).and(self.check_ending(ending)),
            Op::Settle(Settle { run, wait, finding }) => existing(run).and(sought(wait)).and(match finding {
                Finding::Happened(result) => value(result),
                Finding::NotHappened | Finding::Unknown => Ok(()),
            }),
            Op::Answer(Answer { run, wait, answer, by: _ }) => existing(run).and(sought(wait)).and(value(answer)),
            // Only a hash of the key is stored.
            Op::Signal(Signal { run, name: _, value: sent, key: _ }) => existing(run).and(value(sent)),
            Op::Edit(Edit { run, at: _, amendment }) => existing(run).and(self.check_amendment(amendment)),
            Op::Fork(Fork { run, new, at: _, amendment, effects: _, dry_run: _ }) => {
                existing(run).and(new_id(new)).and(amendment.iter().try_for_each(|it| self.check_amendment(it)))
            }

            Op::ReadNotes(ReadNotes { run, from: _ })
            | Op::PickUp(PickUp { run, ttl: _, suspects: _, format: _ })
            | Op::Pause(Pause { run, reason: _ })
            | Op::Resume(Resume { run, keep_recorded: _ })
            | Op::Cancel(Cancel { run, reason: _ })
            | Op::Amendable(Amendable { run, at: _ })
            | Op::Describe(Describe { run, at: _, calls: _ })
            | Op::Entries(Entries { run, from: _, limit: _ })
            | Op::Tree(Tree { run, at: _ })
            | Op::Survey(Survey { run, takes: _ })
            | Op::TopUp(TopUp { run, more: _ })
            | Op::ReadStream(ReadStream { run, cursor: _, wait: _ }) => existing(run),
            Op::Diff(Diff { run, at: _, other, to: _ }) => existing(run).and(existing(other)),
            Op::FindDue(FindDue { takes: _, root, limit: _, wait: _ }) => root.iter().try_for_each(existing),
            Op::List(list) => {
                let List { status: _, before: _, limit: _, root, discrepancies: _, id, forks_of, search: _, waits: _ } =
                    list;
                [root, id, forks_of].into_iter().flatten().try_for_each(existing)
            }
            Op::Act(Act { record, action: _ })
            | Op::ShowRecord(ShowRecord { record })
            | Op::RecordEntries(RecordEntries { record, from: _, limit: _ }) => sought(&record.0),
            Op::ListRecords(ListRecords { query }) => {
                let RecordQuery { actionable: _, status: _, stalled: _, parent, cursor: _, limit: _ } = query;
                parent.iter().try_for_each(|parent| sought(&parent.0))
            }
            Op::RemoveWebhook(RemoveWebhook { name })
            | Op::ShowContract(ShowContract { name, version: _ })
            | Op::ReplaceKey(ReplaceKey { name })
            | Op::RevokeKey(RevokeKey { name }) => sought(name),
            Op::ListContracts(ListContracts { cursor }) | Op::ListKeys(ListKeys { cursor }) => {
                cursor.as_deref().map_or(Ok(()), sought)
            }
            Op::ProveInclusion(ProveInclusion { journal, seq: _, size: _ }) => sought(&journal.0),

            Op::StartWorker(StartWorker { name: _, takes: _ })
            | Op::RenewWorker(RenewWorker { worker: _, ttl: _ })
            | Op::StopWorker(StopWorker { worker: _ })
            | Op::ListWorkers(ListWorkers {})
            | Op::Events(Events { cursor: _, wait: _ })
            | Op::AddWebhook(AddWebhook { name: _, url: _, types: _ })
            | Op::ListWebhooks(ListWebhooks {})
            | Op::Tally(Tally { since: _, period: _ })
            | Op::ShowStability(ShowStability { days: _ })
            | Op::Declare(Declare { declaration: _ })
            | Op::Publish(Publish { contract: _ })
            | Op::CreateKey(CreateKey { name: _, role: _, owner: _ })
            | Op::Hello(Hello {})
            | Op::LatestSeal(LatestSeal {})
            | Op::ProveConsistency(ProveConsistency { from: _, size: _ })
            | Op::Export(Export { ids: _, since: _, cursor: _ })
            | Op::Verify(Verify {})
            | Op::VerifyIndex(VerifyIndex {})
            | Op::Erase(Erase { ids: _, reason: _, forks: _ })
            | Op::Prune(Prune { older_than: _, dry_run: _ })
            | Op::Hold(Hold { reason: _ })
            | Op::Release(Release {}) => Ok(()),
        }
    }

    fn check_amendment(&self, amendment: &Amendment) -> Result<()> {
        match amendment {
            Amendment::Answer(given) | Amendment::State(given) | Amendment::Result(given) => given.check(&self.limits),
            // The value that it makes is checked too, for its depth as well.
            Amendment::Patch(patch) => self.limits.check_size(patch.to_string().len()),
            _ => Err(Error::field("/amendment", "a server does not take one of this kind")),
        }
    }

    fn check_task(&self, Task { agent, qualified, input, queue: _, budget: _ }: &Task) -> Result<()> {
        self.limits.check_name("agent's name", agent).and(check_qualified(qualified)).and(input.check(&self.limits))
    }

    fn check_ending(&self, ending: &Ending) -> Result<()> {
        match ending {
            Ending::Finish(Outcome::Result(result)) => result.check(&self.limits),
            // An SDK does not bound an error's message, and refusing one would lose the outcome.
            Ending::Finish(Outcome::Error(error)) => error.data.iter().try_for_each(|data| data.check(&self.limits)),
            Ending::HandOff(task) => self.check_task(task),
            Ending::Park { waits, seen: _ } => waits.iter().try_for_each(|wait| self.check_wait(wait)),
            Ending::Release => Ok(()),
            Ending::Hold(why) => self.limits.check_size(why.len()),
        }
    }

    /// People are shown a wait's detail, and end it by its id. So a holder must not make up a question or a doubt,
    /// which only the journal can show, nor give an id that leads to one, in its own run or in another.
    fn check_wait(&self, wait: &Wait) -> Result<()> {
        use WaitKind::{Breaker, Budget, Diverged, Held, Idle};
        let problem = if !matches!(wait.kind, Budget | Breaker | Diverged | Held | Idle) {
            "is of a kind that only the run's journal can show"
        } else if !wait.id.starts_with(&format!("{}-", wait.kind)) || wait.id.contains('@') {
            "has an id that could name another wait"
        } else if !wait.detail.is_object() || self.limits.check_name("", &wait.id).is_err() {
            "is malformed"
        } else {
            return sought(&wait.name);
        };
        Err(Error::field("/ending/park/waits", format!("one {problem}")))
    }

    /// Readers go by the cursors of a batch's chunks, and the store by its end.
    fn check_batch(&self, StreamBatch { end, chunks, unfinished }: &StreamBatch) -> Result<()> {
        let is_in_order = chunks.is_sorted_by(|chunk, next| chunk.cursor < next.cursor);
        if !is_in_order || chunks.last().is_none_or(|last| last.cursor != *end) || i64::try_from(*end).is_err() {
            return Err(Error::field("/stream", "the cursors of its chunks must count up to its end"));
        }
        unfinished.iter().try_for_each(|key| self.check_key(key))?;
        chunks.iter().try_for_each(|Chunk { cursor: _, call, name, value, superseded: _ }| {
            self.limits.check_name("call's name", name).and(sought(call)).and(value.check(&self.limits))
        })
    }

    fn check_key(&self, CallKey { site, qualified, .. }: &CallKey) -> Result<()> {
        check_qualified(qualified)?;
        self.limits.check_name("call's name", &site.name)?;
        site.undoes.iter().try_for_each(|effect| existing(&effect.run))?;
        site.scope.iter().chain(&site.strand).try_for_each(|scope| self.limits.check_name("scope's name", scope))
    }

    fn check_report(&self, report: &Report) -> Result<()> {
        let key = &report.call.key;
        self.check_key(key)?;
        report
            .rider
            .iter()
            .flat_map(|it| &it.breaker)
            .try_for_each(|it| self.limits.check_name("breaker's name", &it.name))?;
        report.values().try_for_each(|value| value.check(&self.limits))?;
        if let Fact::Begin { key, namesakes, .. } = &report.fact {
            Limits::CEILING.check_name("effect's key", key)?;
            namesakes.iter().try_for_each(|name| sought(name))?;
        }
        // An approval shows the arguments, and binds their digest. A report about money alone records neither.
        if !matches!(report.fact, Fact::Billed | Fact::Reserving) && report.call.args.digest()? != key.digest {
            return Err(Error::Invalid(format!("the digest of {} is not that of its arguments", key.site.name)));
        }
        report.deed().map_or(Ok(()), |deed| check_deed(deed, report))
    }
}

/// It is the engine that does a deed, so it must be the one that its call shows to an approver and in the log.
fn check_deed(deed: &Deed, Report { call, .. }: &Report) -> Result<()> {
    let (name, args) = match deed {
        Deed::Spawn(task) => {
            (format!("spawn {}", task.agent), check_qualified(&task.qualified).map(|()| task.input.clone())?)
        }
        Deed::Signal { run, name, value } => {
            let args = format!(r#"{{"run":{},"value":{}}}"#, serde_json::json!(run), value.text());
            (format!("signal {name}"), existing(run).and(Value::parse(args, &Limits::CEILING))?)
        }
    };
    match name == call.key.site.name && call.args.compare(&args)? == Agreement::Same {
        true => Ok(()),
        false => Err(Error::Invalid(format!("the call {} does not show what it does", call.key.site.name))),
    }
}

/// A snapshot with a piece that cannot be read could never be restored.
fn check_piece(piece: &Piece) -> Result<()> {
    match piece.clone().into_bytes() {
        Some(bytes) if bytes.len() <= PIECE_BYTES => Ok(()),
        Some(_) => Err(Error::field("/pieces", format!("one has over {PIECE_BYTES} bytes"))),
        None => Err(Error::field("/pieces", "one is not Base64")),
    }
}
