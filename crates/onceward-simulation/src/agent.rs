//! Random agents, played through the Rust SDK.
//!
//! Every call takes the outcomes before it as an argument, and no step returns the same twice. So a replay that gets
//! one outcome wrong, or two in the wrong order, diverges.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use futures_util::{FutureExt, TryFutureExt};
use onceward::{Agent, Branch, Context, Effect, Error, Fault, Finding, Flow, Result};
use serde::Serialize;
use tokio::time::sleep;

use crate::bank::{KEY_WINDOW, Payment, Purpose, TIMEOUT};
use crate::disk::Grant;
use crate::process::Process;
use crate::witness::{Args, Timeline};
use crate::world::{self, World};

#[derive(Clone, Debug)]
pub(crate) enum Code {
    Step {
        retries: u32,
        caught: bool,
    },
    Pay(Terms),
    Ask(Option<Duration>),
    Receive(Option<Duration>),
    Sleep(Duration),
    InOrder(Vec<Code>),
    /// All at once, with their results taken as they come.
    Together(Vec<Code>),
    /// All at once, until one ends and the others are dropped.
    Select(Vec<Code>),
    First(Vec<Code>),
    Map {
        items: u64,
        limit: usize,
        each: Box<Code>,
    },
    Loop {
        turns: u64,
        turn: Box<Code>,
        reconciles: bool,
        max_age: Option<Duration>,
    },
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Terms {
    pub(crate) keyed: bool,
    pub(crate) lookup: bool,
    pub(crate) invoice: Option<u64>,
    pub(crate) approval: bool,
}

impl Code {
    pub(crate) fn random(world: &World, depth: u32) -> Self {
        let several = || (0..2 + world.below(2)).map(|_| Self::random(world, depth - 1)).collect();
        let deadline = || world.one_in(3).then(|| world.span(20_000));
        match world.below(if depth == 0 { 10 } else { 24 }) {
            0..3 => Self::Step { retries: world.below(3) as u32, caught: !world.one_in(3) },
            3..7 => Self::Pay(Terms {
                keyed: world.one_in(2),
                lookup: world.one_in(2),
                invoice: world.one_in(4).then(|| world.below(2)),
                approval: world.one_in(5),
            }),
            7 => Self::Ask(deadline()),
            8 => Self::Receive(deadline()),
            9 => Self::Sleep(world.span(6_000)),
            10..13 => Self::InOrder(several()),
            13..16 => Self::Together(several()),
            16..18 => Self::Select(several()),
            18..20 => Self::First(several()),
            20..22 => Self::Map {
                items: 1 + world.below(3),
                limit: 1 + world.below(3) as usize,
                each: Box::new(Self::random(world, depth - 1)),
            },
            _ => Self::Loop {
                turns: 1 + world.below(if depth == 1 && world.one_in(4) { 24 } else { 4 }),
                turn: Box::new(match Self::random(world, depth - 1) {
                    pay @ Self::Pay(_) => Self::InOrder(vec![Self::Step { retries: 0, caught: true }, pay]),
                    other => other,
                }),
                reconciles: world.one_in(2),
                max_age: world.one_in(2).then(|| world.span(200)),
            },
        }
    }
}

type Played = BoxFuture<'static, Result<u64>>;

/// The agent that plays `code` in `process`. A replay check has no lease, and is not watched.
pub(crate) fn agent(process: &Arc<Process>, code: &Code) -> Agent<'static, impl Fn(Context, ()) -> Played + use<>> {
    let (code, playing, undoing) = (code.clone(), Arc::clone(process), Arc::clone(process));
    let play = move |cx, ()| {
        let (player, code) = (Player::of(&playing), code.clone());
        async move { player.play(cx, &code, (String::new(), 0)).await }.boxed()
    };
    Agent::new("agent", play).undo("pay", move |cx, _: Args, receipt: u64| {
        let (player, terms) = (Player::of(&undoing), Terms { lookup: true, ..Terms::default() });
        async move {
            let args = (format!("refund {receipt}"), receipt);
            player.pay(&cx, "refund", args, terms, Some(Purpose::Refund(receipt))).await.map(drop)
        }
    })
}

/// Plays `code` as a part of another agent.
pub(crate) async fn play(process: &Arc<Process>, cx: &Context, code: &Code, place: &str) -> Result<u64> {
    Player::of(process).play(cx.clone(), code, (place.to_owned(), 0)).await
}

#[derive(Clone)]
pub(crate) struct Player {
    pub(crate) process: Arc<Process>,
    grant: Option<Grant>,
}

fn mix(so_far: u64, outcome: u64) -> u64 {
    (so_far * 31 + outcome + 1) % 1_000_003
}

fn broke() -> Fault {
    io::Error::other("the connection broke").into()
}

impl Player {
    pub(crate) fn of(process: &Arc<Process>) -> Self {
        Self { process: Arc::clone(process), grant: process.world.disk.lock().grants.get(&process.id).cloned() }
    }

    fn timeline(&self) -> Option<Timeline> {
        self.grant.as_ref().map(|grant| (grant.run.clone(), grant.edits))
    }

    pub(crate) fn has_kept_its_lease(&self) -> bool {
        self.grant.as_ref().is_some_and(|grant| self.process.world.disk.lock().has_kept(grant))
    }

    fn play<'a>(&'a self, cx: Context, code: &'a Code, args: Args) -> BoxFuture<'a, Result<u64>> {
        async move {
            let (place, known) = (&args.0, args.1);
            let inner = |part: u64, known| (format!("{place}/{part}"), known);
            let parts =
                |all: &'a [Code]| (0..).zip(all).map(|(part, code)| self.play(cx.clone(), code, inner(part, known)));
            let outcome = match code {
                Code::Step { retries, caught } => {
                    let step = cx.step("think", args.clone()).retries(*retries).run(|args| self.think(args));
                    match step.await {
                        Err(Error::Failed(_)) if *caught => return Ok(mix(known, 0)),
                        outcome => outcome,
                    }
                }
                Code::Pay(terms) => {
                    self.pay(&cx, "pay", args.clone(), *terms, terms.invoice.map(Purpose::Invoice)).await
                }
                Code::Ask(deadline) => cx.ask("ask", &args, *deadline).await,
                Code::Receive(deadline) => cx.scope(place).receive("news", *deadline).await,
                Code::Sleep(span) => cx.scope(place).sleep(*span).await.map(|()| 0),
                Code::InOrder(all) => {
                    let mut known = known;
                    for (part, code) in (0..).zip(all) {
                        known = self.play(cx.clone(), code, inner(part, known)).await?;
                    }
                    return Ok(known);
                }
                Code::Together(all) | Code::Select(all) => {
                    let wanted = if matches!(code, Code::Select(_)) { 1 } else { all.len() };
                    let (mut ended, mut known) = (FuturesUnordered::from_iter(parts(all)).take(wanted), known);
                    while let Some(outcome) = ended.next().await {
                        known = mix(known, outcome?);
                    }
                    return Ok(known);
                }
                Code::First(all) => {
                    let branch = |(part, code)| {
                        let args = inner(part, known);
                        Branch::new(move |cx| self.play(cx, code, args.clone()))
                    };
                    cx.scope(place).first((0..).zip(all).map(branch).collect()).await.map(|(_, outcome)| outcome)
                }
                Code::Map { items, limit, each } => {
                    let items = (0..*items).map(|item| inner(item, known)).collect();
                    let outcomes = cx.map("each", items, *limit, |cx, args| self.play(cx, each, args)).await;
                    outcomes.map(|outcomes| outcomes.into_iter().fold(0, mix))
                }
                Code::Loop { turns, turn, reconciles, max_age } => {
                    let take_turn = |cx, (_, taken, known): (String, u64, u64)| {
                        let played = self.play(cx, turn, inner(taken, known));
                        played.map(move |known| match taken + 1 < *turns {
                            true => Ok(Flow::Continue((place.clone(), taken + 1, known?))),
                            false => known.map(Flow::Done),
                        })
                    };
                    let mut it = cx.loop_("turns", (place.clone(), 0, known));
                    if *reconciles {
                        it = it
                            .reconcile(|(place, taken, known)| self.read(known).map_ok(move |now| (place, taken, now)));
                    }
                    max_age.iter().fold(it, |it, age| it.max_age(*age)).run(take_turn).await
                }
            };
            let outcome = match outcome {
                Err(Error::Denied(_) | Error::Expired(_) | Error::AlreadyDone(_) | Error::Stale(_)) => 0,
                Err(error) if Fault::declared::<String>(&error).is_some() => 0,
                outcome => outcome?,
            };
            self.timeline().inspect(|timeline| self.process.world.witness.lock().returned(timeline, &args, outcome));
            Ok(mix(known, outcome))
        }
        .boxed()
    }

    async fn think(&self, args: Args) -> Result<u64, Fault> {
        let world = &self.process.world;
        self.process.unless_dead().await;
        // A process that has lost its lease may execute a step once more before it finds out.
        if let Some(timeline) = self.timeline().filter(|_| self.has_kept_its_lease()) {
            world.witness.lock().executed(&timeline, &args);
        }
        sleep(world.span(if world.one_in(8) { 4_000 } else { 20 })).await;
        self.process.hazard().await;
        if world.strikes(world::Fault::Outside) { Err(broke()) } else { Ok(world.below(1_000_000)) }
    }

    /// What the world now has in place of what is `known`.
    async fn read(&self, known: u64) -> Result<u64, Fault> {
        let world = &self.process.world;
        sleep(world.span(20)).await;
        self.process.hazard().await;
        match world.strikes(world::Fault::Outside) {
            true if world.one_in(3) => Err(broke()),
            true => Ok(world.below(1_000_000)),
            false => Ok(known),
        }
    }

    async fn pay(&self, cx: &Context, name: &str, args: Args, terms: Terms, purpose: Option<Purpose>) -> Result<u64> {
        self.pay_as(cx.effect(name, args.clone()).approval(terms.approval), args, terms, purpose).await
    }

    /// Makes `effect` a payment, which the bank knows by `args` whatever the effect's own arguments are.
    pub(crate) async fn pay_as<A: Serialize + Clone + Send + 'static>(
        &self,
        effect: Effect<'_, A, u64>,
        args: Args,
        terms: Terms,
        purpose: Option<Purpose>,
    ) -> Result<u64> {
        let mut effect = effect.timeout(TIMEOUT);
        if terms.keyed {
            effect = effect.keyed(KEY_WINDOW);
        }
        if terms.lookup {
            let player = self.clone();
            effect = effect.lookup(move |key, _| player.clone().look_up(key));
        }
        if let Some(invoice) = terms.invoice {
            effect = effect.once(format!("invoice {invoice}"));
        }
        let player = self.clone();
        effect.run(move |key, _| player.clone().request(key, args.clone(), terms.keyed, purpose.clone())).await
    }

    async fn request(self, key: String, args: Args, keyed: bool, purpose: Option<Purpose>) -> Result<u64, Fault> {
        self.process.unless_dead().await;
        let world = Arc::clone(&self.process.world);
        let trouble = world.strikes(world::Fault::Outside).then(|| world.below(5));
        match trouble {
            Some(0) if !matches!(purpose, Some(Purpose::Refund(_))) => {
                return Err(Fault::failed("declined".to_owned()));
            }
            Some(1) => return Err(Fault::retry(None)),
            Some(2) => return Err(broke()),
            _ => {}
        }
        let (timeline, overdue) = (self.timeline().expect("a replay check pays nothing"), !self.has_kept_its_lease());
        let request = world.bank.lock().send(Payment { timeline, args, key: key.clone(), keyed, purpose, overdue });
        let delay = world.span(if trouble.is_some() || world.one_in(8) { TIMEOUT.as_millis() as u64 - 10 } else { 20 });
        let arrival = tokio::spawn(async move {
            sleep(delay).await;
            let mut bank = world.bank.lock();
            bank.arrive(request, world.clock.now());
            bank.receipt(&key)
        });
        if trouble == Some(3) {
            return Err(broke());
        }
        let receipt = arrival.await?;
        self.process.hazard().await;
        receipt.ok_or_else(broke)
    }

    async fn look_up(self, key: String) -> Result<Finding<u64>, Fault> {
        let world = &self.process.world;
        let found = world.bank.lock().receipt(&key).map_or(Finding::NotHappened, Finding::Happened);
        sleep(world.span(if world.one_in(8) { 4_000 } else { 20 })).await;
        self.process.hazard().await;
        Ok(if world.strikes(world::Fault::Outside) { Finding::Unknown } else { found })
    }
}
