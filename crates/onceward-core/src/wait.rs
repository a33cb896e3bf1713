//! Why a run is not moving, and who can change that.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Detail, Json, RunId, Seq};

/// The kinds of wait. Later releases add more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WaitKind {
    /// The agent has asked something, or an effect needs approval.
    Question,
    /// The agent waits for a signal.
    Signal,
    /// The agent sleeps.
    Timer,
    /// The agent waits for another run.
    Child,
    /// A call must wait until its budget is topped up.
    Budget,
    /// A call's dependency keeps failing.
    Breaker,
    /// A person has paused the run.
    Paused,
    /// An effect was begun and its outcome is not known.
    Doubt,
    /// The code no longer makes the calls that were recorded.
    Diverged,
    /// The engine holds a call back, for the reason given.
    Held,
    /// It has done all that its program has asked of it so far.
    Idle,
}

impl WaitKind {
    /// Those that it takes a person to end.
    pub const FOR_PEOPLE: [Self; 5] = [Self::Question, Self::Doubt, Self::Diverged, Self::Budget, Self::Held];

    /// Whether time alone ends it.
    pub fn passes(self) -> bool {
        matches!(self, Self::Timer | Self::Breaker)
    }
}

crate::as_word!(WaitKind, to_lowercase);

/// One reason why a run is not moving.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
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
    #[schemars(with = "Json")]
    pub detail: Detail,
}

impl Wait {
    /// A wait about the entry at `seq`.
    pub fn new(kind: WaitKind, name: &str, seq: Seq, detail: impl Into<Detail>) -> Self {
        Self { id: Self::id_of(kind, seq), kind, name: name.to_owned(), seq, detail: detail.into() }
    }

    pub(crate) fn id_of(kind: WaitKind, seq: Seq) -> String {
        format!("{kind}-{seq}")
    }

    /// The entry that `id` is about, if it is the id of a wait of this kind.
    pub fn seq_in(id: &str, kind: WaitKind) -> Option<Seq> {
        id.rsplit_once('-').and_then(|(_, seq)| seq.parse().ok()).map(Seq).filter(|seq| Self::id_of(kind, *seq) == id)
    }

    /// The same wait, as one of a run above `descendant`, whose wait it is.
    pub fn of_descendant(self, descendant: &RunId) -> Self {
        Self { id: format!("{}@{descendant}", self.id), ..self }
    }

    /// The run that `id` is a wait of, given that it was found on `run`, and its id there.
    pub fn locate(run: RunId, id: &str) -> (RunId, String) {
        id.split_once('@').map_or((run, id.to_owned()), |(id, run)| (RunId(run.to_owned()), id.to_owned()))
    }

    /// The cause, in one sentence.
    pub fn reason(&self) -> &str {
        self.detail.outline()["reason"].as_str().unwrap_or_default()
    }

    /// What ends this wait, a line for each way. `store` is given where commands would not find it by themselves.
    pub fn remedies(&self, run: &RunId, store: Option<&str>) -> Vec<String> {
        let (run, id) = Self::locate(run.clone(), &self.id);
        let store = store.map(|store| format!(" --store={}", shell_word(store))).unwrap_or_default();
        let command_for = |run: &str, verb: &str, words: &[&str], flags: &str| {
            let words: Vec<_> = [run].iter().chain(words).map(|word| shell_word(word)).collect();
            match words.iter().any(|word| word.starts_with('-')) {
                true => format!("onceward {verb}{store}{flags} -- {}", words.join(" ")),
                false => format!("onceward {verb} {}{store}{flags}", words.join(" ")),
            }
        };
        let command = |verb: &str, words: &[&str], flags: &str| command_for(run.as_str(), verb, words, flags);
        match self.kind {
            WaitKind::Question if self.detail.outline()["schema"]["type"] == "boolean" => vec![
                format!("for yes:  {}", command("answer", &[&id, "true"], "")),
                format!("for no:   {}", command("answer", &[&id, "false"], "")),
            ],
            WaitKind::Question => vec![command("answer", &[&id, "ANSWER_JSON"], "")],
            // A message comes from the conversation's program, and cannot be sent as a signal.
            WaitKind::Signal if self.name == crate::run::MESSAGE => Vec::new(),
            WaitKind::Signal => vec![command("signal", &[&self.name, "VALUE_JSON"], "")],
            WaitKind::Child => {
                vec!["run it again, or leave it to workers; `onceward show --tree` shows its children".to_owned()]
            }
            WaitKind::Budget => {
                let flag = match self.detail.outline()["lacks"].as_str() {
                    Some("money") => " --usd AMOUNT",
                    Some("tokens") => " --tokens N",
                    Some("calls") => " --calls N",
                    _ => " --seconds N",
                };
                vec![command_for(&self.name, "top-up", &[], flag)]
            }
            WaitKind::Timer | WaitKind::Breaker => {
                vec!["run it again at its deadline, or leave it to a worker".to_owned()]
            }
            WaitKind::Idle => vec!["its program gives it its next input".to_owned()],
            WaitKind::Paused => vec![command("resume", &[], "")],
            WaitKind::Doubt if self.detail.outline()["keyed_for_ever"] == true => vec![
                format!("to ask its target again:  {}", command("resume", &[], "")),
                format!(
                    "if the run is cancelled:  {}",
                    command("settle", &[&id], " --happened RESULT_JSON (or --not-happened)")
                ),
            ],
            WaitKind::Doubt if self.detail.outline()["happened"] == true => {
                vec![format!("to give its result:  {}", command("settle", &[&id], " --happened RESULT_JSON"))]
            }
            WaitKind::Doubt => vec![
                format!("if it happened:  {}", command("settle", &[&id], " --happened RESULT_JSON")),
                format!("if it did not:   {}", command("settle", &[&id], " --not-happened")),
            ],
            WaitKind::Diverged if self.detail.outline()["given_by_hand"] == true => {
                vec![format!("to give another result:  {}", command("settle", &[&id], " --happened RESULT_JSON"))]
            }
            WaitKind::Diverged => {
                let rerun = match self.detail.outline()["tries"].is_u64() {
                    true => "run it again, or leave it to a worker; if the code has changed, put back the old code",
                    false => "run it with the code that recorded it (if this is that code, it varies between runs)",
                };
                let keep = format!(
                    "or, to let changed steps keep their results:  {}",
                    command("resume", &[], " --keep-recorded")
                );
                [rerun.to_owned()]
                    .into_iter()
                    .chain((self.detail.outline()["recorded"]["kind"] != "effect").then_some(keep))
                    .collect()
            }
            WaitKind::Held if crate::charter::is_hold(self) => {
                vec![format!("once you have checked what happened since:  onceward release{store}")]
            }
            WaitKind::Held => vec![format!(
                "once the cause has passed, run it again, or hand it to workers:  {}",
                command("resume", &[], "")
            )],
        }
    }
}

/// Quotes `text` so that a POSIX shell reads it as one word.
pub fn shell_word(text: &str) -> String {
    shlex::try_quote(text).map_or_else(|_| format!("{text:?}"), Into::into)
}
