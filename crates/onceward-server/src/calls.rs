//! A run's entries, gathered into its calls. The console's timeline and the exported spans are both made of these.

use std::collections::{BTreeMap, HashMap};

use onceward::{Cost, Entry, Event, Failure, Json, Outcome, Seq};
use onceward_core::Timestamp;
use onceward_core::exchange::Exchange;
use onceward_core::run::{self, CallKind};

pub(crate) struct Call {
    pub(crate) opened: run::Call,
    pub(crate) began: Timestamp,
    /// The time and the kind of its latest entry.
    pub(crate) latest: (Timestamp, &'static str),
    pub(crate) has_ended: bool,
    pub(crate) attempts: u32,
    pub(crate) outcome: Option<Outcome>,
    pub(crate) cost: Cost,
    /// What its attempts asked of models.
    pub(crate) exchanges: Vec<Exchange>,
}

#[derive(Default)]
pub(crate) struct Calls {
    /// By the entries that opened them.
    pub(crate) all: BTreeMap<Seq, Call>,
    /// A charge names its call, and comes just before that one's outcome.
    charges: HashMap<String, Cost>,
    /// So does an exchange with a model.
    exchanges: HashMap<String, Vec<Exchange>>,
}

impl Calls {
    /// Takes in the next entry, and returns whether it is a call's.
    pub(crate) fn see(&mut self, Entry { seq, time, settles, event, .. }: &Entry) -> bool {
        use Event::*;
        if let CostCharged { name, cost, .. } = event {
            let charged = self.charges.entry(name.clone()).or_default();
            *charged = *charged + *cost;
        }
        if let ModelAnswered { name, exchange } = event {
            self.exchanges.entry(name.clone()).or_default().push(exchange.clone());
        }
        let took = match event {
            StepCompleted { took_ms, .. } | StepFailed { took_ms, .. } | StepRetrying { took_ms, .. } => took_ms.0,
            _ => 0,
        };
        let began = Timestamp(time.0.saturating_sub(took));
        if let FirstDecided { index, .. } = event {
            let has_lost = |frame: run::Frame| Some(frame.of) == *settles && frame.index != *index;
            for call in
                self.all.values_mut().filter(|it| !it.has_ended && it.opened.key.site.frame.is_some_and(has_lost))
            {
                (call.latest, call.has_ended) = ((*time, "call.withdrawn"), true);
            }
        }
        if let Some(opened) = event.call().filter(|_| settles.is_none()) {
            let opened = opened.clone();
            let (latest, has_ended, attempts, outcome, cost, exchanges) = Default::default();
            self.all.insert(*seq, Call { opened, began, latest, has_ended, attempts, outcome, cost, exchanges });
        }
        let Some(call) = self.all.get_mut(&settles.unwrap_or(*seq)) else { return false };
        let is_attempt = matches!(
            event,
            StepCompleted { .. } | StepFailed { .. } | StepRetrying { .. } | EffectBegun { .. } | EffectRetried {}
        );
        // An approval is part of its effect, but none of its time. Nor is the wait until a failed step is retried.
        if matches!(event, EffectBegun { .. }) || (is_attempt && call.has_ended) {
            call.began = began;
        }
        let outcome = match event {
            QuestionAnswered { answer, .. } if call.kind() == CallKind::Effect => {
                (answer.text() == "false").then(|| Outcome::Error(Failure::new(Failure::DENIED, "it was not approved")))
            }
            StepCompleted { result, .. }
            | StepEdited { result }
            | LoopCompleted { result, .. }
            | QuestionAnswered { answer: result, .. }
            | SignalReceived { value: result, .. } => Some(Outcome::Result(result.clone())),
            StepFailed { error, .. } | EffectFailed { error } => Some(Outcome::Error(error.clone())),
            EffectCompleted { outcome, .. } | EffectSkipped { outcome, .. } => Some(outcome.clone()),
            ChildEnded { outcome, .. } => outcome.clone(),
            _ => None,
        };
        let ends = matches!(event, MapCompleted {} | WaitExpired {} | CallCancelled { .. } | EffectStale { .. });
        call.cost = call.cost + self.charges.remove(&call.opened.key.site.name).unwrap_or_default();
        call.exchanges.extend(self.exchanges.remove(&call.opened.key.site.name).unwrap_or_default());
        let by_hand = matches!(event, StepEdited { .. } | EffectCompleted { witness: run::Witness::Person, .. });
        let time = if by_hand { call.latest.0.max(call.began) } else { *time };
        (call.latest, call.has_ended) = ((time, event.kind()), ends || outcome.is_some());
        (call.attempts, call.outcome) = (call.attempts + u32::from(is_attempt), outcome);
        true
    }
}

impl Call {
    pub(crate) fn kind(&self) -> CallKind {
        self.opened.key.kind
    }

    pub(crate) fn name(&self) -> &str {
        &self.opened.key.site.name
    }

    pub(crate) fn args(&self) -> Json {
        self.opened.args.shown().unwrap_or_default()
    }
}
