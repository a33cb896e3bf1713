//! The console by itself, for whoever has a store at hand.

use std::net::Ipv4Addr;

use axum::Router;
use axum::response::Redirect;
use axum::routing::get;
use onceward::host::Host;
use onceward::{Error, Result};

use crate::console::Console;
use crate::listen_on;

/// A console on a loopback port. It serves no API, and is no server in the stability record.
pub struct LocalConsole {
    host: Host,
    listener: std::net::TcpListener,
    router: Router,
    link: String,
}

impl LocalConsole {
    /// Takes the port, of which 0 is any free one.
    pub fn bind(host: Host, port: u16) -> Result<Self> {
        let unbound = |error| Error::Invalid(format!("port {port} cannot be listened on: {error}"));
        let listener = listen_on((Ipv4Addr::LOCALHOST, port).into()).map_err(unbound)?;
        let address = listener.local_addr().map_err(unbound)?;
        let console = Console::new(host.clone(), address.port(), false);
        let router = console.router().route("/", get(async || Redirect::to("/ui")));
        Ok(Self { host, listener, router, link: format!("http://{address}{}", console.invite()?) })
    }

    /// The link that signs in whoever first opens it, as an operator.
    pub fn link(&self) -> &str {
        &self.link
    }

    /// Serves until `stop` is ready.
    pub async fn run(self, stop: impl Future) -> Result<()> {
        let serve =
            async { axum_server::from_tcp(self.listener)?.http1_only().serve(self.router.into_make_service()).await };
        tokio::select! {
            served = serve => served.map_err(|error| Error::Invalid(format!("the console cannot go on: {error}")))?,
            _ = stop => {}
        }
        self.host.wind_up().await;
        Ok(())
    }
}
