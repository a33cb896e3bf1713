//! A budget's journal: what a tree of runs may spend, and what it has.
//!
//! A call's ceiling is counted as spent before the call begins, in the same append as the run's own entry, and is
//! corrected afterwards. So a crash errs towards having spent more. Each entry carries the new total, which lets a load
//! skip all but the last.

use std::collections::BTreeMap;

use serde_json::json;

use crate::cost::THINGS;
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
    /// The reservations that may yet be corrected, by their runs' entries, each with its entry here.
    open: BTreeMap<(RunId, Seq), (Seq, Cost)>,
    /// The runs that have parked until a top-up.
    waiting: BTreeMap<RunId, Seq>,
}

impl Account {
    /// The first thing of which there is not enough for a call that may cost `need`. The open reservations of the runs
    /// that `is_live` are taken to come to nothing.
    pub fn lacks(&self, need: Cost, is_live: impl Fn(&RunId) -> bool) -> Option<&'static str> {
        let live = self.open.iter().filter(|((run, _), _)| is_live(run));
        let spent = live.fold(self.spent, |spent, (_, (_, cost))| spent - Cost { calls: 0, ..*cost }).parts();
        let is_short = |at: &usize| {
            self.limit.parts()[*at].is_some_and(|limit| spent[*at] >= limit || need.parts()[*at] > limit - spent[*at])
        };
        (0..THINGS.len()).find(is_short).map(|at| THINGS[at])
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

    /// What follows here from an entry of `run`. `reserved` is the reservation that it corrects, if it corrects one.
    pub fn follow(&self, run: &RunId, entry: &Entry, reserved: Cost) -> Option<Event> {
        let run = run.clone();
        match entry.event {
            Event::CostReserved { cost, .. } => {
                Some(Event::BudgetReserved { run, at: entry.seq, cost, spent: self.spent + cost })
            }
            Event::CostCharged { cost, reservation, .. } => {
                Some(Event::BudgetCharged { run, spent: self.spent - reserved + cost, at: reservation })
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
            Event::BudgetReserved { run, at, cost, spent } => {
                self.open.insert((run.clone(), *at), (entry.seq, *cost));
                (self.spent, self.spent_at) = (*spent, entry.seq);
            }
            Event::BudgetCharged { run, spent, at } => {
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
        needed.extend(self.open.values().map(|(seq, _)| seq).chain(self.waiting.values()));
        needed.sort_unstable();
        needed.dedup();
        Some(needed)
    }
}
