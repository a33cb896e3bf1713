//! What an attempt at sending a transaction has to work with, and how it gets stuck.

use std::time::Duration;

use alloy_primitives::{U128, U256};
use async_trait::async_trait;
use onceward::driver::Execution;
use onceward_core::nonce::Slot;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::node::{PATIENCE, Trouble};
use crate::{Chain, Signer, Simulation, Transaction, Unreadable};

/// How deep a transaction must be before the agent hears of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Depth {
    /// So many blocks, counting its own.
    Confirmations(u64),
    /// In a block that the chain calls finalized.
    Finalized,
}

/// How transactions are seen through.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// By default, finality.
    pub depth: Depth,
    /// The most that a transaction may offer for each unit of gas, in wei. By default, four times its first offer.
    pub max_fee_per_gas: Option<u128>,
    /// How long one may be pending before its fee is raised. By default, a minute.
    pub bump_after: Duration,
    /// How long an attempt waits before its run parks, with the transaction in doubt. By default, an hour.
    pub timeout: Duration,
    /// How often the chain is asked. By default, every two seconds.
    pub poll: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        let [bump_after, timeout, poll] = [60, 3600, 2].map(Duration::from_secs);
        Self { depth: Depth::Finalized, max_fee_per_gas: None, bump_after, timeout, poll }
    }
}

impl Settings {
    /// The `timeout` of the effect, which an attempt ends well within.
    pub fn effect_timeout(&self) -> Duration {
        self.timeout.saturating_add(20 * PATIENCE)
    }
}

/// Whoever wants the transaction sent.
#[async_trait]
pub trait Judge: Send + Sync {
    /// Says why a transaction that would do this is not to be sent, if it is not.
    async fn objection(&self, simulation: &Simulation) -> Option<String>;
}

/// What an attempt has to work with.
#[allow(missing_docs)]
pub struct Attempt<'a> {
    pub execution: &'a Execution,
    /// The effect's key.
    pub intent: &'a str,
    pub transaction: &'a Transaction,
    pub chain: &'a Chain,
    pub settings: &'a Settings,
    pub signer: &'a dyn Signer,
    pub judge: &'a dyn Judge,
}

/// What a reservation settles, so that no restart raises the cap.
#[derive(Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) cap: U128,
    /// The most that it first meant to spend, fee and all.
    pub(crate) needs: U256,
}

impl Terms {
    pub(crate) fn of(slot: &Slot) -> Option<Self> {
        serde_json::from_str(slot.reservation.as_ref()?.terms.text()).ok()
    }

    pub(crate) fn cap_of(slot: &Slot) -> u128 {
        Self::of(slot).map_or(0, |terms| terms.cap.to())
    }
}

/// An attempt that knows its account.
pub(crate) struct Sending<'a> {
    pub(crate) attempt: &'a Attempt<'a>,
    pub(crate) account: String,
    pub(crate) began: Instant,
}

/// Why a round got nowhere.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Stuck {
    #[error(transparent)]
    Node(#[from] Trouble),
    #[error(transparent)]
    Chain(#[from] Unreadable),
    #[error("{0}")]
    Passing(String),
    /// Asking again would not help.
    #[error("{0}")]
    Hopeless(String),
}
