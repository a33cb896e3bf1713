//! The operations that are answered from the index of runs, and so read no journal.

use onceward_core::run::{Standing, Status};
use onceward_core::{Result, WaitKind};
use onceward_protocol::{Fields, List, RunPage, RunSummary, Tally, TallyView};
use onceward_store::{RunFilter, TallyRow};

use super::views::MAX_PAGE;
use crate::Engine;
use crate::fleet::workers::is_unattended;

impl Engine {
    pub(crate) async fn list(&self, request: List) -> Result<RunPage> {
        let List { status, before, limit, root, discrepancies, id, forks_of, search, waits } = request;
        let (search, waits) = (search.filter(|text| !text.is_empty()), waits.unwrap_or_default());
        let waits: Vec<WaitKind> = std::collections::BTreeSet::from_iter(waits).into_iter().collect();
        search.iter().try_for_each(|text| self.limits.check_name("text to search for", text))?;
        // The index has a run as running until somebody notices that its holder is dead.
        let statuses = match status {
            Some(idle @ (Status::Queued | Status::Waiting)) => vec![idle, Status::Running],
            None if !waits.is_empty() => vec![Status::Waiting, Status::Running, Status::Cancelled],
            status => status.into_iter().collect(),
        };
        let discrepancies = discrepancies == Some(true);
        let mut filter =
            RunFilter { statuses, before, root, discrepancies, id, forks_of, search, waits, ..self.own_runs() };
        let (mut runs, limit, workers) = (Vec::new(), limit.clamp(1, MAX_PAGE), self.store.workers().await?);
        loop {
            let rows = self.store.runs(filter.clone(), limit + 1).await?;
            let is_last = rows.len() <= limit;
            for row in rows {
                let Standing { status: now, waits } = row.standing.given(row.driven);
                let is_awaited = filter.waits.is_empty() || waits.iter().any(|kind| filter.waits.contains(kind));
                if is_awaited && status.is_none_or(|wanted| wanted == now) {
                    if runs.len() == limit {
                        return Ok(RunPage { runs, next: filter.before });
                    }
                    runs.push(
                        Fields::<RunSummary> {
                            unattended: is_unattended(&workers, now, &row.agent, &row.queue, &row.starter),
                            executing: row.executing,
                            id: row.id,
                            agent: row.agent,
                            queue: row.queue,
                            status: now,
                            waits,
                            spent: row.spent,
                            entries: row.entries,
                            updated: row.updated,
                            forked_from: row.forked_from,
                            root: row.root,
                        }
                        .build(),
                    );
                }
                filter.before = Some(row.number);
            }
            if is_last {
                return Ok(RunPage { runs, next: None });
            }
        }
    }

    pub(crate) async fn tally(&self, Tally { since, period }: Tally) -> Result<Vec<TallyView>> {
        let view = |TallyRow { since, standing, driven, runs, entries, tokens, usd, executing_since }| {
            let Standing { status, waits } = standing.given(driven);
            TallyView { since, status, waits, runs, entries, tokens, usd, executing_since }
        };
        // No finer than a minute, so that the reply stays far smaller than the index.
        let period = period.map_or(u64::MAX, |period| period.0.max(60_000));
        Ok(self.store.tally(since.unwrap_or_default(), period).await?.into_iter().map(view).collect())
    }
}
