//! Choosing a gas limit that the chain will take. One that it will not take holds up every later nonce of the account.
//!
//! Ethereum caps a transaction at 16,777,216 gas (EIP-7825). Other chains have a higher cap or none, no method tells
//! which, and a simulation ignores the cap. So for a limit over that figure the node is asked with a decoy: a
//! transaction with the same limit, from a new account that cannot pay for it. Nodes check the limit before the balance,
//! so the reason for which they turn the decoy down is the answer.

use alloy_primitives::{B256, Bytes, U256, keccak256};
use serde_json::json;

use crate::attempt::{Attempt, Stuck};
use crate::fees::Fees;
use crate::node::Trouble;
use crate::transaction::TRANSFER_GAS;
use crate::{Key, Signer, Transaction, Unsigned};

const EIP_7825_CAP: u64 = 1 << 24;
/// More wei than there are, so that a decoy can never be mined, whoever funds its account.
const DECOY_WEI: u128 = 1 << 120;

impl Attempt<'_> {
    /// The limit for a transaction whose simulation took `needed`. The inner error says why there is none.
    pub(crate) async fn gas_limit(&self, needed: u64, fees: Fees) -> Result<Result<u64, String>, Stuck> {
        let room = self.chain.block("latest").await?.gas_limit.to::<u64>();
        let (least, margin) = match self.transaction.gas {
            Some(given) => (given, 0),
            None => (needed, if needed > TRANSFER_GAS { needed / 5 } else { 0 }),
        };
        if least > room {
            return Ok(Err(format!("its gas of {least} is over the {room} that a block holds")));
        }
        let wanted = least.saturating_add(margin).min(room);
        if wanted <= EIP_7825_CAP {
            return Ok(Ok(wanted));
        }
        // The margin is ours, so it gives way: first to EIP-7825's cap, and on a chain with a higher one, altogether.
        let fallback = least.max(EIP_7825_CAP);
        Ok(match self.takes_gas(wanted, fees).await {
            Ok(true) => Ok(wanted),
            _ if least <= EIP_7825_CAP => Ok(fallback),
            Ok(false) if fallback < wanted && self.takes_gas(fallback, fees).await? => Ok(fallback),
            Ok(false) => Err(format!(
                "its gas of {least} is over this chain's cap for one transaction, which on Ethereum is {EIP_7825_CAP} \
                 (EIP-7825); give it less gas, or split its work"
            )),
            Err(unknown) => return Err(unknown),
        })
    }

    async fn takes_gas(&self, gas: u64, fees: Fees) -> Result<bool, Stuck> {
        let unknown = |why: &dyn std::fmt::Display| {
            Stuck::Passing(format!("it is not known whether this chain takes a transaction with {gas} gas: {why}"))
        };
        let key = Key::parse(&keccak256(format!("decoy {}", self.intent)).to_string()).map_err(|why| unknown(&why))?;
        let (sender, chain_id) = (key.address(), self.chain.id());
        let value = U256::from(DECOY_WEI);
        let decoy = Transaction { chain_id, sender, to: sender, value, data: Bytes::new(), gas: None };
        let decoy = Unsigned::new(&decoy, 0, gas, fees);
        let signature = key.sign(&decoy).await.map_err(|why| unknown(&why))?;
        let signed = decoy.signed(&signature, sender).ok_or_else(|| unknown(&"no decoy could be signed"))?;
        match self.chain.node.ask::<B256>("eth_sendRawTransaction", json!([signed.raw])).await {
            Err(Trouble::Refused(_, refusal)) if refusal.proves_too_much_gas() => Ok(false),
            Err(Trouble::Refused(_, refusal)) if refusal.proves_lack_of_funds() => Ok(true),
            Err(trouble) => Err(unknown(&trouble)),
            Ok(_) => Err(unknown(&"the node accepts transactions without checking them")),
        }
    }
}
