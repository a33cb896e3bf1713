//! A conversation in the same storms. Several senders queue, interrupt and are rejected, while turns stream, pay, write
//! to memory and fail. Workers and readers of replies compete to drive it. `observed` judges what they all saw.

mod observed;
mod turn;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use onceward::{Error, Reply, Result, Runtime, WaitKind, WhenBusy};
use onceward_core::run::MESSAGE;
use onceward_protocol::Verify;
use parking_lot::Mutex;
use tokio::time::sleep;

use self::observed::{Ending, Observed, Receipt};
use self::turn::{Answer, Message, NAMESPACE, chat};
use crate::process::Process;
use crate::world::World;
use crate::{Simulation, check_written, disk, in_virtual_time, people, play_all};

/// How the kinds of entry begin that only a conversation writes.
pub(crate) const KINDS: &[&str] = &["conversation.", "turn."];
const ID: &str = "chat";

struct Chat {
    simulation: Simulation,
    observed: Arc<Mutex<Observed>>,
    /// What the conversation declares.
    busy: WhenBusy,
}

fn random_busy(world: &World) -> WhenBusy {
    [WhenBusy::Queue, WhenBusy::Queue, WhenBusy::Interrupt, WhenBusy::Interrupt, WhenBusy::Reject]
        [world.below(5) as usize]
}

impl Chat {
    fn world(&self) -> &World {
        &self.simulation.world
    }

    fn code(&self, process: &Arc<Process>) -> turn::Code {
        chat(process, &self.observed).busy(self.busy)
    }

    /// Sends a new message, under one key until it hears what came of that. Then it may read the reply.
    async fn send(&self) {
        let (world, number) = (self.world(), self.observed.lock().messages.len() as u64);
        let (message, busy) = (Message::random(world, number), world.one_in(2).then(|| random_busy(world)));
        self.observed.lock().add(message.clone(), busy.unwrap_or(self.busy));
        let send = async |runtime: Runtime, process: &Arc<Process>| {
            let sending = runtime.conversation(ID, &self.code(process))?.send(message.clone()).key(number.to_string());
            let receipt = match busy.into_iter().fold(sending, |sending, busy| sending.busy(busy)).await {
                Err(Error::Busy(_)) => Receipt::Rejected,
                reply => Receipt::Sent(reply?.id()),
            };
            self.observed.lock().acknowledged(number, receipt);
            Ok(receipt)
        };
        loop {
            match self.simulation.in_process(&send).await {
                None if !self.simulation.has_complaints() => sleep(world.span(500)).await,
                // A sender that has its answer may still send again, as a browser does.
                Some(Receipt::Sent(_)) if world.one_in(5) => {}
                Some(Receipt::Sent(id)) if world.one_in(2) => return self.read(number, id).await,
                _ => return,
            }
        }
    }

    /// Reads a reply, and perhaps its stream first. Either drives the conversation.
    async fn read(&self, number: u64, id: u64) {
        let read = async |runtime: Runtime, process: &Arc<Process>| {
            let reply = runtime.conversation(ID, &self.code(process))?.reply(id);
            if self.world().one_in(2) {
                self.read_stream(number, &reply).await?;
            }
            let ending = match reply.result().await {
                Ok(answer) => Ending::Replied(answer),
                Err(Error::Cancelled(_)) => Ending::Interrupted,
                Err(Error::Invalid(why)) if why == turn::failure(number) => Ending::Failed,
                Err(Error::Waiting { waits, .. }) if waits.iter().any(|wait| wait.name != MESSAGE) => return Ok(()),
                Err(error) => return Err(error),
            };
            self.observed.lock().ended(number, ending);
            Ok(())
        };
        self.simulation.in_process(read).await;
    }

    /// Returns the words that stand, once those of the attempts that were superseded have been dropped.
    async fn read_stream(&self, number: u64, reply: &Reply<Answer>) -> Result<Vec<u64>> {
        let (mut stream, mut words, mut cursor) = (reply.stream(0), Vec::new(), 0);
        while let Some(chunk) = stream.next().await? {
            let said: Option<(u64, u64)> = serde_json::from_value(chunk.value.plain()?).expect("a turn emitted it");
            if chunk.cursor <= cursor || said.is_some_and(|(of, _)| of != number) {
                self.simulation.complain(format!("the stream of message {number} has {chunk:?} after {cursor}"));
            }
            words.retain(|_| !chunk.superseded);
            words.extend(said.map(|(_, word)| word));
            cursor = chunk.cursor;
        }
        Ok(words)
    }

    async fn work_a_while(&self) {
        let work = async |runtime: Runtime, process: &Arc<Process>| {
            let worker = runtime.worker().conversation(&self.code(process)).name("worker").concurrency(1).log(|_| ());
            worker.run_until(sleep(self.world().span(6_000))).await
        };
        self.simulation.in_process(work).await;
    }

    /// Answers requests for approval, settles doubts, ends a pause, and in a storm may begin one.
    async fn help(&self) {
        let (world, id) = (self.world(), &self.simulation.runs[0]);
        let help = async |runtime: Runtime, _: &Arc<Process>| {
            let run = runtime.get(ID).await?;
            for wait in run.describe().await?.waits.iter().filter(|wait| wait.kind == WaitKind::Question) {
                let approves = !world.one_in(3);
                if approves {
                    self.observed.lock().approving(&wait.name, &wait.detail["args"]);
                }
                run.answer(&wait.id, approves).await.or_else(people::overtaken)?;
            }
            let is_other = |kind| !matches!(kind, WaitKind::Signal | WaitKind::Question);
            people::help_with(world, &run, id, true, is_other).await?;
            if !world.is_calm() && world.one_in(20) { run.pause(None).await } else { Ok(()) }
        };
        if self.simulation.exists(id) {
            self.simulation.in_process(help).await;
        }
    }

    async fn storm(&self) {
        let (it, world) = (&self.simulation, self.world());
        let (senders, workers, pause_ms) = (1 + world.below(3), world.below(3), 2_000 + world.below(10_000));
        it.in_a_storm(async {
            tokio::join!(
                biased;
                join_all((0..senders).map(|_| it.again_and_again(pause_ms, async || self.send().await))),
                join_all((0..workers).map(|_| it.again_and_again(3_000, async || self.work_a_while().await))),
                it.again_and_again(4_000, async || self.help().await),
            )
        })
        .await;
    }

    async fn calm(&self) {
        for _ in 0..300 {
            let next = self.observed.lock().first_without_reply();
            let Some((number, id)) = next.filter(|_| !self.simulation.has_complaints()) else { return };
            self.read(number, id).await;
            if self.observed.lock().first_without_reply() == next {
                sleep(Duration::from_secs(1)).await;
                self.help().await;
            }
        }
        self.simulation.complain("G13: a message never gets its reply".to_owned());
    }

    /// Reads everything once more, and judges it all.
    async fn audit(&self) {
        let sent = self.observed.lock().sent();
        for (number, id) in &sent {
            self.read(*number, *id).await;
        }
        self.simulation.count_outside().await;
        let audit = async |runtime: Runtime, process: &Arc<Process>| {
            let (code, memory) = (self.code(process), runtime.memory(NAMESPACE));
            let (handle, mut streams) = (runtime.conversation(ID, &code)?, Vec::new());
            for (number, id) in &sent {
                streams.push((*number, self.read_stream(*number, &handle.reply(*id)).await?));
            }
            let (state, count) = (handle.state().await?.to_vec()?, memory.get("count").await?.unwrap_or(0));
            let listed: Vec<_> = memory.get("list").await?.unwrap_or_default();
            // A replay check runs every turn again, so what it is told is judged too.
            runtime.replay_conversation(ID, &code).await?;
            let end = observed::End { state, streams, count, listed };
            let complaints = self.observed.lock().judge(&end, &self.world().bank.lock());
            complaints.into_iter().for_each(|complaint| self.simulation.complain(complaint));
            runtime.client().execute(Verify {}).await
        };
        self.simulation.in_process(audit).await;
    }
}

pub(crate) fn play(seed: u64, key_file: &Path) -> Result<disk::Log, String> {
    in_virtual_time(async {
        let world = World::new(seed, key_file);
        let chat =
            Chat { busy: random_busy(&world), simulation: Simulation::of(world, &[ID]), observed: Arc::default() };
        chat.storm().await;
        chat.calm().await;
        if !chat.simulation.has_complaints() {
            chat.audit().await;
        }
        chat.simulation.verdict().await
    })
}

#[test]
fn every_message_of_a_conversation_gets_one_reply_and_no_effect_is_repeated() {
    let also = ["leftover.claimed", "effect.doubted", "question.answered", "memory.written"];
    check_written(play_all(0..25, play), &[KINDS, &also].concat());
}

#[test]
fn a_reply_waits_for_a_person_if_its_conversation_is_paused_and_its_driver_has_died() {
    let folder = tempfile::tempdir().unwrap();
    let verdict = in_virtual_time(async {
        let simulation = Simulation::of(World::new(0, &folder.path().join("key")), &[ID]);
        let chat = Chat { simulation, observed: Arc::default(), busy: WhenBusy::Queue };
        let message = Message::random(chat.world(), 0);
        chat.observed.lock().add(message.clone(), chat.busy);
        let die_in_the_turn = async |runtime: Runtime, process: &Arc<Process>| {
            let reply = runtime.conversation(ID, &chat.code(process))?.send(message).await?;
            let leased = async {
                while !chat.world().disk.lock().grants.contains_key(&process.id) {
                    sleep(Duration::from_millis(1)).await;
                }
            };
            tokio::select! { biased; () = leased => Ok(reply.id()), _ = reply.result() => panic!("it had no lease") }
        };
        let id = chat.simulation.in_process(die_in_the_turn).await.unwrap();
        let read = async |runtime: Runtime, process: &Arc<Process>| {
            runtime.get(ID).await?.pause(None).await?;
            let reply = runtime.conversation(ID, &chat.code(process))?.reply(id);
            chat.read_stream(0, &reply).await?;
            let outcome = reply.result().await;
            assert!(matches!(outcome, Err(Error::Waiting { waits, .. }) if waits[0].kind == WaitKind::Paused));
            Ok(())
        };
        chat.simulation.in_process(read).await;
        chat.simulation.verdict().await
    });
    assert_eq!(verdict.err(), None);
}
