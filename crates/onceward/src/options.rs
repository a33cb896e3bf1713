//! Settings, and the environment variables that give their defaults.

use std::path::PathBuf;
use std::time::Duration;

use onceward_core::{Error, Limits, Result};

use crate::Clock;

const DEFAULT_STORE: &str = ".onceward/ledger.db";

/// A request from `onceward replay` to the process that it started.
#[derive(Clone, Debug)]
pub(crate) struct ReplayRequest {
    pub(crate) run: String,
    pub(crate) verdict_file: PathBuf,
}

/// Text that is never printed.
#[derive(Clone)]
pub struct Secret(pub(crate) String);

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret(…)")
    }
}

/// How to open a store and drive runs on it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The store's name.
    pub store: String,
    /// Whether to make the store if there is none.
    pub create: bool,
    /// The notary key. By default it lies beside the store.
    pub key_file: Option<PathBuf>,
    /// The key to show a server.
    pub api_key: Option<Secret>,
    /// How long a server may be away before an operation fails.
    pub patience: Duration,
    /// The name under which entries are reported. A server goes by the API key instead.
    pub actor: String,
    /// How long a holder that has gone silent keeps a run.
    pub lease: Duration,
    /// How long a replay may stand still before it counts as diverged.
    pub grace: Duration,
    /// The largest input that is accepted.
    pub limits: Limits,
    /// Where entries get their time.
    pub clock: Clock,
    /// Set in a process that `onceward replay` has started.
    pub(crate) replay: Option<ReplayRequest>,
}

impl Options {
    /// The settings for `store`, or else for the one that `ONCEWARD_STORE` names, or else for `.onceward/ledger.db`.
    pub fn new(store: Option<&str>) -> Result<Self> {
        let (mut limits, ceiling) = (Limits::default(), Limits::CEILING);
        read_limit("ONCEWARD_MAX_PAYLOAD_BYTES", &mut limits.payload_bytes, ceiling.payload_bytes)?;
        read_limit("ONCEWARD_MAX_DEPTH", &mut limits.depth, ceiling.depth)?;
        read_limit("ONCEWARD_MAX_NAME_BYTES", &mut limits.name_bytes, ceiling.name_bytes)?;
        let mut patience = 120;
        read_limit("ONCEWARD_PATIENCE_SECONDS", &mut patience, 86_400)?;
        let replay = variable("ONCEWARD_REPLAY").zip(variable("ONCEWARD_REPLAY_VERDICT"));
        let replay = replay.map(|(run, file)| ReplayRequest { run, verdict_file: file.into() });
        Ok(Self {
            // A command that tests a program must be able to keep it away from its real store.
            store: variable("ONCEWARD_SCRATCH_STORE")
                .or_else(|| store.filter(|_| replay.is_none()).map(str::to_owned))
                .or_else(|| variable("ONCEWARD_STORE"))
                .unwrap_or(DEFAULT_STORE.to_owned()),
            create: replay.is_none(),
            clock: Clock::default(),
            replay,
            key_file: variable("ONCEWARD_KEY_FILE").map(|name| expand_home(&name)),
            actor: variable("ONCEWARD_ACTOR").or_else(|| variable("USER")).unwrap_or("local".to_owned()),
            api_key: variable("ONCEWARD_API_KEY").map(Secret),
            patience: Duration::from_secs(patience as u64),
            lease: Duration::from_secs(30),
            grace: Duration::from_secs(2),
            limits,
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_span("lease", self.lease)?;
        check_span("grace", self.grace)?;
        self.limits.check_name("actor", &self.actor)
    }

    /// Whether the store's name is a server's address.
    pub(crate) fn is_remote(&self) -> bool {
        self.store
            .split_once("://")
            .is_some_and(|(scheme, _)| ["http", "https"].iter().any(|it| scheme.eq_ignore_ascii_case(it)))
    }

    /// The file that the store's name stands for.
    pub(crate) fn store_file(&self) -> Result<PathBuf> {
        // Only the scheme is quoted: the rest of a URL may hold a password.
        let problem = match self.store.split_once("://") {
            Some(_) if self.is_remote() => "a server cannot serve another server".to_owned(),
            Some((scheme, _)) => format!("there is no {scheme}:// store in this release"),
            None if self.store.is_empty() => "the store's name is empty".to_owned(),
            None if self.store == ":memory:" => "a store in memory would not be durable".to_owned(),
            None => return Ok(expand_home(&self.store)),
        };
        Err(Error::Invalid(format!("{problem}; give the path of a file")))
    }

    /// The store's name, unless a command would find it without being told.
    pub fn store_flag(&self) -> Option<&str> {
        Some(self.store.as_str()).filter(|store| *store != DEFAULT_STORE)
    }
}

pub(crate) fn check_span(name: &str, span: Duration) -> Result<()> {
    match (Duration::from_millis(10)..=Duration::from_secs(86_400)).contains(&span) {
        true => Ok(()),
        false => Err(Error::Invalid(format!("the {name} must be from 10 ms to a day, not {span:?}"))),
    }
}

pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into_owned())
}

fn read_limit(name: &str, limit: &mut usize, ceiling: usize) -> Result<()> {
    if let Some(text) = variable(name) {
        let number = text.parse().ok().filter(|number| (1..=ceiling).contains(number));
        *limit = number.ok_or_else(|| Error::Invalid(format!("{name} must be from 1 to {ceiling}, not {text:?}")))?;
    }
    Ok(())
}

/// Shells leave the `~` in `--store=~/x` and in a quoted variable as it is.
fn expand_home(name: &str) -> PathBuf {
    name.strip_prefix("~/").zip(std::env::home_dir()).map_or_else(|| name.into(), |(rest, home)| home.join(rest))
}
