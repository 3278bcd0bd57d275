//! A joiner's side of the rendezvous: finding the root, hanging in the tree, and starting again if the parent goes.

use std::time::Duration;

use bytes::Bytes;
use wireup_core::internal::Countdown;
use wireup_core::{Error, ErrorKind, Phase, Rank, Time};

use super::driver::{Channel, ChannelEnd, JoinAction};
use super::joiner::Uplink;
use super::messages::{MAX_REPORTED, Message};
use super::{Outcome, Rendezvous, describe_ranks};

/// How long a refusal is tried again, in case it came from the last run of a job that is restarting on the same port.
const REFUSED_PATIENCE: Duration = Duration::from_millis(1500);

impl Rendezvous {
    /// Dials the root if that is due.
    pub(super) fn seek(&mut self, now: Time) {
        if matches!(self.joiner.uplink, Uplink::Pausing(at) | Uplink::Entrusting(_, at) if at <= now) {
            self.release();
            let channel = self.new_channel();
            (self.joiner.uplink, self.joiner.root_has_answered) = (Uplink::Asking(channel), false);
            self.actions.push_back(JoinAction::DialRoot(channel));
            if self.speaker.is_none() {
                let claim = Box::new(self.config.claim.clone());
                self.send(channel, &Message::Join { claim, avoid: self.joiner.avoid, wards: Vec::new() });
            }
        }
    }

    /// Dials the root now, if this process is pausing between tries.
    pub fn retry(&mut self, now: Time) {
        if let Uplink::Pausing(at) = &mut self.joiner.uplink {
            *at = self.speaker.as_ref().map_or(now, |speaker| speaker.gathers_until.max(now));
            self.seek(now);
        }
    }

    pub(super) fn handle_from_above(&mut self, message: Message, bytes: &Bytes, now: Time) {
        let pending = self.outcome == Outcome::Pending && self.root.is_none();
        match (message, self.joiner.uplink.clone()) {
            (Message::Fail(error), Uplink::Asking(channel)) if error.kind() == ErrorKind::Refused => {
                self.actions.push_back(JoinAction::Close(channel));
                self.joiner.refused_since.get_or_insert(now);
                self.handle_uplink_ended(ChannelEnd::Refused(error.message().into()), now);
            }
            (Message::Fail(error), _) => self.fail(error),
            (Message::Placed { rank, ticket, parent }, Uplink::Asking(mut channel))
                if pending && self.config.claim.rank.is_none_or(|claimed| claimed == rank) =>
            {
                let above = parent.as_ref().map_or(Rank::ROOT, |parent| parent.0);
                if let Some((_, identity)) = parent {
                    self.actions.push_back(JoinAction::Close(channel));
                    channel = self.new_channel();
                    self.actions.push_back(JoinAction::Dial(channel, identity));
                    self.send(channel, &Message::Attach { rank, ticket });
                }
                self.end_own_visit();
                self.hang_below(channel, above, rank);
            }
            (Message::Kept { rank, speaker }, Uplink::Entrusting(channel, _))
                if pending && self.config.claim.rank.is_none_or(|claimed| claimed == rank) =>
            {
                self.hang_below(channel, speaker, rank)
            }
            (Message::Progress(mut missing), Uplink::Below(..)) if pending => {
                if let Some(rank) = self.rank {
                    missing.remove(rank);
                }
                self.handle_progress(missing, bytes);
            }
            (Message::Hindered(hindrance), Uplink::Below(..)) if pending => self.handle_root_hindrance(hindrance),
            (Message::Roster(page, shortfall), Uplink::Below(..)) if pending => {
                let Some(number) = self.binder.add(page) else { return };
                self.pass_page(number, bytes.clone());
                let Some(roster) = self.binder.take(shortfall) else { return };
                if let Some(shortfall) = self.unwelcome_shortfall(&roster) {
                    return self.conclude(shortfall);
                }
                let own = Some(self.config.claim.entry.identity.incarnation);
                match self
                    .rank
                    .filter(|&rank| roster.size() == self.config.claim.size && roster.incarnation(rank) == own)
                {
                    Some(rank) => self.handle_roster(roster, rank),
                    None => {
                        let text = "the job started without this process: another has taken its rank";
                        self.conclude(Error::new(ErrorKind::Refused, Phase::Join, text));
                    }
                }
            }
            _ => {}
        }
    }

    fn hang_below(&mut self, channel: Channel, parent: Rank, rank: Rank) {
        (self.rank, self.has_met) = (Some(rank), true);
        self.handle_root_hindrance(None);
        self.joiner.settle(channel, parent);
    }

    pub(super) fn handle_uplink_ended(&mut self, end: ChannelEnd, now: Time) {
        self.end_own_visit();
        let (joiner, size) = (&mut self.joiner, self.config.claim.size);
        match (std::mem::replace(&mut joiner.uplink, Uplink::None), &self.outcome, end) {
            (Uplink::Entrusting(..), Outcome::Pending, _) => {
                joiner.uplink = Uplink::Pausing(now);
                self.seek(now);
            }
            (Uplink::Below(_, parent), Outcome::Joined(..), ChannelEnd::Broken(_)) => {
                self.actions.push_back(JoinAction::Suspect(parent))
            }
            (Uplink::Below(_, parent), Outcome::Pending, end) => {
                (joiner.avoid, joiner.orphaned) =
                    (Some(parent), Some(Countdown::timeout(now, self.config.peer_timeout)));
                joiner.root_lost = end != ChannelEnd::Goodbye;
                joiner.pause(size, now);
            }
            // What is at the root's address is no second rank 0 of this job, unless it let us in to be refused.
            (_, _, ChannelEnd::Refused(_)) if self.root.is_some() && joiner.refused_since.is_none() => {}
            (_, Outcome::Pending, ChannelEnd::Refused(reason)) => {
                if now >= *joiner.refused_since.get_or_insert(now) + REFUSED_PATIENCE {
                    return self.fail(self.refused_error(&reason));
                }
                joiner.problem = reason;
                joiner.pause(size, now);
            }
            (_, Outcome::Pending, end) => {
                if let ChannelEnd::Broken(problem) = end {
                    (joiner.problem, joiner.refused_since) = (problem, None);
                    // It may have died with the roster half sent, and those who have that are waiting for this rank.
                    if joiner.root_has_answered && self.root.is_none() {
                        joiner.orphaned.get_or_insert(Countdown::timeout(now, self.config.peer_timeout));
                        joiner.root_lost = true;
                    }
                }
                joiner.pause(size, now);
            }
            _ => {}
        }
    }

    fn refused_error(&self, reason: &str) -> Error {
        let text = format!("the root at {} refused this process: {reason}", self.config.root_label);
        Error::new(ErrorKind::Refused, Phase::Join, text)
    }

    pub(super) fn report_upwards(&mut self) {
        if let (Uplink::Below(channel, _), false) = (&self.joiner.uplink, self.joiner.unreported.is_empty()) {
            let channel = *channel;
            for seats in std::mem::take(&mut self.joiner.unreported).chunks(MAX_REPORTED) {
                self.send(channel, &Message::Report(seats.to_vec()));
            }
        }
    }

    /// The deadline has passed. Children are not failed for it: theirs may be later, and they find another parent.
    pub(super) fn give_up(&mut self) {
        let (root, joiner) = (describe_ranks(&Rank::ROOT.into(), |rank| self.host_of(rank)), &self.joiner);
        let (at, timeout) = (&self.config.root_label, self.config.timeout);
        let why = if joiner.problem.is_empty() { "it has not answered" } else { &joiner.problem };
        // A parent that died just before the deadline says nothing of the root.
        let root_tried = joiner.avoid == Some(Rank::ROOT)
            || !joiner.problem.is_empty()
            || joiner.orphaned.is_some_and(|orphaned| orphaned.left(self.deadline.due()).is_zero());
        let error = match (self.missing.clone().filter(|missing| !missing.is_empty()), &joiner.uplink) {
            _ if joiner.refused_since.is_some() => self.refused_error(why),
            _ if joiner.root_lost && root_tried => {
                let text = format!("{root}, the root at {at}, went away during start-up: {why}");
                return self.fail(Error::new(ErrorKind::PeerFailed, Phase::Join, text).blaming(Rank::ROOT));
            }
            _ if let Some(hindrance) = &self.root_hindrance => self.hindered_error(Rank::ROOT.into(), hindrance),
            (Some(missing), _) => self.missing_error(missing),
            (None, Uplink::Below(_, parent)) => {
                let text = format!("joined at {at}, but heard no more from rank {parent} within {timeout:?}");
                Error::new(ErrorKind::Missing, Phase::Join, text)
            }
            (None, _) => {
                let text =
                    format!("{root}, the root at {at}, could not be reached within {timeout:?}: {why}{}", self.aside());
                Error::new(ErrorKind::Missing, Phase::Join, text).blaming(Rank::ROOT)
            }
        };
        self.conclude(error);
    }
}
