//! Time as a plain value, so that a simulator can supply it.

use std::ops::{Add, Sub};
use std::time::Duration;

/// A moment on a monotonic clock whose origin is arbitrary. Arithmetic saturates.
///
/// ```
/// use std::time::Duration;
/// use wireup_core::Time;
///
/// let later = Time::ZERO + Duration::from_millis(5);
/// assert_eq!(later - Time::ZERO, Duration::from_millis(5));
/// assert_eq!(Time::ZERO - later, Duration::ZERO);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time {
    nanos: u64,
}

impl Time {
    /// The clock's origin.
    pub const ZERO: Time = Time { nanos: 0 };
    /// Later than any deadline.
    pub const NEVER: Time = Time { nanos: u64::MAX };

    /// The last multiple of `step` since the origin that is no later.
    #[inline]
    pub(crate) fn round_down(self, step: Duration) -> Time {
        let excess = self.nanos.checked_rem((Time::ZERO + step).nanos).filter(|_| self < Time::NEVER);
        Time { nanos: self.nanos - excess.unwrap_or(0) }
    }
}

impl Add<Duration> for Time {
    type Output = Time;

    #[inline]
    fn add(self, span: Duration) -> Time {
        Time { nanos: self.nanos.saturating_add(u64::try_from(span.as_nanos()).unwrap_or(u64::MAX)) }
    }
}

impl Sub for Time {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.nanos.saturating_sub(earlier.nanos))
    }
}
