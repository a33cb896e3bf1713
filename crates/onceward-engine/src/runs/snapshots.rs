//! Recording and reading the snapshots of workspaces.

use std::collections::BTreeMap;

use onceward_core::{Draft, Error, Event, Result, RunId, Seq};
use onceward_protocol::StoreFiles;

use super::change::Change;
use crate::Engine;

impl Engine {
    pub(crate) async fn store_files(&self, StoreFiles { run, epoch, pieces, manifest }: StoreFiles) -> Result<Seq> {
        manifest.iter().try_for_each(|manifest| manifest.check())?;
        let pieces = pieces.into_iter().map(|piece| Event::WorkspacePiece { piece });
        let events = pieces.chain(manifest.map(|manifest| Event::WorkspaceSnapshot { manifest }));
        let drafts: Vec<_> = events.map(|event| Draft { epoch: Some(epoch), settles: None, event }).collect();
        loop {
            let mut change = Change::under_lease(self, &run, epoch, false).await?;
            let first = change.run.tip.next;
            change.push(drafts.clone()).await?;
            change.run.bookmark(self)?;
            if change.commit(&first).await? {
                return Ok(first);
            }
        }
    }

    /// An outline of each file in the snapshot at entry `seq`.
    pub(crate) async fn files(&self, run: &RunId, seq: Seq) -> Result<BTreeMap<String, String>> {
        let Event::WorkspaceSnapshot { manifest } = self.entry(run, seq).await?.event else {
            return Err(Error::tampered(&run.journal(), seq, "it is taken for a snapshot"));
        };
        Ok(manifest.files.into_iter().map(|(path, node)| (path, node.outline())).collect())
    }
}
