//! Checking the caller's role against the right that an operation's row names.

use onceward_core::Result;
use onceward_protocol::Operation;

use crate::Engine;

impl Engine {
    pub(crate) fn authorize(&self, operation: &Operation) -> Result<()> {
        let row = operation.row();
        self.caller.check(row.right, row.name).map(drop)
    }
}
