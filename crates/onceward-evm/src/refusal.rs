//! What a node's error proves.
//!
//! Its code proves next to nothing: geth uses -32000 for a call that runs out of gas, and also for `header not found`
//! and a timeout. So only wordings that are known to be about the transaction count. Any other error may pass.

use serde::Deserialize;

/// The code for a call that reverted.
const REVERTED: i64 = 3;
/// The codes for a method that the node lacks (EIP-1474).
const NO_SUCH_METHOD: [i64; 2] = [-32601, -32004];
const LACKS_METHOD: &[&str] = &["method not found", "not supported", "unsupported method", "does not exist"];
const LACKS_FUNDS: &[&str] = &[
    "insufficient funds",
    "insufficientfunds",
    "insufficient balance for transfer",
    "insufficient sender balance",
    "cost exceeds account balance",
];
const TOO_MUCH_GAS: &[&str] = &["gas limit too high", "gas too high", "exceeds block gas limit", "gaslimitcapexceeded"];
/// How an execution can fail. The nodes that are built on revm put `EVM error` before each of their reasons.
const HALTS: &[&str] = &[
    "revert",
    "evm error",
    "out of gas",
    "gas required exceeds",
    "gas uint64 overflow",
    "intrinsic gas",
    "floor data gas",
    "invalid jump",
    "invalid opcode",
    "stack underflow",
    "stack limit reached",
    "max call depth",
    "write protection",
    "return data out of bounds",
];

/// A JSON-RPC error.
#[derive(Debug, Deserialize)]
pub(crate) struct Refusal {
    pub(crate) code: i64,
    pub(crate) message: String,
}

impl Refusal {
    fn says(&self, wordings: &[&str]) -> bool {
        let message = self.message.to_lowercase();
        wordings.iter().any(|wording| message.contains(wording))
    }

    /// Whether the node has tried the call, and the call has failed.
    pub(crate) fn proves_failure(&self) -> bool {
        self.code == REVERTED || self.says(HALTS) || self.proves_lack_of_funds() || self.proves_too_much_gas()
    }

    pub(crate) fn proves_lack_of_funds(&self) -> bool {
        self.says(LACKS_FUNDS)
    }

    pub(crate) fn proves_too_much_gas(&self) -> bool {
        self.says(TOO_MUCH_GAS)
    }

    pub(crate) fn proves_lack_of_method(&self) -> bool {
        NO_SUCH_METHOD.contains(&self.code) || self.says(LACKS_METHOD)
    }
}
