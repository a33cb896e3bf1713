//! What can be asked for: a new record, and the actions on one.

use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

use super::Data;
use crate::{RecordId, RunId, Seq, Time, is_default};

/// What somebody intends, and who is to do it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Declaration {
    /// What is to be done, in words that will be enough for somebody who knows nothing else.
    pub intent: String,
    /// The name of a contract. Its latest version applies.
    #[serde(default, skip_serializing_if = "is_default")]
    pub contract: Option<String>,
    /// What must be met. A contract's rules read this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub criteria: Option<Data>,
    /// The name of the key that is to do it. By default, the caller's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub performer: Option<String>,
    /// An active record of the caller's, of which this is a part.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent: Option<RecordId>,
    /// A name of the caller's own for it. Declaring the same again then returns the same record.
    #[serde(rename = "ref", default, skip_serializing_if = "is_default")]
    pub reference: Option<String>,
    /// When it expires.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deadline: Option<Time>,
    /// How long active work may show no progress before it is flagged as stalled. An hour by default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stall_after_seconds: Option<u32>,
}

impl Declaration {
    /// The caller's own intent, with nothing else.
    pub fn new(intent: impl Into<String>) -> Self {
        Self { intent: intent.into(), ..Self::default() }
    }
}

/// What a verdict says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "with none, its schema is a plain list of words")]
pub enum Decision {
    Accept,
    Revise,
    Reject,
}

crate::as_word!(Decision, to_lowercase);

macro_rules! actions {
    ($(#[doc = $doc:literal] $word:literal => $name:ident { $($(#[$about:meta])* $field:ident: $type:ty,)* })*) => {
        /// Something that a party does to a record.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        #[non_exhaustive]
        pub enum Action {
            $(#[doc = $doc] #[serde(rename = $word)] $name { $($(#[$about])* $field: $type,)* },)*
        }

        /// An action without its body. Of those that are open to a caller, the first here is the way forward.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Verb { $(#[doc = $doc] $name,)* }

        impl Action {
            /// Which it is.
            pub fn verb(&self) -> Verb {
                match self { $(Self::$name { .. } => Verb::$name,)* }
            }
        }

        impl Verb {
            /// Every one, in order.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// Its name in routes and commands.
            pub fn word(self) -> &'static str {
                match self { $(Self::$name => $word,)* }
            }

            /// What it does, in a sentence.
            pub fn summary(self) -> &'static str {
                match self { $(Self::$name => $doc.trim_ascii(),)* }
            }

            /// The JSON Schema of its body.
            pub fn schema(self, generator: &mut SchemaGenerator) -> Schema {
                match self {$(
                    Self::$name => {
                        #[derive(JsonSchema)]
                        #[schemars(deny_unknown_fields)]
                        #[allow(dead_code, reason = "only its schema is used")]
                        struct Body { $($(#[$about])* $field: $type,)* }
                        Body::json_schema(generator)
                    }
                )*}
            }
        }
    };
}

actions! {
    /// Agree to do this work.
    "accept" => Accept {
        /// The `revision` of the record that you read.
        revision: Option<Seq>,
    }
    /// Let the performer begin.
    "activate" => Activate {
        /// The `revision` of the record that you read.
        revision: Option<Seq>,
    }
    /// Judge the work that was submitted.
    "verdict" => Verdict {
        /// Accept it, send it back to be revised, or reject it for good.
        decision: Decision,
        /// The `seq` of the completion that is judged.
        completion: Seq,
        /// Why.
        reason: Option<String>,
    }
    /// Refuse the performer's request to cancel, so that the work goes on.
    "keep" => Keep {
        /// Why.
        reason: Option<String>,
    }
    /// Do the work, and then report it done with its evidence. Only this can fulfil the record.
    "completion" => Completion {
        /// What shows that the work is done.
        evidence: Option<Data>,
    }
    /// Note how far the work has come, for yourself after a restart. This does not finish it.
    "progress" => Progress {
        /// What has been done, and what is next.
        note: String,
        /// Anything else worth keeping.
        data: Option<Data>,
    }
    /// Tie a run to this record, so that rules can read what its effects returned.
    "tie" => Tie {
        /// The id of a run that you started after the record was made.
        run: RunId,
    }
    /// Refuse to do this work.
    "decline" => Decline {
        /// Why.
        reason: Option<String>,
    }
    /// Propose the work to another performer, who gets its progress so far.
    "reassign" => Reassign {
        /// The name of that performer's key.
        performer: String,
        /// Why.
        reason: Option<String>,
        /// The `revision` of the record that you read.
        revision: Option<Seq>,
    }
    /// Change the criteria, which is possible only until the work is accepted.
    "amend" => Amend {
        /// The new criteria, whole.
        criteria: Data,
    }
    /// Give the work up, NOT completed. From the performer of another's record, this only asks the principal to.
    "cancel" => Cancel {
        /// Why.
        reason: String,
    }
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.word())
    }
}
