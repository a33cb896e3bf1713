//! The notary key: making it with a new ledger, and making sure that it belongs to an old one.

use std::sync::Arc;

use onceward_core::{Entry, Error, Event, Fold, JournalId, Result, Seq};
use onceward_ledger::{Chain, Envelope, LedgerId, PublicKey, Secret, Stored, Unpacking};
use onceward_store::Store;

use super::Engine;
use super::crash::Crash;
use super::journal::Journal;
use super::key_file::{KeyPlace, read};
use crate::{Options, random};

/// The state of the ledger's own journal, which nothing depends on but its first entry.
#[derive(Default)]
pub(super) struct System;

impl Fold for System {
    fn apply(&mut self, _: &Entry) -> Result<(), &'static str> {
        Ok(())
    }

    fn needed(&self) -> Option<Vec<Seq>> {
        Some(vec![Seq(0)])
    }
}

/// Makes an engine for the ledger in `store`, which it begins if the store is empty.
pub(super) async fn open(store: Arc<dyn Store>, place: &KeyPlace, options: &Options) -> Result<Engine> {
    let crash = Crash::from_environment()?;
    let engine = |key, ledger| Engine::new(Arc::clone(&store), (key, ledger), crash.clone(), options);
    if store.journals(None, 1).await?.is_empty() {
        // The key is on disk before anything is signed with it. Dying in between leaves a key for the next try to use.
        let ledger = LedgerId(random::bytes()?);
        let engine = engine(place.keep(ledger, None)?, ledger);
        let (public_key, secret_check) = (engine.key.public().to_string(), engine.key.secret_check());
        let mut system = Journal::<System>::new(&engine, JournalId::system())?;
        system.push(&engine, Event::LedgerCreated { public_key, secret_check }.into(), engine.clock.now())?;
        if engine.append(system.take_write().into_iter().collect(), None).await? {
            return Ok(engine);
        }
        place.discard(ledger);
    }
    let (ledger, first) = first_entry(&*store).await?;
    let key_file = place.file(ledger);
    let key = read(&key_file)?.ok_or_else(|| {
        Error::Key(format!(
            "the notary key {} is missing, and this ledger cannot go on without it; put it back, or bring it from \
             the machine that made the ledger, or name it with ONCEWARD_KEY_FILE",
            key_file.display()
        ))
    })?;
    if first != (Event::LedgerCreated { public_key: key.public().to_string(), secret_check: key.secret_check() }) {
        return Err(Error::Key(format!(
            "{} is not the notary key of this ledger; name the one that was made with it in ONCEWARD_KEY_FILE",
            key_file.display()
        )));
    }
    Ok(engine(key, ledger))
}

/// Reads the ledger's first entry, and checks it under the key that it names itself. That tells a damaged ledger from a
/// wrong key file.
pub(super) async fn first_entry(store: &dyn Store) -> Result<(LedgerId, Event)> {
    let journal = JournalId::system();
    let bad = || Error::tampered(&journal, Seq(0), "it is missing or cannot be read");
    let head = store.head(&journal).await?.ok_or_else(bad)?;
    let row = store.read(&journal, Seq(0)..Seq(1)).await?.pop().ok_or_else(bad)?;
    let unchecked = || {
        let header = Envelope::parse(&row.envelope)?.header()?;
        let text = Unpacking::new(Seq(0), &Stored::parse(row.payload.as_deref()?)?)?.finish()?;
        let event = Event::parse(&header.kind, &text).ok()?;
        let Event::LedgerCreated { public_key, .. } = &event else { return None };
        Some((header.ledger, PublicKey::from_hex(public_key)?, event))
    };
    let (ledger, key, event) = unchecked().ok_or_else(bad)?;
    let chain = Chain { ledger, journal: journal.clone(), secret: Secret(head.secret) };
    chain.check(&key, (Seq(0), None), &[(&row.envelope, row.payload.as_deref())], true)?;
    Ok((ledger, event))
}
