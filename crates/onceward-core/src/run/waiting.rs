//! Calls that wait: questions, signals and timers. An effect's approval is a question inside the effect's own record,
//! which is what binds it to the exact arguments.
//!
//! A wait ends in the journal as soon as its cause is there, whether or not anybody drives the run: an answer ends its
//! question, and a signal is taken by an open `receive` in the append that brings it. So waits end in the order in
//! which things really happened, and a run that nobody drives needs nothing but its journal.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{CallKind, CallRecord, Ended, MESSAGE, Missed, Progress, Run, WhenBusy};
use crate::access::Caller;
use crate::{
    Detail, Draft, Entry, Error, Event, Failure, Json, Outcome, Result, RunId, Seq, Timestamp, Value, Wait, WaitKind,
    is_default,
};

/// Finds a way in which a value breaks a JSON Schema and `before` did not, as a JSON Pointer and a complaint.
pub type Validate = fn(schema: &Value, value: &Value, before: Option<&Value>) -> Result<Option<(String, String)>>;

/// A wait that has been opened.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Pending {
    /// The question, or the arguments that are to be approved.
    pub subject: Value,
    /// The JSON Schema of what may end it.
    pub schema: Value,
    /// When it ends by itself.
    pub deadline: Option<Timestamp>,
    /// Why the agent's code refused what ended it before.
    pub rejected: Option<String>,
    /// Whether it is an approval that has been given.
    pub approved: bool,
    /// The entry that sent the signal which it took.
    pub took: Option<Seq>,
    /// The run that it waits for.
    pub child: Option<RunId>,
    /// When its remaining reminders are due.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reminders: Vec<Timestamp>,
    /// Who alone may answer it, if anybody is named.
    #[serde(default, skip_serializing_if = "is_default")]
    pub approvers: Vec<String>,
    /// The entry of an effect that the one to be approved may be a repeat of.
    #[serde(default, skip_serializing_if = "is_default")]
    pub repeats: Option<Seq>,
    /// Whether it is an approval that the user of a chat may not give.
    #[serde(default, skip_serializing_if = "is_default")]
    pub for_staff: bool,
    /// Why its question was answered as it was, if the person said.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<String>,
    /// What the turn that it begins is told.
    #[serde(default, skip_serializing_if = "is_default")]
    pub missed: Missed,
}

/// An answer, with who gives it and why.
#[derive(Clone, Copy, Debug)]
pub struct Answering<'a> {
    /// The answer.
    pub answer: &'a Value,
    /// Who sends it.
    pub caller: &'a Caller,
    /// On whose behalf.
    pub by: Option<&'a str>,
    /// Why. The agent is told the reason for a denial.
    pub reason: Option<&'a str>,
}

/// A signal that was sent to a run, and that its agent has not received.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct UnreadSignal {
    /// The entry that sent it, and that holds its value.
    pub seq: Seq,
    /// Its name.
    pub name: String,
}

impl CallRecord {
    /// The call's wait, if something can still end it.
    pub fn open_wait(&self) -> Option<&Pending> {
        match &self.progress {
            Progress::Wait(pending) if !pending.approved && self.ended.is_none() && self.cancelled.is_none() => {
                Some(pending)
            }
            _ => None,
        }
    }

    /// The entry that gave the call its approval, if it is an effect that has one and has not begun.
    pub fn approved_at(&self) -> Option<Seq> {
        let is_approved = matches!(&self.progress, Progress::Wait(pending) if pending.approved);
        self.entries.last().copied().filter(|_| is_approved && self.cancelled.is_none())
    }

    pub(super) fn wait_kind(&self) -> WaitKind {
        match self.key.kind {
            CallKind::Signal => WaitKind::Signal,
            CallKind::Timer => WaitKind::Timer,
            CallKind::Child => WaitKind::Child,
            _ => WaitKind::Question,
        }
    }

    /// The entry that puts the signal which this call took back in the buffer.
    pub(super) fn give_back(&self) -> Option<Event> {
        let (Progress::Wait(pending), Outcome::Result(value)) = (&self.progress, &self.ended.as_ref()?.outcome) else {
            return None;
        };
        Some(Event::SignalReturned { sent: pending.took?, name: self.key.site.name.clone(), value: value.clone() })
    }
}

pub(super) fn is_about_a_wait(event: &Event) -> bool {
    use Event::*;
    matches!(
        event,
        QuestionAsked { .. }
            | QuestionReminded {}
            | QuestionAnswered { .. }
            | SignalAwaited { .. }
            | SignalReceived { .. }
            | TimerStarted { .. }
            | ChildAwaited { .. }
            | ChildEnded { .. }
            | WaitExpired {}
            | WaitReopened { .. }
    )
}

pub(super) fn apply(record: &mut CallRecord, entry: &Entry) -> Result<(), &'static str> {
    let opened = match &entry.event {
        Event::QuestionAsked { schema, deadline, call, .. } | Event::SignalAwaited { schema, deadline, call } => {
            Some((schema.clone(), *deadline, call))
        }
        Event::TimerStarted { deadline, call } => Some((Value::default(), Some(*deadline), call)),
        Event::ChildAwaited { call, .. } => Some((Value::default(), None, call)),
        _ => None,
    };
    if let (Some((schema, deadline, call)), Progress::None) = (opened, &record.progress) {
        let subject = call.as_ref().map(|call| call.args.clone()).unwrap_or_default();
        let (reminders, approvers, repeats, for_staff) = match &entry.event {
            Event::QuestionAsked { reminders, approvers, repeats, for_staff, .. } => {
                (reminders.clone(), approvers.clone(), *repeats, *for_staff)
            }
            _ => Default::default(),
        };
        record.progress = Progress::Wait(Box::new(Pending {
            reminders,
            approvers,
            repeats,
            for_staff,
            reason: None,
            missed: Missed::default(),
            subject,
            schema,
            deadline,
            rejected: None,
            approved: false,
            took: None,
            child: if let Event::ChildAwaited { run, .. } = &entry.event { Some(run.clone()) } else { None },
        }));
        record.cancelled = None;
        return Ok(());
    }
    let is_open = record.open_wait().is_some();
    let Progress::Wait(pending) = &mut record.progress else { return Err("its call is not waiting") };
    let name = &record.key.site.name;
    let outcome = match (&entry.event, record.key.kind) {
        (Event::WaitReopened { reason }, _) => {
            (pending.approved, pending.reason) = (false, None);
            (pending.rejected, pending.took, record.ended, record.cancelled) = (reason.clone(), None, None, None);
            return Ok(());
        }
        _ if !is_open => return Err("its wait has already ended"),
        (Event::QuestionAnswered { answer, .. }, CallKind::Effect) if answer.text() == "true" => {
            pending.approved = true;
            return Ok(());
        }
        (Event::QuestionReminded {}, _) => {
            pending.reminders.retain(|due| *due > entry.time);
            return Ok(());
        }
        (Event::QuestionAnswered { by, reason, .. }, CallKind::Effect) => {
            let who = by.as_ref().unwrap_or(&entry.actor);
            let why = reason.as_ref().map(|reason| format!("{}{reason}", Failure::BEFORE_REASON)).unwrap_or_default();
            Outcome::Error(Failure::new(Failure::DENIED, format!("{name} was denied by {who}{why}")))
        }
        (Event::QuestionAnswered { answer, reason, .. }, CallKind::Question) => {
            pending.reason.clone_from(reason);
            Outcome::Result(answer.clone())
        }
        (Event::SignalReceived { sent, value, missed }, CallKind::Signal) => {
            (pending.took, pending.missed) = (Some(*sent), missed.clone());
            Outcome::Result(value.clone())
        }
        (Event::ChildEnded { outcome: Some(outcome), .. }, CallKind::Child) => outcome.clone(),
        (Event::WaitExpired {}, CallKind::Timer) => Outcome::Result(Value::default()),
        (Event::WaitExpired {}, CallKind::Effect) => {
            Outcome::Error(Failure::new(Failure::EXPIRED, format!("{name} was not approved in time, and was not made")))
        }
        (Event::WaitExpired {}, _) => {
            Outcome::Error(Failure::new(Failure::EXPIRED, format!("nothing came for {name} in time")))
        }
        _ => return Err("it cannot happen to this wait"),
    };
    record.ended = Some(Ended { seq: entry.seq, outcome, by_hand: record.key.kind != CallKind::Child });
    Ok(())
}

/// Refuses a value that breaks `schema` in a way that `before` did not.
pub(super) fn check(
    validate: Validate,
    what: &str,
    schema: &Value,
    value: &Value,
    before: Option<&Value>,
) -> Result<()> {
    match validate(schema, value, before)? {
        Some((path, why)) if path.is_empty() => Err(Error::Invalid(format!("{what} is invalid: {why}"))),
        Some((path, why)) => Err(Error::Invalid(format!("{what} is invalid at {path}: {why}"))),
        None => Ok(()),
    }
}

impl Run {
    /// The open waits of one kind, oldest first.
    pub(super) fn waiting_for(&self, kind: WaitKind) -> impl Iterator<Item = (&CallRecord, &Pending)> {
        self.open_waits.of_kind(kind).filter_map(|seq| self.call(seq)).filter_map(|it| Some((it, it.open_wait()?)))
    }

    /// The question that has the id `wait`, if it is open.
    pub(super) fn open_question(&self, wait: &str) -> Option<(&CallRecord, &Pending)> {
        let record = self.call(Wait::seq_in(wait, WaitKind::Question)?).filter(|it| !self.is_withdrawn(it))?;
        Some((record, record.open_wait().filter(|_| record.wait_kind() == WaitKind::Question)?))
    }

    /// Whether `wait` is the id of a question that can be answered.
    pub fn is_asking(&self, wait: &str) -> bool {
        !self.is_over() && self.open_question(wait).is_some()
    }

    /// The next entry by which time or a buffered signal ends a wait, or a reminder comes due.
    pub(super) fn next_wait_to_end(&self, now: Timestamp, validate: Validate) -> Option<Draft> {
        let mut receives = self.waiting_for(WaitKind::Signal).take_while(|_| !self.signals.is_empty());
        let received = receives.find_map(|(record, pending)| {
            let fits = |value| check(validate, "", &pending.schema, value, None).is_ok();
            let (sent, signal) = self.signals.named(&record.key.site.name).find(|(_, signal)| fits(&signal.value))?;
            Some((record.seq, Event::SignalReceived { sent, value: signal.value.clone(), missed: Missed::default() }))
        });
        let due = || {
            let (_, seq) = self.open_waits.first_due().filter(|(due, _)| *due <= now)?;
            let has_expired = self.call(seq)?.open_wait()?.deadline.is_some_and(|deadline| deadline <= now);
            Some((seq, if has_expired { Event::WaitExpired {} } else { Event::QuestionReminded {} }))
        };
        let (seq, event) = received.or_else(due)?;
        Some(Draft { epoch: None, settles: Some(seq), event })
    }

    /// When a run that waits for nothing but time is next due.
    pub fn asleep_until(&self) -> Option<Timestamp> {
        self.next_deadline().filter(|_| self.standing().waits.into_iter().all(WaitKind::passes))
    }

    pub(super) fn next_deadline(&self) -> Option<Timestamp> {
        self.open_waits.first_due().map(|(due, _)| due).into_iter().chain(self.parked_until()).min()
    }

    /// How many leases in a row have ended with a replay that stood still, though its agent may only have been slow.
    pub fn stalls(&self) -> u32 {
        let tries = self
            .parked_for()
            .filter(|wait| wait.kind == WaitKind::Diverged)
            .map(|it| it.detail.outline()["tries"].as_u64());
        tries.flatten().max().map_or(0, |tries| tries.try_into().unwrap_or(u32::MAX))
    }

    /// When the first of the waits that it has parked for is worth another look, of those that may pass by themselves.
    pub(super) fn parked_until(&self) -> Option<Timestamp> {
        let may_pass = |wait: &&Wait| matches!(wait.kind, WaitKind::Breaker | WaitKind::Held | WaitKind::Diverged);
        self.parked_for()
            .filter(may_pass)
            .filter_map(|wait| wait.detail.outline()["deadline"].as_u64().map(Timestamp))
            .min()
    }

    /// The entry that answers the open question `wait`, if there is such a question.
    pub fn answer(&self, wait: &str, answering: Answering<'_>, validate: Validate) -> Result<Option<Draft>> {
        let Some((record, pending)) = self.open_question(wait) else { return Ok(None) };
        let Answering { answer, caller, by, reason } = answering;
        pending.check_approver(&record.key.site.name, caller, by)?;
        check(validate, &format!("the answer to {}", record.key.site.name), &pending.schema, answer, None)?;
        let (by, reason) = (by.map(str::to_owned), reason.filter(|it| !it.trim().is_empty()).map(str::to_owned));
        let event = Event::QuestionAnswered { answer: answer.clone(), by, reason };
        Ok(Some(Draft { epoch: None, settles: Some(record.seq), event }))
    }

    /// The entry that sends a signal. If a `receive` is open for it, it must be of the type that this wants.
    pub fn signal(&self, id: &RunId, name: &str, value: &Value, cursor: u64, validate: Validate) -> Result<Draft> {
        if name == MESSAGE {
            return Ok(self.send(id, value, Some(WhenBusy::Queue), cursor, validate)?.remove(0));
        }
        self.check_unfinished(id)?;
        let mut verdict = Ok(());
        for (_, pending) in self.waiting_for(WaitKind::Signal).filter(|(record, _)| record.key.site.name == name) {
            verdict = check(validate, &format!("the signal {name}"), &pending.schema, value, None);
            if verdict.is_ok() {
                break;
            }
        }
        verdict?;
        Ok(Event::SignalSent { name: name.to_owned(), value: value.clone(), cursor }.into())
    }

    /// The signals that no `receive` has taken, oldest first.
    pub fn unread_signals(&self) -> Vec<UnreadSignal> {
        self.signals.iter().map(|(seq, signal)| UnreadSignal { seq, name: signal.name.clone() }).collect()
    }

    pub(super) fn describe_waits(&self) -> impl Iterator<Item = Wait> {
        self.open_waits.iter().filter_map(|seq| self.wait_at(seq))
    }

    /// The open wait of the call that entry `seq` opened.
    pub(crate) fn wait_at(&self, seq: Seq) -> Option<Wait> {
        self.call(seq).and_then(|record| Some((record, record.open_wait()?))).map(|(record, pending)| {
            let name = &record.key.site.name;
            let mut texts = vec![("schema", pending.schema.plain_text().ok())];
            let mut detail = match record.key.kind {
                CallKind::Effect => {
                    texts.push(("args", pending.subject.plain_arguments().ok()));
                    let why = pending
                        .repeats
                        .map(|at| format!(", as work that was given up has already made a call of it (entry {at})"));
                    let reason = format!("{name} needs approval{}", why.unwrap_or_default());
                    json!({"reason": reason, "args": null, "schema": null})
                }
                _ if record.is_for_a_message() => json!({"reason": "it waits for the next message", "schema": null}),
                CallKind::Signal => json!({"reason": format!("it waits for the signal {name}"), "schema": null}),
                CallKind::Timer => json!({"reason": "it is asleep"}),
                CallKind::Child => {
                    let run = pending.child.as_ref().map_or("", RunId::as_str);
                    json!({"reason": format!("it waits for run {run}"), "run": run})
                }
                _ => {
                    texts.push(("question", pending.subject.plain_text().ok()));
                    json!({"reason": format!("{name} needs an answer"), "question": null, "schema": null})
                }
            };
            let unfit = if record.key.kind == CallKind::Signal { self.signals.named(name).count() } else { 0 };
            let extra: [(_, Option<Json>); 6] = [
                ("approvers", (!pending.approvers.is_empty()).then(|| pending.approvers.clone().into())),
                ("repeats", pending.repeats.map(|at| at.0.into())),
                ("for_staff", pending.for_staff.then_some(true.into())),
                ("deadline", pending.deadline.map(|due| due.0.into())),
                ("rejected", pending.rejected.clone().map(Into::into)),
                ("signals_of_another_type", (unfit > 0).then(|| unfit.into())),
            ];
            for (field, value) in extra.into_iter().filter_map(|(field, value)| Some((field, value?))) {
                detail[field] = value;
            }
            Wait::new(record.wait_kind(), name, record.seq, Detail::with_texts(&detail, &texts))
        })
    }
}

/// Rules on an answer to a question that is not open, given the last entry about that question. Giving the winning
/// answer again is no error.
pub fn late_answer(id: &RunId, wait: &str, answer: &Value, last: &Entry) -> Result<()> {
    let what = match &last.event {
        Event::QuestionAnswered { answer: won, .. } if won.revealed()? == answer.revealed()? => return Ok(()),
        Event::QuestionAnswered { answer: won, by, .. } => {
            format!("was already answered by {} with {}", by.as_ref().unwrap_or(&last.actor), won.shown()?)
        }
        Event::WaitExpired {} => "has passed its deadline".to_owned(),
        _ => "has been withdrawn".to_owned(),
    };
    Err(Error::Conflict(format!("{wait} of run {id} {what}")))
}
