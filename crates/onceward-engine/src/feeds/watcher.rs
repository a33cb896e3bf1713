//! The one place where a process waits for the store to change, however many readers it has.
//!
//! A reader takes a [`Watch`] on a run, or on the lifecycle events. One task then does *rounds*: it asks the store in one
//! statement how far the watched things have come, and tells each reader whose answer is not the one that it last had. A
//! round compares states, and does not count changes, so a change cannot slip between two rounds.
//!
//! There is a round when a reader is in a hurry, when a hint says that something watched may have changed, and twice a
//! second in any case. So a hint that is lost only delays a reader. With no reader there is no round.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use onceward_core::{Error, JournalId, Result};
use onceward_store::{Hint, Progress, Store};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout_at};

use super::findings::Findings;

/// How often everything that is watched is looked at, hint or no hint.
const POLL: Duration = Duration::from_millis(500);
/// After a round, hints wait for four times as long as it took, but no longer than this.
const MAX_REST: Duration = Duration::from_millis(100);
/// How long a topic outlasts its readers, who mostly come straight back.
const TOPIC_LINGERS: Duration = Duration::from_secs(5);
/// How long the task, and its connection for hints, outlast the topics.
const TASK_LINGERS: Duration = Duration::from_secs(30);

/// A run's journal, or with none, the lifecycle events. The `len` of those is how many there have been.
pub(super) type Subject = Option<JournalId>;

/// What one round found for one reader.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Reading {
    pub(super) progress: Progress,
    /// The length that the journal of the reader's API key had at the same instant.
    pub(super) key_len: Option<u64>,
}

pub(crate) struct Watcher {
    store: Arc<dyn Store>,
    state: Mutex<State>,
    /// Tells the task that a round may be due.
    bell: Arc<Notify>,
}

#[derive(Default)]
struct State {
    topics: HashMap<Subject, Topic>,
    /// The subject of each topic, by the hint that is about it.
    subjects: HashMap<Hint, Subject>,
    next_reader: u64,
    task: Option<AbortHandle>,
}

/// One subject, and those who watch it.
struct Topic {
    readers: HashMap<u64, Reader>,
    urgency: Urgency,
    latest: Option<Progress>,
    findings: Arc<Findings>,
    left: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    None,
    Hinted,
    Hurried,
}

#[derive(Clone)]
struct Reader {
    key: Option<JournalId>,
    tell: watch::Sender<Option<Result<Reading>>>,
}

/// One reader's place among the watchers of a subject.
pub(super) struct Watch<'a> {
    watcher: &'a Arc<Watcher>,
    subject: Subject,
    number: u64,
    told: watch::Receiver<Option<Result<Reading>>>,
    /// What was known of the subject before. It may be out of date.
    pub(super) latest: Option<Progress>,
    pub(super) findings: Arc<Findings>,
}

impl Watcher {
    pub(crate) fn new(store: Arc<dyn Store>) -> Arc<Self> {
        Arc::new(Self { store, state: Mutex::default(), bell: Arc::default() })
    }

    pub(super) fn watch(self: &Arc<Self>, subject: Subject, key: Option<JournalId>) -> Watch<'_> {
        let (mut state, (tell, told)) = (self.state.lock(), watch::channel(None));
        state.next_reader += 1;
        let State { topics, subjects, next_reader: number, .. } = &mut *state;
        let (number, topic) = (*number, topics.entry(subject.clone()));
        let topic = topic.or_insert_with(|| {
            subjects.insert(subject.as_ref().map_or(Hint::Events, Hint::about), subject.clone());
            let (readers, findings) = Default::default();
            Topic { readers, urgency: Urgency::None, latest: None, findings, left: Instant::now() }
        });
        topic.readers.insert(number, Reader { key, tell });
        if topic.urgency > Urgency::None {
            self.bell.notify_one();
        }
        Watch { watcher: self, subject, number, told, latest: topic.latest, findings: Arc::clone(&topic.findings) }
    }

    /// Takes in hints, from this process's own commits or from the store.
    pub(crate) fn hear(&self, hints: &[Hint]) {
        let State { topics, subjects, .. } = &mut *self.state.lock();
        let urge = |topic: &mut Topic| {
            if topic.urgency == Urgency::None {
                topic.urgency = Urgency::Hinted;
                self.bell.notify_one();
            }
        };
        for hint in hints {
            match subjects.get(hint) {
                Some(subject) => topics.get_mut(subject).into_iter().for_each(urge),
                None if *hint == Hint::Anything => topics.values_mut().for_each(urge),
                None => {}
            }
        }
    }

    /// Starts the task, unless it is running. It may have ended, or have gone with the runtime that it was started on.
    fn start(self: &Arc<Self>) {
        let task = &mut self.state.lock().task;
        if task.as_ref().is_none_or(AbortHandle::is_finished) {
            // It must not keep a store open that everybody else has closed.
            let (watcher, bell) = (Arc::downgrade(self), Arc::clone(&self.bell));
            let hearer = Weak::clone(&watcher);
            let listener = self.store.listen(Box::new(move |hint| {
                hearer.upgrade().inspect(|watcher| watcher.hear(&[hint]));
            }));
            let work = async move {
                tokio::select! {
                    () = listener => {}
                    () = do_rounds(watcher, &bell) => {}
                }
            };
            *task = Some(tokio::spawn(work).abort_handle());
        }
    }

    /// The readers of the topics that are at least so urgent. Those are then no longer urgent.
    fn take_due(&self, least: Urgency) -> Vec<(Subject, Vec<Reader>)> {
        let mut state = self.state.lock();
        let due = state.topics.iter_mut().filter(|(_, topic)| topic.urgency >= least && !topic.readers.is_empty());
        due.map(|(subject, topic)| {
            topic.urgency = Urgency::None;
            (subject.clone(), topic.readers.values().cloned().collect())
        })
        .collect()
    }

    /// Only those who were watching before it began are told, so nobody is given a reading from before their request.
    async fn round(&self, due: &[(Subject, Vec<Reader>)]) {
        let keys = due.iter().flat_map(|(_, readers)| readers).filter_map(|reader| reader.key.as_ref());
        let mut journals: Vec<_> = due.iter().filter_map(|(subject, _)| subject.as_ref()).chain(keys).collect();
        journals.sort_unstable_by_key(|journal| &journal.0);
        journals.dedup();
        let with_events = due.iter().any(|(subject, _)| subject.is_none());
        let snapshot = self.store.snapshot_of(journals.iter().copied().cloned().collect(), with_events).await;
        let found = snapshot.map(|it| (journals.into_iter().zip(it.journals).collect::<HashMap<_, _>>(), it.events));
        let progress_of = |subject: Option<&JournalId>| {
            let (journals, events) = found.as_ref().map_err(Clone::clone)?;
            let Some(journal) = subject else { return Ok(Progress { len: *events, ..Progress::default() }) };
            journals.get(journal).copied().ok_or_else(|| Error::internal("the store left a journal out of a snapshot"))
        };
        let mut state = self.state.lock();
        for (subject, readers) in due {
            let progress = progress_of(subject.as_ref());
            if let Some(topic) = state.topics.get_mut(subject) {
                // One who came during the round has gone by what was known before it.
                let is_late = |reader: &Reader| reader.tell.borrow().is_none();
                let has_changed = std::mem::replace(&mut topic.latest, progress.clone().ok()) != topic.latest;
                for Reader { key, tell } in readers {
                    let key_len = key.as_ref().and_then(|key| progress_of(Some(key)).ok()).map(|key| key.len);
                    let reading = Some(progress.clone().map(|progress| Reading { progress, key_len }));
                    tell.send_if_modified(|last| std::mem::replace(last, reading) != *last);
                }
                if has_changed && topic.readers.values().any(is_late) {
                    topic.urgency = topic.urgency.max(Urgency::Hinted);
                }
            }
        }
    }

    /// Forgets the topics that nobody has come back to. Returns whether any is left.
    fn tidy(&self) -> bool {
        let State { topics, subjects, .. } = &mut *self.state.lock();
        topics.retain(|_, topic| !topic.readers.is_empty() || topic.left.elapsed() < TOPIC_LINGERS);
        subjects.retain(|_, subject| topics.contains_key(subject));
        !topics.is_empty()
    }

    /// Has the next reader start another task, unless one has come already.
    fn retire(&self) -> bool {
        let mut state = self.state.lock();
        state.topics.is_empty() && state.task.take().is_some()
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.state.get_mut().task.take().inspect(AbortHandle::abort);
    }
}

async fn do_rounds(watcher: Weak<Watcher>, bell: &Notify) {
    let (mut poll_at, mut rested_at, mut needed_at) = (Instant::now() + POLL, Instant::now(), Instant::now());
    while let Some(watcher) = watcher.upgrade() {
        let began = Instant::now();
        let least = if began >= poll_at {
            poll_at = began + POLL;
            if watcher.tidy() {
                needed_at = began;
            } else if began - needed_at > TASK_LINGERS && watcher.retire() {
                return;
            }
            Urgency::None
        } else if began >= rested_at {
            Urgency::Hinted
        } else {
            Urgency::Hurried
        };
        let due = watcher.take_due(least);
        if due.is_empty() {
            drop(watcher);
            timeout_at(if least == Urgency::Hurried { rested_at } else { poll_at }, bell.notified()).await.ok();
        } else {
            watcher.round(&due).await;
            if least < Urgency::Hurried {
                rested_at = Instant::now() + (4 * began.elapsed()).min(MAX_REST);
            }
        }
    }
}

impl Watch<'_> {
    /// Asks for a round at once.
    pub(super) fn hurry(&self) {
        if let Some(topic) = self.watcher.state.lock().topics.get_mut(&self.subject) {
            topic.urgency = Urgency::Hurried;
        }
        self.watcher.bell.notify_one();
    }

    /// The next reading that differs from the last, or nothing once `deadline` has passed. The first reading is waited
    /// for however long it takes.
    pub(super) async fn next(&mut self, deadline: Instant) -> Result<Option<Reading>> {
        loop {
            self.watcher.start();
            let is_first = self.told.borrow().is_none();
            let has_time = Instant::now() < deadline;
            if !has_time && is_first {
                self.hurry();
            } else if !has_time && !self.told.has_changed().map_err(Error::internal)? {
                return Ok(None);
            }
            // It wakes now and then to see that the task is still there.
            let check_at = Instant::now() + TOPIC_LINGERS;
            let until = if has_time { deadline.min(check_at) } else { check_at };
            if let Ok(told) = timeout_at(until, self.told.changed()).await {
                told.map_err(Error::internal)?;
                return self.told.borrow_and_update().clone().transpose();
            }
        }
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        if let Some(topic) = self.watcher.state.lock().topics.get_mut(&self.subject) {
            topic.readers.remove(&self.number);
            topic.left = Instant::now();
        }
    }
}
