//! Who signs. No key ever reaches the store.

use alloy_primitives::{Address, Signature, hex};
use async_trait::async_trait;
use k256::ecdsa::SigningKey;
use onceward::{Error, Result};

use crate::Unsigned;

/// The holder of an account's key.
#[async_trait]
pub trait Signer: Send + Sync {
    /// The account.
    fn address(&self) -> Address;

    /// Returns a signature of [`Unsigned::hash`] in 65 bytes, or the whole signed transaction, or why it will not.
    ///
    /// It is also asked for the same transaction at higher fees, and for transactions that clear earlier nonces of the
    /// account. It must never broadcast anything.
    async fn sign(&self, transaction: &Unsigned) -> Result<Vec<u8>, String>;
}

/// A private key in this process's memory.
#[derive(Clone)]
pub struct Key(SigningKey);

impl Key {
    /// Reads 64 hex digits.
    pub fn parse(text: &str) -> Result<Self> {
        let bytes = hex::decode_to_array::<_, 32>(text.trim()).ok();
        let key = bytes.and_then(|bytes| SigningKey::from_slice(&bytes).ok());
        key.map(Self).ok_or_else(|| Error::Invalid("a private key must be 64 hex digits, and not zero".to_owned()))
    }
}

#[async_trait]
impl Signer for Key {
    fn address(&self) -> Address {
        Address::from_private_key(&self.0)
    }

    async fn sign(&self, transaction: &Unsigned) -> Result<Vec<u8>, String> {
        let signed =
            self.0.sign_prehash_recoverable(transaction.hash().as_slice()).map_err(|error| error.to_string())?;
        Ok(Signature::from(signed).as_bytes().to_vec())
    }
}
