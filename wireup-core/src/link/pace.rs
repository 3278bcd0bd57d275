//! How fast a link delivers the pieces of large messages, so that none waits for a slow rail with its last piece.

use std::time::Duration;

use crate::Time;

/// One piece may take this much longer than four times what was expected, and no more is held against its link unless
/// the next is late too: the processes may not have been running.
const HICCUP: Duration = Duration::from_millis(1);
/// A link that would hold a message up by less is used all the same.
const NEGLIGIBLE: Duration = Duration::from_micros(500);
/// A link that is passed over gets a piece again after so many times what that takes, in case it has recovered.
const PIECES_PER_RETRY: u32 = 100;

/// Sums over the last few pieces, in which each counts for three quarters of the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pace {
    bytes: u64,
    nanos: u64,
    arrived_at: Time,
    was_late: bool,
}

impl Pace {
    pub fn is_known(&self) -> bool {
        self.bytes > 0
    }

    /// How long it takes to deliver `bytes`. With nothing to go by, that is no time.
    pub fn time_for(&self, bytes: usize) -> Duration {
        Duration::from_nanos((bytes as u64).saturating_mul(self.nanos).checked_div(self.bytes).unwrap_or(0))
    }

    pub fn handle_arrived(&mut self, len: usize, asked_at: Time, now: Time) {
        let (took, limit) = (now - asked_at.max(self.arrived_at), self.time_for(len).saturating_mul(4) + HICCUP);
        let (was_late, took) = (took > limit, if self.was_late { took } else { took.min(limit) });
        let (bytes, nanos) = (self.bytes / 4 * 3 + len as u64, self.nanos / 4 * 3 + took.as_nanos() as u64);
        *self = Pace { bytes, nanos, arrived_at: now, was_late };
    }

    /// Whether `bytes` would still be on their way here when a much faster link had delivered `all`.
    pub fn would_lag(&self, bytes: usize, fastest: &Pace, all: usize) -> bool {
        let time = self.time_for(bytes);
        time > fastest.time_for(bytes).saturating_mul(2) && time > fastest.time_for(all) + NEGLIGIBLE
    }

    /// Whether it is time to measure again, with a piece of `len` bytes.
    pub fn is_stale(&self, len: usize, now: Time) -> bool {
        now - self.arrived_at > self.time_for(len).saturating_mul(PIECES_PER_RETRY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECE: usize = 64 << 10;

    fn after(micros: &[u64]) -> Pace {
        let mut pace = Pace::default();
        for &micros in micros {
            pace.handle_arrived(PIECE, Time::ZERO, pace.arrived_at + Duration::from_micros(micros));
        }
        pace
    }

    #[test]
    fn a_slow_link_is_passed_over_only_near_the_end_and_only_for_a_while() {
        let (slow, fast) = (after(&[10_000; 12]), after(&[500; 12]));
        assert!(slow.would_lag(PIECE, &fast, 16 * PIECE) && !slow.would_lag(PIECE, &fast, 32 * PIECE));
        let later = |millis| slow.arrived_at + Duration::from_millis(millis);
        assert!(!slow.is_stale(PIECE, later(500)) && slow.is_stale(PIECE, later(1100)));
    }

    #[test]
    fn neither_a_like_speed_nor_one_stall_counts_against_a_link() {
        assert!(!after(&[9000; 12]).would_lag(PIECE, &after(&[5000; 12]), PIECE));
        assert!(!after(&[20, 20, 20, 20, 20, 50_000]).would_lag(PIECE, &after(&[20; 6]), PIECE));
    }
}
