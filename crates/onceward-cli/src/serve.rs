//! `onceward serve`

use std::io::{Write, stderr};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;

use onceward::Options;
use onceward::host::Host;
use onceward_server::{Server, Settings};
use serde_json::json;

use crate::output::{Done, Output};
use crate::signals;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The address to listen on. Port 0 is any free one
    #[arg(long, value_name = "IP:PORT", default_value_t = Settings::default().listen)]
    listen: SocketAddr,
    /// A certificate chain in PEM, with which to serve HTTPS
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// How many requests each key may make in a second
    #[arg(long, value_name = "N", default_value_t = Settings::default().rate)]
    rate: NonZeroU32,
}

pub(crate) async fn run(Args { listen, tls_cert, tls_key, rate }: Args, options: &Options, out: Output) -> Done {
    let (stop, mut settings) = (signals::stop_requested()?, Settings::default());
    (settings.listen, settings.tls, settings.rate) = (listen, tls_cert.zip(tls_key), rate);
    if settings.tls.is_none() && !listen.ip().is_loopback() {
        writeln!(stderr(), "warning: without --tls-cert, keys and payloads cross the network in the clear")?;
    }
    let server = Server::bind(Host::open(options).await?, settings).await?;
    out.report(json!({"url": server.url()}), server.url())?;
    Ok(server.run(stop).await?)
}
