//! Reading a chain.

use alloy_primitives::{Address, B256, Bytes, U64, U128, U256};
use onceward::{Json, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Transaction;
use crate::fees::Fees;
use crate::node::{Node, Trouble};

/// The selector of ERC-20's `balanceOf(address)`.
const BALANCE_OF: [u8; 4] = [0x70, 0xa0, 0x82, 0x31];
/// The most pending nonces that are listed.
const MAX_PENDING: usize = 10_000;

/// A chain, by way of one node. Its readers record nothing: call them from `reconcile`, or from a step.
#[derive(Clone)]
pub struct Chain {
    pub(crate) node: Node,
    id: u64,
}

/// Why a chain could not be read.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreadable(pub(crate) String);

impl From<Trouble> for Unreadable {
    fn from(trouble: Trouble) -> Self {
        Self(trouble.to_string())
    }
}

/// An event that a transaction emits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Log {
    pub address: Address,
    pub topics: Vec<B256>,
    pub data: Bytes,
}

/// What a transaction would do, were it run on the latest block.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Simulation {
    /// What its call returns.
    pub output: Bytes,
    /// The gas that it needs.
    pub gas: u64,
    /// Its events, unless the node lacks `eth_simulateV1`.
    pub logs: Option<Vec<Log>>,
}

/// A transaction that is in a block.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Receipt {
    pub hash: B256,
    pub nonce: u64,
    pub block_number: u64,
    pub block_hash: B256,
    pub gas_used: u64,
    /// What was paid for each unit of gas, in wei.
    pub gas_price: U256,
    pub logs: Vec<Log>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Block {
    pub(crate) number: U64,
    pub(crate) hash: B256,
    pub(crate) gas_limit: U64,
    base_fee_per_gas: Option<U128>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawReceipt {
    status: U64,
    block_number: Option<U64>,
    block_hash: Option<B256>,
    gas_used: U64,
    effective_gas_price: U256,
    logs: Vec<Log>,
}

impl Chain {
    /// The chain with this id. Each use checks that the node at `url` is on it.
    pub fn new(url: &str, id: u64) -> Result<Self> {
        Ok(Self { node: Node::new(url)?, id })
    }

    /// Its id.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// What `owner` has of the chain's own coin, in wei.
    pub async fn balance(&self, owner: Address) -> Result<U256, Unreadable> {
        self.check().await??;
        Ok(self.node.ask("eth_getBalance", json!([owner, "latest"])).await?)
    }

    /// What `owner` has of an ERC-20 token, in its smallest unit.
    pub async fn token_balance(&self, token: Address, owner: Address) -> Result<U256, Unreadable> {
        self.check().await??;
        let data = Bytes::from([&BALANCE_OF[..], owner.into_word().as_slice()].concat());
        let word: Bytes = self.node.ask("eth_call", json!([{"to": token, "data": data}, "latest"])).await?;
        let balance = word.first_chunk::<32>().map(|word| U256::from_be_bytes(*word));
        balance.ok_or_else(|| Unreadable(format!("{token} is not an ERC-20 token on chain {}", self.id)))
    }

    /// The nonces of the transactions from `sender` that the node has, and that could go into the next blocks.
    pub async fn pending(&self, sender: Address) -> Result<Vec<u64>, Unreadable> {
        self.check().await??;
        let end = self.count(sender, "pending").await?;
        Ok((self.count(sender, "latest").await?..end).take(MAX_PENDING).collect())
    }

    /// The inner error says that the node is on another chain.
    pub(crate) async fn check(&self) -> Result<Result<(), Unreadable>, Trouble> {
        let found = self.node.ask::<U64>("eth_chainId", json!([])).await?.to::<u64>();
        Ok((found == self.id)
            .then_some(())
            .ok_or_else(|| Unreadable(format!("the node is on chain {found}, not {}", self.id))))
    }

    /// How many of `sender`'s nonces have been spent as of the block `at`.
    pub(crate) async fn count(&self, sender: Address, at: &str) -> Result<u64, Trouble> {
        Ok(self.node.ask::<U64>("eth_getTransactionCount", json!([sender, at])).await?.to())
    }

    pub(crate) async fn block(&self, at: impl Serialize) -> Result<Block, Trouble> {
        self.node.ask("eth_getBlockByNumber", json!([at, false])).await
    }

    /// Whether the block with this number and hash is part of the chain.
    pub(crate) async fn is_canonical(&self, number: u64, hash: B256) -> Result<bool, Trouble> {
        let block: Option<Block> = self.node.ask("eth_getBlockByNumber", json!([U64::from(number), false])).await?;
        Ok(block.is_some_and(|block| block.hash == hash))
    }

    /// What a transaction should now offer. There is nothing to go by on a chain without EIP-1559.
    pub(crate) async fn market(&self) -> Result<Option<Fees>, Trouble> {
        let Some(base) = self.block("latest").await?.base_fee_per_gas else { return Ok(None) };
        Ok(Some(Fees::market(base.to(), self.node.ask::<U128>("eth_maxPriorityFeePerGas", json!([])).await?.to())))
    }

    /// The receipt of a transaction that is in a canonical block, and whether it succeeded.
    pub(crate) async fn receipt(&self, hash: B256, nonce: u64) -> Result<Option<(Receipt, bool)>, Trouble> {
        let raw: Option<RawReceipt> = self.node.ask("eth_getTransactionReceipt", json!([hash])).await?;
        let Some(RawReceipt {
            status,
            block_number: Some(number),
            block_hash: Some(block_hash),
            gas_used,
            effective_gas_price,
            logs,
        }) = raw
        else {
            return Ok(None);
        };
        let (block_number, gas_used, gas_price) = (number.to(), gas_used.to(), effective_gas_price);
        let receipt = Receipt { hash, nonce, block_number, block_hash, gas_used, gas_price, logs };
        Ok(self.is_canonical(block_number, block_hash).await?.then_some((receipt, !status.is_zero())))
    }

    /// Whether the node has a transaction, in a block or in its pool.
    pub(crate) async fn knows(&self, hash: B256) -> Result<bool, Trouble> {
        Ok(self.node.ask::<Option<serde::de::IgnoredAny>>("eth_getTransactionByHash", json!([hash])).await?.is_some())
    }

    /// The inner error says why the transaction would fail. The simulation has no logs yet.
    pub(crate) async fn simulate(&self, it: &Transaction) -> Result<Result<Simulation, String>, Trouble> {
        let both = async {
            let output = self.node.ask("eth_call", json!([as_call(it), "latest"])).await?;
            let gas = self.node.ask::<U64>("eth_estimateGas", json!([as_call(it), "latest"])).await?.to();
            Ok(Simulation { output, gas, logs: None })
        };
        match both.await {
            Err(Trouble::Refused(_, refusal)) if refusal.proves_failure() => Ok(Err(refusal.message)),
            both => both.map(Ok),
        }
    }

    /// The events that the transaction would emit, or nothing if the node has no way to tell.
    pub(crate) async fn simulate_logs(&self, it: &Transaction) -> Result<Option<Vec<Log>>, Trouble> {
        let blocks = json!([{"blockStateCalls": [{"calls": [as_call(it)]}]}, "latest"]);
        match self.node.ask::<Json>("eth_simulateV1", blocks).await {
            Ok(played) => Ok(Deserialize::deserialize(&played[0]["calls"][0]["logs"]).unwrap_or(None)),
            Err(Trouble::Refused(_, refusal)) if refusal.proves_lack_of_method() => Ok(None),
            Err(trouble) => Err(trouble),
        }
    }
}

fn as_call(it: &Transaction) -> Json {
    let mut call = json!({"from": it.sender, "to": it.to, "value": it.value, "data": it.data});
    it.gas.inspect(|gas| call["gas"] = json!(U64::from(*gas)));
    call
}
