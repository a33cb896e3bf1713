//! The notary: knowing which key signs now.
//!
//! Each entry in the ledger's own journal begins a new *term*. A write names the term in which it was decided, and the
//! store refuses it in any other. So a rotation or a hold binds every process at once, and none has to poll for it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use onceward_core::access::Caller;
use onceward_core::{Draft, Error, Event, JournalId, Result, Seq, Timestamp};
use onceward_ledger::{Chain, NotaryKey, Packer, Ring, Secret, Tip};
use onceward_store::{Store, Write};
use parking_lot::RwLock;

use super::key_file::read;

/// The ledger's own journal at some length, and the key that then signs.
pub(crate) struct Term {
    pub(crate) ring: Ring,
    pub(crate) key: NotaryKey,
}

pub(crate) struct Notary {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) key_file: PathBuf,
    /// Whether this process has written since it last began to seal.
    pub(crate) has_written: AtomicBool,
    /// Held while it seals.
    pub(crate) sealing: tokio::sync::Mutex<()>,
    term: RwLock<Arc<Term>>,
}

impl Term {
    pub(crate) fn number(&self) -> Seq {
        self.ring.tip.next
    }

    /// Finds the key of `ring` in its file.
    pub(crate) fn of(ring: Ring, key_file: &Path) -> Result<Self> {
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
    pub(crate) fn new(store: Arc<dyn Store>, key_file: PathBuf, term: Arc<Term>) -> Arc<Self> {
        let (has_written, sealing) = Default::default();
        Arc::new(Self { store, key_file, has_written, sealing, term: RwLock::new(term) })
    }

    /// The latest term that this process knows of.
    pub(crate) fn term(&self) -> Arc<Term> {
        Arc::clone(&self.term.read())
    }

    /// Takes on the term of a store that has gone back in time.
    pub(crate) fn go_back_to(&self, term: Arc<Term>) {
        *self.term.write() = term;
    }

    /// The term that the store has said it is in, or a later one.
    pub(crate) async fn term_from(&self, number: Seq) -> Result<Arc<Term>> {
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
    pub(crate) async fn refresh(&self) -> Result<Arc<Term>> {
        let (known, journal) = (self.term().number(), JournalId::ledger());
        match self.store.head(&journal).await?.map_or(Seq(0), |head| head.len) {
            len if len < known => {
                Err(Error::tampered(&journal, len, "it was there, and the store has been rolled back"))
            }
            len => self.term_from(len).await,
        }
    }
}

/// The write that adds `event` to the ledger's own journal.
pub(crate) fn next_entry(
    chain: &Chain,
    mut tip: Tip,
    key: &NotaryKey,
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
pub(crate) async fn read_ring(store: &dyn Store) -> Result<Ring> {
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
