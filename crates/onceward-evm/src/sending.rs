//! One attempt at the effect that sends a transaction. Any attempt takes up where the last left off.
//!
//! | The chain shows | So |
//! |---|---|
//! | A canonical receipt for any of its transactions | It has succeeded or reverted, once that is deep enough |
//! | That such a block has gone | It is pending again, and the discrepancy is recorded |
//! | No receipt, and the nonce unspent | It is sent again, or replaced at a higher fee (`pushing`) |
//! | No receipt, and the nonce spent for good, twice in a row | Another transaction has taken its place |

use std::time::Duration;

use alloy_primitives::{B256, U128, U256};
use onceward_core::nonce::{Act, Claimant, Slot};
use onceward_core::record::Data;
use onceward_core::run::EffectTerms;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{Instant, sleep};

pub use crate::attempt::{Attempt, Judge};
use crate::attempt::{Depth, Sending, Stuck, Terms};
use crate::node::Trouble;
use crate::{Receipt, Simulation, Transaction, Unsigned};

/// How long a nonce is honoured as a key.
pub const FOR_EVER: Duration = Duration::from_millis(EffectTerms::FOR_EVER.0);
/// The objection to a simulation that is not what the agent expects.
pub const UNEXPECTED: &str = "its simulation does not show what was expected";
/// How long a node may be out of reach before anything has been signed.
const FIRST_CONTACT: Duration = Duration::from_secs(10);
/// The default cap, as a multiple of the first offer.
const CAP: u128 = 4;
/// How many earlier nonces are counted against the balance.
const LOOK_AHEAD: usize = 64;
/// How soon an attempt notices that its process is leaving.
const GLANCE: Duration = Duration::from_millis(100);

/// What came of a transaction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
#[non_exhaustive]
#[must_use = "the transaction may not have succeeded"]
#[allow(missing_docs)]
pub enum Fate {
    Succeeded(Receipt),
    /// It is in a block, and did nothing but pay for its gas.
    Reverted(Receipt),
    /// Another transaction has its nonce, so it can never happen.
    Replaced {
        nonce: u64,
    },
    /// It was never signed.
    Refused {
        reason: String,
    },
}

/// How an attempt ends.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The effect has this result.
    Result(Fate),
    /// The effect has failed for this reason, with nothing done. Its business key is free again.
    Refused(String),
    /// Nothing has been done, and another attempt may fare better.
    Retry(String),
    /// There is no telling yet.
    Doubt(String),
}

/// Where a transaction was seen.
#[derive(PartialEq, Serialize, Deserialize)]
struct Place {
    transaction: B256,
    block_number: u64,
    block_hash: B256,
}

/// How one look at the chain ends.
enum Round {
    Over(Fate),
    /// It stands so.
    Pending(String),
    /// Its nonce is spent for good, and it has no receipt.
    Displaced(u64),
    /// It has just been signed.
    Signed,
}

impl Attempt<'_> {
    /// Sees the transaction through, for as long as the settings and the process allow.
    pub async fn run(&self) -> Ending {
        let (began, mut sending, mut was_displaced) = (Instant::now(), None, false);
        // Whether anything may have been signed. Until it has, nothing can have happened.
        let mut is_committed = self.execution.follows_a_doubt();
        loop {
            let round = async {
                let sending = match &sending {
                    Some(sending) => sending,
                    None => sending.insert(self.introduce(began).await?),
                };
                sending.round(&mut is_committed).await
            };
            let round = round.await;
            let (is_again, is_hopeless) = (was_displaced, matches!(round, Err(Stuck::Hopeless(_))));
            was_displaced = matches!(round, Ok(Round::Displaced(_)));
            let standing = match round {
                Ok(Round::Over(Fate::Refused { reason })) if !self.execution.follows_a_doubt() => {
                    return Ending::Refused(reason);
                }
                Ok(Round::Over(fate)) => return Ending::Result(fate),
                Ok(Round::Displaced(nonce)) if is_again => return Ending::Result(Fate::Replaced { nonce }),
                Ok(Round::Displaced(nonce)) => format!("nonce {nonce} seems to have been spent by another transaction"),
                Ok(Round::Signed) => continue,
                Ok(Round::Pending(standing)) => standing,
                Err(stuck) => stuck.to_string(),
            };
            let patience = if sending.is_some() && is_committed {
                self.settings.timeout
            } else {
                FIRST_CONTACT.min(self.settings.timeout)
            };
            if is_hopeless || began.elapsed() >= patience || !self.rest().await {
                return if is_committed { Ending::Doubt(standing) } else { Ending::Retry(standing) };
            }
        }
    }

    /// Returns `false` if the process is leaving.
    async fn rest(&self) -> bool {
        let began = Instant::now();
        while !self.execution.is_stopping() && began.elapsed() < self.settings.poll {
            sleep(GLANCE.min(self.settings.poll)).await;
        }
        !self.execution.is_stopping()
    }

    /// The account is named by its chain's first block too, since test chains are made afresh under one id.
    async fn introduce(&self, began: Instant) -> Result<Sending<'_>, Stuck> {
        self.chain.check().await?.map_err(|other| Stuck::Hopeless(other.to_string()))?;
        let (Transaction { chain_id, sender, .. }, genesis) = (self.transaction, self.chain.block("0x0").await?.hash);
        Ok(Sending { attempt: self, account: format!("eip155:{chain_id}:{genesis}:{sender:#x}"), began })
    }
}

impl Sending<'_> {
    async fn round(&self, is_committed: &mut bool) -> Result<Round, Stuck> {
        let Attempt { chain, transaction, .. } = self.attempt;
        // In this order: if one of ours had spent the nonce, it is on record and has a receipt when we look.
        let spent = self.spent_for_good().await?;
        let next = chain.count(transaction.sender, "latest").await?;
        let view = self.act(Act::Look, Some(next)).await?;
        let own = match view.own {
            Some(own) if own.messages.iter().any(|message| !message.filler) => own,
            Some(own) if own.is_filled() => return Ok(Round::Over(Fate::Replaced { nonce: own.nonce })),
            _ => return self.begin(spent, is_committed).await,
        };
        *is_committed = true;
        if let Some(round) = self.look_for_receipt(&own).await? {
            return Ok(round);
        } else if own.nonce < spent {
            return Ok(Round::Displaced(own.nonce));
        } else if own.nonce < next {
            return Ok(Round::Pending(format!("nonce {} has been spent, and that is not yet final", own.nonce)));
        }
        let pushed = self.push(&own, own.nonce == next).await;
        if next < own.nonce {
            let holder = view.ahead.as_ref().and_then(|(slot, _)| slot.reservation.as_ref());
            let holder = holder.map(|it| format!(", which run {} has", it.run)).unwrap_or_default();
            let trouble = self.clear(next, view.ahead, &own).await.err();
            let trouble = trouble.map(|why| format!("; in clearing that, {why}")).unwrap_or_default();
            return Ok(Round::Pending(format!("nonce {} waits for nonce {next}{holder}{trouble}", own.nonce)));
        }
        pushed.map(|hash| Round::Pending(format!("transaction {hash} is pending, with nonce {next}")))
    }

    /// On a chain that finalizes nothing, no nonce is ever known to be spent for good.
    async fn spent_for_good(&self) -> Result<u64, Trouble> {
        match self.attempt.chain.count(self.attempt.transaction.sender, "finalized").await {
            Err(Trouble::Refused(..)) => Ok(0),
            count => count,
        }
    }

    /// Simulates, reserves and signs.
    async fn begin(&self, spent: u64, is_committed: &mut bool) -> Result<Round, Stuck> {
        let Attempt { chain, transaction, settings, judge, .. } = self.attempt;
        let refused = |reason| Ok(Round::Over(Fate::Refused { reason }));
        if self.attempt.execution.is_overdue() {
            return refused("it was not signed within the max_age of its turn".to_owned());
        }
        let simulation = match chain.simulate(transaction).await? {
            Ok(simulation) => simulation,
            Err(why) => return refused(format!("its simulation fails: {why:.300}")),
        };
        let logs = chain.simulate_logs(transaction).await;
        let simulation = Simulation { logs: logs.as_ref().ok().cloned().flatten(), ..simulation };
        if let Some(objection) = judge.objection(&simulation).await {
            // It may object only because the logs are missing, and next time the node may give them.
            return logs.map_err(Stuck::from).and_then(|_| refused(objection));
        }
        let market = self.market().await?;
        let cap = settings.max_fee_per_gas.unwrap_or(market.most.saturating_mul(CAP));
        let gas = match self.attempt.gas_limit(simulation.gas, market.within(cap)).await? {
            Ok(gas) => gas,
            Err(why) => return refused(why),
        };
        // One that its sender cannot pay for would hold up every later nonce.
        let needs = transaction.value.saturating_add(U256::from(gas) * U256::from(market.within(cap).most));
        let has = chain.balance(transaction.sender).await?;
        if has < needs {
            return refused(format!("its sender has {has} wei, and needs {needs} with the fee"));
        }

        let (floor, terms) =
            (chain.count(transaction.sender, "pending").await?, json!(Terms { cap: U128::from(cap), needs }));
        let own = self.act(Act::Reserve { floor, spent, terms: terms.into() }, None).await?.own;
        let own = own.ok_or_else(|| Stuck::Hopeless("no nonce was reserved".to_owned()))?;
        let promised = self.promised_before(own.nonce).await?;
        if has.saturating_sub(promised) < needs {
            return refused(format!("its sender has {has} wei, of which earlier nonces may spend {promised}"));
        }
        let unsigned = Unsigned::new(transaction, own.nonce, gas, market.within(self.cap(&own)));
        let signed = match self.sign(&unsigned).await {
            Ok(signed) => signed,
            Err(why) => return refused(why),
        };
        // Even if this fails, it may have been recorded, and then another run may broadcast it.
        *is_committed = true;
        self.record(&own, &signed, false).await.map(|_| Round::Signed)
    }

    /// What the unspent nonces just before `nonce` are meant to spend.
    async fn promised_before(&self, nonce: u64) -> Result<U256, Stuck> {
        let (Attempt { chain, transaction, .. }, mut sum) = (self.attempt, U256::ZERO);
        for earlier in (chain.count(transaction.sender, "latest").await?..nonce).rev().take(LOOK_AHEAD) {
            let ahead = self.act(Act::Look, Some(earlier)).await?.ahead;
            let meant = ahead.filter(|(slot, claimant)| *claimant != Claimant::Gone && !slot.is_filled());
            sum = sum.saturating_add(meant.and_then(|(slot, _)| Terms::of(&slot)).map_or(U256::ZERO, |it| it.needs));
        }
        Ok(sum)
    }

    /// Returns nothing if none of the effect's own transactions is in the chain.
    async fn look_for_receipt(&self, own: &Slot) -> Result<Option<Round>, Stuck> {
        let Attempt { chain, settings, .. } = self.attempt;
        // Before the receipt, so that its block is shown to be canonical after the chain had come this far.
        let head = chain.block(if settings.depth == Depth::Finalized { "finalized" } else { "latest" }).await;
        let mut found = None;
        for (signed, _) in self.signed(own).iter().rev().filter(|(_, message)| !message.filler) {
            found = chain.receipt(signed.hash(), own.nonce).await?;
            if found.is_some() {
                break;
            }
        }
        let was = own.landed.as_ref().and_then(|(place, _)| serde_json::from_str::<Place>(place.text()).ok());
        let now = found.as_ref().map(|(it, _)| Place {
            transaction: it.hash,
            block_number: it.block_number,
            block_hash: it.block_hash,
        });
        if let (Some(was), None) = (&was, &now)
            && chain.is_canonical(was.block_number, was.block_hash).await?
        {
            return Ok(Some(Round::Pending(format!(
                "the node has no receipt for {}, which is in a block",
                was.transaction
            ))));
        }
        if was != now {
            self.act(Act::Land { place: now.map(|place| Data::from(json!(place))) }, None).await?;
        }
        let Some((receipt, succeeded)) = found else { return Ok(None) };
        let wanted = if let Depth::Confirmations(blocks) = settings.depth { blocks.saturating_sub(1) } else { 0 };
        Ok(Some(match head?.number.to::<u64>() >= receipt.block_number.saturating_add(wanted) {
            true if succeeded => Round::Over(Fate::Succeeded(receipt)),
            true => Round::Over(Fate::Reverted(receipt)),
            false => Round::Pending(format!(
                "transaction {} is in block {}, which is not yet deep enough",
                receipt.hash, receipt.block_number
            )),
        }))
    }
}
