//! Receiving a small message with no operation, for a caller that spins until it comes.
//!
//! No failure is reported here. The caller spins for a short time only, and then posts a receive.

use wireup_core::internal::{Taking, Topic};
use wireup_core::{ConnectionId, Rank, Transport};

use super::Job;

/// The messages of one rank and topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Expected {
    side: usize,
    connection: ConnectionId,
    topic: Topic,
}

impl<T: Transport> Job<T> {
    /// Whether it is running, and no rank is known to have failed. Where the group can recover, each view knows for itself.
    #[inline]
    pub(crate) fn is_untroubled(&self) -> bool {
        self.members.is_some()
            && self.failure.is_none()
            && self.leaving.is_none()
            && (self.failed().is_empty() || self.recovery.is_some())
    }

    /// There is none unless the connection to `from` is ready.
    #[inline(always)]
    pub fn expect(&mut self, topic: Topic, from: Rank) -> Option<Expected> {
        let side = self.side_of(topic.lane);
        // What a rank sends to itself arrives at the far end of that connection.
        let connection = self.ready_connection(side, from).filter(|_| Some(from) != self.rank())?;
        Some(Expected { side, connection, topic })
    }

    /// Shows the header and payload of the next such message to `accept`, which says whether it takes it. A flush may be
    /// wanted afterwards.
    #[inline(always)]
    pub fn take_now(&mut self, expected: &Expected, accept: impl FnOnce(&[u8], &[u8]) -> bool) -> Taking {
        self.hubs[expected.side].take_now(expected.connection, expected.topic, accept)
    }

    /// The cheapest poll, after [`take_now`](Job::take_now) has found nothing. It reads no clock, so nothing that is timed
    /// may be under way: the job must not [want progress](Job::wants_progress).
    #[inline(always)]
    pub fn poll_expected(&mut self, expected: &Expected) {
        self.hubs[expected.side].poll_connection(expected.connection, &mut self.transports[expected.side]);
    }
}
