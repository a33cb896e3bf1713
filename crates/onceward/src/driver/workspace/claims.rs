//! Noticing that an effect which was left behind had written into the workspace.
//!
//! After a fork or an edit, a call gets the result of such an effect, and does not fire. So the files that it wrote are
//! not in the new folder, and the next step would quietly work without them. They cannot simply be copied: a snapshot
//! also holds what other calls wrote meanwhile, and those will execute again. So the run waits for a person.

use std::collections::BTreeSet;

use onceward_core::run::Origin;
use onceward_core::{Entry, Error, Event, Json, Result, RunId, Seq, Wait, WaitKind, brief};
use serde_json::json;

use crate::driver::link::Link;
use crate::operation::{Describe, Entries, Moment};

impl Link {
    /// The wait for files that the workspace lacks, if entry `skipped` gave the call `name` the result of an effect
    /// that wrote them.
    pub(in crate::driver) async fn lacking_files(&self, name: &str, skipped: Seq) -> Result<Option<Wait>> {
        let workspace = self.workspace.lock().await;
        // With a later snapshot on record, the run has been past this point before, or somebody has seen to its folder.
        let open = workspace.open.as_ref().filter(|_| workspace.standing.latest < Some(skipped));
        let Some((open, own)) = open.and_then(|open| Some((open, &open.manifest.as_ref()?.files))) else {
            return Ok(None);
        };
        let next = self.entries(&self.run, skipped.next(), 1).await?.pop().map(|entry| entry.event);
        let Some(Event::LeftoverClaimed { completed }) = next else { return Ok(None) };
        let files_at = async |seq| {
            let then = Describe { run: completed.run.clone(), at: Some(Moment::Seq(seq)), calls: 1 };
            self.client.persist(then).await.map(|view| view.files)
        };
        let (before, after) = (files_at(self.beginning_of(&completed).await?).await?, files_at(completed.seq).await?);
        let is_lacking = |path: &&String| {
            let left = after.get(*path);
            before.get(*path) != left && own.get(*path).map(|node| node.outline()).as_ref() != left
        };
        let paths: BTreeSet<_> = before.keys().chain(after.keys()).filter(is_lacking).collect();
        let reason = format!(
            "{name} has already happened in run {}, where it changed {}, and it is not made again; make those changes \
             in {} and run this again, or fork from entry {} or later",
            completed.run,
            brief(&Json::from_iter(paths.iter().map(|path| path.as_str()))),
            open.scanner.root().display(),
            completed.seq,
        );
        Ok((!paths.is_empty()).then(|| Wait::new(WaitKind::Held, name, skipped, json!({"reason": reason}))))
    }

    /// The entry that began the effect which ended at `completed`. An approval may have opened its call before that.
    async fn beginning_of(&self, Origin { run, seq }: &Origin) -> Result<Seq> {
        let missing = || Error::tampered(&run.journal(), *seq, "it is taken for an effect's outcome");
        let opened = self.entries(run, *seq, 1).await?.pop().and_then(|entry| entry.settles).ok_or_else(missing)?;
        let begins =
            |it: &&Entry| matches!(it.event, Event::EffectBegun { .. }) && it.settles.unwrap_or(it.seq) == opened;
        let mut from = opened;
        loop {
            let page = self.entries(run, from, 16).await?;
            match page.iter().find(begins) {
                Some(begun) => return Ok(begun.seq),
                None => from = page.last().ok_or_else(missing)?.seq.next(),
            }
        }
    }

    async fn entries(&self, run: &RunId, from: Seq, limit: usize) -> Result<Vec<Entry>> {
        self.client.persist(Entries { run: run.clone(), from, limit }).await
    }
}
