//! All that a run had done by some entry, read in order to compare it with another.
//!
//! The fold forgets the calls of a turn, an item or a branch once that ends, and all calls at a hand-off. So this folds
//! the run from its first entry, and notes what each call came to before it is forgotten.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;

use onceward_core::run::{Call, CallKind, Leftover, Progress, Run};
use onceward_core::{Digest, Entry, Error, Event, Fold, Json, Limits, Outcome, Result, RunId, Seq, Value};
use onceward_protocol::pointer;
use serde_json::json;

use crate::Engine;

/// A conversation repeats all of itself in each turn, so its values add up to far more than it takes to store. Only so
/// many bytes of large values are kept. Those are the latest, since forks differ at their ends.
const LARGE_BYTES_KEPT: usize = 8 << 20;
const SMALL_BYTES: usize = 2 << 10;

/// A value that the run recorded.
pub(crate) struct Sample {
    /// The entry that gave it.
    pub(crate) seq: Seq,
    pub(crate) bytes: usize,
    /// The hash of its text.
    pub(crate) hash: Digest,
    /// It, unless it is large and has been let go.
    pub(crate) value: Option<Value>,
}

/// The run itself, a call, or a turn, item or branch.
#[derive(Default)]
pub(crate) struct Node {
    /// What sort of call it is, if it is one.
    pub(crate) kind: Option<CallKind>,
    /// Whether it was made beside others of its name, so that its place among them means nothing.
    pub(crate) is_unordered: bool,
    /// Its samples, by their paths within it, such as `/args`.
    pub(crate) values: BTreeMap<String, usize>,
    /// The nodes that it has in lists, by the path of each list, such as `/calls/pay`.
    pub(crate) lists: BTreeMap<String, Vec<usize>>,
    /// The nodes of its turns, items or branches, by their numbers.
    pub(crate) frames: BTreeMap<u64, usize>,
}

/// A tree of nodes, whose root is the first.
#[derive(Default)]
pub(crate) struct History {
    pub(crate) nodes: Vec<Node>,
    pub(crate) samples: Vec<Sample>,
    /// The large samples that are kept, oldest first, and their bytes in all.
    large: (VecDeque<usize>, usize),
    /// The node of the call that each entry opened.
    opened: HashMap<Seq, usize>,
    /// The names and values of the signals that have not been received.
    unread: BTreeMap<Seq, (String, Value)>,
    /// What a framework last kept in the run on each topic.
    notes: BTreeMap<String, (Seq, Value)>,
    /// The effects that edits went back past, and that no call has claimed since, by the entries that completed them.
    left_behind: BTreeMap<(RunId, Seq), Leftover>,
}

pub(crate) const ROOT: usize = 0;

fn value_of(json: Json) -> Result<Value> {
    Value::from_plain(json, &Limits::CEILING)
}

impl History {
    /// Gives `node` a value at `path`.
    pub(crate) fn put(&mut self, node: usize, path: &str, seq: Seq, value: &Value) {
        let (bytes, hash, (large, kept)) = (value.text().len(), Digest::of(value.text().as_bytes()), &mut self.large);
        self.nodes[node].values.insert(path.to_owned(), self.samples.len());
        // The run's own input, state and result are few, and are always kept.
        if bytes > SMALL_BYTES && node != ROOT {
            large.push_back(self.samples.len());
            *kept += bytes;
        }
        self.samples.push(Sample { seq, bytes, hash, value: Some(value.clone()) });
        while *kept > LARGE_BYTES_KEPT
            && let Some(oldest) = large.pop_front()
        {
            self.samples[oldest].value = None;
            *kept -= self.samples[oldest].bytes;
        }
    }

    pub(crate) fn put_outcome(&mut self, node: usize, seq: Seq, outcome: Option<&Outcome>) -> Result<()> {
        self.nodes[node].values.retain(|path, _| path != "/result" && path != "/error");
        match outcome {
            Some(Outcome::Result(result)) => self.put(node, "/result", seq, result),
            Some(Outcome::Error(error)) => {
                self.put(node, "/error", seq, &value_of(json!({"class": error.class, "message": error.message}))?)
            }
            None => {}
        }
        Ok(())
    }

    /// Adds a node to the end of the list that `owner` has at `path`.
    fn append(&mut self, owner: usize, path: String, node: Node) -> usize {
        let added = self.nodes.len();
        self.nodes.push(node);
        self.nodes[owner].lists.entry(path).or_default().push(added);
        added
    }

    /// The node of a turn, item or branch of the call `owner`.
    fn frame(&mut self, owner: usize, index: u64) -> usize {
        let next = self.nodes.len();
        let node = *self.nodes[owner].frames.entry(index).or_insert(next);
        self.nodes.extend((node == next).then(Node::default));
        node
    }

    fn open(&mut self, seq: Seq, Call { key, overlapped, args, .. }: &Call) {
        let site = &key.site;
        let frame = site.frame.and_then(|frame| Some((*self.opened.get(&frame.of)?, frame.index)));
        let owner = frame.map_or(ROOT, |(call, index)| self.frame(call, index));
        let is_unordered = *overlapped || !site.scope.is_empty() || site.strand.is_some();
        let call = Node { kind: Some(key.kind), is_unordered, ..Node::default() };
        let node = self.append(owner, pointer("/calls", &site.name), call);
        self.opened.insert(seq, node);
        self.put(node, "/args", seq, args);
    }

    /// Notes what `entry` says, given the run as it stood before it.
    fn see(&mut self, run: &Run, entry: &Entry) -> Result<()> {
        match &entry.event {
            Event::RunHandedOff { .. } => {
                let node = self.append(ROOT, "/earlier_agents".to_owned(), Node::default());
                self.put(node, "/agent", entry.seq, &value_of(run.agent.as_str().into())?);
                self.put(node, "/input", entry.seq, &run.input);
            }
            Event::RunEdited { rewind } => {
                let key = |effect: &Leftover| (effect.completed.run.clone(), effect.completed.seq);
                self.left_behind.extend(rewind.left_behind.iter().map(|effect| (key(effect), effect.clone())));
            }
            Event::LeftoverClaimed { completed } => {
                drop(self.left_behind.remove(&(completed.run.clone(), completed.seq)))
            }
            Event::SignalSent { name, value, .. } => drop(self.unread.insert(entry.seq, (name.clone(), value.clone()))),
            Event::SignalReturned { sent, name, value } => {
                drop(self.unread.insert(*sent, (name.clone(), value.clone())))
            }
            Event::SignalReceived { sent, .. } => drop(self.unread.remove(sent)),
            Event::NoteAttached { topic, value } => drop(self.notes.insert(topic.clone(), (entry.seq, value.clone()))),
            event => {
                event.call().into_iter().filter(|_| entry.settles.is_none()).for_each(|it| self.open(entry.seq, it))
            }
        }
        Ok(())
    }

    /// Notes how the call that `entry` is about stands, given the run as it stands after it.
    fn follow(&mut self, run: &Run, entry: &Entry) -> Result<()> {
        let (opened, seq) = (entry.settles.unwrap_or(entry.seq), entry.seq);
        let Some((record, &node)) = run.call(opened).zip(self.opened.get(&opened)) else { return Ok(()) };
        match (&record.progress, &entry.event) {
            (_, Event::MapItem { index, result, .. }) => {
                let item = self.frame(node, *index);
                self.put(item, "/result", seq, result);
            }
            (_, Event::FirstDecided { index, .. }) => self.put(node, "/winner", seq, &value_of(json!(index))?),
            // Its results are those of its items.
            (Progress::Map(_), _) => {}
            (Progress::Loop(turns), _) if turns.state_at == seq && seq != opened => {
                let turn = self.frame(node, turns.turn);
                self.put(turn, "/state", seq, &turns.state);
            }
            _ => self.put_outcome(node, seq, record.ended.as_ref().map(|ended| &ended.outcome))?,
        }
        Ok(())
    }
}

impl Engine {
    /// What the run `id` had done when its journal had `len` entries.
    pub(crate) async fn history(&self, id: &RunId, len: Seq) -> Result<History> {
        let (mut history, mut run) = (History { nodes: vec![Node::default()], ..History::default() }, Run::default());
        let mut reader = self.reader(id).await?;
        for stretch in self.timeline(id, len).await? {
            let note = |entry: Entry, _: &_| {
                history.see(&run, &entry)?;
                run.apply(&entry).map_err(|reason| Error::tampered(&id.journal(), entry.seq, reason))?;
                history.follow(&run, &entry).map(|()| true)
            };
            reader.scan(stretch, note).await?;
        }
        for (sent, (name, value)) in std::mem::take(&mut history.unread) {
            let node = history.append(ROOT, pointer("/unread_signals", &name), Node::default());
            history.put(node, "/value", sent, &value);
        }
        // A framework's state is compared as the run's own.
        history.notes.retain(|_, (seq, _)| Some(*seq) != run.noted_state());
        for (topic, (seq, value)) in std::mem::take(&mut history.notes) {
            history.put(ROOT, &pointer("/notes", &topic), seq, &value);
        }
        let left_behind: Vec<_> = std::mem::take(&mut history.left_behind).into_values().collect();
        for effect in self.effect_views(&left_behind).await? {
            let call = Node { kind: Some(CallKind::Effect), ..Node::default() };
            let node = history.append(ROOT, pointer("/left_behind", &effect.name), call);
            history.put(node, "/args", effect.completed.seq, &effect.args);
            history.put_outcome(node, effect.completed.seq, Some(&effect.outcome))?;
        }
        Ok(history)
    }

    /// The first `len` entries of a run, without those that an edit among them went back past.
    async fn timeline(&self, id: &RunId, len: Seq) -> Result<Vec<Range<Seq>>> {
        let (mut reader, mut edits) = (self.reader(id).await?, Vec::new());
        reader.only = Some(&["run.edited"]);
        let note = |entry: Entry, _: &_| {
            edits.extend(entry.event.rewind().map(|rewind| (entry.seq, rewind.at)));
            Ok(true)
        };
        reader.scan(Seq(0)..len, note).await?;
        let (mut stretches, mut end) = (Vec::new(), len);
        for (edit, back_to) in edits.into_iter().rev() {
            if edit < end {
                stretches.push(edit..end);
                end = back_to.next();
            }
        }
        Ok([Seq(0)..end].into_iter().chain(stretches.into_iter().rev()).collect())
    }
}
