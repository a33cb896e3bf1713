//! Driving a run that may be what kills its process, without putting other runs' effects in doubt.
//!
//! Before a worker takes such a *suspect*, the other runs in the process are told to begin no effects, and those that
//! are in flight are waited for. The hold ends when the suspect gets further, when its lease ends, or after a minute.
//! The effects that were held then begin at once, before the next suspect can have its turn.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use onceward_driver::Input;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::link::Link;
use super::places::HUNG;

/// The longest that effects are held while those in flight end, and then again while a suspect is driven.
const LONGEST_HOLD: Duration = Duration::from_secs(60);
const LOOK_EVERY: Duration = Duration::from_millis(10);

/// The runs that are being driven in one process, by its workers and by its callers.
#[derive(Default)]
pub(crate) struct Neighbourhood {
    /// It is locked before any link is.
    members: Mutex<Members>,
    suspect: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
struct Members {
    /// By their addresses.
    links: BTreeMap<usize, Weak<Link>>,
    holds_effects: bool,
}

/// One suspect's turn. Dropping it lets the other runs' effects go.
pub(super) struct Quarantine {
    neighbourhood: Arc<Neighbourhood>,
    _turn: OwnedMutexGuard<()>,
}

impl Neighbourhood {
    /// A child that has been forked gets a new one, as none of its parent's runs go on in it.
    pub(crate) fn of_this_process() -> Arc<Self> {
        static LATEST: Mutex<(u32, Weak<Neighbourhood>)> = Mutex::new((0, Weak::new()));
        let (process, mut latest) = (std::process::id(), LATEST.lock());
        let own = latest.1.upgrade().filter(|_| latest.0 == process).unwrap_or_default();
        *latest = (process, Arc::downgrade(&own));
        own
    }

    pub(super) fn join(&self, link: &Arc<Link>) {
        let mut members = self.members.lock();
        members.links.insert(Arc::as_ptr(link).addr(), Arc::downgrade(link));
        if members.holds_effects {
            link.tell(Input::HoldEffects(true));
        }
    }

    pub(super) fn leave(&self, link: &Arc<Link>) {
        self.members.lock().links.remove(&Arc::as_ptr(link).addr());
    }

    fn hold_effects(&self, is_held: bool) {
        let mut members = self.members.lock();
        members.holds_effects = is_held;
        members.links.values().filter_map(Weak::upgrade).for_each(|link| link.tell(Input::HoldEffects(is_held)));
    }

    /// Waits until no effect that has been in flight for `age` or more still is.
    async fn effects_ended(&self, age: Duration) {
        let oldest = |link: Arc<Link>| link.with(|machine, now| machine.oldest_effect_at_risk(LONGEST_HOLD, now));
        while self.members.lock().links.values().filter_map(Weak::upgrade).any(|link| oldest(link) >= Some(age)) {
            sleep(LOOK_EVERY).await;
        }
    }

    /// Makes room for a suspect, unless it is another one's turn.
    pub(super) async fn quarantine(self: &Arc<Self>) -> Option<Quarantine> {
        let turn = Arc::clone(&self.suspect).try_lock_owned().ok()?;
        let (quarantine, at_latest) =
            (Quarantine { neighbourhood: Arc::clone(self), _turn: turn }, Instant::now() + HUNG);
        loop {
            self.hold_effects(true);
            if timeout(LONGEST_HOLD, self.effects_ended(Duration::ZERO)).await.is_ok() || Instant::now() >= at_latest {
                return Some(quarantine);
            }
            // An effect with a long timeout is still in flight. The suspect waits for it, and the other runs need not.
            self.hold_effects(false);
            timeout_at(at_latest, self.effects_ended(LONGEST_HOLD)).await.ok();
        }
    }
}

impl Quarantine {
    /// Lasts until the suspect has got further, or has lived for so long that it is unlikely to be the culprit. One that
    /// `is_on_last_chance` keeps other suspects out for longer, or it could be held for a death that they cause.
    pub(super) async fn keep(self, suspect: &Arc<Link>, is_on_last_chance: bool) {
        let advanced = async || {
            while !suspect.with(|machine, _| machine.has_advanced()) {
                sleep(LOOK_EVERY).await;
            }
        };
        suspect.tell(Input::HoldEffects(false));
        if timeout(LONGEST_HOLD, advanced()).await.is_err() && is_on_last_chance {
            self.neighbourhood.hold_effects(false);
            timeout(HUNG, advanced()).await.ok();
        }
    }
}

impl Drop for Quarantine {
    fn drop(&mut self) {
        self.neighbourhood.hold_effects(false);
    }
}
