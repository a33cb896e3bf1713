//! The notary: making its key with a new ledger, and knowing which key signs now.
//!
//! Each entry in the ledger's own journal begins a new *term*. A write names the term in which it was decided, and the
//! store refuses it in any other. So a rotation or a hold binds every process at once, and none has to poll for it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use onceward_core::access::Caller;
use onceward_core::{Draft, Error, Event, JournalId, Result, Seq, Timestamp};
use onceward_ledger::{Chain, LedgerId, NotaryKey, Packer, Ring, Secret, Tip};
use onceward_store::{Store, Write};
use parking_lot::RwLock;

use super::Engine;
use super::crash::Crash;
use super::key_file::{KeyPlace, read};
use crate::{Options, random};

/// The ledger's own journal at some length, and the key that then signs.
pub(super) struct Term {
    pub(super) ring: Ring,
    pub(super) key: NotaryKey,
}

pub(super) struct Notary {
    pub(super) store: Arc<dyn Store>,
    pub(super) key_file: PathBuf,
    /// Whether this process has written since it last began to seal.
    pub(super) has_written: AtomicBool,
    /// Held while it seals.
    pub(super) sealing: tokio::sync::Mutex<()>,
    term: RwLock<Arc<Term>>,
}

impl Term {
    pub(super) fn number(&self) -> Seq {
        self.ring.tip.next
    }

    /// Finds the key of `ring` in its file.
    pub(super) fn of(ring: Ring, key_file: &Path) -> Result<Self> {
        let shown = key_file.display();
        let file = read(key_file)?.ok_or_else(|| {
            Error::Key(format!(
                "the notary key {shown} is missing, and this ledger cannot go on without it; put it back, or bring it \
                 from the machine that made the ledger, or name it with ONCEWARD_KEY_FILE"
            ))
        })?;
        let is_ours = Some(file.newest().secret_check()) == ring.charter.secret_check;
        match file.find(ring.current()).filter(|_| is_ours) {
            Some(key) => Ok(Self { ring, key }),
            None if is_ours && ring.keys().len() > 1 => Err(Error::Key(format!(
                "the notary key has been rotated, and {shown} does not have the new one; bring that file from the \
                 machine where it was rotated"
            ))),
            None => Err(Error::Key(format!(
                "{shown} is not the notary key of this ledger; name the one that was made with it in ONCEWARD_KEY_FILE"
            ))),
        }
    }
}

impl Notary {
    pub(super) fn new(store: Arc<dyn Store>, key_file: PathBuf, term: Arc<Term>) -> Arc<Self> {
        let (has_written, sealing) = Default::default();
        Arc::new(Self { store, key_file, has_written, sealing, term: RwLock::new(term) })
    }

    /// The latest term that this process knows of.
    pub(super) fn term(&self) -> Arc<Term> {
        Arc::clone(&self.term.read())
    }

    /// Takes on the term of a store that has gone back in time.
    pub(super) fn go_back_to(&self, term: Arc<Term>) {
        *self.term.write() = term;
    }

    /// The term that the store has said it is in, or a later one.
    pub(super) async fn term_from(&self, number: Seq) -> Result<Arc<Term>> {
        let known = self.term();
        if number <= known.number() {
            return Ok(known);
        }
        let term = match catch_up(&*self.store, known.ring.clone(), number).await? {
            ring if ring.current() == known.key.public() => Term { ring, key: known.key.clone() },
            ring => Term::of(ring, &self.key_file)?,
        };
        let mut latest = self.term.write();
        if latest.number() < term.number() {
            *latest = Arc::new(term);
        }
        Ok(Arc::clone(&latest))
    }

    /// The term that the store is in.
    pub(super) async fn refresh(&self) -> Result<Arc<Term>> {
        let (known, journal) = (self.term().number(), JournalId::ledger());
        match self.store.head(&journal).await?.map_or(Seq(0), |head| head.len) {
            len if len < known => {
                Err(Error::tampered(&journal, len, "it was there, and the store has been rolled back"))
            }
            len => self.term_from(len).await,
        }
    }
}

/// Makes an engine for the ledger in `store`, which it begins if the store is empty.
pub(super) async fn open(store: Arc<dyn Store>, place: &KeyPlace, options: &Options) -> Result<Engine> {
    let (crash, mut is_new) = (Crash::from_environment()?, false);
    if store.journals(None, 1).await?.is_empty() {
        // The key is on disk before anything is signed with it. Dying in between leaves a key for the next try to use.
        let ledger = LedgerId(random::bytes()?);
        let key = place.keep(ledger, None)?.newest();
        let chain = Chain { ledger, journal: JournalId::ledger(), secret: Secret(random::bytes()?) };
        let created = Event::LedgerCreated { public_key: key.public().to_string(), secret_check: key.secret_check() };
        let author = Caller::local(&options.actor);
        let write = next_entry((&chain, Tip::default(), &key), created, &author, options.clock.now())?;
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
    Ok(Engine::new(notary, crash, options))
}

/// The write that adds `event` to the ledger's own journal.
pub(super) fn next_entry(
    (chain, mut tip, key): (&Chain, Tip, &NotaryKey),
    event: Event,
    author: &Caller,
    now: Timestamp,
) -> Result<Write> {
    let entry = Draft::from(event).stamp(tip.next, now.max(tip.time), &author.name, &author.owner);
    let signed = chain.extend(&mut tip, &entry, &mut Packer::default(), key)?;
    let entries = vec![(signed.envelope, signed.payload)];
    Ok(Write {
        term: Some(entry.seq),
        ..Write::new(chain.journal.clone(), entry.seq, chain.secret.0, entries, entry.time)
    })
}

/// Reads the ledger's own journal under the keys that it names. That tells a damaged ledger from a wrong key file.
pub(super) async fn read_ring(store: &dyn Store) -> Result<Ring> {
    let journal = JournalId::ledger();
    let missing = || Error::tampered(&journal, Seq(0), "it is missing");
    let head = store.head(&journal).await?.ok_or_else(missing)?;
    let first = store.read(&journal, Seq(0)..Seq(1)).await?.pop().ok_or_else(missing)?;
    catch_up(store, Ring::begin(Secret(head.secret), &first.envelope, first.payload.as_deref())?, head.len).await
}

async fn catch_up(store: &dyn Store, mut ring: Ring, len: Seq) -> Result<Ring> {
    while ring.tip.next < len {
        let rows = store.read(&ring.chain.journal, ring.tip.next..len).await?;
        if rows.is_empty() {
            return Err(Error::tampered(&ring.chain.journal, ring.tip.next, "it is missing"));
        }
        rows.iter().try_for_each(|row| ring.extend(&row.envelope, row.payload.as_deref()))?;
    }
    Ok(ring)
}
