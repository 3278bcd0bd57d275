//! A joiner's side of the rendezvous: finding the root, hanging in the tree, and starting again if the parent goes.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use super::messages::{MAX_REPORTED, Message, Presence, Ticket};
use super::{Channel, ChannelEnd, JoinAction, Outcome, Rendezvous, describe_ranks};
use crate::{Error, ErrorKind, Phase, Rank, Time};

/// How long a refusal is tried again, in case it came from the last run of a job that is restarting on the same port.
const REFUSED_PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Uplink {
    None,
    /// The root is to be dialled at this time.
    Pausing(Time),
    /// The claim is on its way to the root.
    Asking(Channel),
    /// Attached to this parent, or about to be.
    Below(Channel, Rank),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Joiner {
    uplink: Uplink,
    tries: u32,
    jitter: u64,
    avoid: Option<Rank>,
    /// Why the root could not be reached.
    pub problem: String,
    refused_since: Option<Time>,
    /// When to stop waiting for a root that was there and has gone.
    orphaned_until: Time,
    /// Whether the root seems to have died, and not merely to have given up as our parent did.
    root_lost: bool,
    /// The latest news of every descendant, to tell a new parent.
    subtree: BTreeMap<Rank, (Ticket, Presence)>,
    unreported: Vec<(Rank, Ticket, Presence)>,
}

impl Joiner {
    pub fn new(dial_at: Option<Time>, seed: u64) -> Joiner {
        Joiner {
            uplink: dial_at.map_or(Uplink::None, Uplink::Pausing),
            tries: 0,
            jitter: seed,
            avoid: None,
            problem: String::new(),
            refused_since: None,
            orphaned_until: Time::NEVER,
            root_lost: false,
            subtree: BTreeMap::new(),
            unreported: Vec::new(),
        }
    }

    pub fn channel(&self) -> Option<Channel> {
        match self.uplink {
            Uplink::Asking(channel) | Uplink::Below(channel, _) => Some(channel),
            _ => None,
        }
    }

    /// Wants nothing more from above, and gives the channel to close.
    pub fn stop(&mut self) -> Option<Channel> {
        let channel = self.channel();
        self.uplink = Uplink::None;
        channel
    }

    pub fn next_deadline(&self) -> Time {
        self.orphaned_until.min(if let Uplink::Pausing(at) = self.uplink { at } else { Time::NEVER })
    }

    pub fn note(&mut self, rank: Rank, ticket: Ticket, presence: Presence) {
        // Old news is passed on too: the root forgets a subtree whose parent it lost, until it is told again.
        if self.subtree.get(&rank).is_none_or(|&known| known <= (ticket, presence)) {
            self.subtree.insert(rank, (ticket, presence));
            if matches!(self.uplink, Uplink::Below(..)) {
                self.unreported.push((rank, ticket, presence));
            }
        }
    }

    /// Pauses for a random time that grows with each try, and with the number of ranks that may be trying.
    fn pause(&mut self, size: u32, now: Time) {
        let longest = Duration::from_millis(400) + Duration::from_micros(20) * size;
        let span = (Duration::from_millis(2) * (1 << self.tries.min(16))).min(longest);
        self.tries += 1;
        self.jitter = self.jitter.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        self.uplink = Uplink::Pausing(now + (span / 2 + span / 2048 * (self.jitter >> 54) as u32));
    }
}

impl Rendezvous {
    /// Dials the root if that is due.
    pub(super) fn seek(&mut self, now: Time) {
        if self.joiner.orphaned_until <= now {
            return self.give_up();
        }
        if matches!(self.joiner.uplink, Uplink::Pausing(at) if at <= now) {
            let channel = self.new_channel();
            self.joiner.uplink = Uplink::Asking(channel);
            self.actions.push_back(JoinAction::DialRoot(channel));
            self.send(channel, &Message::Join { claim: Box::new(self.config.claim.clone()), avoid: self.joiner.avoid });
        }
    }

    /// Dials the root now, if this process is pausing between tries.
    pub fn retry(&mut self, now: Time) {
        if let Uplink::Pausing(at) = &mut self.joiner.uplink {
            *at = now;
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
                self.rank = Some(rank);
                let joiner = &mut self.joiner;
                (joiner.uplink, joiner.refused_since) = (Uplink::Below(channel, above), None);
                (joiner.orphaned_until, joiner.root_lost) = (Time::NEVER, false);
                joiner.problem.clear();
                joiner.unreported =
                    joiner.subtree.iter().map(|(&rank, &(ticket, presence))| (rank, ticket, presence)).collect();
            }
            (Message::Progress(mut missing), Uplink::Below(..)) if pending => {
                if let Some(rank) = self.rank {
                    missing.remove(rank);
                }
                self.handle_progress(missing, bytes);
            }
            (Message::Roster(roster), Uplink::Below(..)) if pending => {
                let own = Some(self.config.claim.entry.identity.incarnation);
                match self
                    .rank
                    .filter(|&rank| roster.size() == self.config.claim.size && roster.incarnation(rank) == own)
                {
                    Some(rank) => self.handle_roster(roster, rank, bytes.clone()),
                    None => {
                        let text = "the job started without this process: another has taken its rank";
                        self.conclude(Error::new(ErrorKind::Refused, Phase::Join, text));
                    }
                }
            }
            _ => {}
        }
    }

    pub(super) fn handle_uplink_ended(&mut self, end: ChannelEnd, now: Time) {
        let (joiner, size) = (&mut self.joiner, self.config.claim.size);
        match (std::mem::replace(&mut joiner.uplink, Uplink::None), &self.outcome, end) {
            (Uplink::Below(_, parent), Outcome::Joined(..), ChannelEnd::Broken(_)) => {
                self.actions.push_back(JoinAction::Suspect(parent))
            }
            (Uplink::Below(_, parent), Outcome::Pending, end) => {
                (joiner.avoid, joiner.orphaned_until) = (Some(parent), now + self.config.peer_timeout);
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
        let root_tried =
            joiner.avoid == Some(Rank::ROOT) || !joiner.problem.is_empty() || joiner.orphaned_until <= self.deadline;
        let error = match (self.missing.clone().filter(|missing| !missing.is_empty()), &joiner.uplink) {
            _ if joiner.refused_since.is_some() => self.refused_error(why),
            _ if joiner.root_lost && root_tried => {
                let text = format!("{root}, the root at {at}, went away during start-up: {why}");
                return self.fail(Error::new(ErrorKind::PeerFailed, Phase::Join, text).blaming(Rank::ROOT));
            }
            (Some(missing), _) => self.missing_error(missing),
            (None, Uplink::Below(_, parent)) => {
                let text = format!("joined at {at}, but heard no more from rank {parent} within {timeout:?}");
                Error::new(ErrorKind::Missing, Phase::Join, text)
            }
            (None, _) => {
                let text = format!("{root}, the root at {at}, could not be reached within {timeout:?}: {why}");
                Error::new(ErrorKind::Missing, Phase::Join, text).blaming(Rank::ROOT)
            }
        };
        self.conclude(error);
    }
}
