//! Exporting a ledger from any backend, and verifying what it exports.

use std::io::{self, Read, Write};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use onceward_core::{Error, Limits, Result};
use onceward_ledger::bundle::Verifier;
pub use onceward_ledger::bundle::{Trust, Verified};
pub use onceward_ledger::{PublicKey, SignedSeal};
use onceward_protocol::{Backend, Export, Request, VerifyIndex};

use crate::blocking;

/// Is told how much has been done, and of how much.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// Writes a bundle of the runs and records `ids`, or else of the whole ledger, and returns how many entries it has.
/// `client` is a `Runtime`.
///
/// One that is not whole can be checked against a `kept` seal only if that is given here.
pub async fn export(
    client: &dyn Backend,
    ids: Option<Vec<String>>,
    kept: Option<&SignedSeal>,
    out: &mut (impl Write + Send),
    progress: Progress<'_>,
) -> Result<u64> {
    let mut pages = Pages::of(client, ids, kept.map(|kept| kept.claim.size));
    while let Some(bytes) = pages.next(progress).await? {
        out.write_all(&bytes).map_err(|error| Error::Invalid(format!("the bundle cannot be written: {error}")))?;
    }
    Ok(pages.entries)
}

/// Verifies a bundle, with no store, server or network. This blocks, and uses all cores.
pub fn verify_bundle(mut bundle: impl Read, trust: Trust, limits: &Limits) -> Result<Verified> {
    let (mut verifier, mut buffer) = (Verifier::new(trust, limits), vec![0; 1 << 20]);
    loop {
        match bundle.read(&mut buffer) {
            Ok(0) => return verifier.finish(),
            Ok(len) => verifier.feed(&buffer[..len])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(Error::Invalid(format!("the bundle cannot be read: {error}"))),
        }
    }
}

/// Verifies the ledger of a store or a server, and then has it check its indexes against that.
pub async fn verify(client: &dyn Backend, trust: Trust, progress: Progress<'_>) -> Result<Verified> {
    let (mut pages, mut verifier) = (Pages::of(client, None, None), Verifier::new(trust, &Limits::CEILING));
    let mut page = pages.next(progress).await?;
    while let Some(bytes) = page {
        // The next page is fetched while this one is checked.
        let checking = tokio::task::spawn_blocking(move || verifier.feed(&bytes).map(|()| verifier));
        let next = pages.next(progress).await;
        (verifier, page) = (checking.await.map_err(blocking::unfinished)??, next?);
    }
    let mut verified = tokio::task::spawn_blocking(|| verifier.finish()).await.map_err(blocking::unfinished)??;
    client.execute(VerifyIndex {}.into()).await?;
    verified
        .proved
        .push("The store, or its server, finds that its lists and queues agree with the entries.".to_owned());
    Ok(verified)
}

struct Pages<'a> {
    backend: &'a dyn Backend,
    request: Option<Export>,
    entries: u64,
}

impl<'a> Pages<'a> {
    fn of(backend: &'a dyn Backend, ids: Option<Vec<String>>, since: Option<u64>) -> Self {
        Self { backend, request: Some(Export { ids, since, cursor: None }), entries: 0 }
    }

    async fn next(&mut self, progress: Progress<'_>) -> Result<Option<Vec<u8>>> {
        let Some(request) = self.request.take() else { return Ok(None) };
        let unreadable = || Error::Unverified("the reply is not a part of a bundle".to_owned());
        let page = Export::reply(self.backend.execute(request.into()).await?).ok_or_else(unreadable)?;
        progress(page.entries, page.total);
        self.entries = page.entries;
        self.request = page.next_cursor.map(|cursor| Export { ids: None, since: None, cursor: Some(cursor) });
        STANDARD.decode(page.data).map(Some).map_err(|_| unreadable())
    }
}
