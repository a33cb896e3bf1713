//! Signed intent: what an agent will do, for whom, and how far it has come.
//!
//! ```
//! use onceward::records::{Action, Declaration, RecordStatus};
//!
//! # #[tokio::main]
//! # async fn main() -> onceward::Result<()> {
//! # let folder = tempfile::tempdir().unwrap();
//! # let store = folder.path().join("ledger.db").display().to_string();
//! let records = onceward::Runtime::open(&store).await?.records();
//! records.declare(Declaration::new("Refund order 1042")).await?;
//!
//! // Later, knowing nothing.
//! let record = records.list(Default::default()).await?.items.remove(0);
//! assert_eq!(record.intent, "Refund order 1042");
//! let done = records.act(&record.id, Action::Completion { evidence: None }).await?;
//! assert_eq!((done.status, done.remaining), (RecordStatus::Fulfilled, 0));
//! # Ok(())
//! # }
//! ```

pub use onceward_core::record::{
    Action, Check, Completion, Contract, Data, Decision, Declaration, Gate, Op, Progress, RecordStatus, Rule,
    Statement, Verdict,
};
pub use onceward_core::{RecordId, Time};

use crate::operation::{Act, Declare, ListRecords, Publish, RecordEntries, ShowRecord, wire};
pub use crate::operation::{ContractView, NextStep, RecordPage, RecordQuery, RecordView, SignedEntry, SignedPage};
use crate::sdk::check_not_replayed;
use crate::{Client, Json, Result, Seq};

/// The records of a store, as its caller sees them. See [`Runtime::records`](crate::Runtime::records).
#[derive(Clone)]
pub struct Records(pub(crate) Client);

impl Records {
    /// Makes a record, of which the caller is the principal.
    pub async fn declare(&self, declaration: Declaration) -> Result<RecordView> {
        if declaration.reference.is_none() {
            check_not_replayed("Records::declare", "call it in an effect, or give the record a ref")?;
        }
        self.0.execute(Declare { declaration }).await.map(|view| *view)
    }

    /// Takes one of a record's next steps.
    pub async fn act(&self, record: &RecordId, action: Action) -> Result<RecordView> {
        check_not_replayed("Records::act", "call it in an effect")?;
        self.0.execute(Act { record: record.clone(), action }).await.map(|view| *view)
    }

    /// Ties a run to a record, so that its rules can read what the run's effects returned.
    pub async fn tie(&self, record: &RecordId, run: &str) -> Result<RecordView> {
        self.act(record, Action::Tie { run: self.0.run_id(run)? }).await
    }

    /// Reads a record.
    pub async fn get(&self, record: &RecordId) -> Result<RecordView> {
        self.0.execute(ShowRecord { record: record.clone() }).await.map(|view| *view)
    }

    /// Lists records. Those that wait for the caller come first.
    pub async fn list(&self, query: RecordQuery) -> Result<RecordPage> {
        self.0.execute(ListRecords { query }).await
    }

    /// Reads a page of a record's signed entries.
    pub async fn entries(&self, record: &RecordId, from: Seq) -> Result<SignedPage> {
        self.0.execute(RecordEntries { record: record.clone(), from: Some(from), limit: None }).await
    }

    /// Publishes a [`Contract`], written as JSON, or a new version of one.
    pub async fn publish(&self, contract: Json) -> Result<ContractView> {
        self.0.execute(Publish { contract: wire::parse(&contract.to_string())? }).await
    }
}
