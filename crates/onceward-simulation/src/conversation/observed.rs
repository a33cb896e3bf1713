//! Judges a conversation by what its senders, its turns, people and the bank saw. It reads no journal.
//!
//! A *stretch* is the messages up to one whose turn completes, from just after the last that did. The effects of a turn
//! that fails or is interrupted are left behind for the rest of its stretch.

use std::collections::{BTreeMap, BTreeSet};

use onceward::{Json, LeftBehind, WhenBusy};

use super::turn::{Answer, Call, Message, WORDS, place};
use crate::bank::Bank;

/// What a sender is told.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Receipt {
    /// The id of its reply. Ids give the order of the messages.
    Sent(u64),
    Rejected,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Ending {
    Replied(Answer),
    Failed,
    Interrupted,
}

/// What one execution of a turn was given.
#[derive(Debug)]
pub(super) struct Start {
    pub(super) number: u64,
    pub(super) state: Vec<u64>,
    pub(super) unanswered: Vec<u64>,
    pub(super) left_behind: Vec<LeftBehind>,
}

/// What is read once every message has its reply.
pub(super) struct End {
    pub(super) state: Vec<u64>,
    pub(super) streams: Vec<(u64, Vec<u64>)>,
    pub(super) count: u64,
    pub(super) listed: Vec<u64>,
}

/// Orders the things that are observed.
type Tick = u64;

/// All that was seen of one message. Each tick is that of the first time.
pub(super) struct Seen {
    message: Message,
    busy: WhenBusy,
    sending: Tick,
    receipt: Option<(Receipt, Tick)>,
    started: Option<Tick>,
    calling: BTreeMap<Call, Tick>,
    counts: BTreeSet<u64>,
    is_listed: bool,
    returning: Option<Tick>,
    ending: Option<(Ending, Tick)>,
}

#[derive(Default)]
pub(super) struct Observed {
    /// A message's number is its position here.
    pub(super) messages: Vec<Seen>,
    /// Each with whether its process had the lease.
    starts: Vec<(Start, bool)>,
    approvals: Vec<(String, Json, Tick)>,
    complaints: Vec<String>,
    now: Tick,
}

/// A payment that the turn of a message made.
struct Paid<'a> {
    by: &'a Seen,
    call: &'a Call,
    receipt: u64,
    /// See [`Payment::overdue`](crate::bank::Payment::overdue).
    overdue: bool,
}

impl Seen {
    fn id(&self) -> Option<u64> {
        if let Some((Receipt::Sent(id), _)) = self.receipt { Some(id) } else { None }
    }

    fn answer(&self) -> Option<&Answer> {
        if let Some((Ending::Replied(answer), _)) = &self.ending { Some(answer) } else { None }
    }

    fn payments<'a>(&'a self, bank: &'a Bank) -> impl Iterator<Item = Paid<'a>> {
        bank.payments.iter().filter_map(move |(_, it)| {
            let call = self.message.calls.iter().find(|call| place(self.message.number, call) == it.args.0)?;
            Some(Paid { by: self, call, receipt: bank.receipt(&it.key)?, overdue: it.overdue })
        })
    }
}

fn numbers<'a>(messages: impl IntoIterator<Item = &'a &'a Seen>) -> Vec<u64> {
    messages.into_iter().map(|it| it.message.number).collect()
}

impl Observed {
    fn tick(&mut self) -> Tick {
        self.now += 1;
        self.now
    }

    fn see(&mut self, number: u64) -> (Tick, &mut Seen) {
        (self.tick(), &mut self.messages[number as usize])
    }

    pub(super) fn add(&mut self, message: Message, busy: WhenBusy) {
        let (sending, (receipt, started, calling, counts, is_listed, returning, ending)) =
            (self.tick(), Default::default());
        let seen = Seen { message, busy, sending, receipt, started, calling, counts, is_listed, returning, ending };
        self.messages.push(seen);
    }

    pub(super) fn acknowledged(&mut self, number: u64, receipt: Receipt) {
        let (now, seen) = self.see(number);
        let (first, _) = *seen.receipt.get_or_insert((receipt, now));
        self.complaints.extend((first != receipt).then(|| format!("one key gave {first:?}, and then {receipt:?}")));
    }

    pub(super) fn started(&mut self, start: Start, has_lease: bool) {
        let (now, seen) = self.see(start.number);
        seen.started.get_or_insert(now);
        self.starts.push((start, has_lease));
    }

    pub(super) fn calling(&mut self, number: u64, call: &Call) {
        let (now, seen) = self.see(number);
        seen.calling.entry(call.clone()).or_insert(now);
    }

    pub(super) fn counted(&mut self, number: u64, count: u64) {
        self.see(number).1.counts.insert(count);
    }

    pub(super) fn listed(&mut self, number: u64) {
        self.see(number).1.is_listed = true;
    }

    pub(super) fn returning(&mut self, number: u64) {
        let (now, seen) = self.see(number);
        seen.returning.get_or_insert(now);
    }

    pub(super) fn approving(&mut self, name: &str, args: &Json) {
        let now = self.tick();
        self.approvals.push((name.to_owned(), args.clone(), now));
    }

    pub(super) fn ended(&mut self, number: u64, ending: Ending) {
        let (now, seen) = self.see(number);
        let (first, _) = seen.ending.get_or_insert((ending.clone(), now)).clone();
        let has_changed = first != ending;
        self.complaints.extend(has_changed.then(|| format!("message {number} got {first:?}, and then {ending:?}")));
    }

    fn in_order(&self) -> Vec<&Seen> {
        let mut sent: Vec<_> = self.messages.iter().filter(|it| it.id().is_some()).collect();
        sent.sort_by_key(|it| it.id());
        sent
    }

    /// The number and the id of each message that was sent.
    pub(super) fn sent(&self) -> Vec<(u64, u64)> {
        self.in_order().iter().filter_map(|it| Some((it.message.number, it.id()?))).collect()
    }

    pub(super) fn first_without_reply(&self) -> Option<(u64, u64)> {
        self.sent().into_iter().find(|(number, _)| self.messages[*number as usize].ending.is_none())
    }

    pub(super) fn judge(&self, end: &End, bank: &Bank) -> Vec<String> {
        let mut judge = Judge { observed: self, sent: self.in_order(), bank, complaints: self.complaints.clone() };
        judge.sending();
        judge.turns();
        judge.interruptions();
        judge.payments();
        judge.end(end);
        judge.complaints
    }
}

struct Judge<'a> {
    observed: &'a Observed,
    sent: Vec<&'a Seen>,
    bank: &'a Bank,
    complaints: Vec<String>,
}

impl<'a> Judge<'a> {
    fn require(&mut self, holds: bool, seen: &Seen, otherwise: &str) {
        let Seen { message, receipt, ending, .. } = seen;
        self.complaints.extend((!holds).then(|| format!("{otherwise}: {message:?}, {receipt:?}, {ending:?}")));
    }

    fn stretches(&self) -> Vec<Vec<&'a Seen>> {
        self.sent.split_inclusive(|it| it.answer().is_some()).map(<[_]>::to_vec).collect()
    }

    fn sending(&mut self) {
        let all = &self.observed.messages;
        for seen in all {
            let (id, told) = (seen.id(), seen.receipt.map(|(_, tick)| tick));
            if id.is_none() {
                let was_open = |it: &Seen| {
                    it.id().is_some()
                        && Some(it.sending) < told
                        && it.ending.as_ref().is_none_or(|it| it.1 > seen.sending)
                };
                let had_cause = seen.busy == WhenBusy::Reject && all.iter().any(was_open);
                self.require(
                    had_cause && seen.started.is_none(),
                    seen,
                    "wrongly rejected, or had a turn though it was",
                );
                continue;
            }
            self.require(all.iter().filter(|it| it.id() == id).count() == 1, seen, "it shares its reply");
            let came_later = |it: &&Seen| Some(it.sending) > told && it.id().is_some();
            self.require(all.iter().filter(came_later).all(|it| it.id() > id), seen, "a later message overtook it");
            let is_busy = |it: &Seen| it.id().is_some() && it.id() < id && it.answer().is_some() && it.returning > told;
            self.require(seen.busy != WhenBusy::Reject || !all.iter().any(is_busy), seen, "it was not rejected");
            let is_right = match &seen.ending {
                Some((Ending::Replied(answer), _)) => answer.number == seen.message.number && !seen.message.fails,
                Some((Ending::Failed, _)) => seen.message.fails,
                Some((Ending::Interrupted, _)) => all.iter().any(|it| it.busy == WhenBusy::Interrupt && it.id() > id),
                None => false,
            };
            self.require(is_right, seen, "it has the wrong reply");
        }
    }

    /// Each execution of a turn must be given exactly what all the messages before it have come to.
    fn turns(&mut self) {
        let mut latest = None;
        for (start, has_lease) in &self.observed.starts {
            let seen = &self.observed.messages[start.number as usize];
            if *has_lease {
                self.require(latest <= seen.id(), seen, "its turn began after a later one's");
                latest = seen.id();
            }
            let before: Vec<_> = self.sent.iter().copied().filter(|it| it.id() < seen.id()).collect();
            let completed = numbers(before.iter().filter(|it| it.answer().is_some()));
            self.require(
                start.state == completed,
                seen,
                &format!("its state was {:?}, not {completed:?}", start.state),
            );
            let missed = before.rsplit(|it| it.answer().is_some()).next().unwrap_or_default();
            let told = format!("unanswered was {:?}, not {:?}", start.unanswered, numbers(missed));
            self.require(start.unanswered == numbers(missed), seen, &told);

            let paid: Vec<_> = missed.iter().flat_map(|it| it.payments(self.bank)).collect();
            let listed: Vec<_> = start.left_behind.iter().filter(|it| !it.name.starts_with("onceward.")).collect();
            let is = |it: &LeftBehind, paid: &Paid| {
                it.name == paid.call.0 && it.args == paid.call.1 && it.result == paid.receipt
            };
            let has_all = paid.iter().all(|paid| paid.overdue || listed.iter().filter(|it| is(it, paid)).count() == 1);
            let has_no_other = listed.iter().all(|it| paid.iter().any(|paid| is(it, paid)));
            self.require(has_all && has_no_other, seen, &format!("left_behind was {listed:?}"));
        }
    }

    /// Once an interruption has been acknowledged, an earlier turn can neither reply nor make a new call.
    fn interruptions(&mut self) {
        for seen in self.sent.clone() {
            let interrupting = self.sent.iter().filter(|it| it.busy == WhenBusy::Interrupt && it.id() > seen.id());
            let Some(told) = interrupting.filter_map(|it| it.receipt).map(|(_, tick)| tick).min() else { continue };
            let is_interrupted = matches!(seen.ending, Some((Ending::Interrupted, _)));
            self.require(is_interrupted || seen.returning.is_some_and(|it| it < told), seen, "it was not interrupted");
            for paid in seen.payments(self.bank) {
                self.require(seen.calling[paid.call] < told, seen, "it paid after it had been interrupted");
            }
        }
    }

    fn payments(&mut self) {
        for stretch in self.stretches() {
            let all: Vec<_> = stretch.iter().flat_map(|it| it.payments(self.bank)).collect();
            for second in all.iter().filter(|it| !it.overdue) {
                let (name, order) = second.call;
                let earlier = || all.iter().filter(|it| !it.overdue && it.by.id() < second.by.id());
                self.require(
                    earlier().all(|it| it.call != second.call),
                    second.by,
                    "it repeated an effect left behind",
                );
                // An approval counts for the turn that was the last to have begun.
                let next = self.sent.iter().filter(|it| it.id() > second.by.id()).filter_map(|it| it.started).min();
                let during = second.by.calling[second.call]..next.unwrap_or(Tick::MAX);
                let approves = |it: &(String, Json, Tick)| it.0 == *name && it.1 == *order && during.contains(&it.2);
                let is_allowed = earlier().all(|it| it.call.0 != *name) || self.observed.approvals.iter().any(approves);
                self.require(is_allowed, second.by, "with no approval, it made an effect like one left behind");
            }
            let Some((last, answer)) = stretch.last().and_then(|last| Some((last, last.answer()?))) else { continue };
            for (call, receipt) in last.message.calls.iter().zip(&answer.receipts) {
                let mut made = all.iter().filter(|it| it.call == call);
                let is_true = match receipt {
                    Some(receipt) => made.any(|it| it.receipt == *receipt),
                    None => made.all(|it| it.overdue),
                };
                self.require(is_true, last, &format!("its result for {call:?} is not what the bank did"));
            }
        }
    }

    fn end(&mut self, End { state, streams, count, listed }: &End) {
        let completed = numbers(self.sent.iter().filter(|it| it.answer().is_some()));
        self.complaints.extend((*state != completed).then(|| format!("the state is {state:?}, not {completed:?}")));
        for (number, words) in streams {
            let seen = &self.observed.messages[*number as usize];
            let is_whole = if seen.answer().is_some() { *words == WORDS } else { WORDS.starts_with(words) };
            self.require(is_whole, seen, &format!("its stream is {words:?}"));
            let times = listed.iter().filter(|it| *it == number).count();
            self.require(times == 1 || (times == 0 && !seen.is_listed), seen, &format!("memory lists {listed:?}"));
        }
        // A stretch counts once at most, however many of its turns do. One that was cut short may have, unseen.
        let (mut least, mut most) = (0, 0);
        for stretch in self.stretches() {
            let counts: BTreeSet<_> = stretch.iter().flat_map(|it| &it.counts).copied().collect();
            let may_count = stretch.iter().any(|it| it.message.counts && it.started.is_some());
            let is_next = counts.len() <= 1 && counts.iter().all(|count| (least + 1..=most + 1).contains(count));
            self.require(is_next, stretch[0], &format!("its stretch counted {counts:?}, after {least} to {most}"));
            (least, most) = counts.first().map_or((least, most + u64::from(may_count)), |count| (*count, *count));
        }
        let is_right = (least..=most).contains(count);
        self.complaints.extend((!is_right).then(|| format!("memory counts {count}, not {least} to {most}")));
    }
}
