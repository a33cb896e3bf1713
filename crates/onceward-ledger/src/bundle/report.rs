//! Saying what a verification proved, and what it could not.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Trust;
use super::journals::Tally;
use crate::{Ring, Seal};

/// What came of a verification that found nothing wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Verified {
    /// The ledger's id.
    pub ledger: String,
    /// The key that its notary signs with.
    pub public_key: String,
    /// The keys that it had before, oldest first.
    pub earlier_keys: Vec<String>,
    /// Whether the whole ledger was checked, and not only some journals.
    pub whole: bool,
    /// How many journals were.
    pub journals: u64,
    /// How many entries.
    pub entries: u64,
    /// How many of the journals have been erased.
    pub erased: u64,
    /// The size of the seal that they were checked against.
    pub leaves: u64,
    /// What is now known, in sentences.
    pub proved: Vec<String>,
    /// What is not.
    pub unproved: Vec<String>,
}

impl Verified {
    pub(super) fn new(ring: &Ring, seal: Seal, whole: bool, trust: &Trust, tally: Tally) -> Self {
        let Tally { journals, entries, erased, unsealed, verdicts_on_effects, unfinished: (open, named) } = tally;
        let (leaves, kept) = (seal.size, trust.seal.as_ref().map(|kept| kept.claim.size));
        let named = named.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let more = if open > named.split(", ").count() as u64 { ", …" } else { "" };
        let sentences = |all: &[(bool, &str)]| all.iter().filter(|it| it.0).map(|it| it.1.to_owned()).collect();
        let proved = sentences(&[
            (true, "Every signature, link and commitment holds."),
            (trust.key.is_some(), "The notary is the holder of the pinned key."),
            (whole, "Every entry and journal that its own seal covers is there."),
            (!whole && entries > unsealed, "The sealed entries are in the ledger's tree."),
            (kept.is_some(), "The ledger has only grown since the kept seal."),
            (
                true,
                "No effect was completed twice, no question answered twice, and nothing written under a stale lease.",
            ),
            (true, "Every automatic verdict that can be read follows from its rules."),
            (erased > 0, "Every payload that is missing was erased, on the record."),
        ]);
        let unproved = sentences(&[
            (trust.key.is_none(), "Who the notary is: no key was pinned, and anybody can sign a ledger of their own."),
            (kept.is_none(), "That it was not rolled back or rewritten, seal and all: no kept seal was given."),
            (
                kept.is_some_and(|kept| kept < leaves),
                "That nothing later than the kept seal was rolled back or rewritten.",
            ),
            (!whole, "Anything about other journals, such as later rotations, forks, children and business keys."),
            (!whole && open > 0, &format!("That unfinished journals are complete ({open}): {named}{more}.")),
            (
                unsealed > 0,
                &format!("That entries which are not yet sealed ({unsealed}) are part of the ledger's tree."),
            ),
            (erased > 0, &format!("What erased journals ({erased}) held, or that their verdicts were right.")),
            (
                verdicts_on_effects > 0,
                &format!(
                    "That the results of effects which verdicts quote ({verdicts_on_effects}) are those in the runs."
                ),
            ),
            (ring.charter.is_rotating(), "That the previous key has signed nothing since: its rotation is unfinished."),
        ]);
        let (ledger, public_key, earlier_keys) =
            (ring.ledger().to_string(), ring.current().to_string(), ring.earlier());
        Self { ledger, public_key, earlier_keys, whole, journals, entries, erased, leaves, proved, unproved }
    }
}
