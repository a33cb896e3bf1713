//! Tokens: short-lived credentials for one run, which a browser may hold.
//!
//! Nothing about a token is stored. It carries its [`Claims`], and the engine signs those. Its bearer acts as its maker,
//! with the maker's role, and is further held to the claims. So it can never do more than its maker could.

use serde::{Deserialize, Serialize};

use super::{Caller, Right};
use crate::{Entry, Error, Event, Millis, Result, RunId, Seq, Time, Timestamp, Wait, WaitKind};

/// How long a token lasts, unless its maker says.
pub const DEFAULT_LIFE: Millis = Millis(15 * 60_000);
/// How long a token may last.
pub const LONGEST_LIFE: Millis = Millis(24 * 3_600_000);
/// How long a link in a webhook's event lasts.
pub const LINK_LIFE: Millis = Millis(7 * 24 * 3_600_000);

/// Something that a token lets its bearer do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ability {
    /// Read the run's replies and its stream.
    Read,
    /// Send it messages.
    Send,
    /// Answer its questions.
    Answer,
}

crate::as_word!(Ability, to_lowercase);

impl Ability {
    /// Reads a list of them, which must not be empty.
    pub fn parse_all(words: &[String]) -> Result<Vec<Self>> {
        let unknown = |word| Error::field("/can", format!("{word:.64} is not one of read, send and answer"));
        let mut all =
            words.iter().map(|word| word.parse().map_err(|_| unknown(word))).collect::<Result<Vec<Self>>>()?;
        all.sort();
        all.dedup();
        if all.is_empty() { Err(Error::field("/can", "it must name some of read, send and answer")) } else { Ok(all) }
    }

    /// What its maker needs.
    pub fn right(self) -> Right {
        match self {
            Self::Read => Right::ReadRuns,
            Self::Send => Right::Interrupt,
            Self::Answer => Right::Answer,
        }
    }
}

/// Whose rights a token has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Maker {
    /// An API key, with the length that its journal had. Any later entry ends the key, and so the token.
    Key(String, Seq),
    /// Somebody who opened the store directly.
    Local(String),
    /// A webhook, with the entry that added it.
    Webhook(String, Seq),
}

/// What a token says. Its bearer can read this, and cannot change it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
// A later release may add a restriction, which this one must not overlook.
#[serde(deny_unknown_fields)]
pub struct Claims {
    /// A random number, which tells its bearer's requests from others'.
    pub id: u64,
    /// Who made it.
    pub maker: Maker,
    /// The one run that it is for.
    pub run: RunId,
    /// What it may do there.
    pub can: Vec<Ability>,
    /// When it stops working.
    pub expires: Timestamp,
    /// The one question that it may answer. With none, it may answer any of the run's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait: Option<String>,
    /// On whose behalf it answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// For a link, the length of the run's journal when it was made. It is spent once a later entry [ends](Spent) it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<Seq>,
}

impl Claims {
    /// Refuses to let `caller` make a token with these claims, for a run that `starter` started.
    pub fn check_maker(&self, caller: &Caller, starter: &str) -> Result<()> {
        for ability in &self.can {
            caller.check(ability.right(), &format!("a token that can {ability}"))?;
            if !caller.reaches(ability.right(), starter) {
                let run = &self.run;
                let why = format!("only {starter} or an operator may make a token that can {ability} in run {run}");
                return Err(Error::Forbidden(why));
            }
        }
        match (self.can.contains(&Ability::Answer), &self.by, &self.wait) {
            (true, None, _) => Err(Error::field("/by", "a token that can answer must name the person who answers")),
            (false, Some(_), _) => Err(Error::field("/by", "it is only for a token that can answer")),
            (false, _, Some(_)) => Err(Error::field("/wait", "it is only for a token that can answer")),
            _ => Ok(()),
        }
    }

    /// Refuses a token whose time is up.
    pub fn check_time(&self, now: Timestamp) -> Result<()> {
        let expired = || format!("the token expired at {}; ask for a new one", Time(self.expires));
        if now < self.expires { Ok(()) } else { Err(Error::Unauthorized(expired())) }
    }

    /// Refuses `operation` if it needs an ability that the token lacks. With none, no token may use it.
    pub fn check_ability(&self, operation: &str, needed: Option<Ability>) -> Result<()> {
        match needed {
            Some(ability) if self.can.contains(&ability) => Ok(()),
            Some(ability) => Err(Error::Forbidden(format!("{operation} needs a token that can {ability}"))),
            None => Err(Error::Forbidden(format!("{operation} needs an API key; a token will not do"))),
        }
    }

    /// Refuses any run but its own.
    pub fn check_run(&self, run: &RunId) -> Result<()> {
        let foreign = || format!("the token is for run {}, and not for run {:.256}", self.run, run.as_str());
        if *run == self.run { Ok(()) } else { Err(Error::Forbidden(foreign())) }
    }

    /// Whether it may answer whatever its run asks its user, as opposed to one question that its maker has chosen.
    pub fn is_for_a_chat(&self) -> bool {
        self.wait.is_none()
    }

    /// Refuses a question that it is not for. The id of a wait may lead to another run than `run`.
    pub fn check_question(&self, run: &RunId, wait: &str) -> Result<()> {
        let asked = Wait::locate(run.clone(), wait);
        match &self.wait {
            None => self.check_run(&asked.0),
            Some(own) if Wait::locate(self.run.clone(), own) == asked => Ok(()),
            Some(own) => Err(Error::Forbidden(format!("the token is only for {own} of run {}", self.run))),
        }
    }
}

/// Why a link no longer works.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Spent {
    /// This person answered its question.
    Answered(String),
    /// Its question's deadline passed.
    Late,
    /// Its question was withdrawn, or its run was edited or has ended.
    Withdrawn,
}

impl Spent {
    /// The kinds of entry that can end a link.
    pub const KINDS: &[&str] = &["question.answered", "wait.expired", "wait.reopened", "run.edited", "run.failed"];

    /// How `entry`, which is of one of those kinds, ends a link to the question `wait`, if it does.
    pub fn by(entry: &Entry, wait: &str) -> Option<Self> {
        let is_about_it = entry.settles == Wait::seq_in(wait, WaitKind::Question);
        match &entry.event {
            Event::QuestionAnswered { by, .. } if is_about_it => {
                Some(Self::Answered(by.as_ref().unwrap_or(&entry.actor).clone()))
            }
            Event::WaitExpired {} if is_about_it => Some(Self::Late),
            Event::WaitReopened { .. } if is_about_it => Some(Self::Withdrawn),
            // An edit, or the retry of a failed run, can open a question again without an entry that says so.
            Event::RunEdited { .. } | Event::RunFailed { .. } => Some(Self::Withdrawn),
            _ => None,
        }
    }
}

impl From<Spent> for Error {
    fn from(spent: Spent) -> Self {
        Self::Conflict(match spent {
            Spent::Answered(who) => format!("this has already been answered, by {who}, so the link no longer works"),
            Spent::Late => "the deadline for this has passed, so it can no longer be answered".to_owned(),
            Spent::Withdrawn => "this has been withdrawn, so the link no longer works".to_owned(),
        })
    }
}
