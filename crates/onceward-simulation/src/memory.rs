//! Memory in the same storms. Runs and outside writers all add their own marks to one list, so a write that is lost or
//! made twice shows in it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use onceward::{Agent, Context, Memory, Result, Runtime};
use onceward_protocol::Verify;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::process::Process;
use crate::{Simulation, check_written, disk, in_virtual_time, play_all, world::World};

/// How the kinds of entry begin that only memory writes.
pub(crate) const KINDS: &[&str] = &["memory."];
const NAMESPACE: [&str; 2] = ["customer", "7"];
const RUNS: [&str; 3] = ["one", "two", "three"];
const ITEMS: u64 = 4;

type List = Vec<String>;

#[derive(Default)]
struct Observed {
    /// The marks that somebody has tried to add, each with the list that its update returned, if it did.
    updates: BTreeMap<String, Option<List>>,
    /// What the read just after each run's update returned.
    reads: BTreeMap<String, List>,
    complaints: Vec<String>,
}

impl Observed {
    fn judge(&self, list: &List) -> Vec<String> {
        let mut complaints = self.complaints.clone();
        let mut require = |holds: bool, mark: &str, otherwise: &str| {
            complaints.extend((!holds).then(|| format!("{mark} {otherwise}, and the list ends as {list:?}")));
        };
        for mark in list {
            let is_once = list.iter().filter(|it| *it == mark).count() == 1;
            require(is_once && self.updates.contains_key(mark), mark, "was added twice, or by nobody");
        }
        for (mark, returned) in &self.updates {
            let is_kept = returned.as_ref().is_none_or(|it| it.last() == Some(mark) && list.starts_with(it));
            require(is_kept, mark, &format!("made {returned:?}"));
        }
        for mark in RUNS.iter().flat_map(|run| (0..ITEMS).map(move |item| format!("{run}/{item}"))) {
            let read = self.reads.get(&mark);
            require(
                read.is_some_and(|it| it.contains(&mark) && list.starts_with(it)),
                &mark,
                &format!("read {read:?}"),
            );
        }
        complaints
    }
}

async fn add(memory: &Memory<'_>, observed: &Mutex<Observed>, mark: &str) -> Result<()> {
    observed.lock().updates.entry(mark.to_owned()).or_default();
    let list = memory.update("list", |list: Option<List>| [list.unwrap_or_default(), vec![mark.to_owned()]].concat());
    let list = list.await?;
    let mut observed = observed.lock();
    let first = observed.updates.insert(mark.to_owned(), Some(list.clone())).flatten();
    observed.complaints.extend(first.filter(|it| *it != list).map(|it| format!("{mark} made {it:?}, then {list:?}")));
    Ok(())
}

async fn item(process: Arc<Process>, observed: Arc<Mutex<Observed>>, cx: Context, mark: String) -> Result<()> {
    let (memory, world) = (cx.memory(NAMESPACE), &process.world);
    cx.step("think", ()).run(|()| sleep(world.span(if world.one_in(2) { 4_000 } else { 5 })).map(Ok)).await?;
    memory.put(&mark, true).await?;
    add(&memory, &observed, &mark).await?;
    let read: List = memory.get("list").await?.unwrap_or_default();
    let first = observed.lock().reads.insert(mark.clone(), read.clone()).filter(|first| *first != read);
    observed.lock().complaints.extend(first.map(|first| format!("{mark} read {first:?}, and then {read:?}")));
    memory.delete(&mark).await
}

struct Writers {
    simulation: Simulation,
    observed: Arc<Mutex<Observed>>,
}

impl Writers {
    fn agent(
        &self,
        process: &Arc<Process>,
    ) -> Agent<'static, impl Fn(Context, String) -> BoxFuture<'static, Result<()>> + use<>> {
        let (process, observed) = (Arc::clone(process), Arc::clone(&self.observed));
        Agent::new("writer", move |cx: Context, run: String| {
            let (process, observed) = (Arc::clone(&process), Arc::clone(&observed));
            let marks: Vec<_> = (0..ITEMS).map(|item| format!("{run}/{item}")).collect();
            let each = move |cx, mark| item(Arc::clone(&process), Arc::clone(&observed), cx, mark);
            async move { cx.map("each", marks, 2, each).await.map(drop) }.boxed()
        })
    }

    /// Returns whether the run has completed.
    async fn drive(&self, run: &str) -> bool {
        let drive = async |runtime: Runtime, process: &Arc<Process>| {
            match runtime.run::<_, (), _, _>(run, &self.agent(process), run.to_owned()).await {
                // A read that has met an outage at every attempt fails its run, which is then retried.
                Err(onceward::Error::Failed(failure)) if failure.class == "store_unavailable" => Ok(false),
                outcome => outcome.map(|()| true),
            }
        };
        self.simulation.in_process(drive).await == Some(true)
    }

    async fn write_from_outside(&self) {
        let write = async |runtime: Runtime, process: &Arc<Process>| {
            add(&runtime.memory(NAMESPACE), &self.observed, &format!("outside/{}", process.id)).await
        };
        self.simulation.in_process(write).await;
    }

    async fn play(&self) {
        let it = &self.simulation;
        let drivers = RUNS.iter().chain(&RUNS[..1]).map(|run| {
            it.again_and_again(4_000, async || {
                self.drive(run).await;
            })
        });
        let outsiders = (0..2).map(|_| it.again_and_again(3_000, async || self.write_from_outside().await));
        it.in_a_storm(async { tokio::join!(biased; join_all(drivers), join_all(outsiders)) }).await;
        for run in RUNS {
            if !self.drive(run).await {
                it.complain(format!("G13: run {run} does not complete"));
            }
        }
    }
}

pub(crate) fn play(seed: u64, key_file: &Path) -> Result<disk::Log, String> {
    in_virtual_time(async {
        let writers =
            Writers { simulation: Simulation::of(World::new(seed, key_file), &RUNS), observed: Arc::default() };
        let it = &writers.simulation;
        writers.play().await;
        it.in_process(async |runtime, process| {
            for run in RUNS {
                runtime.replay::<String, (), _, _>(run, &writers.agent(process)).await?;
            }
            // All the other keys have been deleted.
            let mut all = runtime.memory(NAMESPACE).list::<serde_json::Value>("").await?;
            let list = all.remove("list").and_then(|list| serde_json::from_value(list).ok()).unwrap_or_default();
            let left = all.into_keys().map(|key| format!("{key} was not deleted"));
            writers.observed.lock().judge(&list).into_iter().chain(left).for_each(|complaint| it.complain(complaint));
            runtime.client().execute(Verify {}).await
        })
        .await;
        it.verdict().await
    })
}

#[test]
fn every_update_of_memory_is_kept_and_made_once() {
    check_written(play_all(0..10, play), KINDS);
}
