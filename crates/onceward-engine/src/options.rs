//! Settings, and the environment variables that give their defaults.

use std::path::PathBuf;
use std::time::Duration;

use onceward_core::{Error, Limits, Result};
use onceward_protocol::check_span;
use onceward_store::{Address, Purpose};

use crate::Clock;

pub(crate) const DEFAULT_STORE: &str = ".onceward/ledger.db";

/// A request from `onceward replay` to the process that it started.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct ReplayRequest {
    #[doc(hidden)]
    pub run: String,
    #[doc(hidden)]
    pub verdict_file: PathBuf,
}

/// Text that is never printed.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// The text, for whoever is to check it.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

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
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// The store's name.
    pub store: String,
    /// Whether to make the store if there is none.
    pub create: bool,
    /// Whether to migrate a store that an older release made, which stops that release's processes from writing to it.
    /// Otherwise such a store can only be read.
    pub migrate: bool,
    /// The script that is running, if there is one. The default store is looked for from its folder too.
    pub script: Option<PathBuf>,
    /// The notary key. By default it lies beside a file, and in the user's data folder for PostgreSQL.
    pub key_file: Option<PathBuf>,
    /// The key to show a server.
    pub api_key: Option<Secret>,
    /// How long a server or PostgreSQL may be away before an operation fails. If this is not set, runs wait for as long
    /// as it takes, and anything else for two minutes.
    pub patience: Option<Duration>,
    /// The name under which entries are reported. A server goes by the API key instead.
    pub actor: String,
    /// How long a holder that has gone silent keeps a run.
    pub lease: Duration,
    /// How long a replay may stand still before it counts as diverged.
    pub grace: Duration,
    /// The largest input that is accepted.
    pub limits: Limits,
    /// About how much memory is used for caching runs, besides those that this process is driving.
    pub cache_bytes: usize,
    /// Where entries get their time.
    pub clock: Clock,
    /// Set in a process that `onceward replay` has started.
    #[doc(hidden)]
    pub replay: Option<ReplayRequest>,
    /// The name that `store` has for as long as nobody has named one. A command finds that store without being told.
    pub(crate) unnamed: Option<String>,
}

impl Options {
    /// The settings for `store`, or else for the one that `ONCEWARD_STORE` names, or else for the default store.
    /// That is `.onceward/ledger.db` in the working folder or above it, up to the root of the project.
    pub fn new(store: Option<&str>) -> Result<Self> {
        let (mut limits, ceiling) = (Limits::default(), Limits::CEILING);
        read_limit("ONCEWARD_MAX_PAYLOAD_BYTES", &mut limits.payload_bytes, ceiling.payload_bytes)?;
        read_limit("ONCEWARD_MAX_DEPTH", &mut limits.depth, ceiling.depth)?;
        read_limit("ONCEWARD_MAX_NAME_BYTES", &mut limits.name_bytes, ceiling.name_bytes)?;
        read_limit("ONCEWARD_MAX_PARTS", &mut limits.parts, ceiling.parts)?;
        let (mut patience, mut cache_bytes) = (0, 256 << 20);
        read_limit("ONCEWARD_CACHE_BYTES", &mut cache_bytes, isize::MAX as usize)?;
        read_limit("ONCEWARD_PATIENCE_SECONDS", &mut patience, 86_400)?;
        let replay = variable("ONCEWARD_REPLAY").zip(variable("ONCEWARD_REPLAY_VERDICT"));
        let replay = replay.map(|(run, file)| ReplayRequest { run, verdict_file: file.into() });
        // A command that tests a program must be able to keep it away from its real store.
        let named = variable("ONCEWARD_SCRATCH_STORE")
            .or_else(|| store.filter(|_| replay.is_none()).map(str::to_owned))
            .or_else(|| variable("ONCEWARD_STORE"));
        Ok(Self {
            unnamed: named.is_none().then(|| DEFAULT_STORE.to_owned()),
            store: named.unwrap_or(DEFAULT_STORE.to_owned()),
            create: replay.is_none(),
            migrate: replay.is_none(),
            script: None,
            clock: Clock::default(),
            replay,
            key_file: variable("ONCEWARD_KEY_FILE").map(|name| expand_home(&name)),
            actor: variable("ONCEWARD_ACTOR").or_else(|| variable("USER")).unwrap_or("local".to_owned()),
            api_key: variable("ONCEWARD_API_KEY").map(Secret),
            patience: (patience > 0).then(|| Duration::from_secs(patience as u64)),
            lease: Duration::from_secs(30),
            grace: Duration::from_secs(2),
            limits,
            cache_bytes,
        })
    }

    pub(crate) fn purpose(&self) -> Purpose {
        match (self.create, self.migrate) {
            (true, true) => Purpose::Make,
            (false, true) => Purpose::Write,
            (_, false) => Purpose::Read,
        }
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        check_span("lease", self.lease)?;
        check_span("grace", self.grace)?;
        self.limits.check_name("actor", &self.actor)
    }

    /// Whether the store's name is a server's address.
    #[doc(hidden)]
    pub fn is_remote(&self) -> bool {
        self.store
            .split_once("://")
            .is_some_and(|(scheme, _)| ["http", "https"].iter().any(|it| scheme.eq_ignore_ascii_case(it)))
    }

    /// Whether `onceward replay` has started this process.
    #[doc(hidden)]
    pub fn is_replay_check(&self) -> bool {
        self.replay.is_some()
    }

    #[doc(hidden)]
    pub fn patience(&self) -> Duration {
        self.patience.unwrap_or(Duration::from_secs(120))
    }

    /// Whether a run waits for its store without limit.
    #[doc(hidden)]
    pub fn outlasts_outages(&self) -> bool {
        self.patience.is_none() && (self.is_remote() || Address::is_meant_by(&self.store))
    }

    /// The database that the store's name stands for.
    #[doc(hidden)]
    pub fn database(&self) -> Result<Database> {
        if Address::is_meant_by(&self.store) {
            return Address::parse(&self.store, variable).map(|address| Database::Postgres(Box::new(address)));
        }
        // Only the scheme is quoted: the rest of a URL may hold a password.
        let problem = match self.store.split_once("://") {
            Some(_) if self.is_remote() => "this needs the store itself, and not a server".to_owned(),
            Some((scheme, _)) if scheme.chars().all(char::is_alphanumeric) => {
                format!("there is no {scheme}:// store in this release")
            }
            Some(_) => "the store's URL cannot be read".to_owned(),
            None if self.store.starts_with("postgres:") || self.store.starts_with("postgresql:") => {
                "the store's URL lacks its //".to_owned()
            }
            None if may_contain_password(&self.store) => {
                "the store's name seems to hold a password, and is not a URL".to_owned()
            }
            None if self.store.is_empty() => "the store's name is empty".to_owned(),
            None if self.store == ":memory:" => "a store in memory would not be durable".to_owned(),
            None => return Ok(Database::Sqlite(expand_home(&self.store))),
        };
        Err(Error::Invalid(format!("{problem}; give the path of a file, or a postgres:// URL")))
    }

    /// The store's name, less any password.
    #[doc(hidden)]
    pub fn shown_store(&self) -> String {
        match self.database() {
            Ok(Database::Postgres(address)) => address.to_string(),
            Ok(Database::Sqlite(_)) => self.store.clone(),
            Err(_) if self.is_remote() && !self.store.contains(['@', '?']) => self.store.clone(),
            Err(_) => "…".to_owned(),
        }
    }

    /// The same, unless a command would find the store without being told. One whose name has a password is best found
    /// so.
    #[doc(hidden)]
    pub fn store_flag(&self) -> Option<String> {
        let is_inherited =
            Address::is_meant_by(&self.store) && variable("ONCEWARD_STORE").as_ref() == Some(&self.store);
        (self.unnamed.as_ref() != Some(&self.store) && !is_inherited).then(|| self.shown_store())
    }
}

impl std::fmt::Debug for Options {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Options")
            .field("store", &self.shown_store())
            .field("actor", &self.actor)
            .finish_non_exhaustive()
    }
}

#[doc(hidden)]
pub enum Database {
    Sqlite(PathBuf),
    Postgres(Box<Address>),
}

/// Whether `text` looks like a way to connect to a database, password and all.
#[doc(hidden)]
pub fn may_contain_password(text: &str) -> bool {
    text.to_ascii_lowercase().contains("password=") || text.split_once(':').is_some_and(|(_, rest)| rest.contains('@'))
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
/// A path, in which a leading `~/` is the home folder.
#[doc(hidden)]
pub fn expand_home(name: &str) -> PathBuf {
    name.strip_prefix("~/").zip(std::env::home_dir()).map_or_else(|| name.into(), |(rest, home)| home.join(rest))
}
