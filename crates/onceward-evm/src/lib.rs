//! Transactions on Ethereum and its kin, as effects.
//!
//! A chain acts on one transaction for each nonce of an account. So an effect reserves one nonce, for ever, and every
//! transaction that it signs is synced before it is broadcast. From then on only the chain says what has happened: no
//! timeout and no error message is taken to mean anything.
//!
//! ```no_run
//! use onceward::{Context, Result};
//! use onceward_evm::{Address, Chain, Fate, Key, U256, Wallet};
//!
//! async fn pay(cx: Context, to: Address) -> Result<bool> {
//!     let key = Key::parse(&std::env::var("PAYER_KEY").unwrap_or_default())?;
//!     let wallet = Wallet::new(Chain::new("http://127.0.0.1:8545", 31337)?, key);
//!     let fate = wallet.send(&cx, to).value(U256::from(1_000)).once("invoice-17").run().await?;
//!     Ok(matches!(fate, Fate::Succeeded(_)))
//! }
//! ```

mod attempt;
mod chain;
mod fees;
mod gas;
mod node;
mod pushing;
mod refusal;
#[doc(hidden)]
pub mod sending;
mod signer;
mod transaction;
mod wallet;

pub use alloy_primitives::{Address, B256, Bytes, U256};
pub use attempt::{Depth, Settings};
pub use chain::{Chain, Log, Receipt, Simulation, Unreadable};
pub use sending::Fate;
pub use signer::{Key, Signer};
#[doc(hidden)]
pub use transaction::Transaction;
pub use transaction::{Unsigned, address};
pub use wallet::{Transfer, Wallet};
