//! The operations that go back in a run: edits and forks.

use std::collections::BTreeMap;

use onceward_core::once::Once;
use onceward_core::run::{Aftermath, Amendment, Leftover, Rewind, Run, Target, Witness};
use onceward_core::{Draft, Entry, Error, Event, JournalId, Json, Outcome, Result, RunId, Seq, Value};
use onceward_protocol::{Amendable, Edit, EffectView, Fields, Fork, Original, Rewound};

use super::change::Change;
use super::notes::NotedState;
use crate::Engine;
use crate::journal::Journal;
use crate::schema::validate;

/// What an amendment comes to.
enum Amended {
    /// This entry, about one of the run's calls.
    Call(Box<Draft>),
    /// This state, in place of the one that a framework had noted.
    NotedState(Value),
}

impl Engine {
    pub(crate) async fn edit(&self, Edit { run, at, amendment }: Edit) -> Result<Rewound> {
        if matches!(amendment, Amendment::Answer(_)) {
            return Err(Error::Invalid("an answer can be changed only in a fork".to_owned()));
        }
        loop {
            let mut change = self.existing(&run).await?;
            let driven = change.is_driven().await?;
            change.push(change.run.state.before_edit(&run, driven)?).await?;
            let (at, then, amended) = Box::pin(self.amend(&change, at, &amendment)).await?;
            let (since, left_behind) = self.aftermath(&change, Aftermath::since(&then.state), at.next()).await?;
            let rewound = Fields::<Rewound> { at, left_behind: self.effect_views(&left_behind).await? }.build();
            let (now, rewind) = (&change.run.state, Rewind::to(at, then.spans()?, left_behind));
            let drafts = match amended {
                Amended::Call(amended) => {
                    now.edit(&then.state, *amended, rewind, since).into_iter().chain(now.note_rewinding(at)?).collect()
                }
                Amended::NotedState(state) => now.edit_noted_state(&then.state, state, rewind, since)?,
            };
            change.supersede_undone(&then.state, at).await?;
            change.run.go_back_to(then);
            change.push(drafts).await?;
            change.look_in_on_all().await?;
            change.follow_up().await?;
            if change.commit(&rewound).await? {
                return Ok(rewound);
            }
        }
    }

    pub(crate) async fn fork(&self, request: Fork) -> Result<Rewound> {
        loop {
            if let Some(rewound) = self.try_fork(request.clone()).await? {
                return Ok(rewound);
            }
        }
    }

    /// Returns nothing if it must be decided again.
    async fn try_fork(&self, Fork { run, new, at, amendment, effects, dry_run }: Fork) -> Result<Option<Rewound>> {
        let parent = self.existing(&run).await?;
        parent.run.state.check_settled(&run)?;
        let at = match at {
            Some(moment) => Some(self.resolve(&parent, moment).await?),
            None => None,
        };
        let (then, amended) = match &amendment {
            Some(amendment) => {
                let (_, then, amended) = Box::pin(self.amend(&parent, at, amendment)).await?;
                (then, Some(amended))
            }
            None => {
                let mut last = at.unwrap_or(Seq(parent.run.stored().0 - 1));
                while last.next() < parent.run.stored()
                    && self.entry(&run, last.next()).await?.event.completes_previous()
                {
                    last = last.next();
                }
                (Journal::<Run>::load_at(self, &run, last).await?, None)
            }
        };
        let at = Seq(then.tip.next.0 - 1);
        let (_, left_behind) = self.aftermath(&parent, Aftermath::since(&then.state), at.next()).await?;
        let (amended, notes) = match amended {
            Some(Amended::Call(amended)) => (Some(*amended), None),
            Some(Amended::NotedState(state)) => (None, Some(Run::replace_noted_state(state, at)?)),
            None => (None, None),
        };
        let mut forked = Rewind::to(at, then.spans()?, left_behind).fork(&run, &then.state, amended, effects);
        forked.extend(notes.into_iter().flatten());
        let left_behind = self.effect_views(forked[0].event.rewind().map_or(&[], |rewind| &rewind.left_behind)).await?;

        let mut change = Change::of_new(self, &new, then.into_fork(new.journal())?);
        change.push(forked).await?;
        change.look_in_on_all().await?;
        let rewound = Fields::<Rewound> { at, left_behind }.build();
        if self.store.head(&new.journal()).await?.is_some() {
            return Err(Error::Conflict(format!("there is already a run {new}; choose another id for the fork")));
        }
        Ok((dry_run || change.commit(&rewound).await?).then_some(rewound))
    }

    pub(crate) async fn amendable(&self, Amendable { run, at }: Amendable) -> Result<Original> {
        let change = self.existing(&run).await?;
        let patch = Amendment::Patch(Json::Null);
        if let Some(NotedState { at, value, .. }) = Box::pin(self.locate_noted_state(&change, at, &patch)).await? {
            return Ok(Original { at, value });
        }
        let (target, then) = self.locate(&change, at, &patch).await?;
        Ok(Original { at: target.at, value: then.state.amendable(target.call).cloned().unwrap_or_default() })
    }

    /// The entry that an amendment at `at` goes back to, the run as it stood there, and the change.
    async fn amend(
        &self,
        run: &Change<'_>,
        at: Option<Seq>,
        amendment: &Amendment,
    ) -> Result<(Seq, Journal<Run>, Amended)> {
        if let Some(NotedState { at, then, value }) = self.locate_noted_state(run, at, amendment).await? {
            return Ok((at, then, Amended::NotedState(self.amend_noted_state(&value, amendment)?)));
        }
        let (Target { call, at }, then) = self.locate(run, at, amendment).await?;
        if let Some(old) = then.state.amendable(call) {
            self.inspection_limits().check_parts("the value that is to be changed", old)?;
        }
        let amended = then.state.amend(call, amendment, &self.limits, validate)?;
        Ok((at, then, Amended::Call(Box::new(amended))))
    }

    /// Finds what an amendment at `at` is about, and loads the run as it stood there.
    async fn locate(&self, run: &Change<'_>, at: Option<Seq>, amendment: &Amendment) -> Result<(Target, Journal<Run>)> {
        let target = match at {
            None => run.run.state.target(None, amendment)?,
            Some(at) => {
                let then = Journal::<Run>::load_at(self, &run.id, at).await?;
                let target = then.state.target(Some(&self.entry(&run.id, at).await?), amendment)?;
                if target.at == at {
                    return Ok((target, then));
                }
                target
            }
        };
        Ok((target, Journal::load_at(self, &run.id, target.at).await?))
    }

    /// Reads on from `from`. Also returns the effects found that have not been undone.
    pub(crate) async fn aftermath(
        &self,
        run: &Change<'_>,
        mut since: Aftermath,
        from: Seq,
    ) -> Result<(Aftermath, Vec<Leftover>)> {
        let mut reader = self.reader(&run.id).await?;
        reader.only = Some(Aftermath::KINDS);
        let see = |entry, checked: &onceward_ledger::Checked| {
            since.see(checked.header.journal.run().as_ref().unwrap_or(&run.id), &entry);
            Ok(true)
        };
        reader.scan(from..run.run.stored(), see).await?;
        let mut standing = Vec::new();
        for effect in since.effects() {
            if !self.is_undone(&effect).await? {
                standing.push(effect);
            }
        }
        Ok((since, standing))
    }

    async fn is_undone(&self, effect: &Leftover) -> Result<bool> {
        if !effect.undoable {
            return Ok(false);
        }
        let undo = JournalId::once(self.undo_key(&effect.completed));
        Ok(Journal::<Once>::load(self, undo).await?.state.holder.is_some_and(|undo| undo.completed.is_some()))
    }

    pub(crate) async fn effect_views(&self, effects: &[Leftover]) -> Result<Vec<EffectView>> {
        let mut wanted = BTreeMap::<&RunId, BTreeMap<Seq, Option<Event>>>::new();
        for effect in effects {
            wanted
                .entry(&effect.completed.run)
                .or_default()
                .extend([(effect.begun, None), (effect.completed.seq, None)]);
        }
        for (run, events) in &mut wanted {
            let Some((first, last)) = events.keys().next().copied().zip(events.keys().next_back().copied()) else {
                continue;
            };
            let mut reader = self.reader(run).await?;
            reader.only = Some(&["effect.begun", "effect.completed"]);
            let keep = |entry: Entry, _: &_| {
                events.entry(entry.seq).and_modify(|event| *event = Some(entry.event));
                Ok(true)
            };
            reader.scan(first..last.next(), keep).await?;
        }
        let view = |Leftover { completed, begun, name, qualified, undoable, undo, .. }: &Leftover| {
            let event = |seq| wanted.get(&completed.run)?.get(seq)?.as_ref();
            let (Some(call), Some(Event::EffectCompleted { outcome, witness })) =
                (event(begun).and_then(Event::call), event(&completed.seq))
            else {
                return Err(not_an_outcome(&completed.run, completed.seq));
            };
            let (args, outcome) = (call.args.clone(), outcome.clone());
            let view = Fields::<EffectView> {
                completed: completed.clone(),
                name: name.clone(),
                qualified: qualified.clone(),
                args,
                outcome,
                undoable: *undoable,
                undo: *undo,
            }
            .build();
            Ok((view, *witness))
        };
        let mut views = Vec::with_capacity(effects.len());
        for effect in effects {
            let (mut view, witness) = view(effect)?;
            if witness == Witness::Person {
                view.outcome = self.outcome_in(&view.completed.run, view.completed.seq).await?.0;
            }
            views.push(view);
        }
        Ok(views)
    }

    /// The outcome of an effect, as last corrected, and whether a person gave it.
    pub(crate) async fn outcome_in(&self, run: &RunId, seq: Seq) -> Result<(Outcome, bool)> {
        let completed = self.entry(run, seq).await?;
        let Event::EffectCompleted { mut outcome, witness } = completed.event else {
            return Err(not_an_outcome(run, seq));
        };
        if witness == Witness::Person {
            let (mut reader, end) = (self.reader(run).await?, self.head_of(&run.journal()).await?.len);
            reader.only = Some(&["effect.corrected"]);
            let correct = |entry: Entry, _: &_| {
                if let (Event::EffectCorrected { result }, true) = (entry.event, entry.settles == completed.settles) {
                    outcome = Outcome::Result(result);
                }
                Ok(true)
            };
            reader.scan(seq..end, correct).await?;
        }
        Ok((outcome, witness == Witness::Person))
    }
}

fn not_an_outcome(run: &RunId, seq: Seq) -> Error {
    Error::tampered(&run.journal(), seq, "another entry takes it for an effect's outcome")
}
