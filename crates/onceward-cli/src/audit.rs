//! `onceward seal`, `export` and `verify`

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use onceward::audit::{self, PublicKey, SignedSeal, Trust, Verified};
use onceward::operation::{Hello, LatestSeal};
use onceward::{Client, Options};
use serde_json::json;

use crate::output::{Done, Output, Problem};

#[derive(clap::Args)]
pub(crate) struct Export {
    /// A fork brings the runs that it was forked from [default: the whole ledger]
    #[arg(value_name = "RUN-or-RECORD")]
    ids: Vec<String>,
    /// The bundle. It must not exist
    #[arg(long, value_name = "FILE", value_parser = crate::words::path)]
    out: PathBuf,
    /// A file with the auditor's kept seal, which a bundle of only some journals then has a proof for
    #[arg(long, value_name = "KEPT", value_parser = crate::words::path)]
    seal: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct Verify {
    /// A bundle, or - for standard input [default: the store]
    #[arg(value_parser = crate::words::path)]
    file: Option<PathBuf>,
    /// A public key, in hex, that the notary must have or have had
    #[arg(long, value_name = "PUBLIC", value_parser = public_key)]
    key: Option<PublicKey>,
    /// A file with a seal that was kept. The ledger must have grown from it
    #[arg(long, value_name = "KEPT", value_parser = crate::words::path)]
    seal: Option<PathBuf>,
}

fn public_key(text: &str) -> Result<PublicKey, &'static str> {
    PublicKey::from_hex(text.trim()).ok_or("it is not 64 hex digits of a key, such as `onceward seal --json` gives")
}

fn unreadable(path: &Path, error: &io::Error) -> Problem {
    Problem::invalid(format!("{} cannot be read: {error}", path.display()))
}

/// Reads what `onceward seal` has printed, with or without `--json`.
fn kept_seal(path: &Path) -> Result<SignedSeal, Problem> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(SignedSeal::MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| unreadable(path, &error))?;
    let text = String::from_utf8_lossy(&bytes);
    let json: serde_json::Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    SignedSeal::parse(json["note"].as_str().unwrap_or(&text)).ok_or_else(|| {
        Problem::invalid(format!("{} is not one seal in UTF-8, such as `onceward seal` prints", path.display()))
    })
}

/// It is drawn only at a terminal, and leaves nothing there.
fn bar(counts: &str, len: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{wide_bar}} {counts}, {{eta}} left"));
    let bar = ProgressBar::new(len).with_finish(ProgressFinish::AndClear);
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

fn entries_bar() -> impl Fn(u64, u64) + Sync {
    let bar = bar("{human_pos} of {human_len} entries", 0);
    move |done, total| {
        bar.update(|state| {
            state.set_len(total.max(done));
            state.set_pos(done);
        });
    }
}

pub(crate) async fn seal(client: &Client, out: Output) -> Done {
    let seal = client.execute(LatestSeal {}).await?;
    if out.json { out.object(&seal) } else { seal.note.lines().try_for_each(|line| out.say(line)) }
}

pub(crate) async fn export(Export { ids, out: file, seal }: Export, client: &Client, out: Output) -> Done {
    let (kept, shown) = (seal.as_deref().map(kept_seal).transpose()?, file.display().to_string());
    let unwritten = |error: io::Error| Problem::invalid(format!("{shown} cannot be written: {error}"));
    if file.symlink_metadata().is_ok() {
        return Err(Problem::invalid(format!("{shown} exists, and was left as it is; name a new file")));
    }
    let whole = std::path::absolute(&file).map_err(unwritten)?;
    let draft = tempfile::Builder::new().prefix(".onceward-unfinished-").tempfile_in(whole.parent().unwrap_or(&whole));
    let (mut draft, ids) = (draft.map_err(unwritten)?, (!ids.is_empty()).then_some(ids));
    let entries = audit::export(client, ids, kept.as_ref(), &mut draft, &entries_bar()).await?;
    draft.as_file().sync_all().map_err(unwritten)?;
    let bytes = draft.persist_noclobber(whole).map_err(|failed| unwritten(failed.error))?.metadata()?.len();
    let public_key = client.execute(Hello {}).await?.public_key;
    out.report(
        json!({"file": shown, "entries": entries, "bytes": bytes, "public_key": public_key}),
        format_args!("{shown} is written (entries: {entries}). Its reader needs the notary's key, by another way:"),
    )?;
    out.say(public_key)
}

pub(crate) async fn verify(Verify { file, key, seal }: Verify, options: &Options, out: Output) -> Done {
    let mut trust = Trust::default();
    (trust.key, trust.seal) = (key, seal.as_deref().map(kept_seal).transpose()?);
    let verified = match file {
        Some(path) if path == Path::new("-") => audit::verify_bundle(io::stdin().lock(), trust, &options.limits)?,
        Some(path) => {
            let file = File::open(&path).map_err(|error| unreadable(&path, &error))?;
            let bar = bar("{bytes} of {total_bytes}", file.metadata()?.len());
            audit::verify_bundle(bar.wrap_read(file), trust, &options.limits)?
        }
        None => {
            let client = Client::open(options.clone()).await?;
            // A store opens only with its own key file, which is kept apart from it. A server could say anything.
            if trust.key.is_none() && !options.is_remote() {
                trust.key = PublicKey::from_hex(&client.execute(Hello {}).await?.public_key);
                trust.is_own = true;
            }
            audit::verify(&client, trust, &entries_bar()).await?
        }
    };
    if out.json { out.object(&verified) } else { tell(verified, out) }
}

fn tell(verified: Verified, out: Output) -> Done {
    let Verified { ledger, public_key, earlier_keys, whole, journals, entries, leaves, proved, unproved, .. } =
        verified;
    let what = if whole { "The whole ledger" } else { "This part of the ledger" };
    out.say(format_args!("{what} verifies (entries: {entries}, journals: {journals}, leaves in its seal: {leaves})."))?;
    let keys = earlier_keys.into_iter().rev().map(|key| ["earlier key".to_owned(), key]);
    out.table([["ledger".to_owned(), ledger], ["public key".to_owned(), public_key]].into_iter().chain(keys))?;
    for (heading, sentences) in [("Proved", proved), ("Not proved", unproved)].iter().filter(|it| !it.1.is_empty()) {
        out.say("")?;
        out.say(format_args!("{heading}:"))?;
        sentences.iter().try_for_each(|sentence| out.say(format_args!("  {sentence}")))?;
    }
    Ok(())
}
