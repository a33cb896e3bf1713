//! Checking the caller's role against the right that an operation's row names, and a token against the request.

use onceward_core::Result;
use onceward_protocol::{Operation, Row};

use super::confine::{ability_for, check_request};
use crate::Engine;

impl Engine {
    /// As much as can be checked before the request has been read.
    pub(crate) fn authorize_row(&self, row: Row) -> Result<()> {
        if let Some(claims) = &self.token {
            claims.check_time(self.clock.now())?;
            claims.check_ability(row.name, ability_for(row))?;
        }
        self.caller.check(row.right, row.name).map(drop)
    }

    pub(crate) fn authorize(&self, operation: &Operation) -> Result<()> {
        self.authorize_row(operation.row())?;
        self.token.as_ref().map_or(Ok(()), |claims| check_request(claims, operation))
    }
}
