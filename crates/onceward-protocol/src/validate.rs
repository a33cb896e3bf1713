//! The rules that the table names for the fields of a request. They hold a caller in another process to the limits that
//! an SDK in our own process would have kept to.

use std::time::Duration;

use onceward_core::memory::MemoryWrite;
use onceward_core::run::{Amendment, CallKey, Ending, Executing, Fact, Finding, LedgerEffect, Report, Task};
use onceward_core::workspace::{PIECE_BYTES, Piece};
use onceward_core::{
    Agreement, Error, JournalId, Limits, Millis, Outcome, RecordId, Result, RunId, Value, Wait, WaitKind,
};

use crate::{Chunk, Opening, RecordQuery, StreamBatch, Wanted};

/// Room for the longest name, and for what a wait's id or a cursor adds to one.
const MAX_LOOK_UP_BYTES: usize = 2 * Limits::CEILING.name_bytes;

/// Checks a name that is only looked up. It may have been stored under higher limits than today's.
fn check_lookup(name: &str) -> Result<()> {
    match name.len() {
        ..=MAX_LOOK_UP_BYTES => Ok(()),
        bytes => {
            Err(Error::Invalid(format!("a name in the request has {bytes} bytes, and nothing has so long a name")))
        }
    }
}

fn check_existing(run: &RunId) -> Result<()> {
    check_lookup(run.as_str())
}

/// It comes from the code, and not from the user, so it is bound only as names that are looked up are.
fn check_qualified(qualified: &Option<String>) -> Result<()> {
    qualified.as_deref().map_or(Ok(()), check_lookup)
}

/// Refuses a lease, or another span called `name`, that is too short or too long to work.
pub fn check_span(name: &str, span: Duration) -> Result<()> {
    match (Duration::from_millis(10)..=Duration::from_secs(86_400)).contains(&span) {
        true => Ok(()),
        false => Err(Error::Invalid(format!("the {name} must be from 10 ms to a day, not {span:?}"))),
    }
}

/// For a number or a flag, or a field that the engine checks for every caller where it uses it.
pub(crate) fn any<T>(_: &T, _: &Limits) -> Result<()> {
    Ok(())
}

/// Applies `rule` to what an option or a list holds.
pub(crate) fn each<'a, T: 'a, Items: IntoIterator<Item = &'a T>>(
    rule: impl Fn(&'a T, &Limits) -> Result<()>,
) -> impl Fn(Items, &Limits) -> Result<()> {
    move |items, limits| items.into_iter().try_for_each(|item| rule(item, limits))
}

pub(crate) fn lookup(name: &impl AsRef<str>, _: &Limits) -> Result<()> {
    check_lookup(name.as_ref())
}

pub(crate) fn new_run(run: &RunId, limits: &Limits) -> Result<()> {
    RunId::new(run.as_str(), limits).map(drop)
}

pub(crate) fn existing_run(run: &RunId, _: &Limits) -> Result<()> {
    check_existing(run)
}

pub(crate) fn existing_record(record: &RecordId, _: &Limits) -> Result<()> {
    check_lookup(&record.0)
}

pub(crate) fn existing_journal(journal: &JournalId, _: &Limits) -> Result<()> {
    check_lookup(&journal.0)
}

pub(crate) fn payload(value: &Value, limits: &Limits) -> Result<()> {
    value.check(limits)
}

/// For a value that may have to be checked against a schema, now or once it is stored.
pub(crate) fn inspected(what: &str) -> impl Fn(&Value, &Limits) -> Result<()> {
    move |value, limits| limits.check_parts(what, value).and_then(|()| value.check(limits))
}

pub(crate) fn lease(ttl: &Millis, _: &Limits) -> Result<()> {
    check_span("lease", (*ttl).into())
}

pub(crate) fn slow_calls(calls: &impl AsRef<[Executing]>, _: &Limits) -> Result<()> {
    if calls.as_ref().len() > Executing::MOST {
        return Err(Error::field("/executing", format!("it may name at most {} calls", Executing::MOST)));
    }
    calls.as_ref().iter().try_for_each(|call| Limits::CEILING.check_name("call's name", &call.name))
}

pub(crate) fn settlement(finding: &Finding, limits: &Limits) -> Result<()> {
    match finding {
        Finding::Happened(result) => inspected("the result")(result, limits),
        Finding::NotHappened | Finding::Unknown => Ok(()),
    }
}

pub(crate) fn record_query(query: &RecordQuery, limits: &Limits) -> Result<()> {
    let RecordQuery { actionable: _, status: _, stalled: _, parent, cursor: _, limit: _ } = query;
    each(existing_record)(parent, limits)
}

pub(crate) fn edit(amendment: &Amendment, limits: &Limits) -> Result<()> {
    match amendment {
        Amendment::Answer(given) | Amendment::State(given) | Amendment::Result(given) => {
            inspected("the new value")(given, limits)
        }
        // The value that it makes is checked too, for its depth as well.
        Amendment::Patch(patch) => limits.check_size(patch.to_string().len()),
        _ => Err(Error::field("/amendment", "a server does not take one of this kind")),
    }
}

fn check_task(Task { agent, qualified, input, queue: _, budget: _ }: &Task, limits: &Limits) -> Result<()> {
    limits.check_name("agent's name", agent).and(check_qualified(qualified)).and(input.check(limits))
}

pub(crate) fn conversation_opening(Opening { task, busy: _, schema }: &Opening, limits: &Limits) -> Result<()> {
    check_task(task, limits).and_then(|()| inspected("the schema of the messages")(schema, limits))
}

pub(crate) fn wanted_keys(wanted: &Wanted, _: &Limits) -> Result<()> {
    match wanted {
        Wanted::Key(key) => check_lookup(key),
        Wanted::Keys { prefix, after } => after.iter().chain([prefix]).try_for_each(|key| check_lookup(key)),
    }
}

pub(crate) fn memory_write(write: &MemoryWrite, limits: &Limits) -> Result<()> {
    write.values().into_iter().try_for_each(|value| value.check(limits))
}

pub(crate) fn run_ending(ending: &Ending, limits: &Limits) -> Result<()> {
    match ending {
        Ending::Finish(Outcome::Result(result)) => result.check(limits),
        // An SDK does not bound an error's message, and refusing one would lose the outcome.
        Ending::Finish(Outcome::Error(error)) => error.data.iter().try_for_each(|data| data.check(limits)),
        Ending::HandOff(task) => check_task(task, limits),
        Ending::Park { waits, seen: _ } => waits.iter().try_for_each(|wait| check_wait(wait, limits)),
        Ending::Release => Ok(()),
        Ending::Hold(why) => limits.check_size(why.len()),
    }
}

/// People are shown a wait's detail, and end it by its id. So a holder must not make up a question or a doubt,
/// which only the journal can show, nor give an id that leads to one, in its own run or in another.
fn check_wait(wait: &Wait, limits: &Limits) -> Result<()> {
    use WaitKind::{Breaker, Budget, Diverged, Held, Idle};
    let problem = if !matches!(wait.kind, Budget | Breaker | Diverged | Held | Idle) {
        "is of a kind that only the run's journal can show"
    } else if !wait.id.starts_with(&format!("{}-", wait.kind)) || wait.id.contains('@') {
        "has an id that could name another wait"
    } else if !wait.detail.outline().is_object() || limits.check_name("", &wait.id).is_err() {
        "is malformed"
    } else {
        return check_lookup(&wait.name);
    };
    Err(Error::field("/ending/park/waits", format!("one {problem}")))
}

/// Readers go by the cursors of a batch's chunks, and the store by its end.
pub(crate) fn stream_batch(StreamBatch { end, chunks, unfinished }: &StreamBatch, limits: &Limits) -> Result<()> {
    let is_in_order = chunks.is_sorted_by(|chunk, next| chunk.cursor < next.cursor);
    if !is_in_order || chunks.last().is_none_or(|last| last.cursor != *end) || i64::try_from(*end).is_err() {
        return Err(Error::field("/stream", "the cursors of its chunks must count up to its end"));
    }
    unfinished.iter().try_for_each(|key| check_key(key, limits))?;
    chunks.iter().try_for_each(|Chunk { cursor: _, call, name, value, superseded: _, turn: _ }| {
        limits.check_name("call's name", name).and(check_lookup(call)).and(value.check(limits))
    })
}

fn check_key(CallKey { site, qualified, .. }: &CallKey, limits: &Limits) -> Result<()> {
    check_qualified(qualified)?;
    limits.check_name("call's name", &site.name)?;
    site.undoes.iter().try_for_each(|effect| check_existing(&effect.run))?;
    site.scope.iter().chain(&site.strand).try_for_each(|scope| limits.check_name("scope's name", scope))
}

pub(crate) fn report(report: &Report, limits: &Limits) -> Result<()> {
    let key = &report.call.key;
    check_key(key, limits)?;
    report
        .details
        .iter()
        .flat_map(|it| &it.breaker)
        .try_for_each(|it| limits.check_name("breaker's name", &it.name))?;
    report.values().try_for_each(|value| value.check(limits))?;
    if let Fact::Begin { key, namesakes, approval_terms, .. } = &report.fact {
        approval_terms.check()?;
        Limits::CEILING.check_name("effect's key", key)?;
        namesakes.iter().try_for_each(|name| check_lookup(name))?;
    }
    // An approval shows the arguments, and binds their digest.
    if report.needs_arguments() && report.call.args.digest()? != key.digest {
        return Err(Error::Invalid(format!("the digest of {} is not that of its arguments", key.site.name)));
    }
    report.ledger_effect().map_or(Ok(()), |ledger_effect| check_ledger_effect(ledger_effect, report))
}

/// It is the engine that carries out a ledger effect, so it must be what its call shows to an approver and in the log.
fn check_ledger_effect(ledger_effect: &LedgerEffect, Report { call, .. }: &Report) -> Result<()> {
    let (name, args) = match ledger_effect {
        LedgerEffect::Spawn(task) => {
            (format!("spawn {}", task.agent), check_qualified(&task.qualified).map(|()| task.input.clone())?)
        }
        LedgerEffect::Signal { run, name, value } => {
            let args = format!(r#"{{"run":{},"value":{}}}"#, serde_json::json!(run), value.text());
            (format!("signal {name}"), check_existing(run).and(Value::parse(args, &Limits::CEILING))?)
        }
        LedgerEffect::Remember(write) => write.call().map(|(name, args)| (name.to_owned(), args))?,
    };
    match name == call.key.site.name && call.args.compare(&args)? == Agreement::Same {
        true => Ok(()),
        false => Err(Error::Invalid(format!("the call {} does not show what it does", call.key.site.name))),
    }
}

/// A snapshot with a piece that cannot be read could never be restored.
pub(crate) fn piece(piece: &Piece, _: &Limits) -> Result<()> {
    match piece.clone().into_bytes() {
        Some(bytes) if bytes.len() <= PIECE_BYTES => Ok(()),
        Some(_) => Err(Error::field("/pieces", format!("one has over {PIECE_BYTES} bytes"))),
        None => Err(Error::field("/pieces", "one is not Base64")),
    }
}
