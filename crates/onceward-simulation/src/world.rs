//! What the processes of one simulation share: the dice, the clock, the disk, the bank and the witness.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use fastrand::Rng;
use onceward::Clock;
use onceward_core::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::bank::Bank;
use crate::disk::Disk;
use crate::witness::Witness;

#[derive(Clone, Copy)]
pub(crate) enum Fault {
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
pub(crate) enum Stall {
    Slow(Duration),
    Frozen(Duration),
    /// After this long, the caller gets an error.
    Lost(Duration),
    /// The commit is not made at all.
    Refused,
}

pub(crate) struct World {
    pub(crate) clock: Clock,
    pub(crate) key_file: PathBuf,
    pub(crate) disk: Mutex<Disk>,
    pub(crate) bank: Mutex<Bank>,
    pub(crate) witness: Mutex<Witness>,
    /// Whether a dead holder is noticed at once, as on SQLite, or only when its lease runs out.
    pub(crate) sees_deaths: bool,
    /// Holds up the next commit that has an entry of this kind.
    pub(crate) stall_after: Mutex<Option<(&'static str, Stall)>>,
    pub(crate) calm: AtomicBool,
    dice: Mutex<Rng>,
    /// The chance of each fault. Each seed has its own, and often none, so that rare faults are not drowned out.
    chances: [f64; 6],
    jumped_ms: Arc<AtomicI64>,
    has_jumped: AtomicBool,
    /// How many processes have started, and those that have died.
    processes: Mutex<(usize, BTreeSet<usize>)>,
}

impl World {
    pub(crate) fn new(seed: u64, key_file: &Path) -> Arc<Self> {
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
            has_jumped: AtomicBool::new(false),
            processes: Mutex::default(),
        })
    }

    pub(crate) fn is_calm(&self) -> bool {
        self.calm.load(Ordering::SeqCst)
    }

    pub(crate) fn strikes(&self, fault: Fault) -> bool {
        !self.is_calm() && self.dice.lock().f64() < self.chances[fault as usize]
    }

    pub(crate) fn below(&self, bound: u64) -> u64 {
        self.dice.lock().u64(..bound)
    }

    pub(crate) fn one_in(&self, cases: u64) -> bool {
        self.below(cases) == 0
    }

    pub(crate) fn span(&self, most_ms: u64) -> Duration {
        Duration::from_millis(self.below(most_ms + 1))
    }

    /// Sets the clock forward or back by up to half a minute.
    pub(crate) fn jump(&self) {
        let (by, mut bank) = (self.below(60_000) as i64 - 30_000, self.bank.lock());
        bank.allow_for_jump(by, self.clock.now());
        self.jumped_ms.fetch_add(by, Ordering::SeqCst);
        self.has_jumped.store(true, Ordering::SeqCst);
    }

    pub(crate) fn has_jumped(&self) -> bool {
        self.has_jumped.load(Ordering::SeqCst)
    }

    pub(crate) fn new_process(&self) -> usize {
        let mut processes = self.processes.lock();
        processes.0 += 1;
        processes.0
    }

    pub(crate) fn bury(&self, process: usize) {
        self.processes.lock().1.insert(process);
    }

    pub(crate) fn is_dead(&self, process: usize) -> bool {
        self.processes.lock().1.contains(&process)
    }
}
