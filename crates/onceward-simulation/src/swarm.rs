//! G10 and G11 in the same storms: a random tree of runs that spend, pay, signal, await each other and hand off.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use onceward::{Agent, Breaker, Budget, Child, Context, Cost, Error, Millis, Result, Status, Usage, spend};
use onceward_core::{JournalId, RunId};
use onceward_protocol::Verify;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::agent::{self, Code, Terms};
use crate::process::Process;
use crate::world::{Fault, World};
use crate::{STORM, Simulation, check_written, disk, in_virtual_time, play_all};

/// How the kinds of entry begin that only a swarm writes.
pub(crate) const KINDS: &[&str] = &["child.", "cost.", "budget.", "breaker.", "run.handed_off", "run.watched"];
const CEILING: u64 = 5;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Plan {
    number: u64,
    children: Vec<Plan>,
    hands_off: bool,
}

/// A member is given its elder sibling, whom it awaits.
type Brief = (Plan, Option<Child<u64>>);

impl Plan {
    fn random(world: &World, number: u64) -> Self {
        let children = if number < 10 { world.below(3) + u64::from(number == 0) } else { 0 };
        let children = (1..=children).map(|at| Self::random(world, 10 * number + at)).collect();
        Self { number, children, hands_off: world.one_in(3) }
    }

    fn total(&self, of: fn(&Self) -> u64) -> u64 {
        of(self) + self.children.iter().map(|child| child.total(of)).sum::<u64>()
    }
}

/// An agent's name and types, for those who only start it.
fn named<I>(name: &str) -> Agent<'_, impl Fn(Context, I) -> std::future::Ready<Result<u64>>> {
    Agent::new(name, |_, _| std::future::ready(Ok(0)))
}

fn tokens(tokens: u64) -> Budget {
    Budget::default().with_tokens(tokens)
}

/// Returns the sum of the numbers in its plan. A child hears its own from its parent.
async fn member(process: Arc<Process>, cx: Context, (plan, elder): Brief) -> Result<u64> {
    let mut children = Vec::<Child<u64>>::new();
    for part in &plan.children {
        let child = cx.spawn(&named::<Brief>("member"), (part.clone(), children.last().cloned())).await?;
        cx.signal(child.id(), "number", part.number).await?;
        children.push(child);
    }
    let mut sum = if plan.number == 0 { 0 } else { cx.receive("number", None).await? };
    let breaker = Breaker::new("model").opening(2, Millis(4_000).into());
    let step = cx.step("think", ()).cost(Cost::new(onceward_core::Usd::ZERO, CEILING)).breaker(breaker);
    step.retries(1_000).backoff(Duration::ZERO).run(|()| think(&process)).await?;
    agent::play(&process, &cx, &Code::Pay(Terms { lookup: true, ..Terms::default() }), "pay").await?;
    if let Some(elder) = elder {
        elder.result(&cx).await?;
    }
    for result in join_all(children.iter().map(|child| child.result(&cx))).await {
        sum += result?;
    }
    if plan.hands_off { cx.handoff(&named::<u64>("closer"), sum).await } else { Ok(sum) }
}

async fn think(process: &Process) -> Result<(), onceward::Fault> {
    process.unless_dead().await;
    let (world, tokens) = (&process.world, 1 + process.world.below(CEILING));
    world.witness.lock().used(tokens);
    sleep(world.span(if world.one_in(4) { 4_000 } else { 20 })).await;
    process.hazard().await;
    spend(Usage::new(None, Some(tokens)))?;
    if world.strikes(Fault::Outside) { Err(io::Error::other("the model is down").into()) } else { Ok(()) }
}

impl Simulation {
    fn members(&self) -> Vec<RunId> {
        self.world.disk.lock().journals(None, usize::MAX).iter().filter_map(JournalId::run).collect()
    }

    fn written(&self, kinds: &[&str]) -> u64 {
        self.world.disk.lock().log.iter().filter(|(_, _, kind)| kinds.contains(&kind.as_str())).count() as u64
    }

    async fn work_a_while(&self) {
        self.in_process(async |runtime, process| {
            let process = Arc::clone(process);
            let member = Agent::new("member", move |cx, brief| member(Arc::clone(&process), cx, brief));
            let closer = Agent::new("closer", |_, sum: u64| async move { Ok(sum) });
            let worker = runtime.worker().agent(member).agent(closer).name("worker").concurrency(1).log(|_| ());
            worker.run_until(sleep(self.world.span(6_000))).await
        })
        .await;
    }

    /// Tops up for a member that lacks tokens, and settles its doubts.
    async fn tend(&self, id: &RunId) {
        self.in_process(async |runtime, _| {
            let run = runtime.get(id.as_str()).await?;
            let view = run.describe().await?;
            if view.waits.iter().any(|wait| wait.kind == onceward::WaitKind::Budget) {
                self.world.witness.lock().granted += CEILING;
                run.top_up(tokens(CEILING)).await?;
            }
            // The signals are for parents to send.
            crate::people::help_with(&self.world, &run, id, true, |kind| kind != onceward::WaitKind::Signal).await
        })
        .await;
    }

    /// Tries until it is done. Returns how many effects had been attempted by then, unless the root had ended.
    async fn cancel_the_root(&self) -> Option<u64> {
        loop {
            let cancel = async |runtime: onceward::Runtime, _: &_| match runtime.get("root").await?.cancel(None).await {
                Err(Error::Conflict(_)) => Ok(None),
                cancelled => cancelled.map(|_| Some(self.written(&["effect.begun", "effect.retried"]))),
            };
            if let Some(attempted) = self.in_process(cancel).await {
                return attempted;
            }
        }
    }

    async fn is_over(&self) -> bool {
        for run in self.members() {
            if !matches!(self.status(&run).await, Some(Status::Completed | Status::Failed | Status::Cancelled)) {
                return false;
            }
        }
        true
    }

    async fn swarm(&self, plan: &Plan) -> Option<u64> {
        let (world, granted) = (&*self.world, CEILING + self.world.below(4 * CEILING));
        world.witness.lock().granted = granted;
        let root = named::<Brief>("member").budget(tokens(granted));
        self.in_process(async |runtime, _| runtime.start("root", &root, (plan.clone(), None)).await).await;
        world.calm.store(false, Ordering::SeqCst);
        let (_, _, _, attempted, ()) = tokio::join!(
            biased;
            join_all((0..2 + world.below(2)).map(|_| self.now_and_then(1_000, async |_| self.work_a_while().await))),
            self.now_and_then(6_000, async |_| drop(join_all(self.members().iter().map(|it| self.tend(it))).await)),
            self.now_and_then(5_000, async |_| if world.strikes(Fault::ClockJump) { world.jump() }),
            async {
                world.one_in(4).then_some(())?;
                sleep(world.span(10_000)).await;
                self.cancel_the_root().await
            },
            async {
                sleep(world.span(STORM.as_millis() as u64)).await;
                world.calm.store(true, Ordering::SeqCst);
            },
        );
        for _ in 0..300 {
            self.work_a_while().await;
            if self.is_over().await || !world.witness.lock().complaints.is_empty() {
                return attempted;
            }
            join_all(self.members().iter().map(|it| self.tend(it))).await;
        }
        self.complain("G11 or G13: the swarm never ends".to_owned());
        attempted
    }
}

fn play(seed: u64, key_file: &Path) -> Result<disk::Log, String> {
    in_virtual_time(async {
        let world = World::new(seed, key_file);
        let plan = Plan::random(&world, 0);
        let mut it = Simulation::of(world, &["root"]);
        let (found, expected) = match it.swarm(&plan).await {
            Some(attempted) => (vec![it.written(&["effect.begun", "effect.retried"])], vec![attempted]),
            None => {
                let sum = it.in_process(async |runtime, _| runtime.get("root").await?.result::<u64>().await).await;
                let (runs, hand_offs) = (plan.total(|_| 1), plan.total(|plan| plan.hands_off.into()));
                let counts = ["run.started", "signal.sent", "run.handed_off"].map(|kind| it.written(&[kind]));
                (sum.into_iter().chain(counts).collect(), vec![plan.total(|it| it.number), runs, runs - 1, hand_offs])
            }
        };
        if found != expected {
            it.complain(format!("G11: {found:?}, and not {expected:?}, of {plan:?}"));
        }
        it.runs = it.members();
        it.count_outside().await;
        it.in_process(async |runtime, _| runtime.client().execute(Verify {}).await).await;
        it.verdict().await
    })
}

#[test]
fn every_swarm_keeps_its_budget_and_hands_off_once() {
    check_written(play_all(0..50, play), KINDS);
}
