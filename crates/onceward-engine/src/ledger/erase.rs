//! The operations that forget: erasing what is named, and pruning what is old.

use std::collections::BTreeSet;

use onceward_core::erasure::{Erasure, Retention, check_reason};
use onceward_core::record::Record;
use onceward_core::run::Run;
use onceward_core::{Error, JournalId, RecordId, Result, RunId, Seq, Time, Timestamp};
use onceward_protocol::{Erase, Erasures, Prune, Pruned};
use onceward_store::{RecordFilter, RunFilter};

use crate::Engine;
use crate::journal::Journal;
use crate::runs::change::Change;

const PAGE: usize = 1000;

impl Engine {
    pub(crate) async fn erase(&self, Erase { ids, reason, forks }: Erase) -> Result<Erasures> {
        check_reason(&reason)?;
        let named = self.journals_named(&ids).await?;
        let doomed = self.with_forks(&named).await?;
        let unnamed: Vec<_> = doomed.iter().filter(|it| !named.contains(it)).map(|it| it.parts().1).collect();
        if !unnamed.is_empty() && forks != Some(true) {
            return Err(Error::Conflict(format!(
                "nothing was erased, as forks share those entries ({}): {:.600}; to erase them too, say --forks",
                unnamed.len(),
                unnamed.join(", ")
            )));
        }
        // All of them are looked at first, so that a refusal erases none.
        let mut relatives = BTreeSet::new();
        for journal in &doomed {
            relatives.extend(self.check_erasable(journal, &reason).await?);
        }
        let mut done = Erasures::default();
        for journal in doomed {
            done.erased.extend(self.erase_one(&journal, &reason, None).await?.then_some(journal));
        }
        for run in relatives {
            done.relatives.extend((!self.head_of(&run.journal()).await?.erased).then_some(run));
        }
        self.scrub().await.map(|()| done)
    }

    pub(crate) async fn prune(&self, Prune { older_than, dry_run }: Prune) -> Result<Pruned> {
        let cutoff = Timestamp(self.clock.now().0.saturating_sub(older_than.0));
        let (mut retention, mut pruned) = (Retention::default(), Pruned::default());
        let mut old = self.old_records(cutoff, &mut retention).await?;
        old.extend(self.old_runs(cutoff, &mut retention).await?);
        let reason = format!("it was pruned, being unchanged since {}", Time(cutoff));
        for (journal, len) in old {
            let erased = match journal.run() {
                Some(run) if retention.spares(&run) => false,
                _ if dry_run == Some(true) => true,
                // It may have been retried or forked since it was looked at.
                _ => match self.erase_one(&journal, &reason, Some(len)).await {
                    Err(Error::Conflict(_)) => false,
                    erased => erased?,
                },
            };
            if erased {
                pruned.erased.push(journal);
            } else if let Some(run) = journal.run() {
                retention.keep(run.clone());
                pruned.spared.push(run);
            }
        }
        if dry_run != Some(true) {
            self.scrub().await?;
        }
        Ok(pruned)
    }

    /// The records that had ended by `cutoff`, with their lengths.
    async fn old_records(&self, cutoff: Timestamp, retention: &mut Retention) -> Result<Vec<(JournalId, Seq)>> {
        let (mut filter, mut old) = (RecordFilter { now: self.clock.now(), ..RecordFilter::default() }, Vec::new());
        while let rows @ [.., (last, _)] = self.store.records(filter.clone(), PAGE).await?.as_slice() {
            for (_, id) in rows {
                let Journal { state, tip, .. } = Journal::<Record>::load(self, id.journal()).await?;
                let ended = if state.status.is_open() { state.standing().expires } else { Some(tip.time) };
                match ended {
                    Some(ended) if ended <= cutoff => old.push((id.journal(), tip.next)),
                    _ if state.status.is_open() => state.runs.into_iter().for_each(|run| retention.keep(run)),
                    _ => {}
                }
            }
            filter.after = Some(*last);
        }
        Ok(old)
    }

    /// The same for runs. A fork comes before its origin, and a run before its children: once it has gone, it cannot
    /// be retried and come to need them.
    async fn old_runs(&self, cutoff: Timestamp, retention: &mut Retention) -> Result<Vec<(JournalId, Seq)>> {
        let (mut filter, mut old) = (RunFilter::default(), Vec::new());
        while let rows @ [.., last] = self.store.runs(filter.clone(), PAGE).await?.as_slice() {
            for row in rows {
                let Journal { state, tip, .. } = Journal::<Run>::load(self, row.id.journal()).await?;
                retention.see(&row.id, &state);
                match state.is_at_rest() && !row.driven && tip.time <= cutoff {
                    true => old.push((state.ancestors.len(), (row.id.journal(), tip.next))),
                    false => retention.keep(row.id.clone()),
                }
            }
            filter.before = Some(last.number);
        }
        old.sort_by_key(|(depth, _)| *depth);
        Ok(old.into_iter().map(|(_, run)| run).collect())
    }

    /// `journals` and all their forks, each fork before its parent.
    async fn with_forks(&self, journals: &[JournalId]) -> Result<Vec<JournalId>> {
        let (mut ordered, mut seen) = (Vec::new(), BTreeSet::new());
        let mut left: Vec<_> = journals.iter().rev().map(|journal| (journal.clone(), false)).collect();
        while let Some((journal, has_forks_before_it)) = left.pop() {
            if has_forks_before_it {
                ordered.push(journal);
            } else if seen.insert(journal.clone()) {
                let forks = self.store.forks(&journal).await?;
                left.extend([(journal, true)].into_iter().chain(forks.into_iter().map(|fork| (fork, false))));
            }
        }
        Ok(ordered)
    }

    /// Returns its parent, its children and the run that it was forked from.
    async fn check_erasable(&self, journal: &JournalId, reason: &str) -> Result<Vec<RunId>> {
        let Some(id) = journal.run() else {
            let id = RecordId(journal.parts().1.to_owned());
            return self.load_record(&id).await?.state.erasure(&id, reason).map(|_| Vec::new());
        };
        let change = Change::unseen(self, &id).await?;
        change.run.state.before_erasure(&id, change.is_driven().await?)?;
        self.check_nothing_below(&id, &change.run.state).await?;
        let children = change.children().await?.into_iter().map(|(_, child)| child);
        let Run { ancestors, parent, .. } = &change.run.state;
        Ok(children.chain(ancestors.last().cloned()).chain(parent.iter().map(|origin| origin.run.clone())).collect())
    }

    /// Returns `false` if it has been erased already, or does not have the length `len`.
    async fn erase_one(&self, journal: &JournalId, reason: &str, mut len: Option<Seq>) -> Result<bool> {
        let is_due =
            |erased: &Option<Erasure>, found, len: Option<Seq>| erased.is_none() && len.is_none_or(|it| it == found);
        loop {
            let write = if let Some(id) = journal.run() {
                let mut change = Change::unseen(self, &id).await?;
                if !is_due(&change.run.state.erased, change.run.stored(), len) {
                    return Ok(false);
                }
                self.check_nothing_below(&id, &change.run.state).await?;
                change.push(change.run.state.before_erasure(&id, change.is_driven().await?)?).await?;
                if change.run.has_staged() {
                    len = if change.commit_aside().await? { None } else { len };
                    continue;
                }
                let erasure = change.run.state.erasure(reason);
                change.run.erase(self, erasure)?
            } else {
                let id = RecordId(journal.parts().1.to_owned());
                let record = self.load_record(&id).await?;
                if !is_due(&record.state.erased, record.stored(), len) {
                    return Ok(false);
                }
                let erasure = record.state.erasure(&id, reason)?;
                record.erase(self, erasure)?
            };
            // The entry and the removal are one commit, so no payload is ever missing with nothing to say why.
            if self.append(vec![write], None).await? {
                return Ok(true);
            } else if let Some(fork) = self.store.forks(journal).await?.first() {
                return Err(Error::Conflict(format!("{journal} has just been forked, as {fork}, and was not erased")));
            }
        }
    }
}
