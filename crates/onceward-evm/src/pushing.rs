//! Getting a nonce spent: the effect's own, or an earlier one of its account that holds it up.
//!
//! Whatever is done here is done at a nonce that is already reserved, so at worst it wastes a request. Nothing is
//! broadcast that is not on record, and nothing is signed again unless the account's own key signed it before.

use alloy_primitives::{B256, Bytes, U256};
use onceward::operation::NonceView;
use onceward_core::Timestamp;
use onceward_core::nonce::{Act, Claimant, Message, Slot};
use serde_json::json;

use crate::attempt::{Attempt, Sending, Stuck, Terms};
use crate::fees::Fees;
use crate::transaction::{Signed, TRANSFER_GAS};
use crate::{Transaction, Unsigned};

impl Sending<'_> {
    pub(crate) async fn act(&self, act: Act, ahead: Option<u64>) -> Result<NonceView, Stuck> {
        let Attempt { execution, intent, .. } = self.attempt;
        execution.nonce(&self.account, intent, act, ahead).await.map_err(|error| Stuck::Hopeless(error.to_string()))
    }

    pub(crate) async fn market(&self) -> Result<Fees, Stuck> {
        self.attempt.chain.market().await?.ok_or_else(|| Stuck::Hopeless("the chain has no EIP-1559 fees".to_owned()))
    }

    /// Today's cap if one is set, so that a stuck transaction can be given more; or else that of the reservation.
    pub(crate) fn cap(&self, slot: &Slot) -> u128 {
        self.attempt.settings.max_fee_per_gas.unwrap_or_else(|| Terms::cap_of(slot))
    }

    /// The transactions of a nonce, oldest first. Whatever its account's key has not signed is passed over.
    pub(crate) fn signed<'s>(&self, slot: &'s Slot) -> Vec<(Signed, &'s Message)> {
        let Transaction { sender, chain_id, .. } = self.attempt.transaction;
        let read = |message: &'s Message| {
            let signed = Signed::read(&message.text.parse::<Bytes>().ok()?, *sender)?;
            ((signed.unsigned.chain_id, signed.unsigned.nonce) == (*chain_id, slot.nonce)).then_some((signed, message))
        };
        slot.messages.iter().filter_map(read).collect()
    }

    pub(crate) async fn sign(&self, unsigned: &Unsigned) -> Result<Signed, String> {
        let Attempt { signer, transaction: Transaction { sender, .. }, .. } = self.attempt;
        let reply = signer.sign(unsigned).await.map_err(|why| format!("the signer refused: {why:.300}"))?;
        unsigned.signed(&reply, *sender).ok_or_else(|| format!("the signer did not sign this transaction as {sender}"))
    }

    /// Syncs a transaction. Returns `false` if another came first, and then it must never be broadcast.
    pub(crate) async fn record(&self, slot: &Slot, signed: &Signed, filler: bool) -> Result<bool, Stuck> {
        let (nonce, had, text) = (slot.nonce, slot.messages.len(), signed.raw.to_string());
        let now = self.act(Act::Sign { nonce, had, message: text.clone(), filler }, Some(nonce)).await?.ahead;
        Ok(now.is_some_and(|(slot, _)| slot.messages.iter().any(|message| message.text == text)))
    }

    fn is_overdue(&self, since: Timestamp) -> bool {
        since.until(self.attempt.execution.now()) >= self.attempt.settings.bump_after.into()
    }

    /// What the node says of a broadcast is only ever shown to people.
    async fn broadcast(&self, signed: &Signed) -> Result<B256, Stuck> {
        let sent = self.attempt.chain.node.ask::<B256>("eth_sendRawTransaction", json!([signed.raw])).await;
        let (hash, nonce) = (signed.hash(), signed.unsigned.nonce);
        sent.map(|_| hash).map_err(|why| Stuck::Passing(format!("transaction {hash} has nonce {nonce}, and {why}")))
    }

    async fn replace(&self, slot: &Slot, unsigned: Unsigned, filler: bool) -> Result<B256, Stuck> {
        let signed = self.sign(&unsigned).await.map_err(Stuck::Passing)?;
        match self.record(slot, &signed, filler).await? {
            true => self.broadcast(&signed).await,
            false => Err(Stuck::Passing(format!("another run is seeing to nonce {}", slot.nonce))),
        }
    }

    /// Sees that the node has the latest transaction of a nonce, and returns its hash. The fee is raised only once the
    /// nonce `is_next`, since until then no fee would help.
    pub(crate) async fn push(&self, slot: &Slot, is_next: bool) -> Result<B256, Stuck> {
        self.push_within(slot, if is_next { self.cap(slot) } else { 0 }).await
    }

    async fn push_within(&self, slot: &Slot, cap: u128) -> Result<B256, Stuck> {
        let unreadable = || Stuck::Passing(format!("nonce {} has nothing that its account has signed", slot.nonce));
        let (last, message) = self.signed(slot).pop().ok_or_else(unreadable)?;
        let known = match self.attempt.chain.knows(last.hash()).await? {
            true => Ok(last.hash()),
            // If the node takes it, it gets a chance at its present fee.
            false => match self.broadcast(&last).await {
                Ok(hash) => return Ok(hash),
                refused => refused,
            },
        };
        if !self.is_overdue(message.time) || cap == 0 {
            return known;
        }
        match last.unsigned.fees().raised(self.market().await?, cap) {
            Some(fees) => self.replace(slot, last.unsigned.offering(fees), message.filler).await,
            None => known.and_then(|hash| {
                Err(Stuck::Passing(format!(
                    "transaction {hash} is pending with nonce {}, at its fee cap of {cap}",
                    slot.nonce
                )))
            }),
        }
    }

    /// Sees to the nonce that the account is waiting at, if its own effect does not.
    pub(crate) async fn clear(&self, nonce: u64, ahead: Option<(Slot, Claimant)>, own: &Slot) -> Result<(), Stuck> {
        let Attempt { chain, transaction, settings, .. } = self.attempt;
        let Some((slot, claimant)) = ahead else {
            // It was used outside the ledger. Only if the node has lost that transaction is there a gap.
            let is_gap = self.began.elapsed() >= settings.bump_after
                && chain.count(transaction.sender, "pending").await? <= nonce;
            return if is_gap { self.fill(&Slot::vacant(nonce), own).await } else { Ok(()) };
        };
        let (signed, reserved) = (self.signed(&slot), slot.reservation.as_ref().map(|it| it.time).unwrap_or_default());
        match (claimant, signed.last()) {
            (Claimant::Driving, _) => Ok(()),
            (_, Some((_, last))) if last.filler => self.push_within(&slot, self.cap(own)).await.map(drop),
            (Claimant::Away | Claimant::Done, Some(_)) => {
                self.push_within(&slot, Terms::cap_of(&slot).min(self.cap(own))).await.map(drop)
            }
            (Claimant::Away, None) if !self.is_overdue(reserved) => Ok(()),
            // What a cancelled run has got into the pool is outbid only if it is stuck there.
            (Claimant::Gone, Some((last, message)))
                if !self.is_overdue(message.time) && chain.knows(last.hash()).await? =>
            {
                Ok(())
            }
            _ => self.fill(&slot, own).await,
        }
    }

    /// Spends a nonce on a transfer of nothing from the account to itself.
    async fn fill(&self, slot: &Slot, own: &Slot) -> Result<(), Stuck> {
        let (ours, market, cap) = (self.attempt.transaction, self.market().await?, self.cap(own));
        let nothing = Transaction { to: ours.sender, value: U256::ZERO, data: Bytes::new(), gas: None, ..ours.clone() };
        let gas = self.attempt.chain.simulate(&nothing).await?.map_or(TRANSFER_GAS, |simulation| simulation.gas);
        let outbidding = self.signed(slot).last().and_then(|(last, _)| last.unsigned.fees().raised(market, cap));
        let filler = Unsigned::new(&nothing, slot.nonce, gas, outbidding.unwrap_or(market.within(cap)));
        let filled = self.replace(slot, filler, true).await;
        filled.map(drop).map_err(|why| Stuck::Passing(format!("a transfer of nothing to itself failed: {why}")))
    }
}
