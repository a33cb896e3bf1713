//! What the main agent and its sub-agents share.

use std::path::PathBuf;

use onceward::Runtime;
use onceward_core::RecordId;
use tokio::sync::watch;

use crate::Activity;
use crate::file::AgentFile;

/// The agents of one file, and what they share.
pub(crate) struct Team {
    pub(crate) file: AgentFile,
    pub(crate) show: Box<dyn Fn(Activity<'_>) + Send + Sync>,
    pub(crate) record: (Runtime, RecordId),
    /// Where the workspace is, once the main agent has opened it.
    pub(crate) workspace: watch::Sender<Option<PathBuf>>,
    /// Each effect holds a receiver of this until its outcome is on record.
    pub(crate) effects: watch::Sender<()>,
}

impl Team {
    pub(crate) async fn folder(&self) -> PathBuf {
        self.workspace.subscribe().wait_for(Option::is_some).await.ok().and_then(|it| it.clone()).unwrap_or_default()
    }
}
