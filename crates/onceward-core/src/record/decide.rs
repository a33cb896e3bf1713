//! The entries that a declaration or an action makes.

use super::{Action, Check, Data, Decision, Declaration, Gate, Record, Results, Rule, Terms, Verb, check_size};
use crate::access::Caller;
use crate::run::Validate;
use crate::{Draft, Error, Event, Limits, RecordId, Result, RunId, Timestamp};

fn check_words(field: &str, text: &str) -> Result<()> {
    if text.trim().is_empty() { Err(Error::field(field, "it must say something")) } else { Ok(()) }
}

/// Refuses criteria that would leave a rule with nothing to expect, while they can still be changed.
fn check_criteria(criteria: &Data, rules: &[Rule]) -> Result<()> {
    criteria.check("/criteria")?;
    rules.iter().try_for_each(|rule| rule.expected(criteria).map(drop))
}

fn check_name(field: &str, name: Option<&str>, limits: &Limits) -> Result<()> {
    name.map_or(Ok(()), |name| limits.check_name("name", name)).map_err(|why| Error::field(field, why))
}

fn decision_on(checks: &[Check]) -> Decision {
    if checks.iter().all(|check| check.passed) { Decision::Accept } else { Decision::Revise }
}

impl Record {
    /// The entry that makes the record, or nothing if a `ref` has led to the same declaration again.
    pub fn declare(
        &self,
        id: &RecordId,
        caller: &Caller,
        declaration: &Declaration,
        terms: Option<&Terms>,
        now: Timestamp,
        limits: &Limits,
    ) -> Result<Option<Draft>> {
        if self.exists() {
            let (mut old, mut new) = (self.declaration.clone(), declaration.clone());
            let same_criteria =
                old.criteria.take().unwrap_or_default().equals(&new.criteria.take().unwrap_or_default());
            return match same_criteria && old == new && self.principal == caller.name {
                true => Ok(None),
                false => Err(Error::Conflict(format!(
                    "that ref already names record {id}, which was declared otherwise; carry on with it, or choose another"
                ))),
            };
        }
        check_size(declaration)?;
        check_words("/intent", &declaration.intent)?;
        check_name("/performer", declaration.performer.as_deref(), limits)?;
        check_name("/ref", declaration.reference.as_deref(), limits)?;
        check_criteria(&declaration.criteria.clone().unwrap_or_default(), terms.map_or(&[], |it| &it.contract.rules))?;
        if declaration.deadline.is_some_and(|deadline| deadline.0 <= now) {
            return Err(Error::field("/deadline", "it has already passed"));
        }
        if declaration.stall_after_seconds == Some(0) {
            return Err(Error::field("/stall_after_seconds", "it must be at least 1"));
        }
        Ok(Some(Event::RecordCreated { declaration: declaration.clone(), terms: terms.cloned() }.into()))
    }

    /// The entry by which `caller` hands part of this work to the record `child`.
    pub fn delegate(&self, id: &RecordId, caller: &Caller, child: &RecordId) -> Result<Draft> {
        let refusal = |_| {
            Error::field("/parent", format!("only active work of your own can be delegated. {}", self.whose_turn(id)))
        };
        self.may(id, caller, Verb::Progress).map_err(refusal)?;
        Ok(Event::RecordDelegated { child: child.clone() }.into())
    }

    /// The entry that follows from the time alone.
    pub fn expire(&self, now: Timestamp) -> Option<Draft> {
        self.standing().expires.filter(|due| *due <= now).map(|_| Event::RecordExpired {}.into())
    }

    /// The entry that notes a stall, once. It changes nothing that a party can do.
    pub fn flag(&self, now: Timestamp) -> Option<Draft> {
        self.standing().due.filter(|due| *due <= now).map(|_| Event::RecordStalled {}.into())
    }

    /// The entry for an action, unless it changes nothing. [`judge`](Self::judge) must be asked next.
    pub fn act(
        &self,
        id: &RecordId,
        caller: &Caller,
        action: &Action,
        limits: &Limits,
        validate: Validate,
    ) -> Result<Option<Draft>> {
        self.may(id, caller, action.verb())?;
        check_size(action)?;
        self.check_read(id, caller, action)?;
        let event = match action.clone() {
            Action::Accept { .. } => Event::RecordAccepted {},
            Action::Decline { reason } => Event::RecordDeclined { reason },
            Action::Activate { .. } => Event::RecordActivated {},
            Action::Keep { reason } => Event::RecordKept { reason },
            Action::Tie { run } if self.runs.contains(&run) => return Ok(None),
            Action::Tie { run } => Event::RecordTied { run },
            Action::Progress { note, data } => {
                check_words("/note", &note)?;
                data.iter().try_for_each(|data| data.check("/data"))?;
                Event::RecordProgressed { number: self.progress.back().map_or(1, |last| last.number + 1), note, data }
            }
            Action::Completion { evidence } => {
                self.check_evidence(&evidence.clone().unwrap_or_default(), validate)?;
                Event::RecordSubmitted { evidence }
            }
            Action::Verdict { decision, completion, reason } => {
                let latest = self.completion.as_ref().map(|it| it.seq).unwrap_or_default();
                if completion != latest {
                    return Err(Error::Conflict(format!(
                        "the completion to judge is {latest}, not {completion}; read it first"
                    )));
                }
                let event = Event::RecordJudged { decision, reason, checks: Vec::new(), automatic: false };
                return Ok(Some(Draft { epoch: None, settles: Some(latest), event }));
            }
            Action::Amend { criteria } => {
                check_criteria(&criteria, self.rules()).map(|()| Event::RecordAmended { criteria })?
            }
            Action::Reassign { performer, reason, .. } => {
                check_name("/performer", Some(&performer), limits)?;
                Event::RecordReassigned { performer, reason }
            }
            Action::Cancel { reason } => {
                check_words("/reason", &reason)?;
                match self.is_overseen_by(caller) {
                    true => Event::RecordCancelled { reason },
                    false => Event::RecordCancelRequested { reason },
                }
            }
        };
        Ok(Some(event.into()))
    }

    fn check_evidence(&self, evidence: &Data, validate: Validate) -> Result<()> {
        evidence.check("/evidence")?;
        let Some(schema) = self.terms.as_ref().and_then(|it| it.contract.evidence_schema.as_ref()) else {
            return Ok(());
        };
        let problem = validate(&schema.value()?, &evidence.value()?, None)?;
        problem.map_or(Ok(()), |(path, why)| Err(Error::field(&format!("/evidence{path}"), why)))
    }

    /// Whether a completion waits for [`judge`](Self::judge).
    pub fn awaits_rules(&self) -> bool {
        self.status == super::RecordStatus::Submitted && self.gate() == Gate::Auto
    }

    /// Whether a rule is about the effects of tied runs.
    pub fn reads_effects(&self) -> bool {
        self.rules().iter().any(|rule| rule.effect.is_some())
    }

    /// The verdict of an `auto` gate, if a completion waits for one. No rule about effects holds while no run is tied,
    /// or while one is `unfinished` and so may yet have more.
    pub fn judge(&self, results: &Results, unfinished: Option<&RunId>) -> Result<Option<Draft>> {
        let Some(completion) = self.completion.as_ref().filter(|_| self.awaits_rules()) else { return Ok(None) };
        let reason = match unfinished {
            _ if !self.reads_effects() => None,
            Some(run) => Some(format!("the tied run {run} has not ended, or has an effect in doubt")),
            None => self.runs.is_empty().then(|| "no run is tied to it".to_owned()),
        };
        let evidence = completion.evidence.clone().unwrap_or_default();
        let checks = self.rules().iter().map(|rule| rule.judge(&self.criteria, &evidence, results));
        let mut checks = checks.collect::<Result<Vec<_>>>()?;
        checks.iter_mut().filter(|it| it.rule.effect.is_some()).for_each(|it| it.passed &= reason.is_none());
        let event = Event::RecordJudged { decision: decision_on(&checks), reason, checks, automatic: true };
        Ok(Some(Draft { epoch: None, settles: Some(completion.seq), event }))
    }

    /// Whether `event`, if it is a verdict, is one that the record's gate can have given.
    pub(crate) fn warrants(&self, event: &Event) -> bool {
        let Event::RecordJudged { decision, reason, checks, automatic } = event else { return true };
        if !(*automatic && self.awaits_rules()) {
            return *automatic == self.awaits_rules();
        }
        let evidence = self.completion.as_ref().and_then(|it| it.evidence.clone()).unwrap_or_default();
        let runs_are_done = reason.is_none() && !self.runs.is_empty();
        let follows = |(rule, check): (&Rule, _)| rule.gives(check, &self.criteria, &evidence, runs_are_done);
        checks.len() == self.rules().len()
            && self.rules().iter().zip(checks).all(follows)
            && *decision == decision_on(checks)
    }

    /// Each rule of the gate, in words.
    pub fn demands(&self) -> Vec<String> {
        self.rules().iter().filter_map(|rule| Some(rule.describe(&rule.expected(&self.criteria).ok()?))).collect()
    }
}
