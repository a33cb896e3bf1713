//! `onceward ui`

use std::io::{IsTerminal, stdout};
use std::process::{Command, Stdio};

use onceward::Options;
use onceward::host::Host;
use onceward_server::LocalConsole;
use serde_json::json;

use crate::output::{Done, Output};
use crate::{serve, signals};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The loopback port to listen on. By default, any free one
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// Only print the link, and open no browser
    #[arg(long)]
    no_open: bool,
}

pub(crate) async fn run(Args { port, no_open }: Args, options: &Options, out: Output) -> Done {
    let show = |url: &str, advice: &str| {
        out.report(json!({"url": url}), url)?;
        if !no_open && stdout().is_terminal() {
            let opener = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
            // Where there is no browser, the printed link will do.
            Command::new(opener).arg(url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok();
        }
        out.say(advice)
    };
    if options.is_remote() {
        let url = format!("{}/ui", options.shown_store().trim_end_matches('/'));
        return show(&url, "A server has its own console. Sign in there with your API key.");
    }
    serve::start_logging(false, out);
    let (stop, console) = (signals::stop_requested()?, LocalConsole::bind(Host::open(options).await?, port)?);
    show(console.link(), "This link signs you in, once. Ctrl-C closes the console.")?;
    Ok(console.run(stop).await?)
}
