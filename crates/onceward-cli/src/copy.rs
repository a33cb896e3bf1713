//! `onceward copy`

use onceward::{Options, host};
use serde_json::json;

use crate::output::{Done, Output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The SQLite store. It can only be read afterwards
    from: String,
    /// A postgres:// URL, whose schema holds no ledger
    #[arg(required_unless_present = "abort")]
    to: Option<String>,
    /// Give up a copy that was cut short, so that the SQLite store can be written again
    #[arg(long, conflicts_with = "to")]
    abort: bool,
}

pub(crate) async fn run(Args { from, to, .. }: Args, out: Output) -> Done {
    let Some(to) = to else {
        host::abort_copy(&Options::new(Some(&from))?).await?;
        return out.report(json!({"store": from}), format_args!("{from} can be written."));
    };
    let host::Copied { verified, store, key_file, .. } = host::copy(&Options::new(Some(&from))?, &to).await?;
    let (entries, journals, key_file) = (verified.entries, verified.journals, key_file.display().to_string());
    if out.json {
        return out.object(&json!({"store": store, "key_file": key_file, "verified": verified}));
    }
    out.say(format_args!("The ledger is now in {store}, and verifies (entries: {entries}, journals: {journals})."))?;
    out.say(format_args!("{from} is retired, and can only be read."))?;
    out.say(format_args!("Every machine that opens the new store needs its notary key, which is {key_file}."))
}
