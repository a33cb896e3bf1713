//! `onceward verify`

use onceward::Client;
use onceward::operation::Verify;
use serde_json::json;

use crate::output::{Done, Output};

pub(crate) async fn run(client: &Client, out: Output) -> Done {
    let verified = client.execute(Verify {}).await?;
    if out.json {
        return out.object(&json!(verified));
    }
    let (entries, journals) = (verified.entries, verified.journals);
    out.say(format_args!("Every signature, link and commitment holds (entries: {entries}, journals: {journals})."))?;
    out.table([["ledger".to_owned(), verified.ledger], ["public key".to_owned(), verified.public_key]])?;
    out.say("This cannot show that no journal was removed whole, or cut back to an earlier entry.")
}
