//! Telling one state of a driver from another, for the model check.
//!
//! The checker explores only one of the states that share a fingerprint. So a field that is wrongly left out hides
//! behaviour, and one that only grows makes the search endless. Structs are taken apart here field by field, so that a
//! new field does not compile until somebody has decided which it is.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::discriminant;
use std::time::Duration;

use onceward_core::run::Report;

use crate::Driver;
use crate::call::effect::{Announced, EffectState};
use crate::call::matching::{MatchStage, Matcher, Matching};
use crate::call::plain_timer::PlainTimer;
use crate::call::table::{Activity, KindState, OpenCall};
use crate::call::turns::LoopStage;
use crate::run::exit::{Exit, Exits, Goal};
use crate::run::outbox::{Outbox, Sent, SentReport, Writing};
use crate::run::stall::Stall;

impl Driver {
    /// A hash of all that decides what the driver does next. It tells apart drivers that were given the same lease and
    /// settings, if their SDK keeps to these rules:
    ///
    /// - It moves the uptime by whole seconds. Times are hashed as the seconds from now, so a driver that polls comes
    ///   back to the same state.
    /// - It answers [`Reply::Stalled`](crate::Reply::Stalled) before it takes a fingerprint.
    /// - Calls with the same identity declare the same things.
    ///
    /// How long a call has been open is left out. That only sets how long a replay lingers on it, should it be cancelled.
    ///
    /// # Panics
    ///
    /// If an action has not been polled, or the driver has a budget, a stream or a replay check. Those are not covered.
    pub fn fingerprint(&self) -> u64 {
        let Self {
            lifecycle,
            tasks,
            actions,
            seen,
            is_paused,
            has_workspace,
            snapshotted,
            calls,
            replay,
            matcher: Matcher { candidates, has_guessed },
            order,
            frames,
            inherited,
            conversation,
            timers,
            budgets,
            outbox,
            stream,
            stall,
            exits,
            neighbours,
            check,
            // These follow from the lease and the settings.
            run: _,
            epoch: _,
            agent: _,
            settings: _,
            leased_at: _,
            // Every input brings its own.
            now: _,
        } = self;
        let has_budget = budgets.is_metered || !budgets.inners.is_empty();
        assert!(actions.is_empty() && !has_budget && !stream.has_chunks() && check.is_none(), "it has no fingerprint");

        let mut print = Print { driver: self, hasher: DefaultHasher::new() };
        print.add((seen, is_paused, has_workspace, snapshotted, replay, order, frames, inherited, timers, neighbours));
        print.add((
            conversation,
            Vec::from_iter(candidates.keys()),
            has_guessed,
            BTreeMap::from_iter(&budgets.repeats),
        ));
        print.add((discriminant(lifecycle), self.halted_for().map(described), &tasks.ready, &tasks.awaiting_io));
        print.add(Vec::from_iter(tasks.alarms.iter().map(|(at, task)| (print.seconds_until(*at), task))));
        for (id, call) in calls.iter() {
            print.add(Some(id));
            print.call(call);
        }
        print.add(None::<()>);
        print.outbox(outbox);
        print.stall(stall);
        print.exits(exits);
        print.hasher.finish()
    }
}

/// For what is rare, and has no hash of its own.
fn described(thing: &impl Debug) -> String {
    format!("{thing:?}")
}

struct Print<'a> {
    driver: &'a Driver,
    hasher: DefaultHasher,
}

impl Print<'_> {
    fn add(&mut self, part: impl Hash) {
        part.hash(&mut self.hasher);
    }

    fn seconds_until(&self, at: Duration) -> u128 {
        at.saturating_sub(self.driver.now.uptime).as_nanos().div_ceil(1_000_000_000)
    }

    fn since(&self, at: Duration) -> Duration {
        self.driver.now.uptime.saturating_sub(at)
    }

    fn call(&mut self, call: &OpenCall) {
        let OpenCall {
            call,
            matching: Matching { stage, loosely },
            record,
            changes,
            request,
            unreported,
            activity,
            stuck,
            is_cancelled,
            must_rejoin,
            must_yield,
            is_unheard,
            is_posted,
            sleep,
            called,
            metering,
            state,
            marker,
            policy: _,
            options: _,
            place: _,
            opened: _,
        } = call;
        self.add((call, loosely, record, request, unreported, activity, stuck, marker));
        self.add((is_cancelled, must_rejoin, must_yield, is_unheard, is_posted, called));
        self.add(sleep.map(|(due, at)| (due, self.seconds_until(at))));
        match *stage {
            MatchStage::Guessing(seq, at) => self.add((discriminant(stage), seq, self.seconds_until(at))),
            stage => self.add(stage),
        }
        // How often it has been put off is left out, as no pause that follows from that is as long as a second.
        self.add(metering.ask_again.as_ref().map(|(at, wait)| (self.seconds_until(*at), wait)));
        self.add((metering.is_prepared, &metering.notice, metering.is_admitted, metering.attempt.is_some()));
        self.add(discriminant(state));
        match state {
            KindState::None => {}
            KindState::Effect(effect) => self.effect(effect, *changes),
            KindState::Batch(batch) => self.add(batch),
            KindState::Loop(turns) => {
                self.add((discriminant(&turns.stage), &turns.put_off));
                match &turns.stage {
                    LoopStage::Starting | LoopStage::Turning => {}
                    LoopStage::Closing(turn, fact) => self.add((turn, fact)),
                    LoopStage::Closed(turn) => self.add(turn),
                    LoopStage::Observed(turn, checkpoint) => self.add((turn, checkpoint)),
                    LoopStage::Unobserved(wait, at) => self.add((wait, self.seconds_until(*at))),
                }
            }
            KindState::PlainTimer(timer) => {
                self.add(PlainTimer { due: timer.due.saturating_sub(self.driver.now.uptime), ..*timer });
            }
        }
    }

    /// The count of a record's `changes` only grows. What matters is whether there has been one since.
    fn effect(&mut self, effect: &EffectState, changes: u64) {
        let EffectState {
            key,
            tries,
            has_asked,
            announced,
            planned,
            stopped_at,
            last_error,
            has_checked_files,
            updating,
        } = effect;
        self.add((key, tries, has_asked, last_error, has_checked_files, updating));
        self.add((planned.filter(|(_, seen)| *seen == changes).map(|it| it.0), stopped_at.map(|it| it == changes)));
        // Past a third of the lease, all delays are alike.
        let long = self.driver.settings.lease / 3 + Duration::from_secs(1);
        self.add(announced.map(|announced| match announced {
            Announced::At(at) => Some(self.since(at).min(long)),
            Announced::Confirmed => None,
        }));
    }

    fn outbox(&mut self, Outbox { queue, is_due, wants_news, awaiting_news, writing }: &Outbox) {
        self.add((queue.len(), is_due, wants_news, awaiting_news, discriminant(writing)));
        for (from, Report { call, fact, details }, purpose) in queue {
            self.add((from, call, fact, details.as_ref().map(described), purpose));
        }
        match writing {
            Writing::Nothing => {}
            Writing::Reports(sent) => {
                let Sent { reports, awaiting_news, ends_an_attempt, stream: _ } = &**sent;
                self.add((reports.len(), awaiting_news, ends_an_attempt));
                reports.iter().for_each(|SentReport { from, purpose, call }| self.add((from, purpose, call)));
            }
            Writing::End(exit, write) => self.add((exit, write.as_ref().map(described))),
        }
    }

    fn stall(&mut self, stall: &Stall) {
        let Stall { moved_at, not_before, idleness, watcher, is_watched, is_sequential, tries: _, progress: _ } = stall;
        self.add((idleness, watcher, is_watched, is_sequential));
        // There is no review while a call is busy, and both times are set afresh when it stops being so.
        let is_busy = |it: &OpenCall| it.activity == Activity::Busy && !it.is_live_heartbeat(self.driver.leased_at);
        if !self.driver.calls.iter().any(|(_, call)| is_busy(call)) {
            let long = self.driver.longest_review();
            let next =
                (*not_before != Duration::MAX).then(|| self.seconds_until(*not_before).min(long.as_secs().into()));
            self.add((self.since(*moved_at).min(long), next));
        }
    }

    fn exits(&mut self, Exits { wanted, awaiting_halt, awaiting_release, worker, blame, next: _ }: &Exits) {
        self.add((wanted.len(), awaiting_halt, awaiting_release, worker, blame));
        for (number, Exit { ticket, goal, stage }) in wanted {
            self.add((number, ticket, described(stage)));
            match goal {
                // The count of progress only grows. What matters is whether there has been any since.
                Goal::Park { waits, mismatch, progress } => {
                    self.add((waits, described(mismatch), *progress == self.driver.stall.progress));
                }
                goal => self.add(described(goal)),
            }
        }
    }
}
