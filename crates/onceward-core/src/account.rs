//! A budget's journal: what a tree of runs may spend, and what it has.
//!
//! A call's ceiling is counted as spent before the call begins, in the same append as the run's own entry, and is
//! corrected afterwards. So a crash errs towards having spent more. Each entry carries the new total, which lets a load
//! skip all but the last.

use std::collections::BTreeMap;

use serde_json::json;

use crate::cost::THINGS;
use crate::pace::{Pace, Paces};
use crate::{Budget, Cost, Entry, Error, Event, Fold, Result, RunId, Seq, Wait, WaitKind};

/// The state of one budget.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Account {
    /// What may be spent, top-ups included.
    pub limit: Budget,
    /// What has been, open reservations included.
    pub spent: Cost,
    /// The entry that set the limit.
    pub limit_at: Seq,
    spent_at: Seq,
    /// The reservations that may yet be corrected, by their runs' entries.
    open: BTreeMap<(RunId, Seq), Reservation>,
    paces: Paces,
    /// The runs that have had to wait for more since the last top-up, which is to wake those that have parked.
    waiting: BTreeMap<RunId, Seq>,
}

#[derive(Clone, Debug, PartialEq)]
struct Reservation {
    /// Its entry in the budget's journal.
    seq: Seq,
    cost: Cost,
    /// The name of its call, if that may cost more.
    paced: Option<String>,
}

impl Account {
    /// The first thing of which there is not enough for a call that may cost `need`. The open reservations of the runs
    /// that `is_live` are taken to come to nothing.
    pub fn lacks(&self, need: Cost, is_live: impl Fn(&RunId) -> bool) -> Option<&'static str> {
        self.short_of(self.spent_without(is_live), need)
    }

    /// The same for `more`, which an attempt that has already begun asks for. Only what it asks for must fit.
    pub fn exceeded_by(&self, more: Cost, is_live: impl Fn(&RunId) -> bool) -> Option<&'static str> {
        let (limit, after, more) = (self.limit.parts(), (self.spent_without(is_live) + more).parts(), more.parts());
        (0..THINGS.len()).find(|at| more[*at] > 0 && limit[*at].is_some_and(|it| after[*at] > it)).map(|at| THINGS[at])
    }

    fn spent_without(&self, is_live: impl Fn(&RunId) -> bool) -> Cost {
        let live = self.open.iter().filter(|((run, _), _)| is_live(run));
        live.fold(self.spent, |spent, (_, it)| spent - Cost { calls: 0, ..it.cost })
    }

    /// Whether `run` will give nothing back for now: it has reserved nothing since it said that it waits for more.
    pub fn is_stalled(&self, run: &RunId) -> bool {
        let mut own = self.open.iter().filter(|((of, _), _)| of == run);
        own.all(|(_, reservation)| self.waiting.get(run).is_some_and(|since| *since > reservation.seq))
    }

    fn short_of(&self, spent: Cost, need: Cost) -> Option<&'static str> {
        let spent = spent.parts();
        let is_short = |at: &usize| {
            self.limit.parts()[*at].is_some_and(|limit| spent[*at] >= limit || need.parts()[*at] > limit - spent[*at])
        };
        (0..THINGS.len()).find(is_short).map(|at| THINGS[at])
    }

    /// The part of `cost` that this budget limits, and that is known only once an attempt has ended.
    fn variable_part(&self, cost: Cost) -> Cost {
        Cost { calls: 0, ..self.limit.with(cost).amounts() }
    }

    /// Whether a call is to be [paced](crate::pace). A `ceiling` of nothing says that the call is free. Any other must
    /// name each thing that this budget limits: one of only tokens says nothing about dollars.
    pub fn paces(&self, name: &str, ceiling: Option<Cost>) -> bool {
        let (limits, declared) = (Budget { calls: None, ..self.limit }.parts(), ceiling.unwrap_or_default().parts());
        let is_open = |(limit, declared): (&Option<_>, _)| limit.is_some() && declared == 0;
        ceiling != Some(Cost::default()) && limits.iter().zip(declared).any(is_open) && !self.paces.is_free(name)
    }

    /// Whether a call that reserves `need` must wait for paced calls to end. `paced` is its name, if it is paced itself.
    /// Only the calls of runs that `is_live` are waited for.
    pub fn delays(&self, need: Cost, paced: Option<&str>, is_live: impl Fn(&RunId) -> bool) -> bool {
        let live = self.open.iter().filter(|((run, _), _)| is_live(run));
        let executing: Vec<_> = live.filter_map(|(_, it)| Some((it.paced.as_deref()?, it.cost))).collect();
        let expected = executing
            .iter()
            .fold(self.spent, |spent, (name, reserved)| spent + (self.paces.expected(name) - *reserved));
        let has_room = |name| self.paces.has_room(name, executing.iter().map(|(name, _)| *name));
        !executing.is_empty() && (self.short_of(expected, need).is_some() || !paced.is_none_or(has_room))
    }

    /// What `entry` of `run` teaches about its call's cost. An attempt that failed and spent nothing teaches nothing.
    fn lesson(&self, run: &RunId, entry: &Entry, has_returned: bool) -> Option<Pace> {
        let Event::CostCharged { name, cost, reservation, .. } = &entry.event else { return None };
        let has_spent = Cost::new(cost.usd, cost.tokens) != Cost::default();
        let teaches = match reservation {
            Some(at) => self.open.get(&(run.clone(), *at))?.paced.is_some() && (has_returned || has_spent),
            None => self.variable_part(*cost) != Cost::default(),
        };
        teaches.then(|| self.paces.after(name, self.variable_part(*cost)))
    }

    /// The runs with open reservations. One may be named more than once.
    pub fn reservers(&self) -> impl Iterator<Item = &RunId> {
        self.open.keys().map(|(run, _)| run)
    }

    /// The wait of a call that may cost `need`, for which the budget of `owner` [`lacks`](Self::lacks) `thing`.
    pub fn wait(&self, owner: &RunId, thing: &str, need: Cost) -> Wait {
        let (limit, spent) = (self.limit, self.limit.with(self.spent));
        let mut reason = format!("the budget of run {owner} is short of {thing}: it has used {spent} of {limit}");
        if limit.with(need).amounts() != Cost::default() {
            reason += &format!(", and the next call may use {}", limit.with(need));
        }
        let detail = json!({"reason": reason, "budget": owner, "lacks": thing});
        Wait::new(WaitKind::Budget, owner.as_str(), self.limit_at, detail)
    }

    /// The wait of the call `name`, if this budget of `owner` limits dollars. `why` says that its model has no price.
    pub fn needs_price(&self, owner: &RunId, name: &str, why: &str) -> Option<Wait> {
        let reason = || format!("{name} asked no model, as the budget of run {owner} is in dollars and {why:.1000}");
        self.limit.usd.map(|_| Wait::new(WaitKind::Held, name, Seq(0), json!({"reason": reason()})))
    }

    /// What follows here from an entry of `run`. `reserved` is the reservation that it corrects, if it corrects one,
    /// and `has_returned` says whether that attempt gave a result.
    pub fn follow(&self, run: &RunId, entry: &Entry, reserved: Cost, has_returned: bool) -> Option<Event> {
        let (pace, run) = (self.lesson(run, entry, has_returned), run.clone());
        match entry.event {
            Event::CostReserved { ref name, cost, paced, .. } => {
                let paced = paced.then(|| name.clone());
                Some(Event::BudgetReserved { run, at: entry.seq, cost, spent: self.spent + cost, paced })
            }
            Event::CostCharged { cost, reservation, .. } => {
                Some(Event::BudgetCharged { run, spent: self.spent - reserved + cost, at: reservation, pace })
            }
            _ => None,
        }
    }

    /// The entry that lets the reservations of a lease that has ended stand as they are, if it left any open.
    pub fn forfeit(&self, run: &RunId) -> Option<Event> {
        self.reservers().any(|it| it == run).then(|| Event::BudgetForfeited { run: run.clone(), spent: self.spent })
    }

    /// The entry that raises the limit, and the runs that have waited for that.
    pub fn top_up(&self, more: Budget) -> Result<(Event, Vec<RunId>)> {
        let unlimited = (0..THINGS.len()).find(|at| more.parts()[*at].is_some() && self.limit.parts()[*at].is_none());
        if let Some(at) = unlimited {
            return Err(Error::Invalid(format!("that budget is {}, and has no limit on {}", self.limit, THINGS[at])));
        }
        if more.amounts() == Cost::default() {
            return Err(Error::Invalid("a top-up must add some money, tokens, calls or time".to_owned()));
        }
        let limit = self.limit.with(self.limit.amounts() + more.amounts());
        Ok((Event::BudgetSet { limit }, self.waiting.keys().cloned().collect()))
    }
}

impl Fold for Account {
    fn apply(&mut self, entry: &Entry) -> Result<(), &'static str> {
        match &entry.event {
            Event::BudgetSet { limit } => {
                (self.limit, self.limit_at, self.waiting) = (*limit, entry.seq, BTreeMap::new())
            }
            Event::BudgetReserved { run, at, cost, spent, paced } => {
                self.open.insert((run.clone(), *at), Reservation { seq: entry.seq, cost: *cost, paced: paced.clone() });
                (self.spent, self.spent_at) = (*spent, entry.seq);
            }
            Event::BudgetCharged { run, spent, at, pace } => {
                pace.iter().for_each(|pace| self.paces.insert(entry.seq, pace.clone()));
                at.map(|at| self.open.remove(&(run.clone(), at)));
                (self.spent, self.spent_at) = (*spent, entry.seq);
            }
            Event::BudgetForfeited { run, spent } => {
                self.open.retain(|(of, _), _| of != run);
                (self.spent, self.spent_at) = (*spent, entry.seq);
            }
            Event::BudgetAwaited { run } => drop(self.waiting.insert(run.clone(), entry.seq)),
            Event::Bookmarked { .. } => {}
            _ => return Err("it cannot happen to a budget"),
        }
        Ok(())
    }

    fn needed(&self) -> Option<Vec<Seq>> {
        let mut needed = vec![self.limit_at, self.spent_at];
        needed.extend(
            self.open.values().map(|it| it.seq).chain(self.waiting.values().copied()).chain(self.paces.entries()),
        );
        needed.sort_unstable();
        needed.dedup();
        Some(needed)
    }
}
