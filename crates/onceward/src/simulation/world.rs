//! What the processes of one simulation share: the dice, the clock, the disk, the bank and the witness.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use fastrand::Rng;
use onceward_core::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::bank::Bank;
use super::disk::Disk;
use super::witness::Witness;
use crate::Clock;

#[derive(Clone, Copy)]
pub(super) enum Fault {
    Crash,
    Freeze,
    /// A trip to the disk is slow.
    Stall,
    /// A trip to the disk fails, on the way there or back.
    Error,
    /// A step, a request or a lookup goes wrong.
    Outside,
    ClockJump,
}

/// How a scripted test holds up a commit, or its acknowledgement.
#[derive(Clone, Copy)]
pub(super) enum Stall {
    Slow(Duration),
    Frozen(Duration),
    /// After this long, the caller gets an error.
    Lost(Duration),
    /// The commit is not made at all.
    Refused,
}

pub(super) struct World {
    pub(super) clock: Clock,
    pub(super) key_file: PathBuf,
    pub(super) disk: Mutex<Disk>,
    pub(super) bank: Mutex<Bank>,
    pub(super) witness: Mutex<Witness>,
    /// Whether a dead holder is noticed at once, as on SQLite, or only when its lease runs out.
    pub(super) sees_deaths: bool,
    /// Holds up the next commit that has an entry of this kind.
    pub(super) stall_after: Mutex<Option<(&'static str, Stall)>>,
    pub(super) calm: AtomicBool,
    dice: Mutex<Rng>,
    /// The chance of each fault. Each seed has its own, and often none, so that rare faults are not drowned out.
    chances: [f64; 6],
    jumped_ms: Arc<AtomicI64>,
    /// How many processes have started, and those that have died.
    processes: Mutex<(usize, BTreeSet<usize>)>,
}

impl World {
    pub(super) fn new(seed: u64, key_file: &Path) -> Arc<Self> {
        let (mut dice, began, jumped_ms) = (Rng::with_seed(seed), Instant::now(), Arc::new(AtomicI64::new(0)));
        let jumped = Arc::clone(&jumped_ms);
        let now = move || (began.elapsed().as_millis() as u64 + 1_800_000_000_000, jumped.load(Ordering::SeqCst));
        Arc::new(Self {
            clock: Clock::simulated(move || Timestamp(now().0.saturating_add_signed(now().1))),
            key_file: key_file.to_owned(),
            disk: Mutex::default(),
            bank: Mutex::default(),
            witness: Mutex::default(),
            sees_deaths: dice.bool(),
            stall_after: Mutex::default(),
            calm: AtomicBool::new(true),
            chances: [0.03, 0.01, 0.01, 0.02, 0.5, 0.3]
                .map(|most| if dice.u8(..4) == 0 { 0.0 } else { most * dice.f64() }),
            dice: Mutex::new(dice),
            jumped_ms,
            processes: Mutex::default(),
        })
    }

    pub(super) fn is_calm(&self) -> bool {
        self.calm.load(Ordering::SeqCst)
    }

    pub(super) fn strikes(&self, fault: Fault) -> bool {
        !self.is_calm() && self.dice.lock().f64() < self.chances[fault as usize]
    }

    pub(super) fn below(&self, bound: u64) -> u64 {
        self.dice.lock().u64(..bound)
    }

    pub(super) fn one_in(&self, cases: u64) -> bool {
        self.below(cases) == 0
    }

    pub(super) fn span(&self, most_ms: u64) -> Duration {
        Duration::from_millis(self.below(most_ms + 1))
    }

    /// Sets the clock forward or back by up to half a minute.
    pub(super) fn jump(&self) {
        let (by, mut bank) = (self.below(60_000) as i64 - 30_000, self.bank.lock());
        bank.allow_for_jump(by, self.clock.now());
        self.jumped_ms.fetch_add(by, Ordering::SeqCst);
    }

    pub(super) fn new_process(&self) -> usize {
        let mut processes = self.processes.lock();
        processes.0 += 1;
        processes.0
    }

    pub(super) fn bury(&self, process: usize) {
        self.processes.lock().1.insert(process);
    }

    pub(super) fn is_dead(&self, process: usize) -> bool {
        self.processes.lock().1.contains(&process)
    }
}
