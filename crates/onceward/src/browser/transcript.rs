//! What a reply has come to so far, as a list of parts. It is worked out from the turn's chunks and entries alone.

use std::collections::{HashMap, HashSet};

use onceward_core::{Entry, Event, Json, Outcome, Result, Seq, Wait};
use onceward_protocol::Chunk;

use super::Answerer;
use super::tools::{Tool, Tools};

/// The step that `emit` is in an agent's own code. Each is a call of its own, but together they make one text.
const EMIT: &str = "onceward.emit";
/// The id of the part that is a turn's own reply.
const END: &str = "end";
/// A reply of this many bytes is not inside the emitted text by chance, as "ok" is inside "Let me look".
const TOO_LONG_FOR_CHANCE: usize = 24;

/// A part of a reply. Its id is the same in every response, and text that starts again gets a new one.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Part {
    Text {
        id: String,
        text: String,
    },
    /// A `chunk` that is not text, or such a `reply`.
    Data {
        id: String,
        name: &'static str,
        value: Json,
    },
    Tool(Box<Tool>),
}

impl Part {
    /// Whether a client that shows `self` can be brought to show `later` without taking anything back.
    fn grows_into(&self, later: &Self) -> bool {
        match (self, later) {
            (Self::Text { id, text }, Self::Text { id: same, text: more }) => id == same && more.starts_with(text),
            (Self::Tool(tool), Self::Tool(later)) => {
                (&tool.id, &tool.input) == (&later.id, &later.input) && (tool.end.is_none() || later.end.is_some())
            }
            _ => self == later,
        }
    }

    /// The same for all the parts of a reply.
    pub(super) fn all_grow_into(shown: &[Self], later: &[Self]) -> bool {
        shown.len() <= later.len() && shown.iter().zip(later).all(|(shown, later)| shown.grows_into(later))
    }

    /// Its text, if it is text.
    pub(super) fn text(&self) -> Option<&str> {
        if let Self::Text { text, .. } = self { Some(text) } else { None }
    }
}

struct Emitted {
    call: String,
    is_the_agents: bool,
    part: Part,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Queued,
    Taken,
    Interrupted,
    Ended,
}

pub(super) struct Transcript {
    message: Seq,
    stage: Stage,
    /// The entry that last ended its turn. An edit that goes back to before that opens the turn again.
    last_end: Option<Seq>,
    emitted: Vec<Emitted>,
    /// For the entry that opened each call, what its chunks name it by; and the other way round.
    names: HashMap<Seq, String>,
    places: HashMap<String, Seq>,
    /// The calls that have failed or been given up. The turn goes on without them, and so without their text.
    abandoned: HashSet<String>,
    pub(super) tools: Tools,
}

impl Transcript {
    pub(super) fn new(message: Seq, answerer: Option<Answerer>) -> Self {
        let (last_end, emitted, names, places, abandoned) = Default::default();
        Self { message, stage: Stage::Queued, last_end, emitted, names, places, abandoned, tools: Tools::new(answerer) }
    }

    pub(super) fn is_queued(&self) -> bool {
        self.stage == Stage::Queued
    }

    /// Takes in the next chunk. Returns whether that begins a part.
    pub(super) fn add(&mut self, chunk: Chunk) -> Result<bool> {
        if chunk.superseded {
            self.emitted.retain(|it| it.call != chunk.call);
            self.abandoned.remove(&chunk.call);
            return Ok(false);
        }
        let id = chunk.cursor.to_string();
        let latest = self.emitted.iter_mut().rfind(|it| it.call == chunk.call).map(|it| &mut it.part);
        let part = match (chunk.value.plain()?, latest) {
            (Json::String(more), Some(Part::Text { text, .. })) => {
                text.push_str(&more);
                return Ok(false);
            }
            (Json::String(text), _) if text.is_empty() => return Ok(false),
            (Json::String(text), _) => Part::Text { id, text },
            (value, _) => Part::Data { id, name: "chunk", value },
        };
        self.emitted.push(Emitted { is_the_agents: chunk.name == EMIT, call: chunk.call, part });
        Ok(true)
    }

    /// Takes in the conversation's next entry.
    pub(super) fn see(&mut self, entry: &Entry) -> Result<()> {
        self.stage = match (&entry.event, self.stage) {
            (Event::SignalReceived { sent, .. }, Stage::Queued) if *sent == self.message => Stage::Taken,
            (Event::TurnInterrupted { messages }, Stage::Taken) if messages.contains(&self.message) => {
                Stage::Interrupted
            }
            (Event::TurnEnded { message, .. }, _) if *message == self.message => Stage::Ended,
            (event, Stage::Ended) if event.rewind().is_some_and(|it| Some(it.at) < self.last_end) => Stage::Taken,
            (_, stage) => stage,
        };
        if matches!(entry.event, Event::TurnEnded { message, .. } if message == self.message) {
            self.last_end = Some(entry.seq);
        }
        if matches!(self.stage, Stage::Queued | Stage::Ended) {
            return Ok(());
        }
        if let Some(call) = entry.event.call().filter(|_| entry.settles.is_none()) {
            let name = call.key.in_streams();
            self.places.insert(name.clone(), entry.seq);
            self.names.insert(entry.seq, name);
        }
        if let Some(name) = self.names.get(&entry.settles.unwrap_or(entry.seq)) {
            match entry.event {
                // What the reader saw before interrupting stays.
                Event::StepFailed { .. } | Event::CallCancelled { .. } if self.stage == Stage::Taken => {
                    self.abandoned.insert(name.clone());
                }
                Event::StepCompleted { .. } => drop(self.abandoned.remove(name)),
                _ => {}
            }
        }
        self.tools.see(entry)
    }

    /// Its parts, in the order of their calls. The reader is asked `questions`.
    pub(super) fn parts(&self, questions: &[Wait], outcome: Option<&Outcome>) -> Result<Vec<Part>> {
        // A step is not on record until it returns.
        let place = |it: &Emitted| self.places.get(&it.call).copied().unwrap_or(Seq(u64::MAX));
        let standing = self.emitted.iter().filter(|it| !self.abandoned.contains(&it.call));
        let tools = self.tools.shown(questions, outcome.is_some());
        let mut placed: Vec<_> = tools.into_iter().map(|(at, tool)| (at, false, Part::Tool(Box::new(tool)))).collect();
        placed.extend(standing.map(|it| (place(it), it.is_the_agents, it.part.clone())));
        placed.sort_by_key(|(at, ..)| *at);

        let mut pieces: Vec<_> = placed.into_iter().map(|(_, is_the_agents, part)| (is_the_agents, part)).collect();
        if let Some(Outcome::Result(reply)) = outcome {
            match reply.plain()? {
                Json::Null => {}
                Json::String(text) => add_reply(&mut pieces, text),
                value => pieces.push((false, Part::Data { id: END.to_owned(), name: "reply", value })),
            }
        }

        let (mut parts, mut was_the_agents) = (Vec::new(), false);
        for (is_the_agents, part) in pieces {
            let goes_on = std::mem::replace(&mut was_the_agents, is_the_agents) && is_the_agents;
            match (parts.last_mut(), part) {
                (Some(Part::Text { text, .. }), Part::Text { text: more, .. }) if goes_on => text.push_str(&more),
                (_, part) => parts.push(part),
            }
        }
        Ok(parts)
    }
}

/// Adds a turn's `reply` to the `pieces` that it has emitted, so that no text is lost or shown twice. White space is
/// not compared.
///
/// Most turns return the last text that they emitted, or part of it, and then there is nothing to add. A reply that has
/// that text and more, such as a list of sources, takes its place.
fn add_reply(pieces: &mut Vec<(bool, Part)>, reply: String) {
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    let (places, texts): (Vec<_>, Vec<_>) =
        pieces.iter().enumerate().filter_map(|(at, (_, part))| Some((at, squeezed(part.text()?)))).unzip();
    let (replied, numbers) = (squeezed(&reply), Vec::from_iter(0..texts.len()));
    // The texts from this one on are all in the reply.
    let first = numbers.partition_point(|first| !replied.contains(&texts[*first..].concat()));
    let is_emitted = replied.len() >= TOO_LONG_FOR_CHANCE && texts.concat().contains(&replied);
    let words = |text| Vec::from_iter(str::split_whitespace(text));
    let is_ending =
        places.last().and_then(|at| pieces[*at].1.text()).is_some_and(|it| words(it).ends_with(&words(&reply)));
    if is_emitted || is_ending || texts[first..].concat() == replied {
        return;
    }
    let replaced: HashSet<_> = places[first..].iter().collect();
    let mut at = 0..;
    pieces.retain(|_| at.next().is_none_or(|at| !replaced.contains(&at)));
    pieces.push((false, Part::Text { id: END.to_owned(), text: reply }));
}
