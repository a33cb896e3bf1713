//! A seeded simulation of the real engine, driver and SDK, on one thread and in virtual time.
//!
//! Each seed makes a random agent and sets processes and people on its runs, in a storm of crashes, freezes, slow and
//! failing commits, and jumps of the clock. Then the storm stops, and with a person's help every run must come to an
//! end. `ONCEWARD_SEEDS=7..8` plays one seed again, and a failure prints its agent and its commits.
//!
//! `swarm`, `conversation`, `approvals` and `memory` put agents of their own through the same storms.

#![cfg(test)]

mod agent;
mod approvals;
mod archive;
mod bank;
mod conversation;
mod disk;
mod memory;
mod people;
mod process;
mod scripts;
mod swarm;
mod witness;
mod world;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use onceward::{Error, Event, Result, Runtime, Status};
use onceward_core::{Limits, RunId};
use onceward_protocol::{Hello, Hold, Release, Verify};
use tokio::time::{sleep, timeout};

use self::agent::{Code, agent};
use self::process::Process;
use self::world::{Fault, World};

const SEEDS: Range<u64> = 0..400;
const STORM: Duration = Duration::from_secs(40);
/// No agent here takes nearly this long once it is left alone.
const PATIENCE: Duration = Duration::from_secs(1_800);

struct Simulation {
    world: Arc<World>,
    code: Code,
    /// The last is for a fork.
    runs: Vec<RunId>,
    /// Whether runs are left to workers, and nobody runs one by its id.
    by_workers: bool,
}

fn run_id(id: &str) -> RunId {
    RunId::new(id, &Limits::default()).expect("the id is valid")
}

fn in_virtual_time<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime can be made").block_on(work)
}

impl Simulation {
    fn new(world: Arc<World>) -> Self {
        let code = Code::InOrder((0..2).map(|_| Code::random(&world, 2)).collect());
        let ids: &[_] = if world.one_in(3) { &["one", "two", "fork"] } else { &["one", "fork"] };
        Self { runs: ids.iter().copied().map(run_id).collect(), code, world, by_workers: false }
    }

    /// One for a module that brings its own agent.
    fn of(world: Arc<World>, runs: &[&str]) -> Self {
        Self {
            world,
            code: Code::InOrder(Vec::new()),
            runs: runs.iter().copied().map(run_id).collect(),
            by_workers: true,
        }
    }

    fn has_complaints(&self) -> bool {
        !self.world.witness.lock().complaints.is_empty()
    }

    fn exists(&self, run: &RunId) -> bool {
        self.world.disk.lock().head(&run.journal()).is_some()
    }

    fn complain(&self, complaint: String) {
        self.world.witness.lock().complaints.push(complaint);
    }

    /// Does `work` in a new process, and complains of any error that a user should not meet.
    async fn in_process<T>(&self, work: impl AsyncFnOnce(Runtime, &Arc<Process>) -> Result<T>) -> Option<T> {
        let process = Process::start(&self.world);
        let stormy = !self.world.is_calm() || self.world.stall_after.lock().is_some();
        let error = match timeout(PATIENCE, process.main(async |runtime| work(runtime, &process).await)).await {
            Ok(outcome) => match outcome? {
                Ok(done) => return Some(done),
                Err(Error::Store { .. }) if stormy => return None,
                Err(error) => format!("{error:?}"),
            },
            Err(_) => {
                format!("G13: a process hangs, with the lease {:?}", self.world.disk.lock().grants.get(&process.id))
            }
        };
        self.complain(error);
        None
    }

    async fn drive(&self, run: &RunId) {
        self.in_process(async |runtime, process| {
            if self.by_workers {
                let worker =
                    runtime.worker().agent(agent(process, &self.code)).name("worker").concurrency(1).log(|_| ());
                return worker.run_until(sleep(self.world.span(6_000))).await;
            }
            match runtime.run::<_, u64, _, _>(run.as_str(), &agent(process, &self.code), ()).await {
                Err(Error::Waiting { waits, .. }) if !waits.is_empty() => Ok(()),
                Err(Error::Failed(failure)) if ["Error", "onceward.Failed"].contains(&&*failure.class) => Ok(()),
                Ok(_) | Err(Error::Cancelled(_)) => Ok(()),
                Err(error) => Err(error),
            }
        })
        .await;
    }

    async fn help(&self, run: &RunId) {
        self.in_process(async |runtime, _| {
            if runtime.client().execute(Hello {}).await?.hold.is_some() {
                runtime.client().execute(Release {}).await?;
            }
            people::help(&self.world, &runtime.get(run.as_str()).await?, run, self.by_workers).await
        })
        .await;
    }

    /// Does `action` to a random run now and then, until the storm is over.
    async fn now_and_then(&self, most_ms: u64, action: impl AsyncFn(&RunId)) {
        while !self.world.is_calm() {
            let runs: Vec<_> = self.runs.iter().filter(|run| self.exists(run)).collect();
            action(runs[self.world.below(runs.len() as u64) as usize]).await;
            sleep(self.world.span(most_ms)).await;
        }
    }

    /// Does `action` again and again, with pauses, until the storm is over.
    async fn again_and_again(&self, most_ms: u64, action: impl AsyncFn()) {
        while !self.world.is_calm() {
            action().await;
            sleep(self.world.span(most_ms)).await;
        }
    }

    /// Does `work` in a storm. It is for `work` to notice that the storm is over.
    async fn in_a_storm(&self, work: impl Future) {
        let world = &*self.world;
        world.calm.store(false, Ordering::SeqCst);
        tokio::join!(
            biased;
            work,
            self.again_and_again(5_000, async || if world.strikes(Fault::ClockJump) { world.jump() }),
            async {
                sleep(world.span(STORM.as_millis() as u64)).await;
                world.calm.store(true, Ordering::SeqCst);
            },
        );
    }

    async fn storm(&self) {
        let (world, (spare, runs)) = (&*self.world, self.runs.split_last().expect("there are runs"));
        for run in runs {
            self.in_process(async |it, process| it.start(run.as_str(), &agent(process, &self.code), ()).await).await;
        }
        world.calm.store(false, Ordering::SeqCst);
        let is_meddled_with = world.one_in(2);
        let meddle = async |run: &RunId| {
            if is_meddled_with {
                self.in_process(async |it, _| match world.one_in(20) {
                    true => it.client().execute(Hold { reason: "a drill".to_owned() }).await,
                    false => people::meddle(world, &it.get(run.as_str()).await?, run, spare).await,
                })
                .await;
            }
        };
        tokio::join!(
            biased;
            join_all((0..1 + world.below(3)).map(|_| self.now_and_then(4_000, async |run| self.drive(run).await))),
            join_all((0..2).map(|_| self.now_and_then(10_000, async |run| self.help(run).await))),
            self.now_and_then(3_000, meddle),
            self.now_and_then(5_000, async |_| if world.strikes(Fault::ClockJump) { world.jump() }),
            async {
                sleep(world.span(STORM.as_millis() as u64)).await;
                world.calm.store(true, Ordering::SeqCst);
            },
        );
    }

    async fn status(&self, run: &RunId) -> Option<Status> {
        self.in_process(async |runtime, _| Ok(runtime.get(run.as_str()).await?.describe().await?.status)).await
    }

    async fn calm(&self) {
        let mut unfinished: Vec<_> = self.runs.iter().filter(|run| self.exists(run)).collect();
        for _ in 0..500 {
            for run in std::mem::take(&mut unfinished) {
                self.drive(run).await;
                if !matches!(self.status(run).await, Some(Status::Completed | Status::Failed | Status::Cancelled)) {
                    unfinished.push(run);
                }
            }
            if unfinished.is_empty() || self.has_complaints() {
                return;
            }
            sleep(Duration::from_secs(1)).await;
            // A cancelled run's doubt may hold a business key that another run needs.
            for run in self.runs.iter().filter(|run| self.exists(run)) {
                self.help(run).await;
            }
        }
        self.complain(format!("G13: {unfinished:?} never end"));
    }

    async fn count_outside(&self) {
        sleep(bank::TIMEOUT).await;
        if self.world.disk.lock().trespassed {
            self.complain("G8: a process wrote under a lease that was not its own".to_owned());
        }
        if self.world.disk.lock().began_an_effect_while_held() {
            self.complain("an effect began while the ledger was held".to_owned());
        }
        self.world.witness.lock().count_payments(&self.world.bank.lock());
    }

    async fn audit(&self) {
        self.count_outside().await;
        self.in_process(async |runtime, process| {
            for run in self.runs.iter().filter(|run| self.exists(run)) {
                runtime.replay::<(), u64, _, _>(run.as_str(), &agent(process, &self.code)).await?;
            }
            runtime.client().execute(Verify {}).await
        })
        .await;
    }

    async fn verdict(&self) -> Result<disk::Log, String> {
        let complaint = self.world.witness.lock().complaints.first().cloned();
        match complaint {
            Some(complaint) => Err(format!("{complaint}\n{}", self.story().await)),
            None => Ok(std::mem::take(&mut self.world.disk.lock().log)),
        }
    }

    async fn story(&self) -> String {
        let mut story = format!("{:?}\n", self.code);
        for run in self.runs.iter().filter(|run| self.exists(run)) {
            let read = async |it: Runtime, _: &_| it.get(run.as_str()).await?.entries(Default::default(), 1_000).await;
            for entry in self.in_process(read).await.unwrap_or_default() {
                let (at, settles) = (entry.time.0 % 10_000_000, entry.settles.map(|seq| seq.0));
                let call = entry.event.call().map(|call| format!("{} {}", call.key.site.name, call.args.text()));
                let what = call.or_else(|| entry.event.payload().ok()).unwrap_or_default();
                story += &format!("{run} {:3} {at:7} {:18} {settles:?} {what:.200}\n", entry.seq, entry.event.kind());
            }
        }
        story
    }
}

/// Plays one seed. Returns its commits, or its complaints and its story.
fn play(seed: u64, key_file: &Path) -> Result<disk::Log, String> {
    in_virtual_time(async {
        let simulation = Simulation { by_workers: seed % 400 >= 300, ..Simulation::new(World::new(seed, key_file)) };
        simulation.storm().await;
        simulation.calm().await;
        simulation.audit().await;
        simulation.verdict().await
    })
}

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("ONCEWARD_SEEDS").ok()?;
    let range = text.split_once("..").and_then(|(from, to)| Some(from.parse().ok()?..to.parse().ok()?));
    Some(range.expect("ONCEWARD_SEEDS is FROM..TO"))
}

/// Plays each seed, and returns the kinds of entry that were written, unless the seeds were chosen by hand.
fn play_all(seeds: Range<u64>, play: fn(u64, &Path) -> Result<disk::Log, String>) -> Option<BTreeSet<String>> {
    let (folder, mut kinds, mut failed) = (tempfile::tempdir().unwrap(), BTreeSet::new(), Vec::new());
    for seed in chosen_seeds().unwrap_or(seeds) {
        // On a thread of its own, so that even a seed that panics or spins is named.
        let ((done, played), key_file) = (std::sync::mpsc::channel(), folder.path().join("key"));
        std::thread::spawn(move || done.send(play(seed, &key_file)));
        match played.recv_timeout(Duration::from_secs(120)).unwrap_or_else(|why| panic!("seed {seed}: {why}")) {
            Ok(log) => kinds.extend(log.into_iter().map(|(_, _, kind)| kind)),
            Err(story) => {
                let shown = if failed.is_empty() { &story } else { story.lines().next().unwrap_or_default() };
                println!("ONCEWARD_SEEDS={seed}..{}: {shown}", seed + 1);
                failed.push(seed);
            }
        }
    }
    assert_eq!(failed, [0; 0], "these seeds failed");
    chosen_seeds().is_none().then_some(kinds)
}

/// Makes sure that the seeds have `written` every kind of entry that begins with one of `prefixes`.
fn check_written(written: Option<BTreeSet<String>>, prefixes: &[&str]) {
    let Some(written) = written else { return };
    assert!(prefixes.iter().all(|it| Event::KINDS.iter().any(|kind| kind.starts_with(it))), "no such kind");
    let wanted = Event::KINDS.iter().filter(|kind| prefixes.iter().any(|it| kind.starts_with(it)));
    assert_eq!(Vec::from_iter(wanted.filter(|kind| !written.contains(**kind))), [&""; 0], "never written");
}

#[test]
fn every_seed_keeps_the_guarantees() {
    if let Some(kinds) = play_all(SEEDS, play) {
        let others = [
            "record.",
            "contract.",
            "key.",
            "server.",
            "webhook.",
            "nonce.",
            "note.",
            "state.left_behind",
            "model.",
            "workspace.",
            "effect.discrepancy",
            "ledger.rotated",
            "ledger.key_retired",
            "journal.erased",
        ];
        let others = [&others, swarm::KINDS, conversation::KINDS, approvals::KINDS, memory::KINDS].concat();
        let is_of_runs = |kind: &str| !others.iter().any(|it| kind.starts_with(it));
        let unwritten: Vec<_> =
            Event::KINDS.iter().filter(|kind| is_of_runs(kind) && !kinds.contains(**kind)).copied().collect();
        assert_eq!(
            unwritten,
            ["run.excused", "call.kept", "effect.corrected"],
            "only a change of code should be needed for any entry"
        );
    }
}

#[test]
fn a_seed_plays_the_same_each_time() {
    let folder = tempfile::tempdir().unwrap();
    let key_file = folder.path().join("key");
    (0..30).for_each(|seed| assert_eq!(play(seed, &key_file), play(seed, &key_file), "seed {seed}"));
    for play in [conversation::play, approvals::play, memory::play] {
        (0..2).for_each(|seed| assert_eq!(play(seed, &key_file), play(seed, &key_file), "seed {seed}"));
    }
}
