//! What comes to light after an effect was settled, or after its process had lost the run.
//!
//! A process can freeze in the middle of an effect, lose its lease, and then wake and finish the attempt. It may not
//! decide anything for the run, but it alone knows that the effect happened, perhaps for the second time. And a person
//! can settle a doubt with a result that the agent turns out to be unable to use.

use super::waiting::check;
use super::{CallKind, CallRecord, Phase, Run, Stage, Validate, Witness, effect};
use crate::{Agreement, Draft, Entry, Event, Limits, Outcome, Result, Seq, Value, Wait, WaitKind};

impl Run {
    /// The kinds of entry that [`late_outcome`](Self::late_outcome) needs to see.
    pub const EFFECT_KINDS: &[&str] = &[
        "effect.begun",
        "effect.retried",
        "effect.cleared",
        "effect.completed",
        "effect.corrected",
        "effect.failed",
        "effect.discrepancy",
    ];

    /// The entries for the news that an attempt returned `result` after its lease had ended. `attempt` began it, and
    /// `history` is the entries about its effect. There are none if the journal already says as much.
    pub fn late_outcome(&self, attempt: &Entry, result: &Value, history: &[Entry]) -> Result<Vec<Draft>> {
        let call = attempt.settles.unwrap_or(attempt.seq);
        let (mut believed, mut recorded, mut was_retried) = ("it may or may not have happened", None, false);
        let is_keyed = history
            .iter()
            .any(|entry| matches!(entry.event, Event::EffectBegun { terms, .. } if terms.keyed_ms.is_some()));
        for entry in history.iter().filter(|entry| entry.seq > attempt.seq) {
            believed = match &entry.event {
                Event::EffectDiscrepancy { since, .. } if *since == attempt.time => return Ok(Vec::new()),
                // This is a report that was recorded in time, and whose reply was lost.
                _ if entry.epoch == attempt.epoch && matches!(entry.event, Event::EffectCompleted { .. }) => {
                    return Ok(Vec::new());
                }
                Event::EffectRetried {} => {
                    was_retried = true;
                    "it is being attempted again"
                }
                Event::EffectCleared { .. } | Event::EffectFailed { .. } => "it did not happen",
                Event::EffectCompleted { outcome, witness } => {
                    recorded = if let Outcome::Result(recorded) = outcome { Some(recorded) } else { None };
                    if *witness == Witness::Function {
                        "a later attempt made it"
                    } else {
                        "it was found to have happened"
                    }
                }
                Event::EffectCorrected { result } => {
                    recorded = Some(result);
                    believed
                }
                _ => believed,
            };
        }
        let agrees = recorded.map(|it| it.compare(result)).transpose()?.map(|it| it != Agreement::Different);
        let unsettled = self.unsettled_effects().find(|(record, _)| record.seq == call).map(|(_, it)| &it.stage);
        // A target that honours the key acts once for all attempts, and gives a later one this same result.
        let is_known = match agrees {
            Some(agrees) => agrees && (is_keyed || !was_retried),
            None => is_keyed && matches!(unsettled, Some(Stage::InDoubt { .. } | Stage::InFlight { .. })),
        };
        if is_known {
            return Ok(Vec::new());
        }
        let account = |words: &str, result: Option<&Value>| {
            let result = result.map(|it| format!(r#","result":{}"#, it.text())).unwrap_or_default();
            Value::parse(format!(r#"{{"effect":"{words}"{result}}}"#), &Limits::CEILING)
        };
        let discrepancy = Event::EffectDiscrepancy {
            effect: call,
            believed: account(believed, recorded)?,
            observed: account("a process that had lost the run made it", Some(result))?,
            since: attempt.time,
        };
        // Between attempts, there is still time to prevent the next one.
        let is_between = matches!(unsettled, Some(Stage::InDoubt { .. } | Stage::Cleared { .. })) && !is_keyed;
        let reason =
            format!("its process woke after losing the run, with the result {}", crate::brief(&result.shown()?));
        let known = is_between.then(|| Draft { epoch: None, settles: Some(call), event: effect::happened(reason) });
        Ok([discrepancy.into()].into_iter().chain(known).collect())
    }

    /// The entries that replace the result which a person gave for an effect, if `wait` is that effect's doubt or the
    /// divergence that came of it. That is allowed only while the run is stuck, and has not acted on the old result.
    pub(super) fn correct(&self, wait: &str, result: &Value, validate: Validate) -> Result<Option<Vec<Draft>>> {
        let is_stuck = matches!(self.phase, Phase::Ended(Outcome::Error(_)))
            || self.parked_for().any(|wait| matches!(wait.kind, WaitKind::Diverged | WaitKind::Held));
        let named = Wait::seq_in(wait, WaitKind::Doubt).or(Wait::seq_in(wait, WaitKind::Diverged));
        let given_at = |record: &CallRecord| -> Option<Seq> {
            let is_named = record.key.kind == CallKind::Effect && record.entries.contains(&named?);
            record.ended.as_ref().filter(|ended| is_named && ended.by_hand).map(|ended| ended.seq)
        };
        let Some((record, given_at)) = self.calls().find_map(|record| Some((record, given_at(record)?))) else {
            return Ok(None);
        };
        if !is_stuck || self.cancelled.is_some() || self.calls().any(|other| other.last_effect() > Some(given_at)) {
            return Ok(None);
        }
        if let Some(schema) = record.effect().and_then(|effect| effect.returns.as_ref()) {
            check(validate, &format!("the result of {}", record.key.site.name), schema, result, None)?;
        }
        let event = Event::EffectCorrected { result: result.clone() };
        // What the agent did with the old result, it need not do again.
        let calls: Vec<_> = self.calls().map(|other| other.seq).filter(|seq| *seq > given_at).collect();
        let others =
            (!calls.is_empty()).then_some(Event::CallsExcused { calls }).into_iter().chain([Event::RunReleased {}]);
        Ok(Some(
            [Draft { epoch: None, settles: Some(record.seq), event }]
                .into_iter()
                .chain(others.map(Draft::from))
                .collect(),
        ))
    }
}
