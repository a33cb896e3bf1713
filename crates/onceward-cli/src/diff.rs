//! `onceward diff`

use onceward::operation::Diff;
use onceward::{Client, Moment};
use serde_json::json;

use crate::output::{Done, Output, clipped};
use crate::words;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("second").required(true).multiple(true))]
pub(crate) struct Args {
    /// The run's id
    run: String,
    /// Another run [default: the same one]
    #[arg(group = "second")]
    other: Option<String>,
    /// The moment of the first [default: now]
    #[arg(long, value_parser = words::moment, value_name = "SEQ-or-TIME", group = "second")]
    from: Option<Moment>,
    /// The moment of the second [default: now]
    #[arg(long, value_parser = words::moment, value_name = "SEQ-or-TIME", group = "second")]
    to: Option<Moment>,
}

pub(crate) async fn run(Args { run, other, from, to }: Args, client: &Client, out: Output) -> Done {
    let (run, other) = (client.run_id(&run)?, client.run_id(other.as_ref().unwrap_or(&run))?);
    let differences = client.execute(Diff { run, at: from, other, to }).await?;
    if out.json || differences.is_empty() {
        return out.report(json!({"differences": differences}), "There is no difference.");
    }
    for difference in differences {
        match difference.path.strip_prefix("/files/") {
            Some(file) => out.say(format_args!("file {}", file.replace("~1", "/").replace("~0", "~")))?,
            None => out.say(&difference.path)?,
        }
        for (sign, value) in [("-", difference.before), ("+", difference.after)] {
            value.map(|value| out.say(format_args!("  {sign} {}", clipped(value, 400)))).transpose()?;
        }
        difference.note.map(|note| out.say(format_args!("  ({note})"))).transpose()?;
    }
    Ok(())
}
