//! What the operations on records and contracts take and return.

use onceward_core::record::{Completion, Data, Gate, Progress, RecordStatus, Rule, Statement, Verdict};
use onceward_core::{Digest, Json, RecordId, RunId, Seq, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::extensible::extensible;

extensible! {
    /// A record, as one caller sees it.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct RecordView {
        pub id: RecordId,
        pub status: RecordStatus,
        /// Give this to `accept`, `activate` or `reassign`, which is then refused if the record has changed since.
        pub revision: Seq,
        /// How it stands, in words.
        pub message: String,
        pub intent: String,
        /// Who declared it.
        pub principal: String,
        /// Who is accountable for the principal.
        pub owner: String,
        /// Who is to do it.
        pub performer: String,
        pub contract: Option<String>,
        pub contract_version: Option<u64>,
        pub gate: Gate,
        pub criteria: Data,
        /// The latest 50 notes, oldest first.
        pub progress: Vec<Progress>,
        /// The latest completion.
        pub completion: Option<Completion>,
        /// The verdict on that.
        pub verdict: Option<Verdict>,
        /// The performer's request to cancel, which waits for the principal.
        pub cancel_request: Option<Statement>,
        /// Who cancelled or declined it, and why.
        pub given_up: Option<Statement>,
        #[serde(rename = "ref")]
        pub reference: Option<String>,
        pub parent: Option<RecordId>,
        pub children: Vec<RecordId>,
        /// The runs that are tied to it.
        pub runs: Vec<RunId>,
        pub created: Time,
        /// It is put back by the time that verdicts have taken.
        pub deadline: Option<Time>,
        /// Whether it is active, and has shown no progress for too long.
        pub stalled: bool,
        /// Those whose turn it is.
        pub waiting_on: Vec<String>,
        /// What the caller may do now, the way forward first.
        pub next_steps: Vec<NextStep>,
        /// How many records wait for the caller.
        pub remaining: u64,
    }
}

extensible! {
    /// A request that the caller may make now.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct NextStep {
        pub action: String,
        pub method: String,
        pub href: String,
        pub description: String,
        /// The JSON Schema of its body, if it has one.
        pub body_schema: Option<Json>,
        /// What the work must meet.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub criteria: Option<Data>,
        /// The rules by which it will be judged, in words.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub must: Vec<String>,
    }
}

/// What is left for a caller to do.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Outlook {
    pub remaining: u64,
    pub next_steps: Vec<NextStep>,
}

/// Which records to list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RecordQuery {
    /// Only those that wait for the caller, or only the others.
    pub actionable: Option<bool>,
    /// Only those with this status, in any letter case.
    pub status: Option<String>,
    /// Only those that have stalled.
    pub stalled: Option<bool>,
    /// Only those delegated from this record.
    pub parent: Option<RecordId>,
    /// The `next_cursor` of the page before.
    pub cursor: Option<String>,
    /// How many to list at most: 20 by default.
    #[schemars(range(min = 1, max = 100))]
    pub limit: Option<usize>,
}

extensible! {
    /// One page of records. Those that wait for the caller come first, oldest first, and then the others, newest first.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct RecordPage {
        pub message: String,
        pub items: Vec<RecordView>,
        /// How many records wait for the caller, whatever the filter.
        pub remaining: u64,
        /// How many of those that the caller can see have stalled.
        pub stalled: u64,
        pub next_cursor: Option<String>,
        pub next_steps: Vec<NextStep>,
    }
}

extensible! {
    /// An entry as it is stored, and what it says.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct SignedEntry {
        pub seq: Seq,
        pub kind: String,
        pub time: Time,
        pub actor: String,
        pub principal: String,
        /// The text of its payload.
        pub data: Data,
        /// The COSE_Sign1 message, in Base64.
        pub envelope: String,
        /// The stored payload, in Base64.
        pub payload: String,
        /// The envelope's commitment is the SHA-256 of this and then the stored payload.
        pub salt: Digest,
    }
}

extensible! {
    /// One page of a record's entries.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct SignedPage {
        /// The notary's Ed25519 key, in hex.
        pub public_key: String,
        /// The keys that the notary had before, which signed older entries.
        pub earlier_keys: Vec<String>,
        pub items: Vec<SignedEntry>,
        /// Where the next page begins, if there is one.
        pub next_from: Option<Seq>,
        pub remaining: u64,
        pub next_steps: Vec<NextStep>,
    }
}

extensible! {
    /// One version of a contract.
    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    pub struct ContractView {
        pub name: String,
        pub version: u64,
        pub author: String,
        pub gate: Gate,
        pub evidence_schema: Option<Data>,
        pub rules: Vec<Rule>,
        pub remaining: u64,
        pub next_steps: Vec<NextStep>,
    }
}

/// One page of the names of contracts.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ContractPage {
    pub items: Vec<String>,
    pub next_cursor: Option<String>,
    pub remaining: u64,
    pub next_steps: Vec<NextStep>,
}
