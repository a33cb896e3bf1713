//! Approvals in the same storms. People answer, often within milliseconds of the deadline, and not all of them may.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use onceward::{Agent, Approval, Context, Error, Fault, Result, Runtime, Status, Timestamp, WaitKind};
use onceward_core::Millis;
use onceward_protocol::Verify;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::agent::{Player, Terms};
use crate::process::Process;
use crate::world::World;
use crate::{Simulation, check_written, disk, in_virtual_time, people, play_all};

/// The kinds of entry that only these approvals write.
pub(crate) const KINDS: &[&str] = &["question.reminded"];
const ID: &str = "refunds";
const APPROVER: &str = "ann";

/// One effect that needs approval, and all that was seen of it.
struct Case {
    timeout: Duration,
    remind: Vec<Duration>,
    names_approver: bool,
    terms: Terms,
    /// When the agent first made the call.
    called: Option<Timestamp>,
    /// The deadline that people were shown.
    deadline: Option<Timestamp>,
    answers: Vec<Answer>,
    /// What the agent got, and when it first did.
    outcome: Option<(Outcome, Timestamp)>,
    /// How many lifecycle events there had been when somebody first knew that the question was closed.
    closed_at: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
enum Outcome {
    Paid,
    /// It was approved, and the bank said no.
    Declined,
    Denied(Option<String>),
    Expired,
}

#[derive(Clone, Debug)]
struct Answer {
    approves: bool,
    by: Option<&'static str>,
    reason: String,
    sent: Timestamp,
    /// Whether it was taken, if the person heard.
    is_taken: Option<bool>,
}

type Cases = Arc<Mutex<BTreeMap<String, Case>>>;

impl Case {
    fn random(world: &World) -> Self {
        let timeout_ms = 1_000 + world.below(12_000);
        let remind = (0..world.below(4)).map(|_| Duration::from_millis(1 + world.below(timeout_ms - 1))).collect();
        let terms = Terms { keyed: world.one_in(2), lookup: world.one_in(2), ..Terms::default() };
        let (timeout, names_approver) = (Duration::from_millis(timeout_ms), world.one_in(2));
        let (called, deadline, answers, outcome, closed_at) = Default::default();
        Self { timeout, remind, names_approver, terms, called, deadline, answers, outcome, closed_at }
    }

    fn approval(&self) -> Approval {
        let approval = Approval::always().timeout(self.timeout).remind(self.remind.clone());
        if self.names_approver { approval.approvers([APPROVER]) } else { approval }
    }

    fn close(&mut self, world: &World) {
        self.closed_at.get_or_insert(world.disk.lock().notices.len());
    }

    /// The rule that was broken, if one was. Times are compared only if the clock has never jumped.
    fn judge(&self, name: &str, world: &World) -> Option<&'static str> {
        let Some((outcome, known)) = &self.outcome else { return Some("it has no outcome") };
        let (bank, deadline) = (world.bank.lock(), self.deadline.filter(|_| !world.has_jumped()));
        let mut paid = bank.payments.iter().map(|(_, it)| it).filter(|it| it.args.0 == name);
        let may_answer = |it: &&Answer| !self.names_approver || it.by == Some(APPROVER);
        let may_have_won = |it: &&Answer| it.is_taken != Some(false) && deadline.is_none_or(|due| it.sent < due);
        let mut winners = self.answers.iter().filter(may_answer).filter(may_have_won);
        let (is_true, has_cause, approved) = match outcome {
            Outcome::Paid => (paid.next().is_some(), winners.any(|it| it.approves), Some(true)),
            Outcome::Declined => (paid.all(|it| it.overdue), winners.any(|it| it.approves), Some(true)),
            Outcome::Denied(reason) => {
                let has_cause = winners.any(|it| !it.approves && Some(&it.reason) == reason.as_ref());
                (paid.next().is_none(), has_cause, Some(false))
            }
            Outcome::Expired => {
                let is_due = world.has_jumped() || self.called.is_some_and(|at| at + self.timeout.into() <= *known);
                (paid.next().is_none(), is_due, None)
            }
        };
        // Giving the winning answer again is no error, so several may have been taken.
        let is_kept = self.answers.iter().all(|it| it.is_taken != Some(true) || Some(it.approves) == approved);
        let rules = [
            (is_true, "its outcome is not what the bank did"),
            (has_cause, "nobody who may answer gave it that outcome in time"),
            (is_kept, "an answer was acknowledged, and lost"),
        ];
        rules.iter().find(|(holds, _)| !holds).map(|(_, rule)| *rule).or_else(|| self.judge_reminders(name, world))
    }

    fn judge_reminders(&self, name: &str, world: &World) -> Option<&'static str> {
        let disk = world.disk.lock();
        let about = |kind: &'static str| {
            disk.notices.iter().enumerate().filter(move |(_, it)| it.kind == kind && it.data["wait"]["name"] == name)
        };
        let Some(asked) = about("run.question").next().map(|(_, it)| it.timestamp.0) else {
            return Some("nobody was told of it");
        };
        let mut sent = BTreeSet::new();
        for (at, reminder) in about("run.reminder") {
            let time = reminder.timestamp.0;
            // One event stands for all the reminders that have come due since the last.
            let due = self.remind.iter().filter(|after| asked + Millis::from(**after) <= time).count();
            if due == 0 || !sent.insert(due) {
                return Some("a reminder came early, or twice");
            } else if Some(at) >= self.closed_at || (time >= asked + self.timeout.into() && !world.has_jumped()) {
                return Some("a reminder came after the end");
            }
        }
        self.deadline.is_some_and(|due| due != asked + self.timeout.into()).then_some("it has the wrong deadline")
    }
}

async fn refund(player: Player, cases: Cases, cx: Context, name: String) -> Result<()> {
    let world = &player.process.world;
    let (approval, terms) = {
        let mut cases = cases.lock();
        let case = cases.get_mut(&name).expect("there is such a case");
        case.called.get_or_insert(world.clock.now());
        (case.approval(), case.terms)
    };
    let outcome = match player.pay_as(cx.effect(&name, ()).approval(approval), (name.clone(), 0), terms, None).await {
        Ok(_) => Outcome::Paid,
        Err(Error::Expired(_)) => Outcome::Expired,
        Err(denial @ Error::Denied(_)) => Outcome::Denied(denial.denial_reason().map(str::to_owned)),
        Err(error) if Fault::declared::<String>(&error).is_some() => Outcome::Declined,
        Err(error) => return Err(error),
    };
    let mut cases = cases.lock();
    let case = cases.get_mut(&name).expect("there is such a case");
    case.close(world);
    let (first, _) = case.outcome.get_or_insert((outcome.clone(), world.clock.now()));
    if *first != outcome {
        world.witness.lock().complaints.push(format!("{name} was {first:?}, and then {outcome:?}"));
    }
    Ok(())
}

struct Refunds {
    simulation: Simulation,
    cases: Cases,
    /// How many are asked for at once.
    limit: usize,
}

impl Refunds {
    fn agent(
        &self,
        process: &Arc<Process>,
    ) -> Agent<'static, impl Fn(Context, ()) -> BoxFuture<'static, Result<()>> + use<>> {
        let (process, cases, limit) = (Arc::clone(process), Arc::clone(&self.cases), self.limit);
        Agent::new("refunds", move |cx: Context, ()| {
            let (player, cases) = (Player::of(&process), Arc::clone(&cases));
            let names: Vec<_> = cases.lock().keys().cloned().collect();
            let each = move |cx, name| refund(player.clone(), Arc::clone(&cases), cx, name);
            async move { cx.map("each", names, limit, each).await.map(drop) }.boxed()
        })
    }

    async fn work_a_while(&self) {
        let work = async |runtime: Runtime, process: &Arc<Process>| {
            let worker = runtime.worker().agent(self.agent(process)).name("worker").concurrency(1).log(|_| ());
            worker.run_until(sleep(process.world.span(6_000))).await
        };
        self.simulation.in_process(work).await;
    }

    /// Picks an open question, thinks about it, and answers.
    async fn answer(&self) {
        let world = &*self.simulation.world;
        let answer = async |runtime: Runtime, _: &Arc<Process>| {
            let run = runtime.get(ID).await?;
            let mut open = run.describe().await?.waits;
            open.retain(|wait| wait.kind == WaitKind::Question);
            let Some(wait) = open.get(world.below(open.len().max(1) as u64) as usize) else { return Ok(()) };
            let deadline = Timestamp(wait.detail["deadline"].as_u64().expect("it has a deadline"));
            let left = Duration::from(world.clock.now().until(deadline));
            let nearly = (left + world.span(30)).saturating_sub(Duration::from_millis(25));
            sleep(if world.one_in(2) { nearly } else { world.span(3_000) }).await;

            let (approves, by) = (!world.one_in(3), [Some(APPROVER), Some(APPROVER), Some("bob"), None]);
            let (by, reason) = (by[world.below(4) as usize], format!("reason {}", world.below(1_000_000)));
            let at = self.with_case(&wait.name, |case| {
                case.deadline = Some(deadline);
                case.answers.push(Answer {
                    approves,
                    by,
                    reason: reason.clone(),
                    sent: world.clock.now(),
                    is_taken: None,
                });
                case.answers.len() - 1
            });
            let answering = run.answering(&wait.id, approves).reason(reason);
            let answered = by.into_iter().fold(answering, |answering, by| answering.by(by)).await;
            self.with_case(&wait.name, |case| {
                match answered {
                    Ok(()) | Err(Error::Conflict(_)) => case.close(world),
                    Err(Error::Forbidden(_)) if case.names_approver && by != Some(APPROVER) => {}
                    Err(error) => return Err(error),
                }
                case.answers[at].is_taken = Some(answered.is_ok());
                Ok(())
            })
        };
        self.simulation.in_process(answer).await;
    }

    fn with_case<T>(&self, name: &str, work: impl FnOnce(&mut Case) -> T) -> T {
        work(self.cases.lock().get_mut(name).expect("there is such a case"))
    }

    /// Settles doubts, and leaves the questions alone.
    async fn help(&self) {
        let Simulation { world, runs, .. } = &self.simulation;
        let help = async |runtime: Runtime, _: &Arc<Process>| {
            people::help_with(world, &runtime.get(ID).await?, &runs[0], true, |kind| kind != WaitKind::Question).await
        };
        self.simulation.in_process(help).await;
    }

    async fn play(&self) {
        let (it, world) = (&self.simulation, &*self.simulation.world);
        it.in_process(async |runtime, process| runtime.start(ID, &self.agent(process), ()).await).await;
        it.in_a_storm(async {
            tokio::join!(
                biased;
                join_all((0..1 + world.below(2)).map(|_| it.again_and_again(2_000, async || self.work_a_while().await))),
                join_all((0..1 + world.below(3)).map(|_| it.again_and_again(4_000, async || self.answer().await))),
                it.again_and_again(8_000, async || self.help().await),
            )
        })
        .await;
        // Nobody answers any more, so the rest must expire by themselves.
        for _ in 0..200 {
            if it.status(&it.runs[0]).await == Some(Status::Completed) || it.has_complaints() {
                return;
            }
            self.work_a_while().await;
            self.help().await;
        }
        it.complain("G13: the run never completes".to_owned());
    }
}

pub(crate) fn play(seed: u64, key_file: &Path) -> Result<disk::Log, String> {
    in_virtual_time(async {
        let world = World::new(seed, key_file);
        let cases = (0..2 + world.below(5)).map(|number| (format!("refund-{number}"), Case::random(&world))).collect();
        let (cases, limit) = (Arc::new(Mutex::new(cases)), 1 + world.below(3) as usize);
        let refunds = Refunds { simulation: Simulation::of(world, &[ID]), cases, limit };
        let it = &refunds.simulation;
        refunds.play().await;
        it.count_outside().await;
        it.in_process(async |runtime, process| {
            runtime.replay::<(), (), _, _>(ID, &refunds.agent(process)).await?;
            runtime.client().execute(Verify {}).await
        })
        .await;
        for (name, case) in refunds.cases.lock().iter() {
            let Some(rule) = case.judge(name, &it.world) else { continue };
            it.complain(format!("{name}: {rule}; {:?} by {:?}, after {:?}", case.outcome, case.deadline, case.answers));
        }
        it.verdict().await
    })
}

#[test]
fn every_approval_is_decided_once_by_somebody_who_may_or_by_its_deadline() {
    check_written(
        play_all(0..25, play),
        &["question.reminded", "question.answered", "wait.expired", "effect.completed"],
    );
}
