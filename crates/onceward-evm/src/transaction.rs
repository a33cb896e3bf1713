//! Transactions of type 2 (EIP-1559), and their bytes.

use alloy_primitives::{Address, B256, Bytes, Signature, U256, keccak256};
use alloy_rlp::{RlpDecodable, RlpEncodable};
use onceward::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::fees::Fees;

const TYPE: u8 = 2;
/// Nodes take no larger transaction than 128 KiB.
const MAX_DATA_BYTES: usize = 127 << 10;
/// The gas of a plain transfer.
pub(crate) const TRANSFER_GAS: u64 = 21_000;

/// Reads an address. One in mixed case must have a right checksum (EIP-55), since that is how a slip is caught.
pub fn address(text: &str) -> Result<Address> {
    let invalid = |why| Error::Invalid(format!("an address must be 0x and 40 hex digits{why}"));
    let digits = text.strip_prefix("0x").filter(|digits| digits.len() == 40).ok_or_else(|| invalid(""))?;
    let address: Address = digits.parse().map_err(|_| invalid(""))?;
    let is_mixed = digits.contains(char::is_lowercase) && digits.contains(char::is_uppercase);
    if is_mixed && address.to_checksum(None) != text {
        Err(invalid(", and its checksum is wrong"))
    } else {
        Ok(address)
    }
}

/// What an agent means to send. These are the arguments of its effect.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Transaction {
    pub chain_id: u64,
    pub sender: Address,
    pub to: Address,
    /// In wei.
    #[serde(with = "decimal")]
    pub value: U256,
    pub data: Bytes,
    /// The limit. By default, a fifth more than the simulation needs, as far as the chain allows.
    pub gas: Option<u64>,
}

/// Whoever approves a transaction should be able to read its amount.
mod decimal {
    pub(super) fn serialize<S: serde::Serializer>(value: &super::U256, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(value)
    }

    pub(super) fn deserialize<'de, D: serde::Deserializer<'de>>(from: D) -> Result<super::U256, D::Error> {
        serde::Deserialize::deserialize(from)
    }
}

impl Transaction {
    /// Refuses one that no node would take.
    pub fn check(&self) -> Result<()> {
        match self.data.len() {
            ..=MAX_DATA_BYTES => Ok(()),
            len => Err(Error::Invalid(format!("the data has {len} bytes, over the limit of {MAX_DATA_BYTES}"))),
        }
    }
}

/// What a signer is asked to sign. Its fields are in the order of its bytes.
#[derive(Clone, Debug, PartialEq, Eq, RlpEncodable, RlpDecodable)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Unsigned {
    pub chain_id: u64,
    pub nonce: u64,
    pub max_priority_fee_per_gas: u128,
    pub max_fee_per_gas: u128,
    pub gas: u64,
    pub to: Address,
    pub value: U256,
    pub data: Bytes,
    /// Always empty.
    access_list: Vec<Bytes>,
}

/// A transaction whose signature is known to be its sender's.
#[derive(Clone, Debug)]
pub(crate) struct Signed {
    pub(crate) unsigned: Unsigned,
    pub(crate) raw: Bytes,
}

/// The items of an RLP list.
fn items(mut list: &[u8]) -> Option<&[u8]> {
    alloy_rlp::Header::decode_bytes(&mut list, true).ok().filter(|_| list.is_empty())
}

fn list(items: &[u8]) -> Vec<u8> {
    let mut list = Vec::new();
    alloy_rlp::Header { list: true, payload_length: items.len() }.encode(&mut list);
    [&list, items].concat()
}

impl Unsigned {
    pub(crate) fn new(it: &Transaction, nonce: u64, gas: u64, fees: Fees) -> Self {
        let Transaction { chain_id, to, value, data, .. } = it.clone();
        let (max_fee_per_gas, max_priority_fee_per_gas) = (fees.most, fees.tip);
        Self {
            chain_id,
            nonce,
            max_priority_fee_per_gas,
            max_fee_per_gas,
            gas,
            to,
            value,
            data,
            access_list: Vec::new(),
        }
    }

    pub(crate) fn fees(&self) -> Fees {
        Fees { most: self.max_fee_per_gas, tip: self.max_priority_fee_per_gas }
    }

    pub(crate) fn offering(&self, Fees { most, tip }: Fees) -> Self {
        Self { max_fee_per_gas: most, max_priority_fee_per_gas: tip, ..self.clone() }
    }

    /// The hash that is signed.
    pub fn hash(&self) -> B256 {
        keccak256([&[TYPE], alloy_rlp::encode(self).as_slice()].concat())
    }

    /// Takes a signer's reply: a signature of 65 bytes, or the whole transaction. It must be this one, from `sender`.
    pub(crate) fn signed(&self, reply: &[u8], sender: Address) -> Option<Signed> {
        let Ok(signature) = Signature::from_raw(reply).map(|signature| signature.normalized_s()) else {
            return Signed::read(reply, sender).filter(|signed| signed.unsigned == *self);
        };
        let (own, mut rest) = (alloy_rlp::encode(self), alloy_rlp::encode(signature.v()));
        rest.extend([signature.r(), signature.s()].iter().flat_map(alloy_rlp::encode));
        Signed::read(&[vec![TYPE], list(&[items(&own)?, &rest].concat())].concat(), sender)
    }
}

impl Signed {
    /// Reads the bytes of a transaction, if `sender` has signed it.
    pub(crate) fn read(raw: &[u8], sender: Address) -> Option<Self> {
        let all = items(raw.strip_prefix(&[TYPE])?)?;
        let mut rest = all;
        for _ in 0..9 {
            let header = alloy_rlp::Header::decode(&mut rest).ok()?;
            rest = rest.get(header.payload_length..)?;
        }
        let unsigned: Unsigned = alloy_rlp::decode_exact(list(&all[..all.len() - rest.len()])).ok()?;
        let Rsv { parity, r, s } = alloy_rlp::decode_exact(list(rest)).ok()?;
        let signature = Some(Signature::new(r, s, parity)).filter(|it| it.normalize_s().is_none())?;
        let signer = signature.recover_address_from_prehash(&unsigned.hash()).ok()?;
        (signer == sender).then(|| Self { unsigned, raw: raw.to_vec().into() })
    }

    pub(crate) fn hash(&self) -> B256 {
        keccak256(&self.raw)
    }
}

#[derive(RlpDecodable)]
struct Rsv {
    parity: bool,
    r: U256,
    s: U256,
}
