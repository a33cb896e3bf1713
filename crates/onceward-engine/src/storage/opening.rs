//! Opening a store, without ever taking a lost one for a new one.
//!
//! A new ledger knows of no business key and no run, so a program that got one in place of its own would repeat its
//! effects. A ledger leaves traces outside its store: the notary key, and the [witness](crate::notary::witness). Where there is
//! a trace and no ledger, only `onceward start-afresh` makes one.
//!
//! A store's tables are made before its key, and its ledger before its witness. So a process that dies while it makes
//! a store leaves nothing that looks like a loss. Those that race to make one see none either, as each looks for the
//! traces before it looks at the store.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use onceward_core::access::Caller;
use onceward_core::{Error, Event, JournalId, Result, StoreFault, shell_word};
use onceward_ledger::{Chain, LedgerId, Secret, Tip};
use onceward_store::{Address, Postgres, Purpose, Sqlite, Store};

use crate::blocking;
use crate::journal::crash::Crash;
use crate::notary::key_file::KeyPlace;
use crate::notary::key_file::with_suffix;
use crate::notary::witness::Witness;
use crate::notary::{Notary, Term, next_entry, read_ring};
use crate::options::Database;
use crate::random;
use crate::{Clock, Engine, Options};

/// What to do where there is no ledger.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Start {
    /// What the options say, unless there has been one.
    Ordinarily,
    /// Make one, whatever there has been.
    Afresh,
}

/// The files outside a store which show that it has had a ledger.
struct Traces {
    /// Its maker may have died before making the ledger, so this shows a loss only if the tables are gone too.
    key: Option<PathBuf>,
    witness: Option<PathBuf>,
}

impl Traces {
    fn of(key: &KeyPlace, witness: Option<&Witness>, start: Start) -> Self {
        let found = |file: &&PathBuf| start == Start::Ordinarily && file.exists();
        let key = if let KeyPlace::File(file) = key { Some(file) } else { None };
        Self { key: key.filter(found).cloned(), witness: witness.map(|it| &it.path).filter(found).cloned() }
    }

    /// Calls `open`, which may make a store only where there are no traces.
    async fn open<S>(&self, options: &Options, open: impl AsyncFnOnce(Purpose) -> Result<S>) -> Result<S> {
        let Some(trace) = self.key.as_ref().or(self.witness.as_ref()) else { return open(options.purpose()).await };
        match open(Options { create: false, ..options.clone() }.purpose()).await {
            Err(Error::NotFound(_)) => Err(left_behind(options, trace)),
            opened => opened,
        }
    }
}

/// Whether a ledger has left traces beside `file`.
pub(crate) fn has_traces(file: &Path) -> bool {
    with_suffix(file, ".key").exists() || Witness::beside(file).path.exists()
}

/// A store's path with links resolved, even if the file is gone.
pub(crate) fn real_path(file: &Path) -> PathBuf {
    file.canonicalize().unwrap_or_else(|_| {
        let target = file.read_link().map_or_else(|_| file.to_owned(), |target| file.with_file_name(target));
        let folder = target.parent().and_then(|folder| folder.canonicalize().ok());
        folder.zip(target.file_name()).map_or(target.clone(), |(folder, name)| folder.join(name))
    })
}

fn left_behind(options: &Options, trace: &Path) -> Error {
    lost(options, &format!("{} shows that it had one", trace.display()))
}

fn lost(options: &Options, evidence: &str) -> Error {
    let flag = options.store_flag().map(|store| format!(" --store={}", shell_word(&store))).unwrap_or_default();
    let message = format!(
        "the store {} has no ledger, but {evidence}. A new ledger would not know which effects have happened, and \
         could repeat them. Put the store back, or restore a backup. To begin again with an empty ledger, run \
         `onceward start-afresh{flag}`",
        options.shown_store()
    );
    Error::Store { fault: StoreFault::Lost, message }
}

impl Engine {
    pub(crate) async fn open(options: &mut Options, start: Start) -> Result<Self> {
        options.find_store()?;
        match options.database()? {
            Database::Sqlite(file) => Ok(Self::on_sqlite(&file, options, start).await?.0),
            Database::Postgres(address) => Self::on_postgres(*address, options, start).await,
        }
    }

    pub(crate) async fn on_sqlite(named: &Path, options: &Options, start: Start) -> Result<(Self, Arc<Sqlite>)> {
        let file = real_path(named);
        if start == Start::Ordinarily && named.is_symlink() && file.parent().is_some_and(|folder| !folder.exists()) {
            return Err(lost(options, &format!("it is a link to {}, whose folder is gone", file.display())));
        }
        let traces = Traces::of(&KeyPlace::beside(&file, options), Some(&Witness::beside(&file)), start);
        let sqlite = Arc::new(traces.open(options, async |purpose| open_file(file, purpose).await).await?);
        let (place, witness) = (KeyPlace::beside(sqlite.path(), options), Witness::beside(sqlite.path()));
        check_ledger(&*sqlite, &traces, options, start).await?;
        Ok((Self::watched(Arc::clone(&sqlite) as _, &place, Some(witness), options).await?, sqlite))
    }

    async fn on_postgres(address: Address, options: &mut Options, start: Start) -> Result<Self> {
        let (place, witness) = (KeyPlace::for_database(options)?, Witness::of_database(&address));
        let traces = Traces::of(&place, witness.as_ref(), start);
        let postgres = traces.open(&options.clone(), async |purpose| connect(address, purpose, options).await).await?;
        if postgres.importing().await?.is_some() {
            let message = format!(
                "the store {} holds an unfinished copy; run `onceward copy` again to finish it",
                options.shown_store()
            );
            return Err(Error::Store { fault: StoreFault::Unavailable, message });
        }
        check_ledger(&*postgres, &traces, options, start).await?;
        Self::watched(postgres, &place, witness, options).await.map(Self::newly_reachable)
    }

    /// An engine on `store`, whose effects are held if it has gone back in time.
    async fn watched(
        store: Arc<dyn Store>,
        key: &KeyPlace,
        witness: Option<Witness>,
        options: &Options,
    ) -> Result<Self> {
        let engine = Self { witness: witness.map(Arc::new), ..Self::on(store, key, options).await? };
        if options.replay.is_some() {
            return Ok(engine);
        }
        match engine.check_history().await {
            // Whoever only looks begins no effect, and the signs stay for the next process to find.
            Err(Error::Store { fault: StoreFault::ReadOnly | StoreFault::Retired, .. }) if !options.migrate => {
                Ok(engine)
            }
            checked => checked.map(|()| engine),
        }
    }

    /// Makes an engine for the ledger in `store`, which it begins if the store is empty.
    pub(crate) async fn on(store: Arc<dyn Store>, place: &KeyPlace, options: &Options) -> Result<Self> {
        let (crash, mut is_new) = (Crash::from_environment()?, false);
        if store.journals(None, 1).await?.is_empty() {
            // The key is on disk before anything is signed with it. Dying in between leaves a key for the next try to use.
            let ledger = LedgerId(random::bytes()?);
            let key = place.keep(ledger, None)?.newest();
            let chain = Chain { ledger, journal: JournalId::ledger(), secret: Secret(random::bytes()?) };
            let created =
                Event::LedgerCreated { public_key: key.public().to_string(), secret_check: key.secret_check() };
            let author = Caller::local(&options.actor);
            let write = next_entry(&chain, Tip::default(), &key, created, &author, options.clock.now())?;
            is_new = crash.append(&*store, vec![write], None).await?;
            if !is_new {
                place.discard(ledger);
            }
        }
        let ring = read_ring(&*store).await?;
        let key_file = place.file(ring.ledger());
        let notary = Notary::new(store, key_file.clone(), Arc::new(Term::of(ring, &key_file)?));
        if is_new {
            notary.seal_soon();
        }
        Ok(Self::new(notary, crash, options))
    }
}

/// Refuses a store that has its tables and has lost its ledger, and a fresh start where there is a ledger.
async fn check_ledger(store: &dyn Store, traces: &Traces, options: &Options, start: Start) -> Result<()> {
    match (store.journals(None, 1).await?.is_empty(), start, &traces.witness) {
        (false, Start::Afresh, _) => Err(Error::Conflict(format!(
            "the store {} has a ledger, and was left as it is; name another store",
            options.shown_store()
        ))),
        (true, Start::Afresh, _) => store.clear_setback().await,
        (true, _, Some(witness)) => Err(left_behind(options, witness)),
        (true, _, None) if store.setback().is_some() => Err(lost(options, "it is an incomplete copy of another")),
        _ => Ok(()),
    }
}

pub(crate) async fn open_file(file: PathBuf, purpose: Purpose) -> Result<Sqlite> {
    tokio::task::spawn_blocking(move || Sqlite::open(&file, purpose)).await.map_err(blocking::unfinished)?
}

/// Opens a PostgreSQL store, and takes its time into `options`: machines that share it must agree on the time.
pub(crate) async fn connect(address: Address, purpose: Purpose, options: &mut Options) -> Result<Arc<Postgres>> {
    let clock = Clock::following();
    if !options.clock.is_virtual() {
        options.clock = clock.clone();
    }
    let timekeeper = Arc::new(move |time, since| clock.follow(time, since));
    Postgres::open(address, purpose, options.patience(), timekeeper).await.map(Arc::new)
}
