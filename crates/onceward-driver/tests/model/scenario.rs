//! What a check is about: the agent's code, and how much may go wrong.

use onceward_core::Millis;
use onceward_core::run::{EffectPolicy, EffectTerms};

/// How long a request may be on its way. Time passes in ticks of 1.
pub(crate) const TIMEOUT: Millis = Millis(2);

/// One line of an agent. Each call's arguments are the outcome of the call before, so any wrong outcome spreads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Line {
    /// A step with this name and prompt. Like a model, it returns something else each time that it executes.
    Step(&'static str, &'static str),
    /// A question, with a yes or a no for an answer.
    Ask,
    /// The effect.
    Pay,
    /// The lines after this one are the turn of a loop, which takes two turns on a number.
    Loop,
    /// A wait for a signal.
    Receive,
    /// A durable sleep.
    Sleep(Millis),
    /// One of the language's own timers.
    Timer(Millis),
    /// A map, with the lines of each item.
    Map { limit: usize, items: &'static [&'static [Line]] },
    /// A `first`, with the lines of each branch.
    First(&'static [&'static [Line]]),
    /// Two tasks at once. The next call depends on which ended last.
    Both(&'static [Line], &'static [Line]),
    /// Two tasks at once. When one ends, the other is cancelled.
    Either(&'static [Line], &'static [Line]),
    /// Work of the agent's own, which is not recorded and may take any time.
    Dawdle,
    /// An error in the agent's own code.
    Raise,
}

/// How many more times each thing may happen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Allowance {
    pub(crate) crashes: u8,
    /// Leases that run out while their holders live on.
    pub(crate) freezes: u8,
    /// Receipts that are slow to arrive, so that anything can happen after their writes have been applied.
    pub(crate) delays: u8,
    /// Leases that the driver ends while the agent dawdles. With none left, no timeout comes while it does.
    pub(crate) overruns: u8,
    /// Attempts at steps that raise.
    pub(crate) failures: u8,
    pub(crate) signals: u8,
    /// Requests that raise, are declined or are told to come back.
    pub(crate) errors: u8,
    /// Ticks, beyond the time that something waits for.
    pub(crate) ticks: u8,
    /// Runs that are run again while they wait.
    pub(crate) reruns: u8,
    /// Answers that are late, invalid or a no.
    pub(crate) rivals: u8,
    /// People who look into a doubt while workers may still be at it.
    pub(crate) meddlers: u8,
    /// Pauses, cancellations, and orders to keep recorded results.
    pub(crate) orders: u8,
    pub(crate) edits: u8,
    pub(crate) forks: u8,
    /// Changes to the balance while nobody drives the run.
    pub(crate) drifts: u8,
}

/// A mistake that an implementation could make. The checker must find each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    ForgetsSteps,
    ExecutesOrphanedAttempts,
    BelievesLookupsAtOnce,
    OutlivesTheKey,
    IgnoresBusinessKeys,
    ForgetsEffectsLeftBehind,
    TakesChangedCallsAsNew,
    LetsTheLastAnswerWin,
    ForksAfterTheOldAnswer,
    SkipsValidation,
    DeliversInAnyOrder,
    SkipsTheLeaseCheck,
    MatchesByPosition,
    WaitsForTheDead,
    HidesDivergence,
    SkipsReconciling,
    RestartsTurnsThatActed,
    IgnoresAge,
    OverlooksItsOwnFreeze,
    AnswersOnlyTheFirstReport,
    WithholdsNews,
    OverfillsMaps,
    MixesUpItems,
    FavoursTheLaterWait,
    CutsSleepsShort,
    ForgetsFailures,
    ForgetsTimers,
    NeverCancels,
    IgnoresYield,
    ClaimsToBeIdle,
    NeverLengthensTheGrace,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Scenario {
    /// The versions of the agent. Any worker may have any of them.
    pub(crate) code: &'static [&'static [Line]],
    /// Runs beyond the first, which share its business key.
    pub(crate) other_runs: usize,
    /// How many workers may be alive at once.
    pub(crate) workers: usize,
    /// How long the target remembers a key.
    pub(crate) keyed: Option<Millis>,
    pub(crate) lookup: bool,
    pub(crate) once: bool,
    pub(crate) approval: bool,
    pub(crate) reconciles: bool,
    pub(crate) max_age: Option<Millis>,
    /// Whether a worker can still get a request through, however long ago its function was called.
    pub(crate) overdue: bool,
    pub(crate) allowance: Allowance,
    /// Kinds of entry that some execution must write, or the scenario is not checking what it is meant to.
    pub(crate) reaches: &'static [&'static str],
    pub(crate) flaw: Option<Flaw>,
}

impl Scenario {
    pub(crate) fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }

    pub(crate) fn policy(&self) -> EffectPolicy {
        let timeout_ms = if self.has(Flaw::BelievesLookupsAtOnce) { Millis(0) } else { TIMEOUT };
        let keyed_ms = if self.has(Flaw::OutlivesTheKey) { Some(Millis(u64::MAX)) } else { self.keyed };
        let terms = EffectTerms { timeout_ms, keyed_ms, undoable: false };
        EffectPolicy { terms, lookup: self.lookup, retries: 1, backoff: Millis(0) }
    }
}

/// Takes one from an allowance, if there is one left.
pub(crate) fn spend(left: &mut u8) -> Option<()> {
    *left = left.checked_sub(1)?;
    Some(())
}
