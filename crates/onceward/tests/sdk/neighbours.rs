//! How long a worker lets runs that are stuck or suspected keep the others waiting.

use std::sync::Arc;
use std::time::Duration;

use onceward::operation::{PickUp, Picked};
use onceward::{Agent, Client, Context, Millis, Options, Result, Runtime};
use onceward_core::run::FORMAT;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::time::sleep;

const MINUTE: Duration = Duration::from_secs(61);

/// What has happened, such as `began search`, and what the worker has logged.
#[derive(Clone, Default)]
struct Events(Arc<Mutex<Vec<String>>>);

impl Events {
    fn note(&self, event: &str) {
        self.0.lock().push(event.to_owned());
    }

    fn count(&self, start: &str) -> usize {
        self.0.lock().iter().filter(|event| event.starts_with(start)).count()
    }

    async fn until(&self, start: &str, count: usize) {
        let began = std::time::Instant::now();
        while self.count(start) < count {
            assert!(began.elapsed() < Duration::from_secs(30), "no {start} in {:?}", self.0.lock());
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// The function of every call. It lasts until the test ends it.
    async fn call(self, name: String) -> Result<(), onceward::Fault> {
        self.note(&format!("began {name}"));
        while self.count(&format!("end {name}")) == 0 {
            sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }
}

/// Makes these calls in turn. Those whose names begin with `pay` are effects.
async fn play(cx: Context, names: Vec<String>, events: Events) -> Result<()> {
    for name in names {
        let (events, own) = (events.clone(), name.clone());
        let function = move || events.clone().call(own.clone());
        match name.starts_with("pay") {
            true => cx.effect(&name, ()).timeout(10 * MINUTE).run(move |_, ()| function()).await?,
            false => cx.step(&name, ()).run(move |()| function()).await?,
        }
    }
    Ok(())
}

struct Site {
    runtime: Runtime,
    events: Events,
    _folder: TempDir,
}

impl Site {
    /// Its client counts as a process of its own, so that the other tests are not its neighbours.
    async fn new() -> Self {
        let folder = TempDir::new().expect("there is room for a folder");
        let mut options = Options::new(folder.path().join("store").to_str()).expect("the path is valid");
        let backend = onceward_engine::open(&mut options).await.expect("the store opens");
        Self { runtime: Runtime::over(Client::over(backend, options)), events: Events::default(), _folder: folder }
    }

    /// Starts a run on which so many leases have lapsed.
    async fn start(&self, id: &str, calls: &[&str], lapses: u32) {
        let agent = Agent::new("play", |cx, names| play(cx, names, Events::default()));
        let names: Vec<_> = calls.iter().map(ToString::to_string).collect();
        self.runtime.start(id, &agent, names).await.expect("the run starts");
        let run = self.runtime.client().run_id(id).expect("the id is valid");
        let request = PickUp { run, ttl: Millis(10), suspects: true, format: Some(FORMAT) };
        for _ in 0..lapses {
            while !matches!(self.runtime.client().execute(request.clone()).await, Ok(Picked::Lease(_))) {
                sleep(Duration::from_millis(5)).await;
            }
        }
    }

    /// Runs `test` beside a worker, which is then dropped.
    async fn work(&self, concurrency: usize, test: impl Future<Output = ()>) {
        let (events, log) = (self.events.clone(), self.events.clone());
        let agent = Agent::new("play", move |cx, names| play(cx, names, events.clone()));
        let worker = self.runtime.worker().agent(agent).concurrency(concurrency).log(move |line| log.note(line));
        tokio::select! {
            ended = worker.run_until(std::future::pending::<()>()) => panic!("the worker ended: {ended:?}"),
            () = test => {}
        }
    }

    /// Waits until a run that is started now has begun a step, by when the worker has seen to those before it.
    async fn catch_up(&self, id: &str) {
        self.start(id, &[id], 0).await;
        self.events.until(&format!("began {id}"), 1).await;
    }
}

async fn skip(span: Duration) {
    tokio::time::pause();
    tokio::time::advance(span).await;
    tokio::time::resume();
}

#[tokio::test]
async fn slow_runs_at_most_double_a_workers_concurrency_and_hung_ones_never_stop_it() {
    let site = Site::new().await;
    for number in 0..6 {
        site.start(&format!("r{number}"), &["search"], 0).await;
    }
    site.start("healthy", &["quick"], 0).await;
    let events = &site.events;
    site.work(2, async {
        events.until("began search", 2).await;
        skip(MINUTE).await;
        events.until("began search", 4).await;
        assert_eq!(events.count("run r0 may be stuck: its step search has been executing for 6"), 1);

        skip(20 * MINUTE).await;
        events.until("run r3 may be stuck", 1).await;
        // Time for the worker to take another run, if it would.
        sleep(Duration::from_millis(200)).await;
        assert_eq!((events.count("began"), events.count("run r0")), (4, 1));

        skip(10 * MINUTE).await;
        events.until("began search", 6).await;
        skip(MINUTE).await;
        events.until("began quick", 1).await;
    })
    .await;
}

#[tokio::test]
async fn effects_wait_for_a_suspect_until_it_gets_further_or_for_a_minute() {
    for gets_further in [true, false] {
        let site = Site::new().await;
        site.start("suspect", &["risk", "more"], 2).await;
        site.work(16, async {
            site.events.until("began risk", 1).await;
            site.start("payer", &["pay"], 0).await;
            site.catch_up("other").await;
            site.catch_up("another").await;
            assert_eq!(site.events.count("began pay"), 0);
            if gets_further {
                site.events.note("end risk")
            } else {
                skip(MINUTE).await
            }
            site.events.until("began pay", 1).await;
        })
        .await;
    }
}

#[tokio::test]
async fn a_suspect_waits_for_a_long_effect_and_other_effects_do_not_wait_with_it() {
    let site = Site::new().await;
    site.start("long", &["pay long"], 0).await;
    site.start("filler", &["filler", "pay second"], 0).await;
    site.start("spare", &["spare"], 0).await;
    let events = &site.events;
    site.work(3, async {
        events.until("began", 3).await;
        site.start("suspect", &["risk"], 2).await;
        events.note("end spare");
        // Time for the worker to find the suspect.
        sleep(Duration::from_millis(500)).await;
        events.note("end filler");
        skip(MINUTE).await;
        events.until("began pay second", 1).await;
        assert_eq!(events.count("began risk"), 0);
        events.note("end pay second");
        events.note("end pay long");
        events.until("began risk", 1).await;
    })
    .await;
}

#[tokio::test]
async fn a_slow_suspect_makes_way_for_another_unless_one_more_death_would_have_it_held() {
    for (lapses, others) in [(3, 1), (4, 0)] {
        let site = Site::new().await;
        site.start("slow", &["slow"], lapses).await;
        sleep(Duration::from_millis(20)).await;
        site.work(1, async {
            site.events.until("began slow", 1).await;
            site.start("second", &["second"], 2).await;
            sleep(Duration::from_millis(20)).await;
            skip(MINUTE).await;
            if others == 0 {
                site.catch_up("later").await;
            }
            site.events.until("began second", others).await;
            assert_eq!(site.events.count("began second"), others);
        })
        .await;
    }
}
