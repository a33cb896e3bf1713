//! Why a run is not moving, and who can change that.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Json, RunId, Seq};

/// The kinds of wait. Later releases add more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WaitKind {
    /// An effect was begun and its outcome is not known.
    Doubt,
    /// The code no longer makes the calls that were recorded.
    Diverged,
    /// The engine holds a call back, for the reason given.
    Held,
}

impl fmt::Display for WaitKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One reason why a run is not moving.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wait {
    /// What to name in order to end it.
    pub id: String,
    /// What sort of wait it is.
    pub kind: WaitKind,
    /// The name of the call that waits.
    pub name: String,
    /// The entry that it concerns.
    pub seq: Seq,
    /// The facts, as plain JSON. `reason` is always among them.
    pub detail: Json,
}

impl Wait {
    /// A wait about the entry at `seq`.
    pub fn new(kind: WaitKind, name: &str, seq: Seq, detail: Json) -> Self {
        Self { id: format!("{kind}-{seq}"), kind, name: name.to_owned(), seq, detail }
    }

    /// The cause, in one sentence.
    pub fn reason(&self) -> &str {
        self.detail["reason"].as_str().unwrap_or_default()
    }

    /// What ends this wait, a line for each way. `store` is given where commands would not find it by themselves.
    pub fn remedies(&self, run: &RunId, store: Option<&str>) -> Vec<String> {
        match self.kind {
            WaitKind::Doubt => {
                let store = store.map(|store| format!(" --store={}", shell_word(store))).unwrap_or_default();
                let id = shell_word(run.as_str());
                let settle = |how: &str| match id.starts_with('-') {
                    true => format!("onceward settle{store} {how} -- {id} {}", self.id),
                    false => format!("onceward settle {id} {}{store} {how}", self.id),
                };
                vec![
                    format!("if it happened:  {}", settle("--happened RESULT_JSON")),
                    format!("if it did not:   {}", settle("--not-happened")),
                ]
            }
            WaitKind::Diverged => vec![
                "run it with the code that recorded it, or let a changed step keep its result with on_change=\"keep\""
                    .to_owned(),
            ],
            WaitKind::Held => vec!["run it again once the cause has passed".to_owned()],
        }
    }
}

/// Quotes `text` so that a POSIX shell reads it as one word.
pub fn shell_word(text: &str) -> String {
    shlex::try_quote(text).map_or_else(|_| format!("{text:?}"), Into::into)
}
