//! What the operations of drivers and workers return.

use onceward_core::memory::Held;
use onceward_core::run::{CallRecord, Interruption, Run};
use onceward_core::{Epoch, Error, Outcome, RunId, Seq, Timestamp, Value, Wait, nonce, workspace};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[cfg(doc)]
use crate::{Acquire, PickUp, Survey};
use crate::{EffectView, StreamBatch};

/// The reply to [`Acquire`].
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Acquired {
    /// The caller has the lease.
    Lease(Box<Lease>),
    /// The run is paused.
    Waiting(Vec<Wait>),
    /// The run waits for nothing but this time.
    Asleep(Timestamp),
    /// A live process has it.
    Busy,
    /// The run is over.
    Ended(Outcome),
}

/// The reply to [`PickUp`].
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Picked {
    /// The caller has the lease.
    Lease(Box<Lease>),
    /// The run may be what kills workers, and is given only to one that asks for it as such.
    Suspect,
    /// It has killed too many, and has now been parked.
    Held,
    /// It is not due.
    Nothing,
}

/// A lease on a run whose journal has `len` entries: the `calls` to replay, and the effects to undo before that.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Lease {
    pub epoch: Epoch,
    pub len: Seq,
    pub calls: Vec<CallRecord>,
    pub keep_before: Option<Seq>,
    /// The loops whose present turns have begun an effect.
    pub under_way: Vec<Seq>,
    pub undos: Vec<EffectView>,
    /// What to call, unless that is exactly what the caller asked to run.
    pub agent: Option<Calling>,
    /// Whether there is a budget over it, so that each step must ask before it executes.
    pub metered: bool,
    /// Where its stream stands.
    pub stream: StreamBatch,
    pub workspace: workspace::Standing,
    /// How many leases in a row have ended with a replay that stood still. Each doubles the grace.
    #[serde(default)]
    pub stalls: u32,
    /// Whether the run will be held if this lease lapses with nothing achieved.
    #[serde(default)]
    pub is_last_chance: bool,
    #[serde(default)]
    pub interruption: Interruption,
}

/// An agent, and its input.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Calling {
    pub name: String,
    pub qualified: Option<String>,
    pub input: Value,
}

impl From<&Run> for Calling {
    fn from(run: &Run) -> Self {
        Self { name: run.agent.clone(), qualified: run.qualified.clone(), input: run.input.clone() }
    }
}

/// A receipt for each report, and the `news`: the calls that somebody else, or time, has changed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Reported {
    pub receipts: Vec<Receipt>,
    pub news: Vec<CallRecord>,
    pub len: Seq,
    pub paused: bool,
    pub cancelled: Option<Error>,
    #[serde(default)]
    pub interruption: Interruption,
}

/// What came of one report.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Receipt {
    /// The call's record as it now stands.
    Record(Box<CallRecord>),
    /// An attempt has begun. Its bill must name the `reservation`.
    Begun { record: Option<Box<CallRecord>>, reservation: Option<Seq> },
    /// No attempt can begin until this wait ends, or with none, until attempts that are executing have been charged.
    Blocked(Option<Wait>),
    /// There is nothing to send back.
    Noted,
    /// The call's turn or item has ended without it.
    TooLate,
    /// The turn or item cannot end: an effect in it has no outcome.
    Unsettled,
    /// The effect cannot begin, as the one at entry `effect` of `run` has its business key. That one is either
    /// `in_flight` in a live process, or stuck.
    OnceHeld { run: RunId, effect: Seq, in_flight: bool },
    /// An update of memory must first give its function each of these. That is the one value that `is_current`, or else
    /// those of updates that were left behind.
    Compute { held: Vec<Held>, is_current: bool },
}

/// The nonce of an effect, and an earlier one with what has become of its effect.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NonceView {
    pub own: Option<nonce::Slot>,
    pub ahead: Option<(nonce::Slot, nonce::Claimant)>,
}

/// The reply to [`Survey`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Surveyed {
    /// The run itself can go on.
    Due,
    /// Something in its tree is going on, or will at this time.
    Moving(Option<Timestamp>),
    /// Nothing is, and these are the waits. The runs are not read at one instant, so this is to be believed only if it
    /// is given twice in a row, with the same number `seen`.
    Still { waits: Vec<Wait>, seen: u64 },
}

/// Some notes, each with its entry, and the entry to go on from.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NotePage {
    pub notes: Vec<(Seq, Value)>,
    pub next: Seq,
    pub is_last: bool,
}
