//! The conversation's code. A message says what its turn is to do.

use std::sync::Arc;

use onceward::{Context, Conversation, Error, Fault, History, Result, emit};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::observed::{Observed, Start};
use crate::agent::{Player, Terms};
use crate::process::Process;
use crate::world::World;

pub(super) const NAMESPACE: [&str; 1] = ["chat"];
/// What each turn streams.
pub(super) const WORDS: [u64; 2] = [1, 2];

/// The state is the numbers of the messages whose turns have completed.
pub(super) type Code = Conversation<History<u64>, Message, Answer>;
/// An effect's name and its argument. There are few of either, so that turns often repeat each other's calls.
pub(super) type Call = (String, u64);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(super) struct Message {
    pub(super) number: u64,
    /// No two are the same.
    pub(super) calls: Vec<Call>,
    in_a_map: bool,
    /// Whether it adds one to the key `count`, which is the same update in every turn.
    pub(super) counts: bool,
    /// Whether it adds its number to the key `list`, which is another update in every turn.
    lists: bool,
    pub(super) fails: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Answer {
    pub(super) number: u64,
    /// One for each call, unless that was denied or declined.
    pub(super) receipts: Vec<Option<u64>>,
}

impl Message {
    pub(super) fn random(world: &World, number: u64) -> Self {
        let call = |_| (["keyed", "plain", "looked-up"][world.below(3) as usize].to_owned(), world.below(2));
        let mut calls: Vec<_> = (0..world.below(4)).map(call).collect();
        calls.sort();
        calls.dedup();
        let [in_a_map, counts, lists, fails] = [2, 3, 4, 4].map(|cases| world.one_in(cases));
        Self { number, calls, in_a_map, counts, lists, fails }
    }
}

pub(super) fn failure(number: u64) -> String {
    format!("message {number} was meant to fail")
}

/// How the bank knows the call that the turn of message `number` makes.
pub(super) fn place(number: u64, (name, order): &Call) -> String {
    format!("{number} {name} {order}")
}

pub(super) fn chat(process: &Arc<Process>, observed: &Arc<Mutex<Observed>>) -> Code {
    let (process, observed) = (Arc::clone(process), Arc::clone(observed));
    Conversation::new("chat", move |cx, state, message| {
        Turn { player: Player::of(&process), observed: Arc::clone(&observed), message }.take(cx, state)
    })
}

struct Turn {
    player: Player,
    observed: Arc<Mutex<Observed>>,
    message: Message,
}

/// Nothing, if a person or the bank said no.
fn unless_refused<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Denied(_)) => Ok(None),
        Err(error) if Fault::declared::<String>(&error).is_some() => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Turn {
    async fn take(self, cx: Context, mut state: History<u64>) -> Result<(History<u64>, Answer)> {
        let Message { number, calls, in_a_map, counts, lists, fails } = self.message.clone();
        let unanswered = cx.unanswered::<Message>()?.iter().map(|message| message.number).collect();
        let start = Start { number, state: state.to_vec()?, unanswered, left_behind: cx.left_behind()? };
        self.observed.lock().started(start, self.player.has_kept_its_lease());
        state.push(&number)?;

        cx.step("speak", number).run(|number| self.speak(number)).await?;
        if counts {
            let add_one = |count: Option<u64>| count.unwrap_or(0) + 1;
            let count = cx.memory(NAMESPACE).update("count", add_one).await?;
            self.observed.lock().counted(number, count);
        }
        let mut receipts = Vec::new();
        if in_a_map {
            receipts = cx.map("each", calls, 2, |cx, call| self.pay(cx, call)).await?;
        } else {
            for call in calls {
                receipts.push(self.pay(cx.clone(), call).await?);
            }
        }
        if lists {
            let add = |list: Option<Vec<u64>>| [list.unwrap_or_default(), vec![number]].concat();
            let listed = unless_refused(cx.memory(NAMESPACE).update("list", add).await)?;
            listed.inspect(|_| self.observed.lock().listed(number));
        }
        cx.step("think", number).run(|_| self.dawdle()).await?;
        self.observed.lock().returning(number);
        if fails { Err(Error::Invalid(failure(number))) } else { Ok((state, Answer { number, receipts })) }
    }

    async fn speak(&self, number: u64) -> Result<(), Fault> {
        for word in WORDS {
            emit((number, word))?;
            self.dawdle().await?;
        }
        Ok(())
    }

    async fn dawdle(&self) -> Result<(), Fault> {
        let world = &self.player.process.world;
        tokio::time::sleep(world.span(if world.one_in(4) { 2_000 } else { 40 })).await;
        self.player.process.hazard().await;
        Ok(())
    }

    async fn pay(&self, cx: Context, call: Call) -> Result<Option<u64>> {
        let (number, (name, order)) = (self.message.number, &call);
        let terms = Terms { keyed: name == "keyed", lookup: name == "looked-up", ..Terms::default() };
        self.observed.lock().calling(number, &call);
        let effect = cx.effect(name, *order);
        unless_refused(self.player.pay_as(effect, (place(number, &call), *order), terms, None).await)
    }
}
