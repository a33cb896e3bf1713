//! What an attempt must pass before it begins, and settle when it ends: budgets and breakers.

use std::collections::BTreeSet;
use std::collections::btree_map::Entry;

use onceward_core::account::Account;
use onceward_core::breaker::{Breaker, Circuit, Passage};
use onceward_core::run::{Attempt, Bill, Fact, Report, Run, ceiling};
use onceward_core::{Cost, Draft, Error, Event, JournalId, Result, RunId, Seq, Wait};
use onceward_protocol::{Balance, Fields, Receipt, TopUp};

use super::change::Change;
use crate::Engine;
use crate::journal::Journal;

impl Change<'_> {
    pub(super) async fn load_accounts(&mut self) -> Result<()> {
        while let Some(owner) = self.run.state.budgets.get(self.accounts.len()) {
            self.accounts.push(self.engine.accounts.fetch(self.engine, JournalId::budget(owner)).await?);
        }
        Ok(())
    }

    async fn circuit(&mut self, breaker: &Breaker) -> Result<&mut Journal<Circuit>> {
        let key = self.engine.key.hash_key("breaker", &[&self.run.state.owner, &breaker.name]);
        Ok(match self.circuits.entry(key) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(unloaded) => unloaded.insert(Journal::load(self.engine, JournalId::breaker(key)).await?),
        })
    }

    /// Lets an attempt begin, and returns its reservation if it needs one; or else returns why it must wait.
    pub(crate) async fn admit(&mut self, report: &Report) -> Result<Result<Option<Seq>, Receipt>> {
        let (engine, now, details) = (self.engine, self.now, report.details.as_deref());
        self.load_accounts().await?;
        if let Some(refusal) = self.unless_priced(report) {
            return Ok(Err(refusal));
        }
        let (name, declared) = (report.call.key.site.name.as_str(), details.and_then(|it| it.cost));
        let (accounts, executes) = (self.accounts.iter().map(|(it, _)| &it.state), report.ledger_effect().is_none());
        let bound = declared.filter(|_| details.is_some_and(|it| !it.is_a_guess));
        // Onceward's own steps and effects have no details, and cost nothing.
        let paced = executes && details.is_some() && accounts.clone().any(|it| it.paces(name, bound));
        let cost = ceiling(declared, accounts).or(paced.then(Cost::default)).filter(|_| executes);
        if let Some(blocked) = self.shortage(cost.unwrap_or_default()).await? {
            return Ok(Err(blocked));
        }
        if let Some(cost) = cost
            && self.must_wait_its_turn(cost, paced.then_some(name)).await?
        {
            return Ok(Err(Receipt::Blocked(None)));
        }
        if let Some(breaker) = details.and_then(|it| it.breaker.as_ref()) {
            let circuit = self.circuit(breaker).await?;
            match circuit.state.admit(breaker, now) {
                Passage::Closed => {}
                Passage::Probe(probed) => drop(circuit.push(engine, (*probed).into(), now)?),
                Passage::Open(wait) => return Ok(Err(Receipt::Blocked(Some(wait)))),
            }
        }
        let reserved = cost.map(|cost| self.run.state.reserve(name, cost, paced));
        reserved.map(|draft| self.meter(draft, Cost::default(), false)).transpose().map(Ok)
    }

    /// Refuses a request to a model whose dollars a budget would have to count, and could not.
    fn unless_priced(&self, report: &Report) -> Option<Receipt> {
        let why = report.details.as_ref()?.unpriced.as_ref()?;
        let mut accounts = self.accounts.iter().zip(&self.run.state.budgets);
        let wait = accounts
            .find_map(|((account, _), owner)| account.state.needs_price(owner, &report.call.key.site.name, why));
        wait.map(|wait| Receipt::Blocked(Some(wait)))
    }

    /// Adds to what an attempt has reserved.
    ///
    /// It is told to wait in place only for other runs that are not stalled themselves, as two runs that each hold a
    /// reservation would otherwise wait for each other for ever. Its own run's attempts are for its driver to judge.
    pub(crate) async fn reserve_more(&mut self, report: &Report, more: Cost) -> Result<Receipt> {
        self.load_accounts().await?;
        if let Some(refusal) = self.unless_priced(report) {
            return Ok(refusal);
        }
        let mut is_delayed = false;
        for ((account, _), owner) in self.accounts.iter().zip(&self.run.state.budgets) {
            let account = &account.state;
            let Some(thing) = account.exceeded_by(more, |_| false) else { continue };
            let mut others = self.live_reservers(account).await?;
            others.retain(|run| **run != self.id && !account.is_stalled(run));
            if account.exceeded_by(more, |run| others.contains(run)).is_some() {
                return Ok(Receipt::Blocked(Some(account.wait(owner, thing, more))));
            }
            is_delayed = true;
        }
        if is_delayed {
            let is_stalled = report.details.as_ref().is_some_and(|it| it.is_stalled);
            for (account, _) in self.accounts.iter_mut().filter(|(it, _)| is_stalled && !it.state.is_stalled(&self.id))
            {
                account.push(self.engine, Event::BudgetAwaited { run: self.id.clone() }.into(), self.now)?;
            }
            return Ok(Receipt::Blocked(None));
        }
        let reserved = self.run.state.reserve(&report.call.key.site.name, more, false);
        let reservation = self.meter(reserved, Cost::default(), false)?;
        Ok(Receipt::Begun { record: None, reservation: Some(reservation) })
    }

    /// The runs with open reservations in `account` that a live process drives.
    async fn live_reservers<'a>(&self, account: &'a Account) -> Result<BTreeSet<&'a RunId>> {
        let mut live = BTreeSet::new();
        for run in account.reservers().collect::<BTreeSet<_>>() {
            if *run == self.id || self.engine.store.is_driven(run).await? {
                live.insert(run);
            }
        }
        Ok(live)
    }

    async fn must_wait_its_turn(&self, need: Cost, paced: Option<&str>) -> Result<bool> {
        for (account, _) in self.accounts.iter().filter(|(it, _)| it.state.delays(need, paced, |_| true)) {
            let live = self.live_reservers(&account.state).await?;
            if account.state.delays(need, paced, |run| live.contains(run)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A budget that would have room if the attempts now executing cost nothing is worth waiting for in place.
    async fn shortage(&self, need: Cost) -> Result<Option<Receipt>> {
        let mut blocked = None;
        for ((account, _), owner) in self.accounts.iter().zip(&self.run.state.budgets) {
            let account = &account.state;
            let Some(thing) = account.lacks(need, |_| false) else { continue };
            let may_fit = account.lacks(need, |_| true).is_none();
            let live = if may_fit { self.live_reservers(account).await? } else { BTreeSet::new() };
            if account.lacks(need, |run| live.contains(run)).is_some() {
                return Ok(Some(Receipt::Blocked(Some(account.wait(owner, thing, need)))));
            }
            blocked = Some(Receipt::Blocked(None));
        }
        Ok(blocked)
    }

    /// Charges an attempt that has ended.
    pub(crate) async fn charge(&mut self, name: &str, bill: &Bill, fact: &Fact) -> Result<()> {
        self.load_accounts().await?;
        for addition in &bill.additions {
            let released = self.run.state.release(name, *addition);
            released.map(|(draft, reserved)| self.meter(draft, reserved, false)).transpose()?;
        }
        let has_returned = matches!(
            fact,
            Fact::Stepped { attempt: Attempt::Returned(_), .. } | Fact::Attempted { attempt: Attempt::Returned(_), .. }
        );
        let is_timed = self.accounts.iter().any(|(account, _)| account.state.limit.ms.is_some());
        let charged = self.run.state.charge(name, bill, is_timed);
        charged.map(|(draft, reserved)| self.meter(draft, reserved, has_returned)).transpose().map(drop)
    }

    /// Charges an attempt that has outlived its lease. Returns whether there was anything to charge.
    pub(crate) async fn charge_afterwards(&mut self, name: &str, bill: &Bill) -> Result<bool> {
        self.load_accounts().await?;
        let mut reserved = Cost::default();
        for seq in bill.reservation.iter().chain(&bill.additions).filter(|seq| **seq < self.run.stored()) {
            if let Event::CostReserved { cost, .. } = self.engine.entry(&self.id, *seq).await?.event {
                reserved = reserved + cost;
            }
        }
        let charged = self.run.state.charge_afterwards(name, bill, reserved);
        Ok(charged.map(|draft| self.meter(draft, Cost::default(), false)).transpose()?.is_some())
    }

    fn meter(&mut self, draft: Draft, reserved: Cost, has_returned: bool) -> Result<Seq> {
        let entry = self.run.push(self.engine, draft, self.now)?;
        for (account, _) in &mut self.accounts {
            let event = account.state.follow(&self.id, &entry, reserved, has_returned);
            event.map(|event| account.push(self.engine, event.into(), self.now)).transpose()?;
        }
        Ok(entry.seq)
    }

    /// Tells a breaker how an attempt ended.
    pub(crate) async fn inform(&mut self, breaker: &Breaker, attempt: &Attempt) -> Result<()> {
        let (engine, now) = (self.engine, self.now);
        let circuit = self.circuit(breaker).await?;
        let event = circuit.state.attempted(breaker, attempt.found_dependency_down(), now);
        event.map(|event| circuit.push(engine, event.into(), now)).transpose().map(drop)
    }

    /// Closes the reservations of a lease that has ended.
    pub(crate) async fn forfeit(&mut self) -> Result<()> {
        self.load_accounts().await?;
        for (account, _) in &mut self.accounts {
            let event = account.state.forfeit(&self.id);
            event.map(|event| account.push(self.engine, event.into(), self.now)).transpose()?;
        }
        Ok(())
    }

    /// Has the budgets that the run parks for wake it at their next top-up. Returns `false` if one has had that
    /// already.
    pub(crate) async fn await_top_up(&mut self, waits: &[Wait]) -> Result<bool> {
        let short: Vec<_> = Run::short_of(waits).collect();
        if !short.is_empty() {
            self.load_accounts().await?;
        }
        let wanted = |owner: &RunId| short.iter().filter(|it| it.run == *owner).map(|it| it.seq).min();
        let mut accounts: Vec<_> = (self.accounts.iter_mut().zip(&self.run.state.budgets))
            .filter_map(|((account, _), owner)| Some((account, wanted(owner)?)))
            .collect();
        if accounts.iter().any(|(account, seen)| account.state.limit_at != *seen) {
            return Ok(false);
        }
        for (account, _) in &mut accounts {
            account.push(self.engine, Event::BudgetAwaited { run: self.id.clone() }.into(), self.now)?;
        }
        Ok(true)
    }
}

impl Engine {
    pub(crate) async fn top_up(&self, TopUp { run, more }: TopUp) -> Result<Balance> {
        let owner = self.existing(&run).await?.run.state.budgets.pop();
        let owner = owner.ok_or_else(|| Error::Conflict(format!("run {run} has no budget")))?;
        loop {
            let mut change = Change::unseen(self, &owner).await?;
            let (mut account, guard) = self.accounts.fetch(self, JournalId::budget(&owner)).await?;
            let (raised, waiting) = account.state.top_up(more)?;
            account.push(self, raised.into(), change.now)?;
            for run in &waiting {
                let waiter = change.reach(run).await?;
                waiter.push(waiter.run.state.topped_up()).await?;
            }
            let view = Fields::<Balance> { run: owner.clone(), limit: account.state.limit, spent: account.state.spent }
                .build();
            change.accounts.push((account, guard));
            if change.commit(&view).await? {
                return Ok(view);
            }
        }
    }

    pub(crate) async fn budget_views(&self, run: &Run) -> Result<Vec<Balance>> {
        let mut views = Vec::new();
        for owner in &run.budgets {
            let view =
                |it: &Account| Fields::<Balance> { run: owner.clone(), limit: it.limit, spent: it.spent }.build();
            views.push(self.accounts.read(self, JournalId::budget(owner), view).await?);
        }
        Ok(views)
    }
}
