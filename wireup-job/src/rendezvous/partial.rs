//! Going on without the ranks that are missing at the deadline, which a diagnosis of the others needs.
//!
//! The root then seals a roster of those that came, in place of failing. Their numbers stay as they are.

use std::time::Duration;

use wireup_core::internal::{Countdown, epoch};
use wireup_core::{Error, Time};

use super::joiner::Uplink;
use super::messages::Message;
use super::{Outcome, Partial, Rendezvous};
use crate::roster::Roster;

/// How long past its deadline a joiner waits for the roster that it has asked for.
const GRACE: Duration = Duration::from_secs(1);

impl Rendezvous {
    /// Makes this process take a roster that lacks the ranks which are missing at the deadline, or seal one.
    pub fn accept_partial_roster(&mut self) {
        self.partial = Partial::Accepted;
    }

    /// The deadline has passed. Says whether there is a partial roster now, or one is worth waiting for.
    pub(super) fn settle_for_less(&mut self, now: Time) -> bool {
        if self.is_root() {
            return self.seal_partial();
        }
        let knows_of_missing = self.missing.as_ref().is_some_and(|missing| !missing.is_empty());
        let Uplink::Below(channel, _) = self.joiner.uplink else { return false };
        let asks = self.partial == Partial::Accepted && knows_of_missing;
        if asks {
            (self.partial, self.deadline) = (Partial::Awaited, Countdown::new(now, GRACE.min(self.config.timeout / 2)));
            self.send(channel, &Message::Hurry);
        }
        asks
    }

    /// A rank that started before the root is out of time. It is not allowed to halve the time that the others have.
    pub(super) fn handle_hurry(&mut self, now: Time) {
        match self.joiner.uplink {
            _ if self.outcome != Outcome::Pending => {}
            _ if self.is_root() => _ = self.deadline.left(now) <= self.config.timeout / 2 && self.seal_partial(),
            Uplink::Below(channel, _) => self.send(channel, &Message::Hurry),
            _ => {}
        }
    }

    fn seal_partial(&mut self) -> bool {
        let is_free = self.partial != Partial::Refused && self.hindrance.is_none();
        let root = self.root.as_ref().filter(|root| is_free && root.contenders().next().is_none());
        let Some(roster) = root.and_then(|root| {
            let shortfall = self.missing_error(root.seats.missing(self.missing.as_ref()));
            root.seats.seal_partial(epoch(self.config.seed), shortfall)
        }) else {
            return false;
        };
        self.publish(roster);
        true
    }

    /// The error of a partial roster that this process does not want, or is not in.
    pub(super) fn unwelcome_shortfall(&self, roster: &Roster) -> Option<Error> {
        let is_listed = self.rank.and_then(|rank| roster.incarnation(rank)).is_some();
        roster.shortfall().filter(|_| self.partial == Partial::Refused || !is_listed).cloned()
    }
}
