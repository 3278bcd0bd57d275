//! Flow control for one link: a message is sent only when a receive is known to be posted for it.
//!
//! Every message spends a credit and carries back all that are owed. The last credit is kept for a message that does
//! nothing else, so two ends that both have much to send cannot starve each other.

use crate::ffi::RECEIVE_DEPTH;
use crate::wire::{Header, Kind};

/// The receives that each end posts before it greets the other. A busy link gets more.
pub(crate) const FIRST_WINDOW: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Credits {
    available: usize,
    /// Receives that are posted, which the peer has not been told of.
    owed: usize,
    /// How many slots this end receives into.
    window: usize,
}

impl Credits {
    pub(crate) fn new() -> Credits {
        Credits { available: FIRST_WINDOW, owed: 0, window: FIRST_WINDOW }
    }

    pub(crate) fn allow(&self, kind: Kind) -> bool {
        match kind {
            // Waiting for half the window keeps two idle ends from trading credits for ever.
            Kind::Credit => self.available > 0 && self.owed >= self.window / 2,
            Kind::Goodbye => self.available > 0,
            _ => self.available > 1,
        }
    }

    /// The header of a message that is [allowed](Credits::allow).
    pub(crate) fn spend(&mut self, kind: Kind) -> Header {
        self.spend_without_header();
        let starved = kind != Kind::Credit && self.available <= 1;
        Header { kind, credits: std::mem::take(&mut self.owed) as u8, starved }
    }

    pub(crate) fn spend_without_header(&mut self) {
        self.available -= 1;
    }

    /// Counts a message whose slot is posted again. False if it brings more credits than can exist.
    pub(crate) fn receive(&mut self, header: Header) -> bool {
        self.owed += 1;
        self.available += usize::from(header.credits);
        self.available <= RECEIVE_DEPTH && self.owed <= self.window
    }

    /// How many more receives to post for a starved peer.
    pub(crate) fn growth(&self) -> usize {
        self.window.min(RECEIVE_DEPTH - self.window)
    }

    pub(crate) fn grow(&mut self) {
        self.window += 1;
        self.owed += 1;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    struct End {
        credits: Credits,
        to_send: usize,
        /// Messages that occupy this end's receives.
        inbox: VecDeque<Header>,
    }

    /// One step of end `who`: it takes a message if it is asked to and has one, and then sends one if it may.
    fn step(ends: &mut [End; 2], who: usize, take: bool, grow: bool) -> bool {
        let [me, peer] = ends.get_disjoint_mut([who, 1 - who]).unwrap();
        let taken = me.inbox.pop_front_if(|_| take);
        if let Some(header) = taken {
            assert!(me.credits.receive(header));
            if header.starved && grow {
                (0..me.credits.growth()).for_each(|_| me.credits.grow());
            }
        }
        let kind = if me.to_send > 0 && me.credits.allow(Kind::Packet) { Kind::Packet } else { Kind::Credit };
        let sends = me.credits.allow(kind);
        if sends {
            me.to_send -= usize::from(kind == Kind::Packet);
            peer.inbox.push_back(me.credits.spend(kind));
            assert!(peer.inbox.len() <= peer.credits.window, "the receiver was not ready");
        }
        taken.is_some() || sends
    }

    proptest! {
        #[test]
        fn never_overruns_deadlocks_or_chatters(
            loads in [0..200usize, 0..200usize],
            schedule in prop::collection::vec((0..2usize, any::<bool>(), prop::bool::weighted(0.2)), 0..600),
        ) {
            let mut ends = loads.map(|to_send| End { credits: Credits::new(), to_send, inbox: VecDeque::new() });
            for (who, take, grow) in schedule {
                step(&mut ends, who, take, grow);
            }
            let quiet = (0..2000).any(|_| !(step(&mut ends, 0, true, false) | step(&mut ends, 1, true, false)));
            prop_assert!(quiet);
            prop_assert!(ends.iter().all(|end| end.to_send == 0 && end.credits.allow(Kind::Packet)));
        }
    }

    #[test]
    fn invented_credits_are_noticed() {
        assert!(!Credits::new().receive(Header { kind: Kind::Credit, credits: 200, starved: false }));
    }
}
