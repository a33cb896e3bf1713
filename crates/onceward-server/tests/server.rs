//! The Rust SDK, through a server. The HTTP API itself is tested from Python, against real processes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use onceward::host::Host;
use onceward::operation::{AddWebhook, CreateKey};
use onceward::records::{Action, Declaration, RecordStatus};
use onceward::{Agent, Client, Clock, Context, Options, Runtime};
use onceward_server::{Server, Settings};
use tempfile::TempDir;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

struct Site {
    options: Options,
    address: SocketAddr,
    serving: Option<(oneshot::Sender<()>, JoinHandle<onceward::Result<()>>)>,
    _folder: TempDir,
}

impl Site {
    /// Starts a server, and connects an agent to it.
    async fn open(clock: Clock) -> (Self, Runtime) {
        let folder = TempDir::new().expect("there is a temporary folder");
        let mut options = Options::new(folder.path().join("store").to_str()).expect("the options are valid");
        options.clock = clock;
        let local = Client::open(options.clone()).await.expect("the store opens");
        let made = local.execute(CreateKey { name: "bo".to_owned(), role: None, owner: None }).await;
        let mut site = Self { options, address: ([127, 0, 0, 1], 0).into(), serving: None, _folder: folder };
        let mut remote = Options::new(Some(&site.start().await)).expect("the options are valid");
        remote.api_key = made.expect("the key is new").key.map(Into::into);
        (site, Runtime::with(remote).await.expect("the server answers"))
    }

    async fn start(&mut self) -> String {
        let (host, mut settings) = (Host::open(&self.options).await.expect("the store opens"), Settings::default());
        settings.listen = self.address;
        let server = Server::bind(host, settings).await.expect("the address is free");
        let (url, (stop, stopped)) = (server.url().to_owned(), oneshot::channel());
        self.address = url.trim_start_matches("http://").parse().expect("the URL has an address");
        self.serving = Some((stop, tokio::spawn(server.run(stopped))));
        url
    }

    async fn stop(&mut self) {
        let (stop, serving) = self.serving.take().expect("it is serving");
        drop(stop);
        assert_eq!(serving.await.expect("it does not panic"), Ok(()));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_effect_that_ends_while_the_server_is_away_is_recorded_and_fulfils_its_record() {
    let (mut site, runtime) = Site::open(Clock::default()).await;
    let (records, paid, gate) =
        (runtime.records(), Arc::new(AtomicUsize::new(0)), Arc::new(tokio::sync::Barrier::new(2)));
    let rule = serde_json::json!({"effect": "pay", "op": "equal", "value": 1});
    records.publish(serde_json::json!({"name": "payout", "gate": "auto", "rules": [rule]})).await.unwrap();
    let mut declaration = Declaration::new("Pay once");
    declaration.contract = Some("payout".to_owned());
    let id = records.declare(declaration).await.unwrap().id;

    let agent = Agent::new("payer", |cx: Context, ()| {
        let (paid, gate) = (Arc::clone(&paid), Arc::clone(&gate));
        let pay = move |_, ()| {
            let (paid, gate) = (Arc::clone(&paid), Arc::clone(&gate));
            async move {
                gate.wait().await;
                gate.wait().await;
                Ok(paid.fetch_add(1, Ordering::SeqCst) + 1)
            }
        };
        async move { cx.effect("pay", ()).run(pay).await }
    });
    let restart = async {
        gate.wait().await;
        site.stop().await;
        gate.wait().await;
        tokio::time::sleep(Duration::from_millis(100)).await;
        site.start().await;
    };
    assert_eq!(tokio::join!(runtime.run("r", &agent, ()), restart).0, Ok(1));
    records.tie(&id, "r").await.unwrap();
    assert_eq!(records.act(&id, Action::Completion { evidence: None }).await.unwrap().status, RecordStatus::Fulfilled);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_keeps_the_servers_time_and_not_its_own_machines() {
    let (clock, year) = (Clock::virtual_time(), Duration::from_secs(365 * 86_400));
    clock.advance(2 * year);
    let (_site, runtime) = Site::open(clock).await;
    let agent = Agent::new("clock", async |cx: Context, ()| cx.now().await);
    assert!(runtime.run("r", &agent, ()).await.unwrap() > SystemTime::now() + year);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_link_works_for_seven_days_and_then_says_that_it_has_expired() {
    let (clock, (tell, mut events)) = (Clock::virtual_time(), tokio::sync::mpsc::unbounded_channel());
    let (site, runtime) = Site::open(clock.clone()).await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, links) = (format!("http://{}", listener.local_addr().unwrap()), format!("http://{}", site.address));
    let receiver = axum::Router::new().fallback(async move |event: String| tell.send(event).unwrap());
    tokio::spawn(axum::serve(listener, receiver).into_future());
    let operator = Client::open(site.options.clone()).await.unwrap();
    operator.execute(AddWebhook { name: "desk".to_owned(), url, types: None, links: Some(links) }).await.unwrap();

    let agent = Agent::new("asker", async |cx: Context, ()| cx.ask::<bool>("Go on?", (), None).await);
    assert_eq!(runtime.run("r", &agent, ()).await.unwrap_err().code(), "waiting");
    let event: onceward::Json = serde_json::from_str(&events.recv().await.unwrap()).unwrap();
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let open = async || http.get(event["data"]["links"][0]["url"].as_str().unwrap()).send().await.unwrap();
    clock.advance(Duration::from_secs(7 * 86_400 - 1));
    assert_eq!(open().await.status(), 200);
    clock.advance(Duration::from_secs(1));
    assert!(open().await.text().await.unwrap().contains("The link expired at"));
}
