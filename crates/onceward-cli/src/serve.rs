//! `onceward serve`

use std::io::{Write, stderr};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;

use onceward::Options;
use onceward::host::Host;
use onceward_server::{Collector, Origin, Server, Settings};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tracing::Level;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::output::{Done, Output};
use crate::signals;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The address to listen on. Port 0 is any free one
    #[arg(long, value_name = "IP:PORT", default_value_t = Settings::default().listen)]
    listen: SocketAddr,
    /// A certificate chain in PEM, with which to serve HTTPS
    #[arg(long, value_name = "FILE", requires = "tls_key", value_parser = crate::words::path)]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert", value_parser = crate::words::path)]
    tls_key: Option<PathBuf>,
    /// Let pages of this site, such as https://app.example, call the API. It may be given more than once
    #[arg(long = "allow-origin", value_name = "ORIGIN")]
    origins: Vec<Origin>,
    /// How many requests each key or token may make in a second
    #[arg(long, value_name = "N", default_value_t = Settings::default().rate)]
    rate: NonZeroU32,
    /// How many readers of streams, events and results may wait at once. They get at most 3/4 of the limit on open files
    #[arg(long, value_name = "N", default_value_t = Settings::default().readers)]
    readers: NonZeroU32,
    /// How many bytes of large requests are handled at once. Others wait their turn
    #[arg(long, value_name = "N", default_value_t = Settings::default().body_bytes)]
    body_bytes: NonZeroU32,
    /// Log every request, and not only errors. With --json, each line is JSON
    #[arg(long)]
    log_requests: bool,
    /// Send the spans of runs to this OpenTelemetry collector, with $OTEL_EXPORTER_OTLP_HEADERS
    #[arg(long, value_name = "URL")]
    otlp: Option<String>,
    /// Put arguments and results in those spans
    #[arg(long, requires = "otlp")]
    otlp_payloads: bool,
}

/// Only the server's own lines are logged: those of its libraries may quote payloads.
pub(crate) fn start_logging(requests: bool, out: Output) {
    let own = Targets::new().with_target("onceward_server", if requests { Level::INFO } else { Level::WARN });
    let lines = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false);
    let lines = if out.json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines).with(own)).ok();
}

/// Raises the limit on open files as far as is allowed, since it is often only 1,024. Readers must leave some of them,
/// or the server could neither take another request nor connect to its database.
fn room_for_readers() -> NonZeroU32 {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // macOS has no hard limit to show, and may refuse more than 10,240.
    let raise = |files: &u64| setrlimit(Resource::Nofile, Rlimit { current: Some(*files), maximum }).is_ok();
    let is_more = |files: &u64| current.is_some_and(|current| *files > current);
    let files = maximum.into_iter().chain([10_240]).filter(is_more).find(raise).or(current);
    let room = files.map_or(u32::MAX, |files| u32::try_from(files - files / 4).unwrap_or(u32::MAX));
    NonZeroU32::new(room).unwrap_or(NonZeroU32::MIN)
}

pub(crate) async fn run(args: Args, options: &Options, out: Output) -> Done {
    let Args { listen, tls_cert, tls_key, origins, rate, readers, body_bytes, log_requests, otlp, otlp_payloads } =
        args;
    start_logging(log_requests, out);
    let (stop, mut settings) = (signals::stop_requested()?, Settings::default());
    (settings.listen, settings.tls, settings.rate) = (listen, tls_cert.zip(tls_key), rate);
    (settings.readers, settings.body_bytes) = (readers.min(room_for_readers()), body_bytes);
    settings.origins = origins;
    let headers = std::env::var("OTEL_EXPORTER_OTLP_HEADERS").unwrap_or_default();
    settings.collector = otlp.map(|url| Collector::new(&url, &headers, otlp_payloads)).transpose()?;
    if settings.tls.is_none() && !listen.ip().is_loopback() {
        writeln!(stderr(), "warning: without --tls-cert, keys and payloads cross the network in the clear")?;
    }
    let server = Server::bind(Host::open(options).await?, settings).await?;
    out.report(json!({"url": server.url()}), server.url())?;
    Ok(server.run(stop).await?)
}
