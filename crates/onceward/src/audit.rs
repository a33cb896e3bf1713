//! Exporting and verifying.
//!
//! There is one verifier, and it reads bundles. A store or a server is verified by exporting it into that verifier, in
//! the caller's own process, so a server's word is never taken for an entry. A bundle has no indexes, so those are
//! checked by the engine that has the store.

pub use onceward_engine::audit::{Progress, PublicKey, SignedSeal, Trust, Verified, export, verify, verify_bundle};

use crate::Result;
use crate::operation::{Backend, Operation, Reply};

#[async_trait::async_trait]
impl Backend for crate::Runtime {
    async fn execute(&self, operation: Operation) -> Result<Reply> {
        self.client().send(operation).await
    }
}
