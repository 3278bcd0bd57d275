//! A close (I10): deliver, see that acknowledged, say goodbye, and stay until the peer has heard it.
//!
//! The goodbye waits for the last acknowledgement. So whichever end goes first, and whatever a lost link takes with it,
//! the end that stays already knows that all of its messages have arrived.

use std::time::Duration;

use super::ending::Cause;
use crate::Time;
use crate::delivery::outbox::Outbox;
use crate::types::countdown::Countdown;
use crate::wire::frame::Record;

/// How long a close that has nothing left to deliver waits for the peer to acknowledge it.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Stage {
    Delivering,
    /// The goodbye ends at this offset of the stream.
    Said {
        end: u64,
        at: Time,
        linger: Countdown,
    },
    /// The peer was heard while it lingered, perhaps on another rail to which the goodbye has yet to move.
    Overtime {
        end: u64,
        linger: Countdown,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Closing {
    deadline: Countdown,
    stage: Stage,
}

impl Closing {
    pub fn new(now: Time, patience: Duration) -> Closing {
        Closing { deadline: Countdown::timeout(now, patience), stage: Stage::Delivering }
    }

    /// The end of the goodbye in the stream, once it has been said.
    #[inline]
    pub fn goodbye_end(&self) -> Option<u64> {
        match self.stage {
            Stage::Delivering => None,
            Stage::Said { end, .. } | Stage::Overtime { end, .. } => Some(end),
        }
    }

    /// Takes the next step, and gives the cause once the close is over. It is `open` if a link has been proven.
    pub fn advance(&mut self, open: bool, outbox: &mut Outbox, now: Time) -> Option<Cause> {
        match self.goodbye_end() {
            Some(end) => return (outbox.stream.acked() >= end).then_some(Cause::Closed { acknowledged: true }),
            None if !open && outbox.is_delivered() => return Some(Cause::Closed { acknowledged: false }),
            None if open && outbox.is_acknowledged() => {
                let (end, linger) = (outbox.stream.push(&Record::Close), Countdown::new(now, LINGER));
                self.stage = Stage::Said { end, at: now, linger };
            }
            None => outbox.seek_ack(),
        }
        None
    }

    pub fn next_deadline(&self, outbox: &Outbox) -> Time {
        match &self.stage {
            Stage::Said { linger, .. } | Stage::Overtime { linger, .. } if outbox.is_delivered() => {
                linger.due().min(self.deadline.due())
            }
            _ => self.deadline.due(),
        }
    }

    pub fn handle_timeout(&mut self, outbox: &Outbox, heard_at: Time, now: Time) -> Option<Cause> {
        if let Stage::Said { linger, .. } | Stage::Overtime { linger, .. } = &mut self.stage
            && outbox.is_delivered()
            && linger.advance(now)
        {
            match self.stage {
                Stage::Said { end, at, .. } if heard_at > at => {
                    self.stage = Stage::Overtime { end, linger: Countdown::new(now, LINGER.min(heard_at - at)) };
                }
                _ => return Some(Cause::Closed { acknowledged: false }),
            }
        }
        self.deadline.advance(now).then_some(Cause::Undelivered)
    }
}

#[cfg(test)]
mod tests;
