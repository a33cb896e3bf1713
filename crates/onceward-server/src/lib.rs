//! The server: a thin face on the operation table. It makes no decisions, and all that it holds is who is signed
//! in to its `console`.
//!
//! `routes` lists what can be asked, and both the router and the OpenAPI document are made from that list. `request`
//! takes any one of them from its key to its reply.

mod body;
mod calls;
mod chat;
mod collector;
mod console;
mod feeds;
mod local;
mod mcp;
mod metrics;
mod openapi;
mod origins;
mod problem;
mod readers;
mod request;
mod routes;
mod traces;

use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::rejection::RawPathParamsRejection;
use axum::extract::{RawPathParams, Request};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{MethodFilter, any, get, on};
use axum_server::Handle;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use futures_util::future::OptionFuture;
use governor::{Quota, RateLimiter};
use hyper_util::rt::TokioTimer;
use onceward::host::Host;
use onceward::operation::WebhookView;
use onceward::{Error, Result, Seq};

use self::body::Bodies;
pub use self::collector::Collector;
use self::console::Console;
pub use self::local::LocalConsole;
pub use self::mcp::serve_mcp_on_stdio;
pub use self::origins::Origin;
use self::readers::Readers;
use self::request::Shared;

/// How long requests that have begun are given to finish, once the server is asked to stop.
const DRAIN: Duration = Duration::from_secs(20);
/// How long a connection may take to send the head of its next request.
const IDLE: Duration = Duration::from_secs(30);
/// How often deadlines are looked at, and what other processes have left is sealed.
const SWEEP: Duration = Duration::from_secs(1);

/// How often it says that it is there, and so how closely its death can be timed.
const HEARTBEAT: Duration = Duration::from_secs(2);

/// How to serve.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Where to listen. Port 0 is any free one.
    pub listen: SocketAddr,
    /// The PEM files of a certificate chain and its private key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// How many requests each key or token may make in a second.
    pub rate: NonZeroU32,
    /// How many readers of streams, events and results may wait at once. Each takes a file descriptor.
    pub readers: NonZeroU32,
    /// How many bytes of large requests are handled at once. One that is larger still is handled alone.
    pub body_bytes: NonZeroU32,
    /// Where to send the spans of runs that end.
    pub collector: Option<Collector>,
    /// The sites whose pages may call the API from a browser.
    pub origins: Vec<Origin>,
}

impl Default for Settings {
    fn default() -> Self {
        let [rate, readers, body_bytes] =
            [5_000, 10_000, 32 << 20].map(|number| NonZeroU32::new(number).unwrap_or(NonZeroU32::MAX));
        Self {
            listen: ([127, 0, 0, 1], 7420).into(),
            tls: None,
            rate,
            readers,
            body_bytes,
            collector: None,
            origins: Vec::new(),
        }
    }
}

/// A server that has its address, and has signed its start.
pub struct Server {
    shared: Arc<Shared>,
    listener: TcpListener,
    tls: Option<RustlsConfig>,
    url: String,
    started: Seq,
    router: Router,
    collector: Option<Collector>,
}

impl Server {
    /// Takes the address. Requests wait until the server is [run](Self::run).
    pub async fn bind(host: Host, settings: Settings) -> Result<Self> {
        let Settings { listen, tls, rate, readers, body_bytes, collector, origins } = settings;
        let tls = match tls {
            Some((chain, key)) => Some(RustlsConfig::from_pem_file(&chain, &key).await.map_err(|error| {
                Error::Invalid(format!("{} and {} cannot be used for TLS: {error}", chain.display(), key.display()))
            })?),
            None => None,
        };
        let unbound = |error| Error::Invalid(format!("{listen} cannot be listened on: {error}"));
        let listener = listen_on(listen).map_err(unbound)?;
        let address = listener.local_addr().map_err(unbound)?;
        let url = format!("http{}://{address}", if tls.is_some() { "s" } else { "" });
        let console = Console::new(host.clone(), address.port(), tls.is_some());
        if let Some(collector) = &collector {
            collector.begin(&host).await?;
        }
        let started = host.started(&url).await?;
        let shared = Shared {
            host,
            rate,
            readers: Readers::new(readers.get()),
            bodies: Bodies::new(body_bytes.get()),
            stopping: Default::default(),
            timings: Default::default(),
            throttle: RateLimiter::hashmap(Quota::per_second(rate)),
        };
        let shared = Arc::new(shared);
        Ok(Self { router: router(&shared, &console, origins), shared, listener, tls, url, started, collector })
    }

    /// Its address, for clients.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Serves until `stop` is ready, finishes the requests that have begun, and signs that it has stopped.
    pub async fn run(self, stop: impl Future) -> Result<()> {
        let Self { shared, listener, tls, started, router, collector, .. } = self;
        let (handle, service) = (Handle::new(), router.into_make_service());
        let serve = async {
            let mut server = axum_server::from_tcp(listener)?.handle(handle.clone()).http1_only();
            server.http_builder().http1().timer(TokioTimer::new()).header_read_timeout(IDLE);
            let quick = axum_server::accept::NoDelayAcceptor::new();
            match tls {
                Some(tls) => {
                    server.acceptor(RustlsAcceptor::new(only_http1(&tls)).acceptor(quick)).serve(service).await
                }
                None => server.acceptor(quick).serve(service).await,
            }
        };
        let drain = async {
            tokio::select! {
                _ = stop => {
                    shared.stopping.send_replace(true);
                    handle.graceful_shutdown(Some(DRAIN));
                }
                () = shared.host.deliver_events(report_gone) => {}
                Some(()) = OptionFuture::from(collector.as_ref().map(|it| it.follow(&shared.host))) => {}
                () = sweep(&shared) => {}
            }
            std::future::pending().await
        };
        let served: io::Result<()> = tokio::select! {
            served = serve => served,
            never = drain => never,
            never = attend(&shared.host, started) => match never {},
        };
        served.map_err(|error| Error::Invalid(format!("the server cannot go on: {error}")))?;
        shared.host.stopped(started).await
    }
}

fn listen_on(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { tokio::net::TcpSocket::new_v4() } else { tokio::net::TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(1_024)?.into_std()
}

fn only_http1(tls: &RustlsConfig) -> RustlsConfig {
    let mut config = (*tls.get_inner()).clone();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    RustlsConfig::from_config(Arc::new(config))
}

async fn attend(host: &Host, started: Seq) -> Infallible {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        // Whatever is wrong, the sweep meets it too.
        host.attend(started).await.ok();
    }
}

async fn sweep(Shared { host, throttle, readers, .. }: &Shared) {
    let mut complained = None;
    loop {
        let error = host.expire_records().await.and(host.seal().await).err();
        error.iter().filter(|_| error != complained).for_each(problem::log);
        complained = error;
        throttle.retain_recent();
        readers.forget_idle_tokens();
        tokio::time::sleep(SWEEP).await;
    }
}

fn router(shared: &Arc<Shared>, console: &Arc<Console>, origins: Vec<Origin>) -> Router {
    let routes = routes::all();
    let page = |kind: &'static str, text: Bytes| get(async move || ([(CONTENT_TYPE, kind)], text));
    let text = "text/plain; charset=utf-8";
    let (health, missing, misused) = (Arc::clone(shared), Arc::clone(shared), Arc::clone(shared));
    let (assisted, scraped) = (Arc::clone(shared), Arc::clone(shared));
    let greeting = "This is an Onceward server. Read /llms.txt to use it, or /openapi.json. Its console is at /ui.\n";
    let mut router = console
        .router()
        .merge(console::link::router(shared))
        .merge(chat::router(shared))
        .route("/metrics", get(async move |headers: HeaderMap| metrics::answer(&scraped, &headers).await))
        .route("/mcp", any(async move |request: Request| mcp::answer(assisted, request).await))
        .route("/", page(text, greeting.into()))
        .route("/llms.txt", page(text, include_str!("llms.txt").into()))
        .route("/openapi.json", page("application/json", openapi::document(&routes).to_string().into()))
        .route("/healthz", get(async move || health.health().await));
    for path in [feeds::STREAM, feeds::EVENTS] {
        let shared = Arc::clone(shared);
        let open = async move |params: Result<RawPathParams, _>, request: Request| {
            let run = (path == feeds::STREAM).then(|| first_of(params));
            feeds::open(shared, run, request.into_parts().0).await
        };
        router = router.route(path, get(open));
    }
    for route in routes.into_iter().map(Arc::new) {
        let (shared, path) = (Arc::clone(shared), route.path.clone());
        let method = if route.body.is_some() { MethodFilter::POST } else { MethodFilter::GET };
        let answer = async move |params: Result<RawPathParams, _>, request: Request| {
            shared.answer(&route, first_of(params), request).await
        };
        router = router.route(&path, on(method, answer));
    }
    router = router
        .fallback(async move |request: Request| missing.lost(request, false).await)
        .method_not_allowed_fallback(async move |request: Request| misused.lost(request, true).await);
    if !origins.is_empty() {
        router = router.layer(origins::layer(origins));
    }
    router.layer(axum::middleware::from_fn_with_state(Arc::clone(shared), metrics::observe))
}

/// The name in a path.
fn first_of(params: Result<RawPathParams, RawPathParamsRejection>) -> String {
    params.iter().flatten().next().map(|(_, value)| value.to_owned()).unwrap_or_default()
}

fn report_gone(WebhookView { name, error, .. }: &WebhookView) {
    problem::log(&Error::Invalid(format!("webhook {name} is gone: {}", error.as_deref().unwrap_or_default())));
}
