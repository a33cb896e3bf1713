//! The local engine: it joins the core's decisions, the ledger's signatures and a store.
//!
//! Every write has one shape: load the journals, let the core decide, sign, and append if no journal has grown since.
//! If one has, start again from the load. No lock is held along the way that another process needs, so a caller that
//! stalls blocks nobody.
//!
//! `dispatch` leads from each operation to its method. Folders import one way, from the top of this table down:
//!
//! | Folder | Subject |
//! |---|---|
//! | `storage` | Finding, opening, backing up and copying stores |
//! | `ledger` | Proofs, exports, erasure, holds and the rotation of the key |
//! | `queries` | Reading runs |
//! | `feeds` | Streams, lifecycle events and webhooks |
//! | `fleet` | Workers and servers |
//! | `runs`, `records` | Changing runs; declaring, changing and reading records |
//! | `access` | API keys and rights |
//! | `journal` | Loading, caching and appending to journals |
//! | `notary` | The signing key, seals and the witness |
//!
//! Programs use this through the crate `onceward`, which exports what is public.

mod access;
pub mod audit;
mod blocking;
mod clock;
mod dispatch;
mod engine;
mod feeds;
mod fleet;
pub mod host;
pub mod http;
mod journal;
mod ledger;
mod notary;
pub mod options;
mod queries;
pub mod random;
mod records;
mod runs;
pub mod schema;
mod storage;

use std::path::PathBuf;
use std::sync::Arc;

use onceward_core::Result;
use onceward_protocol::Backend;
use onceward_store::Store;

pub use self::clock::Clock;
use self::engine::Engine;
use self::notary::key_file::KeyPlace;
pub use self::options::{Options, Secret};
use self::storage::opening::Start;

/// Opens the store that `options` names. They are left with the store's full name, and its clock if it has one.
pub async fn open(options: &mut Options) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Engine::open(options, Start::Ordinarily).await?))
}

/// An engine on a store of the caller's own, such as the simulation's.
#[doc(hidden)]
pub async fn open_on(store: Arc<dyn Store>, key_file: PathBuf, options: &Options) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Engine::on(store, &KeyPlace::File(key_file), options).await?))
}
