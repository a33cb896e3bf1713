//! The timeout of an attempt that runs on an event loop.
//!
//! Suppose that an effect has a timeout of five seconds and its reply arrives after one, while another run blocks the
//! event loop for ten. A plain timer would fire as soon as the loop moved again, and leave the effect in doubt though
//! nothing was wrong with it. So an SDK waits out a timeout in short slices. A slice that ends late shows that the loop
//! stood still, and that time is not counted.
//!
//! Two guarantees rest on an effect's timeout: that a retry arrives while its key is honoured, and that a lookup is
//! believed only once no request can still arrive. So the time is given back only if the attempt could begin afresh at
//! that moment, and it never has more than one whole timeout left.

use std::time::Duration;

const SLICES: u32 = 20;
const LONGEST_SLICE: Duration = Duration::from_millis(250);
const SHORTEST_SLICE: Duration = Duration::from_millis(1);
/// A timer that is later than this was held up.
const ORDINARY_DELAY: Duration = Duration::from_millis(20);
const WORTH_TELLING: Duration = Duration::from_secs(1);

/// How much of its timeout an attempt has left. Times are uptimes.
#[derive(Clone, Debug, Default)]
pub struct Countdown {
    timeout: Duration,
    /// What was left when the present slice began, and when that was.
    left: Duration,
    slice_began: Duration,
    /// How much time has not been counted.
    given_back: Duration,
    has_had_extra_slice: bool,
    has_told: bool,
}

impl Countdown {
    /// Starts to count `timeout` down.
    pub fn new(timeout: Duration, now: Duration) -> Self {
        Self { timeout, left: timeout, slice_began: now, ..Self::default() }
    }

    /// How long to wait before the next [`tick`](Self::tick). Zero means that the attempt has timed out.
    pub fn slice(&self) -> Duration {
        self.full_slice().min(self.left)
    }

    /// In whole milliseconds, which is what timers take.
    fn full_slice(&self) -> Duration {
        let slice = (self.timeout / SLICES).clamp(SHORTEST_SLICE, LONGEST_SLICE);
        Duration::from_millis(slice.as_millis() as u64)
    }

    /// Ends a slice. The first time that the attempt would otherwise have timed out, it returns how long the event loop
    /// has stood still.
    pub fn tick(&mut self, now: Duration, may_begin_afresh: impl FnOnce() -> bool) -> Option<Duration> {
        let delay = now.saturating_sub(self.slice_began + self.slice());
        (self.left, self.slice_began) = (self.left - self.slice(), now);
        if delay <= ORDINARY_DELAY || !may_begin_afresh() {
            self.left = self.left.saturating_sub(delay);
            return None;
        }
        self.given_back += delay;
        // The reply may have come during the last slice. Only once, so that a loop which is always late gets to an end.
        if self.left.is_zero() && !std::mem::replace(&mut self.has_had_extra_slice, true) {
            self.left = self.full_slice();
        }
        let is_spared = !self.left.is_zero() && self.given_back >= self.left.max(WORTH_TELLING);
        (is_spared && !std::mem::replace(&mut self.has_told, true)).then_some(self.given_back)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// When a timeout of a second ends, if each slice is as late as `delay` says for its number.
    fn end(may_begin_afresh: bool, delay: impl Fn(u32) -> Duration) -> Duration {
        let (mut countdown, mut now) = (Countdown::new(SECOND, Duration::ZERO), Duration::ZERO);
        for number in 0..100 {
            if countdown.slice().is_zero() {
                return now;
            }
            now += countdown.slice() + delay(number);
            countdown.tick(now, || may_begin_afresh);
            assert!(countdown.left <= SECOND, "a request must not be sent later than one timeout from now");
        }
        panic!("it never timed out");
    }

    fn blocked_in(slice: u32) -> impl Fn(u32) -> Duration {
        move |number| if number == slice { 10 * SECOND } else { Duration::ZERO }
    }

    #[test]
    fn the_ordinary_lateness_of_timers_does_not_lengthen_a_timeout() {
        let late = Duration::from_millis(5);
        assert!((SECOND..=SECOND + late).contains(&end(true, |_| late)));
    }

    #[test]
    fn time_for_which_the_loop_stood_still_is_not_counted_even_in_the_last_slice() {
        assert_eq!(end(true, blocked_in(3)), 11 * SECOND);
        assert_eq!(end(true, blocked_in(SLICES - 1)), 11 * SECOND + SECOND / SLICES);
    }

    #[test]
    fn an_attempt_that_could_not_begin_afresh_times_out_as_soon_as_the_loop_moves() {
        assert_eq!(end(false, blocked_in(0)), 10 * SECOND + SECOND / SLICES);
    }

    #[test]
    fn a_timeout_ends_on_a_loop_that_is_always_late() {
        assert_eq!(end(true, |_| SECOND), (SLICES + 1) * (SECOND + SECOND / SLICES));
    }
}
