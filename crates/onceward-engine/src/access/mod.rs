//! Who the caller is, and what it may do.

pub(crate) mod api_keys;
mod authorize;
mod confine;
mod links;
pub(crate) mod tokens;
