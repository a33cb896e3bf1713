//! What people do to runs, at any moment.

use onceward_core::run::{Aftermath, Amendment, CallKind, Finding, ForkEffects, Phase, Rewind, Validate, late_answer};
use onceward_core::{Draft, Event, Limits, Seq, Value, Wait, WaitKind};

use crate::ledger::{validate, value};
use crate::scenario::{Flaw, Scenario, spend};
use crate::system::System;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Intervention {
    /// Answers the question that this entry asked.
    Answer(Seq, Given),
    /// Looks at the target for the attempt that this entry began.
    Look(Seq),
    /// Says what they saw, which may no longer be so.
    Settle,
    /// Sends the next signal. They are numbered from 1.
    Signal,
    Pause,
    Resume,
    KeepRecorded,
    Cancel,
    Edit(Seq, Given),
    Fork {
        at: Seq,
        given: Option<Given>,
        live: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Given {
    Yes,
    No,
    Number,
    Text,
}

impl Given {
    fn value(self) -> Value {
        match self {
            Self::Yes => value(true),
            Self::No => value(false),
            Self::Number => value(7),
            Self::Text => value("other"),
        }
    }
}

/// What a person saw at the target, about which run and wait.
pub(crate) type Sighting = (usize, String, Option<String>);

pub(crate) fn interventions(system: &System, run: usize) -> Vec<Intervention> {
    let mut interventions = vec![
        Intervention::Settle,
        Intervention::Signal,
        Intervention::Pause,
        Intervention::Resume,
        Intervention::KeepRecorded,
        Intervention::Cancel,
    ];
    for entry in system.ledger.journals[run].timeline() {
        let (at, left) = (entry.seq, system.left);
        let changes: &[_] = match entry.event {
            Event::QuestionAsked { .. } => {
                interventions.extend([Given::Yes, Given::No, Given::Text].map(|given| Intervention::Answer(at, given)));
                &[Given::No, Given::Text]
            }
            Event::EffectBegun { .. } | Event::EffectRetried {} => {
                interventions.push(Intervention::Look(at));
                &[]
            }
            Event::StepCompleted { .. } => &[Given::Text],
            Event::LoopStarted { .. } | Event::LoopCheckpoint { .. } => &[Given::Number, Given::Text],
            _ => &[],
        };
        interventions.extend(changes.iter().filter(|_| left.edits > 0).map(|given| Intervention::Edit(at, *given)));
        for given in changes.iter().copied().map(Some).chain([None]).filter(|_| left.forks > 0 && run == 0) {
            interventions.extend([false, true].map(|live| Intervention::Fork { at, given, live }));
        }
    }
    interventions.retain(|intervention| match intervention {
        Intervention::Settle => system.sighting.as_ref().is_some_and(|it| it.0 == run),
        Intervention::Pause | Intervention::KeepRecorded | Intervention::Cancel => system.left.orders > 0,
        Intervention::Signal => system.left.signals > 0,
        Intervention::Resume => system.ledger.journals[run].run().paused.is_some(),
        _ => true,
    });
    interventions
}

impl System {
    /// Does `intervention`, unless it is refused or there is no allowance for it.
    pub(crate) fn act(
        &mut self,
        scenario: &Scenario,
        run: usize,
        intervention: Intervention,
        driven: bool,
    ) -> Option<()> {
        self.ledger.follow_up(run);
        let journal = self.ledger.journals[run].clone();
        let (state, id) = (journal.run(), &journal.id);
        if matches!(intervention, Intervention::Pause | Intervention::KeepRecorded | Intervention::Cancel) {
            spend(&mut self.left.orders)?;
        }
        let drafts = match intervention {
            Intervention::Answer(asked, given) => return self.answer(scenario, run, asked, given),
            Intervention::Edit(at, given) => {
                self.ledger.append(run, state.before_edit(id, driven).ok()?);
                return self.rewind(scenario, run, at, Some(given), None);
            }
            Intervention::Fork { at, given, live } => return self.rewind(scenario, run, at, given, Some(live)),
            Intervention::Look(attempt) => {
                let doubt = |it: &Wait| it.kind == WaitKind::Doubt && it.seq == attempt && self.sighting.is_none();
                let wait = state.waits(driven).into_iter().find(doubt)?;
                // A person is as careful as a lookup: they say no only once nothing can still arrive.
                let found = self.target.look_up(wait.detail["key"].as_str()?);
                (found.is_some() || !self.may_yet_arrive(run)).then_some(())?;
                self.sighting = Some((run, wait.id, found));
                // One who is called to a parked run settles it at once. One who meddles may be overtaken.
                return match state.phase {
                    Phase::Parked(_) => self.act(scenario, run, Intervention::Settle, driven),
                    _ => spend(&mut self.left.meddlers),
                };
            }
            Intervention::Settle => {
                let (_, wait, found) = self.sighting.take()?;
                let finding = found.map_or(Finding::NotHappened, |result| Finding::Happened(value(result)));
                state.settle(id, &wait, &finding, driven, crate::ledger::validate).unwrap_or_default()
            }
            Intervention::Signal => {
                spend(&mut self.left.signals)?;
                let number = value(scenario.allowance.signals - self.left.signals);
                vec![state.signal(id, "go", &number, 0, validate).ok()?]
            }
            Intervention::Pause => vec![state.pause(id, None).ok()??],
            Intervention::Resume => Some(state.resume(id, false).ok()?).filter(|it| !it.is_empty())?,
            Intervention::KeepRecorded => state.resume(id, true).ok()?,
            Intervention::Cancel => state.cancel(id, None, driven).ok()?,
        };
        self.ledger.append(run, drafts);
        Some(())
    }

    fn answer(&mut self, scenario: &Scenario, run: usize, asked: Seq, given: Given) -> Option<()> {
        let journal = self.ledger.journals[run].clone();
        let (wait, answer) = (format!("question-{asked}"), given.value());
        journal.run().check_unfinished(&journal.id).ok()?;
        let answered = journal
            .run()
            .answer(
                &wait,
                onceward_core::run::Answering {
                    answer: &answer,
                    caller: &onceward_core::access::Caller::local("person"),
                    by: None,
                    reason: None,
                },
                validator(scenario),
            )
            .ok()?;
        if answered.is_none() || given != Given::Yes {
            spend(&mut self.left.rivals)?;
        }
        let about = |event| Draft { epoch: None, settles: Some(asked), event };
        match answered {
            Some(answered) => self.ledger.append(run, [answered]),
            None if scenario.has(Flaw::LetsTheLastAnswerWin)
                && journal.run().call(asked)?.key.kind == CallKind::Question =>
            {
                let again = Event::QuestionAnswered { answer: answer.clone(), by: None, reason: None };
                self.ledger.append(run, [Event::WaitReopened { reason: None }, again].map(about));
            }
            None => {
                let last = journal.timeline().find(|it| it.settles == Some(asked) && it.event.call().is_none())?;
                late_answer(&journal.id, &wait, &answer, last).ok()?;
            }
        }
        self.witness.accepted(&journal, asked, &answer, "G4");
        Some(())
    }

    /// Forks the run if it is said whether effects are to be `live`, and otherwise edits it.
    fn rewind(
        &mut self,
        scenario: &Scenario,
        run: usize,
        mut at: Seq,
        given: Option<Given>,
        live: Option<bool>,
    ) -> Option<()> {
        let journal = self.ledger.journals[run].clone();
        let ((entry, state), id) = (journal.at(at), &journal.id);
        let (mut amended, mut promise) = (None, None);
        if let Some(given) = given.map(Given::value) {
            let amendment = match entry.event {
                Event::QuestionAsked { .. } => Amendment::Answer(live.and(Some(given.clone()))?),
                Event::StepCompleted { .. } => Amendment::Result(given.clone()),
                _ => Amendment::State(given.clone()),
            };
            let target = state.target(Some(entry), &amendment).ok()?;
            let then = &journal.at(target.at).1;
            amended = Some(then.amend(target.call, &amendment, &Limits::default(), validator(scenario)).ok()?);
            (at, promise) = (target.at, Some((target.call, given)));
            if scenario.has(Flaw::ForksAfterTheOldAnswer) {
                (at, amended) = (journal.entries().find(|it| it.settles == Some(target.call))?.seq, None);
            }
        } else if at.next() < journal.len() && journal.at(at.next()).0.event.completes_previous() {
            return None;
        }

        let then = &journal.at(at).1;
        let mut since = Aftermath::since(then);
        journal.entries().skip(at.0 as usize + 1).for_each(|entry| since.see(id, entry));
        let left_behind = if scenario.has(Flaw::ForgetsEffectsLeftBehind) { Vec::new() } else { since.effects() };
        let rewind = Rewind::to(at, Vec::new(), left_behind);
        let (to, drafts) = match live {
            Some(live) => {
                spend(&mut self.left.forks)?;
                journal.run().check_settled(id).ok()?;
                (self.ledger.add(at.next()), rewind.fork(id, then, amended, ForkEffects { live, undo: false }))
            }
            None => {
                spend(&mut self.left.edits)?;

                (run, journal.run().edit(then, amended?, rewind, since))
            }
        };
        self.ledger.append(to, drafts);
        self.target.rewind(run, to);
        if let Some((call, given)) = promise {
            self.witness.accepted(&self.ledger.journals[to], call, &given, "G5");
        }
        Some(())
    }
}

fn validator(scenario: &Scenario) -> Validate {
    if scenario.has(Flaw::SkipsValidation) { |_, _, _| Ok(None) } else { validate }
}
