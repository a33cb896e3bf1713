//! `onceward serve`

use std::io::{Write, stderr};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;

use onceward::Options;
use onceward::host::Host;
use onceward_server::{Collector, Server, Settings};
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
    /// How many requests each key may make in a second
    #[arg(long, value_name = "N", default_value_t = Settings::default().rate)]
    rate: NonZeroU32,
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

pub(crate) async fn run(args: Args, options: &Options, out: Output) -> Done {
    let Args { listen, tls_cert, tls_key, rate, log_requests, otlp, otlp_payloads } = args;
    start_logging(log_requests, out);
    let (stop, mut settings) = (signals::stop_requested()?, Settings::default());
    (settings.listen, settings.tls, settings.rate) = (listen, tls_cert.zip(tls_key), rate);
    let headers = std::env::var("OTEL_EXPORTER_OTLP_HEADERS").unwrap_or_default();
    settings.collector = otlp.map(|url| Collector::new(&url, &headers, otlp_payloads)).transpose()?;
    if settings.tls.is_none() && !listen.ip().is_loopback() {
        writeln!(stderr(), "warning: without --tls-cert, keys and payloads cross the network in the clear")?;
    }
    let server = Server::bind(Host::open(options).await?, settings).await?;
    out.report(json!({"url": server.url()}), server.url())?;
    Ok(server.run(stop).await?)
}
