//! Printing, for people and for programs.

use std::fmt::{self, Display};
use std::io::{self, Write};

use comfy_table::{Table, presets};
use onceward::Error;
pub(crate) use onceward_core::text::{clipped, inert, inert_lines};
use onceward_core::text::{escaped, in_json};
use onceward_core::{Time, Timestamp};
use serde::Serialize;

/// Why a command did not succeed.
pub(crate) enum Problem {
    Refused(Error),
    Io(io::Error),
    /// An agent's model gave a reply that was cut off, refused or broken.
    #[cfg_attr(not(feature = "agent"), expect(dead_code, reason = "only the agent has it"))]
    IncompleteReply(String),
    /// A check failed, and its report has been printed.
    Reported,
}

impl Problem {
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::Refused(Error::Invalid(message.into()))
    }

    pub(crate) fn code(&self) -> &'static str {
        match self {
            Self::Refused(error) => error.code(),
            Self::Io(_) => "io",
            Self::IncompleteReply(_) => "incomplete_reply",
            Self::Reported => "check_failed",
        }
    }
}

impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(error) => error.fmt(f),
            Self::Io(error) => error.fmt(f),
            Self::IncompleteReply(message) => f.write_str(message),
            Self::Reported => f.write_str("the check failed"),
        }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

pub(crate) type Done = Result<(), Problem>;

#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub(crate) json: bool,
}

impl Output {
    /// Prints one line of JSON.
    pub(crate) fn object(self, json: &impl Serialize) -> Done {
        // A record's JSON keeps the white space that it was sent with, and none of that is inside a string.
        let line = serde_json::to_string(json).map_err(io::Error::other)?.replace(['\n', '\r', '\t'], " ");
        Ok(writeln!(io::stdout(), "{}", escaped(&line, in_json))?)
    }

    /// Prints a line for people, unless programs are reading.
    pub(crate) fn say(self, line: impl Display) -> Done {
        if !self.json {
            writeln!(io::stdout(), "{}", inert(&line.to_string()))?;
        }
        Ok(())
    }

    /// Prints `json` for programs, or else `line` for people.
    pub(crate) fn report(self, json: impl Serialize, line: impl Display) -> Done {
        if self.json { self.object(&json) } else { self.say(line) }
    }

    /// Prints aligned columns for people.
    pub(crate) fn table<const N: usize>(self, rows: impl IntoIterator<Item = [String; N]>) -> Done {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).add_rows(rows.into_iter().map(|row| row.map(|cell| inert(&cell))));
        for column in table.column_iter_mut() {
            column.set_padding((0, 2));
        }
        table.lines().try_for_each(|line| self.say(line.trim_end()))
    }
}

/// RFC 3339 in UTC, to the millisecond.
pub(crate) fn time(at: Timestamp) -> String {
    Time(at).to_string()
}
