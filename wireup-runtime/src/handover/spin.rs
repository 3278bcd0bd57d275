//! How long a waiter spins before it sleeps.

use std::time::Duration;

/// Each spin in a row that finds nothing doubles the number of waits that do not spin, up to 128.
const MAX_VAIN_SPINS: u32 = 9;
/// A spin that yields lasts this long. Where the ranks of one core take longer to each have a turn, their polls only hold
/// up the one that has work, and they do better to sleep.
const YIELDING: Duration = Duration::from_micros(200);

/// Spinning is in vain if the peer is busy, and harmful if it is waiting for this very core, unless it yields. So it backs off.
#[derive(Default)]
pub(super) struct Spin {
    pub length: Duration,
    /// Whether it gives its core away between polls. Where ranks outnumber cores, that is cheaper than sleeping and waking.
    pub yields: bool,
    vain_in_a_row: u32,
    waits_to_skip: u32,
    /// Counted across waits, so that a run of short ones still polls all links now and then.
    pub turns: u32,
    pub dashes: u32,
}

impl Spin {
    pub fn yielding() -> Spin {
        Spin { length: YIELDING, yields: true, ..Spin::default() }
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.waits_to_skip == 0 && !self.length.is_zero()
    }

    pub fn allowance(&mut self) -> Duration {
        let skips = self.waits_to_skip > 0;
        self.waits_to_skip -= u32::from(skips);
        if skips { Duration::ZERO } else { self.length }
    }

    pub fn note(&mut self, paid_off: bool) {
        self.vain_in_a_row = if paid_off { 0 } else { MAX_VAIN_SPINS.min(self.vain_in_a_row + 1) };
        self.waits_to_skip = (1 << self.vain_in_a_row) / 4;
    }
}
