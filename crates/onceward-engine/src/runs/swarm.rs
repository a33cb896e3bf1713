//! What runs do to each other: starting, awaiting, signalling and cancelling.

use onceward_core::account::Account;
use onceward_core::run::{LedgerEffect, Phase, Task};
use onceward_core::{
    Budget, Digest, Draft, Error, Event, Failure, JournalId, Outcome, Result, RunId, Seq, Value, Wait,
};
use onceward_protocol::Cancellation;

use super::change::Change;
use crate::Engine;
use crate::journal::Journal;
use crate::schema::validate;

impl Change<'_> {
    /// Starts the run, unless the same one has started.
    pub(crate) async fn start(&mut self, task: &Task) -> Result<()> {
        self.engine.limits.check_name("agent's name", &task.agent)?;
        match self.run.state.start(&self.id, task)? {
            Some(started) => self.begin(started, task).await,
            None => self.check_budget(task.budget).await,
        }
    }

    /// Refuses a budget that would be ignored, since the run has begun with another.
    async fn check_budget(&self, asked: Option<Budget>) -> Result<()> {
        let (Some(asked), id) = (asked, &self.id) else { return Ok(()) };
        let Some(owner) = self.run.state.budgets.last() else {
            return Err(Error::Conflict(format!("run {id} was started with no budget, and cannot be given one")));
        };
        match self.engine.reader_of(JournalId::budget(owner)).await?.entry(Seq(0)).await?.event {
            Event::BudgetSet { limit } if limit != asked => Err(Error::Conflict(format!(
                "run {id} was started with a budget of {limit}, not {asked}; top it up, or choose another id"
            ))),
            _ => Ok(()),
        }
    }

    async fn begin(&mut self, started: Draft, task: &Task) -> Result<()> {
        if let Some(limit) = task.budget {
            let mut account = Journal::<Account>::new(self.engine, JournalId::budget(&self.id))?;
            self.others.extend(account.write(self.engine, [Event::BudgetSet { limit }.into()])?);
        }
        self.push([started]).await
    }

    /// Does what the effect that has just begun, and that entry `call` opened, is for.
    pub(crate) async fn carry_out(&mut self, call: Seq, ledger_effect: &LedgerEffect) -> Result<()> {
        let outcome = match ledger_effect {
            LedgerEffect::Spawn(task) => self.spawn(call, task).await.map(Outcome::Result),
            LedgerEffect::Signal { run, name, value } => {
                self.send(run, name, value).await.map(|()| Outcome::Result(Value::default()))
            }
            LedgerEffect::Remember(write) => self.remember(write).await,
        };
        let outcome = outcome.or_else(|error| match error {
            Error::Invalid(_)
            | Error::InvalidField { .. }
            | Error::NotFound(_)
            | Error::Conflict(_)
            | Error::Busy(_) => Ok(Outcome::Error(Failure::new(Failure::INVALID, error.to_string()))),
            error => Err(error),
        })?;
        self.push([self.run.state.done(call, outcome)]).await
    }

    async fn spawn(&mut self, call: Seq, task: &Task) -> Result<Value> {
        let limits = self.engine.limits;
        limits.check_name("agent's name", &task.agent)?;
        let mut id = format!("{}.{call}", self.id);
        let child = loop {
            let child = RunId::new(&id, &limits)
                .map_err(|why| Error::Invalid(format!("its runs are nested too deeply: {why}")))?;
            if self.reach(&child).await?.run.state.phase == Phase::Absent {
                break child;
            }
            // Somebody has started a run under this id by hand.
            id.push('+');
        };
        let (started, noted) = self.run.state.spawn(&self.id, &child, task)?;
        let (now, relative) = (self.now, self.reach(&child).await?);
        relative.now = now;
        relative.begin(started, task).await?;
        self.push([noted]).await?;
        Value::from_plain(id.into(), &limits)
    }

    async fn send(&mut self, to: &RunId, name: &str, value: &Value) -> Result<()> {
        self.engine.limits.check_name("signal's name", name)?;
        self.engine.inspection_limits().check_parts("the signal", value)?;
        let cursor = self.engine.stream_cursor(to).await?;
        self.reach(to).await?;
        self.run.state.check_related(to, &self.relatives.get(to).unwrap_or(self).run.state)?;
        let target = self.reach(to).await?;
        target.follow_up().await?;
        target.push([target.run.state.signal(to, name, value, cursor, validate)?]).await?;
        target.follow_up().await.map(drop)
    }

    /// Ends the run's waits for `child` if that is over, and otherwise makes sure that its end will be heard of. With
    /// `again`, a child of its own that has failed is retried.
    pub(crate) async fn look_in_on(&mut self, child: &RunId, again: bool) -> Result<()> {
        let (id, is_self) = (self.id.clone(), *child == self.id);
        self.reach(child).await?;
        let refusal = match self.relatives.get(child).filter(|_| !is_self) {
            Some(relative) => self.run.state.check_related(child, &relative.run.state).err(),
            None => Some(Error::Invalid("a run cannot wait for itself".to_owned())),
        };
        let relative = self.reach(child).await?;
        let is_own = relative.run.state.ancestors.last() == Some(&id);
        if again && is_own && relative.run.state.is_over() {
            relative.push(relative.run.state.requeue(child).unwrap_or_default()).await?;
        }
        let refusal = refusal.map(|why| Outcome::Error(Failure::new(Failure::INVALID, why.to_string())));
        match refusal.or_else(|| relative.run.state.ending(child)) {
            Some(outcome) => self.push(self.run.state.hear(child, &outcome, false)).await,
            None if is_own => Ok(()),
            None => relative.push([Event::RunWatched { by: id }.into()]).await,
        }
    }

    /// After going back, the run may wait for children whose ends it has left behind, or that are not its own.
    pub(crate) async fn look_in_on_all(&mut self) -> Result<()> {
        for child in self.run.state.awaited().collect::<Vec<_>>() {
            self.look_in_on(&child.run, false).await?;
        }
        Ok(())
    }

    /// Tells the run's parent, and whoever else awaits it, that it is over.
    pub(crate) async fn announce_end(&mut self) -> Result<()> {
        let (id, parent) = (self.id.clone(), self.run.state.ancestors.last().cloned());
        let audience: Vec<_> = self.run.state.audience().cloned().collect();
        let Some(outcome) = audience.first().and_then(|_| self.run.state.ending(&id)) else { return Ok(()) };
        if let Some(parent) = parent.clone().filter(|parent| !self.relatives.contains_key(parent)) {
            self.relatives.insert(parent.clone(), Change::cached(self.engine, &parent).await?);
        }
        for listener in audience {
            let relative = self.reach(&listener).await?;
            relative.push(relative.run.state.hear(&id, &outcome, Some(listener) == parent)).await?;
        }
        Ok(())
    }

    /// The children that the run has started, oldest first, each with the entry that says so.
    pub(crate) async fn children(&self) -> Result<Vec<(Seq, RunId)>> {
        if self.run.state.erased.is_some() {
            return Ok(Vec::new());
        }
        let (mut reader, mut children) = (self.engine.reader(&self.id).await?, Vec::new());
        reader.only = Some(&["child.started"]);
        let own = reader.lineage.first()..self.run.stored();
        let note = |entry: onceward_core::Entry, _: &_| {
            if let Event::ChildStarted { run } = entry.event {
                children.push((entry.seq, run));
            }
            Ok(true)
        };
        reader.scan(own, note).await.map(|()| children)
    }

    /// Marks that the run's descendants are cancelled, for those that a cancellation which is cut short does not reach.
    pub(crate) async fn mark_cancelled(&mut self) -> Result<()> {
        let (key, run) = (self.engine.cancellation_key(&self.id), self.id.clone());
        match self.once(key).await?.state.holder {
            Some(_) => Ok(()),
            None => self.push_once(key, Event::OnceClaimed { run, effect: Seq(0) }).await,
        }
    }

    /// Cancels the run if one above it has been so marked. Returns whether it has.
    pub(crate) async fn follow_ancestors(&mut self) -> Result<bool> {
        for ancestor in
            self.run.state.ancestors.clone().into_iter().filter(|_| !self.run.state.is_over()).collect::<Vec<_>>()
        {
            if self.engine.store.head(&JournalId::once(self.engine.cancellation_key(&ancestor))).await?.is_some() {
                return self.cancel_with(&ancestor).await;
            }
        }
        Ok(false)
    }

    /// The effects of a run that is over: those in doubt, and those that are still executing.
    pub(crate) fn unsettled(&self, driven: bool) -> (Vec<Wait>, Vec<Wait>) {
        let in_doubt = self.run.state.waits(driven);
        let in_flight = self.run.state.waits(false).into_iter().filter(|wait| !in_doubt.contains(wait)).collect();
        (in_doubt, in_flight)
    }

    async fn cancel_with(&mut self, ancestor: &RunId) -> Result<bool> {
        if self.run.state.is_over() {
            return Ok(false);
        }
        let (reason, driven) = (format!("run {ancestor} was cancelled"), self.is_driven().await?);
        self.push(self.run.state.cancel(&self.id, Some(&reason), driven)?).await?;
        self.follow_up().await.map(|_| true)
    }
}

impl Engine {
    fn cancellation_key(&self, run: &RunId) -> Digest {
        self.key.hash_key("cancelled", &[run.as_str()])
    }

    /// Cancels `runs` and all below them, and adds them to `report`. Each is cancelled together with the reading of its
    /// children, so none that is being started meanwhile is missed.
    pub(crate) async fn cancel_descendants(
        &self,
        root: &RunId,
        mut runs: Vec<RunId>,
        report: &mut Cancellation,
    ) -> Result<()> {
        while let Some(run) = runs.pop() {
            let mut change = Change::unseen(self, &run).await?;
            let (was_unfinished, children) = (change.cancel_with(root).await?, change.children().await?);
            let (in_doubt, in_flight) = change.unsettled(change.is_driven().await?);
            match change.commit_aside().await? {
                true => {
                    report.in_doubt.extend(in_doubt.into_iter().map(|wait| wait.of_descendant(&run)));
                    report.in_flight.extend(in_flight.into_iter().map(|wait| wait.of_descendant(&run)));
                    runs.extend(children.into_iter().map(|(_, child)| child));
                    report.descendants += u64::from(was_unfinished);
                }
                false => runs.push(run),
            }
        }
        Ok(())
    }
}
