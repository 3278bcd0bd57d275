//! A deadline that counts only the time in which this process runs (I12).

use std::time::Duration;

use crate::Time;

/// A look that is later than this, or than half a step, shows that the process was not running.
const MAX_LATENESS: Duration = Duration::from_secs(1);
/// An absence counts for a step and a half at most, so well under half of a timeout.
const TIMEOUT_STEPS: u32 = 4;

/// A span of time that passes in steps, each of which the owner must be there to see end.
///
/// A step whose end is seen late counts for a quarter, however long it took. So a process that was stopped, or polls
/// rarely, does not hold its own absence against a peer, and one that always polls late still gets to the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Countdown {
    /// Including the step that is under way.
    left: Duration,
    step: Duration,
    due: Time,
}

impl Countdown {
    /// A countdown of one step, for a short grace. It notices only an absence that goes on well past its end.
    pub fn new(now: Time, span: Duration) -> Countdown {
        Countdown::in_steps(now, span, 1)
    }

    /// A countdown for one of the timeouts, which no single absence can use up, wherever that ends.
    pub fn timeout(now: Time, span: Duration) -> Countdown {
        Countdown::in_steps(now, span, TIMEOUT_STEPS)
    }

    fn in_steps(now: Time, span: Duration, steps: u32) -> Countdown {
        let step = span / steps;
        Countdown { left: step * steps, step, due: now + step }
    }

    /// When [`advance`](Countdown::advance) is next due.
    #[inline]
    pub fn due(&self) -> Time {
        self.due
    }

    /// How long it has to run from `now`, if every step is seen on time.
    pub fn left(&self, now: Time) -> Duration {
        self.left.saturating_sub(self.step).saturating_add(self.due - now)
    }

    /// Ends the step if that is due, and says whether the span has run out.
    pub fn advance(&mut self, now: Time) -> bool {
        if now >= self.due {
            let late = now - self.due;
            let was_running = late <= MAX_LATENESS.min(self.step / 2);
            let counted = if was_running { self.step + late } else { self.step / 4 + Duration::from_nanos(1) };
            self.left = self.left.saturating_sub(counted);
            self.due = now + self.step.min(self.left);
        }
        self.left.is_zero()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(ms: u64) -> Time {
        Time::ZERO + Duration::from_millis(ms)
    }

    #[test]
    fn it_runs_out_on_time_for_a_process_that_is_there() {
        let mut countdown = Countdown::in_steps(at(0), Duration::from_secs(4), 4);
        for (now, due) in [(999, 1000), (1000, 2000), (2100, 3100), (3100, 4000)] {
            assert!(!countdown.advance(at(now)));
            assert_eq!((countdown.due(), countdown.left(at(now))), (at(due), at(4000) - at(now)));
        }
        assert!(countdown.advance(at(4000)) && countdown.advance(at(4000)));
    }

    #[test]
    fn an_absence_of_any_length_counts_for_a_quarter_of_a_step() {
        let mut countdown = Countdown::in_steps(at(0), Duration::from_secs(4), 4);
        assert!(!countdown.advance(at(1501)));
        assert_eq!(countdown.left(at(1501)).as_millis(), 3749);
        let mut long = Countdown::new(at(0), Duration::from_secs(600));
        assert!(!long.advance(at(601_001)));
        assert!(Countdown::new(at(0), Duration::from_secs(600)).advance(at(601_000)));
    }

    #[test]
    fn no_single_absence_uses_up_half_of_a_timeout() {
        for back in (0..10_000).step_by(50).map(at) {
            let mut countdown = Countdown::timeout(at(0), Duration::from_secs(4));
            assert!(!countdown.advance(back) && countdown.left(back) > Duration::from_secs(2), "back at {back:?}");
        }
    }

    #[test]
    fn a_process_that_is_always_late_gets_to_the_end() {
        let mut countdown = Countdown::in_steps(at(0), Duration::from_secs(4), 4);
        assert_eq!((1..100).find(|turn| countdown.advance(at(turn * 60_000))), Some(16));
    }
}
