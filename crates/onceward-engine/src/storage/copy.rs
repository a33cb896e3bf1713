//! Moving a ledger from SQLite to PostgreSQL.
//!
//! The source is frozen, the target is filled while it is closed, the source is retired, and only then is the target
//! opened. A death before the third step leaves a freeze that the next copy takes over, to whichever target. A death
//! after it leaves a target that only needs opening. Each copy has a random number, which both stores keep, so that no
//! other target can be taken for the one that the source was retired for.

use std::sync::Arc;

use onceward_core::run::Status;
use onceward_core::{Error, Result};
use onceward_protocol::{ListWebhooks, Verified, Verify, WebhookView};
use onceward_store::{Postgres, Purpose, RunFilter, Sqlite, Store};

use super::opening::{Start, connect, open_file};
use super::transfer::{Transfer, overtaken};
use crate::notary::key_file::{self, KeyPlace};
use crate::notary::read_ring;
use crate::options::Database;
use crate::random;
use crate::{Engine, Options};

/// What came of a copy.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Copied {
    /// What the new store holds.
    pub verified: onceward_protocol::Verified,
    /// Its name, less any password.
    pub store: String,
    /// Where this machine has its notary key.
    pub key_file: std::path::PathBuf,
}

const PAGE: usize = 256;

struct Move {
    /// The engine on the source.
    old: Engine,
    source: Arc<Sqlite>,
    /// The same ledger and key, on the target.
    new: Engine,
    target: Arc<Postgres>,
    shown: String,
    attempt: i64,
}

pub(crate) async fn copy(from: &Options, to: &str) -> Result<Copied> {
    let mut to = Options { store: to.to_owned(), create: true, ..from.clone() };
    // A key file that is named and not there yet is where the target's is to go.
    let from = Options { create: false, key_file: from.key_file.clone().filter(|file| file.exists()), ..from.clone() };
    let (Database::Sqlite(file), Database::Postgres(address)) = (from.database()?, to.database()?) else {
        return Err(Error::Invalid("a ledger is copied from a SQLite file to a postgres:// URL".to_owned()));
    };
    let (old, source) = Engine::on_sqlite(&file, &from, Start::Ordinarily).await?;
    let term = old.notary.term();
    let (target, place) = (connect(*address, Purpose::Make, &mut to).await?, KeyPlace::for_database(&to)?);
    let new = old.over(Arc::clone(&target) as _, Arc::clone(&term));
    let job = Move { old, source, new, target, shown: to.shown_store(), attempt: i64::from_le_bytes(random::bytes()?) };

    let is_open = job.check_target().await?;
    job.check_idle().await?;
    job.check_webhooks().await?;
    let kept = place.keep(job.old.ledger, key_file::read(&job.old.notary.key_file)?.as_ref())?;
    if kept.find(term.ring.current()).is_none() {
        let (ours, theirs) = (job.old.notary.key_file.display(), place.file(job.old.ledger));
        return Err(Error::Key(format!(
            "{} lacks this ledger's present key; replace it with {ours}",
            theirs.display()
        )));
    }
    job.old.notary.seal_if_writable().await?;
    let verified = match job.source.freeze(job.attempt, job.shown.clone()).await? {
        None => match job.fill().await {
            Ok(verified) => job.target.finish_import(job.attempt).await.map(|()| verified)?,
            Err(error) => return job.source.thaw(Some(job.attempt)).await.and(Err(error)),
        },
        Some(retired) if is_open || job.target.importing().await? == Some(retired.attempt) => {
            job.target.finish_import(retired.attempt).await?;
            job.new.verify(Verify {}).await?
        }
        Some(retired) => return Err(retired.refusal()),
    };
    Ok(Copied { verified, store: job.shown, key_file: place.file(job.old.ledger) })
}

pub(crate) async fn abort_copy(from: &Options) -> Result<()> {
    let Database::Sqlite(file) = from.database()? else {
        return Err(Error::Invalid("only a SQLite file is ever copied".to_owned()));
    };
    open_file(file, Purpose::Write).await?.thaw(None).await
}

impl Move {
    fn occupied(&self) -> Error {
        Error::Conflict(format!("{} already holds a ledger; name an empty schema with ?schema=", self.shown))
    }

    /// Refuses a target with another ledger in it. Returns whether this one is already in use there.
    async fn check_target(&self) -> Result<bool> {
        if self.target.journals(None, 1).await?.is_empty() {
            return Ok(false);
        }
        match read_ring(&*self.target).await?.ledger() == self.old.ledger {
            true => Ok(self.target.importing().await?.is_none()),
            false => Err(self.occupied()),
        }
    }

    /// A run that is being driven could not record its effects' outcomes.
    async fn check_idle(&self) -> Result<()> {
        let mut filter = RunFilter { statuses: vec![Status::Running, Status::Cancelled], ..RunFilter::default() };
        loop {
            let rows = self.source.runs(filter.clone(), PAGE).await?;
            if let Some(row) = rows.iter().find(|row| row.driven) {
                return Err(Error::Conflict(format!(
                    "run {} is being driven; stop whatever drives runs first",
                    row.id
                )));
            }
            let Some(last) = rows.last() else { return Ok(()) };
            filter.before = Some(last.number);
        }
    }

    /// Events are not copied, so any that a webhook is owed would be lost.
    async fn check_webhooks(&self) -> Result<()> {
        match self.old.list_webhooks(ListWebhooks {}).await?.iter().find(|webhook| webhook.behind > 0) {
            Some(WebhookView { name, .. }) => Err(Error::Conflict(format!(
                "webhook {name} is behind, and events are not copied; let a server send them, or remove it"
            ))),
            None => Ok(()),
        }
    }

    /// Fills the target from the frozen source, checks it, and retires the source.
    async fn fill(&self) -> Result<Verified> {
        self.check_idle().await?;
        self.check_webhooks().await?;
        if !self.target.begin_import(self.attempt).await? {
            return Err(self.occupied());
        }
        let verified = Transfer { old: &self.old, new: &self.new }.run().await?;
        if self.source.retire(self.attempt).await? { Ok(verified) } else { Err(overtaken()) }
    }
}
