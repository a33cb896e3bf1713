//! Randomness from the system.

use onceward_core::{Error, Result};

/// `N` random bytes.
pub fn bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| Error::Key(format!("the system gave no random bytes: {error}")))?;
    Ok(bytes)
}

/// A UUID of version 4.
pub fn uuid() -> Result<uuid::Uuid> {
    Ok(uuid::Builder::from_random_bytes(bytes()?).into_uuid())
}
