//! The operation by which the engine verifies its own ledger.

use onceward_core::Result;
use onceward_ledger::bundle::Trust;
use onceward_protocol::{Verified, Verify};

use crate::{Engine, audit};

impl Engine {
    pub(crate) async fn verify(&self, Verify {}: Verify) -> Result<Verified> {
        let mut trust = Trust::default();
        (trust.key, trust.is_own) = (Some(self.notary.term().ring.current().clone()), true);
        audit::verify(self, trust, &|_, _| {}).await
    }
}
