//! The notary: its key, the seals that it signs, and the witness of what it has signed.

pub(crate) mod key_file;
pub(crate) mod sealer;
mod term;
pub(crate) mod witness;

pub(crate) use self::term::{Notary, Term, next_entry, read_ring};
