//! The rendezvous: from a process that knows only the root's address to one that holds the roster.
//!
//! Each joiner tells the root who it is, and is sent on to a parent among those that came earlier. The tree watches for
//! joiners that die, tells all who is still missing, and carries the roster. The root holds a socket only to its own
//! children, and to each joiner for one exchange.

mod joiner;
mod messages;
mod root;
mod seats;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use self::joiner::Joiner;
pub use self::messages::Claim;
use self::messages::{MAX_MISSING_RUNS, Message, Presence, Ticket};
use self::root::Root;
use crate::advert::Identity;
use crate::roster::Roster;
use crate::{Epoch, Error, ErrorKind, Phase, Rank, RankSet, Time};

/// What rank 0 found when it tried to listen at the root's address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum RootRole {
    /// It listens there.
    #[default]
    Bound,
    /// It listens, but the address is not this host's. It also dials it, to find a second rank 0.
    BoundElsewhere,
    /// The address is in use. It only dials it, to find a second rank 0.
    Taken,
}

/// What a [`Rendezvous`] is told.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RendezvousConfig {
    /// What this process claims.
    pub claim: Claim,
    /// For rank 0 alone.
    pub root_role: RootRole,
    /// The root's address as the user wrote it.
    pub root_label: String,
    /// Where each rank should be, or nothing.
    pub expected_hosts: Arc<[String]>,
    /// How many children a node of the tree has.
    pub fanout: u32,
    /// The deadline for the roster.
    pub timeout: Duration,
    /// How long a root that has died is waited for.
    pub peer_timeout: Duration,
    /// Random: the epoch at the root, and the jitter of retries.
    pub seed: u64,
}

/// Names one connection of the rendezvous.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Channel(pub u32);

/// How a channel ended, other than by [`JoinAction::Close`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ChannelEnd {
    /// The other end closed it.
    Goodbye,
    /// It could not be made, or broke, for this reason.
    Broken(String),
    /// The other end is of another job, attempt, secret or version.
    Refused(String),
}

/// What a [`Rendezvous`] asks its driver to do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum JoinAction {
    /// Connect to the root's address. Messages may be sent at once, and wait.
    DialRoot(Channel),
    /// Connect to this very process.
    Dial(Channel, Identity),
    /// Send a control message.
    Send(Channel, Bytes),
    /// Close, once what was sent has been delivered. Nothing more is to be reported of the channel.
    Close(Channel),
    /// These ranks are still missing.
    Progress(RankSet),
    /// This process is this rank of this roster.
    Joined(Roster, Rank),
    /// Start-up has failed, or, after `Joined`, the group has.
    Failed(Error),
    /// After `Joined`: a tree link to this rank broke, so it may be dead.
    Suspect(Rank),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Outcome {
    Pending,
    /// With the message that carries it, which all children share.
    Joined(Roster, Bytes),
    Failed(Error),
}

/// One process's part in the rendezvous. Inputs are `handle_*`; after any, drain [`poll_action`](Self::poll_action).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rendezvous {
    config: RendezvousConfig,
    deadline: Time,
    outcome: Outcome,
    rank: Option<Rank>,
    root: Option<Box<Root>>,
    joiner: Joiner,
    /// Those who have dialled in and are not children.
    guests: BTreeSet<Channel>,
    children: BTreeMap<Channel, (Rank, Ticket)>,
    missing: Option<RankSet>,
    channels: u32,
    actions: VecDeque<JoinAction>,
}

impl Rendezvous {
    /// Starts. The claim's size must be at least 1, and its rank below that.
    pub fn new(config: RendezvousConfig, now: Time) -> Rendezvous {
        let is_root = config.claim.rank == Some(Rank::ROOT) && config.root_role != RootRole::Taken;
        let seeks = !is_root || config.root_role == RootRole::BoundElsewhere;
        let (guests, children, actions) = Default::default();
        let mut rendezvous = Rendezvous {
            deadline: now + config.timeout,
            outcome: Outcome::Pending,
            rank: config.claim.rank,
            root: is_root.then(|| Box::new(Root::new(&config, now))),
            joiner: Joiner::new(seeks.then_some(now), config.seed),
            guests,
            children,
            missing: None,
            channels: 0,
            actions,
            config,
        };
        rendezvous.try_seal();
        rendezvous.handle_timeout(now);
        rendezvous
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<JoinAction> {
        if self.actions.is_empty() {
            self.report_upwards();
        }
        self.actions.pop_front()
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due.
    pub fn next_deadline(&self) -> Time {
        let of_root = self.root.as_ref().map_or(Time::NEVER, |root| root.next_deadline());
        match self.outcome {
            Outcome::Pending => self.deadline.min(self.joiner.next_deadline()).min(of_root),
            _ => of_root,
        }
    }

    /// This process's rank, once it has one.
    pub fn rank(&self) -> Option<Rank> {
        self.rank
    }

    /// Who is missing, as far as this process has heard.
    pub fn missing(&self) -> Option<RankSet> {
        self.root.as_ref().map(|root| root.seats.missing(self.missing.as_ref())).or_else(|| self.missing.clone())
    }

    /// The host of `rank`: where it joined from, or else where it should be.
    pub fn host_of(&self, rank: Rank) -> Option<String> {
        let joined = self.root.as_ref().and_then(|root| root.seats.entry(rank)).map(|entry| &entry.identity.host);
        joined.or(self.config.expected_hosts.get(rank.index())).filter(|host| !host.is_empty()).cloned()
    }

    /// Until when a root that has failed stays to tell latecomers why.
    pub fn lingers_until(&self) -> Option<Time> {
        self.root.as_ref()?.lingers_until
    }

    /// Someone has dialled in to join or attach. Gives the channel to report it by.
    pub fn handle_guest(&mut self) -> Channel {
        let channel = self.new_channel();
        self.guests.insert(channel);
        channel
    }

    /// A channel that this end dialled has been proven.
    pub fn handle_ready(&mut self, channel: Channel, now: Time) {
        self.handle_holder_answered(channel, now);
    }

    /// A control message has arrived. One that is malformed or out of place ends its channel, and nothing else.
    pub fn handle_message(&mut self, channel: Channel, bytes: &Bytes, now: Time) {
        let (from_guest, from_child) = (self.guests.contains(&channel), self.children.contains_key(&channel));
        let from_above = self.joiner.channel() == Some(channel);
        match Message::decode(bytes, self.config.claim.size) {
            Ok(Message::Join { claim, avoid }) if from_guest && self.root.is_some() => {
                self.handle_join(channel, *claim, avoid, now)
            }
            Ok(Message::Attach { rank, ticket }) if from_guest && self.root.is_none() => {
                self.adopt(channel, rank, ticket, now)
            }
            Ok(Message::Report(seats)) if from_child => {
                seats.into_iter().for_each(|(rank, ticket, presence)| self.note(rank, ticket, presence, now));
            }
            Ok(Message::Fail(error)) if from_child && matches!(self.outcome, Outcome::Joined(..)) => self.fail(error),
            Ok(message) if from_above => self.handle_from_above(message, bytes, now),
            other if from_guest || from_child || from_above => {
                let problem = other.err().map_or("a message came out of turn", |malformed| malformed.0);
                self.actions.push_back(JoinAction::Close(channel));
                self.handle_ended(channel, ChannelEnd::Broken(problem.into()), now);
            }
            _ => {}
        }
    }

    /// A channel has ended.
    pub fn handle_ended(&mut self, channel: Channel, end: ChannelEnd, now: Time) {
        self.guests.remove(&channel);
        if let Some((rank, ticket)) = self.children.remove(&channel) {
            match (&self.outcome, end) {
                (Outcome::Pending, ChannelEnd::Goodbye) => self.note(rank, ticket, Presence::GaveUp, now),
                (Outcome::Pending, _) => self.note(rank, ticket, Presence::Lost, now),
                (Outcome::Joined(..), ChannelEnd::Broken(_)) => self.actions.push_back(JoinAction::Suspect(rank)),
                _ => {}
            }
        } else if self.joiner.channel() == Some(channel) {
            self.handle_uplink_ended(end, now);
        } else {
            self.handle_contest_ended(channel, now);
        }
    }

    /// Acts on the deadlines that have passed.
    pub fn handle_timeout(&mut self, now: Time) {
        self.handle_root_timeout(now);
        if self.outcome != Outcome::Pending {
            return;
        }
        if now < self.deadline {
            self.seek(now);
        } else if let Some(root) = &self.root {
            self.fail(self.missing_error(root.seats.missing(self.missing.as_ref())));
        } else {
            self.give_up();
        }
    }

    /// Why the root cannot be reached just now, to be quoted at the deadline.
    pub fn set_root_problem(&mut self, problem: String) {
        self.joiner.problem = problem;
    }

    /// Lets go of the parent, once the control links have taken over from the tree.
    pub fn release(&mut self) {
        if let Some(channel) = self.joiner.stop() {
            self.actions.push_back(JoinAction::Close(channel));
        }
    }

    /// Fails, tells everyone that the tree still links to, and closes those links.
    pub fn fail(&mut self, error: Error) {
        if matches!(self.outcome, Outcome::Failed(_)) {
            return;
        }
        let message = Message::Fail(error.clone()).encode();
        let upwards = self.joiner.channel().filter(|_| self.outcome != Outcome::Pending);
        let contenders = self.root.iter().flat_map(|root| root.contenders());
        for channel in self.children.keys().copied().chain(upwards).chain(contenders) {
            self.actions.push_back(JoinAction::Send(channel, message.clone()));
        }
        self.conclude(error);
    }

    fn conclude(&mut self, error: Error) {
        self.outcome = Outcome::Failed(error.clone());
        self.actions.push_back(JoinAction::Failed(error));
        self.close_tree();
    }

    /// Leaves. Before the roster, a root fails the job, and any other rank only gives up its seat.
    pub fn close(&mut self) {
        let left = Error::new(ErrorKind::Closed, Phase::Join, "this process closed before the group had formed");
        match (&self.outcome, &self.root) {
            (Outcome::Pending, Some(_)) => {
                self.fail(
                    Error::new(ErrorKind::PeerLeft, Phase::Join, "rank 0 closed before the group had formed")
                        .blaming(Rank::ROOT),
                );
            }
            (Outcome::Pending, None) => self.conclude(left),
            _ => self.close_tree(),
        }
    }

    fn close_tree(&mut self) {
        self.release();
        let contests = self.root.iter_mut().flat_map(|root| root.end_contests());
        self.actions.extend(std::mem::take(&mut self.children).into_keys().chain(contests).map(JoinAction::Close));
    }

    fn new_channel(&mut self) -> Channel {
        self.channels = self.channels.wrapping_add(1);
        Channel(self.channels)
    }

    fn send(&mut self, channel: Channel, message: &Message) {
        self.actions.push_back(JoinAction::Send(channel, message.encode()));
    }

    /// Answers a guest for the last time.
    fn dismiss(&mut self, channel: Channel, message: &Message) {
        self.guests.remove(&channel);
        self.send(channel, message);
        self.actions.push_back(JoinAction::Close(channel));
    }

    /// Makes a guest a child, and tells it what it has missed.
    fn adopt(&mut self, channel: Channel, rank: Rank, ticket: Ticket, now: Time) {
        if matches!(self.outcome, Outcome::Failed(_)) {
            // It asks the root, which knows whether the job has failed or only this rank.
            self.guests.remove(&channel);
            return self.actions.push_back(JoinAction::Close(channel));
        }
        self.guests.remove(&channel);
        self.children.insert(channel, (rank, ticket));
        match (&self.outcome, self.missing.clone()) {
            (Outcome::Joined(_, message), _) => self.actions.push_back(JoinAction::Send(channel, message.clone())),
            (_, Some(missing)) => self.send(channel, &Message::Progress(missing)),
            _ => {}
        }
        self.note(rank, ticket, Presence::Attached, now);
    }

    /// Records news of a descendant, here at the root, or else to be passed up.
    fn note(&mut self, rank: Rank, ticket: Ticket, presence: Presence, now: Time) {
        match (&self.outcome, &mut self.root) {
            (Outcome::Pending, Some(root)) => {
                root.seats.handle_report(rank, ticket, presence);
                root.handle_change(now);
                self.try_seal();
            }
            (Outcome::Pending, None) => self.joiner.note(rank, ticket, presence),
            (Outcome::Joined(..), _) if presence > Presence::Attached => {
                self.actions.push_back(JoinAction::Suspect(rank))
            }
            _ => {}
        }
    }

    fn spread(&mut self, message: &Bytes) {
        self.actions.extend(self.children.keys().map(|&child| JoinAction::Send(child, message.clone())));
    }

    fn handle_progress(&mut self, missing: RankSet, message: &Bytes) {
        self.spread(message);
        self.missing = Some(missing.clone());
        self.actions.push_back(JoinAction::Progress(missing));
    }

    fn handle_roster(&mut self, roster: Roster, rank: Rank, message: Bytes) {
        self.spread(&message);
        self.missing = Some(RankSet::new());
        self.actions.push_back(JoinAction::Joined(roster.clone(), rank));
        self.outcome = Outcome::Joined(roster, message);
    }

    fn try_seal(&mut self) {
        let root =
            self.root.as_mut().filter(|root| root.contenders().next().is_none() && self.outcome == Outcome::Pending);
        if let Some(roster) = root.and_then(|root| root.seal(Epoch(self.config.seed))) {
            self.release();
            let message = Message::Roster(roster.clone()).encode();
            self.handle_roster(roster, Rank::ROOT, message);
        }
    }

    fn missing_error(&self, missing: RankSet) -> Error {
        let (who, size) = (describe_ranks(&missing, |rank| self.host_of(rank)), self.config.claim.size);
        let (timeout, joined, root) = (self.config.timeout, size as usize - missing.len(), &self.config.root_label);
        // A joiner is told only so many runs, and its own rank may have been one of them.
        let at_most = if self.root.is_none() && missing.runs().len() + 1 >= MAX_MISSING_RUNS { "at most " } else { "" };
        let text = format!("{who} did not join within {timeout:?} ({at_most}{joined} of {size} met at {root})");
        Error::new(ErrorKind::Missing, Phase::Join, text).blaming(missing)
    }
}

/// Ranks for people: `rank 3 (host b)`, or `ranks 3, 17-18 (hosts b, c)`.
pub(crate) fn describe_ranks(ranks: &RankSet, host_of: impl Fn(Rank) -> Option<String>) -> String {
    const SHOWN_HOSTS: usize = 8;
    const ASKED_RANKS: usize = 4096;
    let mut hosts: Vec<String> = Vec::new();
    for host in ranks.iter().take(ASKED_RANKS).filter_map(host_of) {
        if hosts.len() <= SHOWN_HOSTS && !hosts.contains(&host) {
            hosts.push(host);
        }
    }
    if let Some(more) = hosts.get_mut(SHOWN_HOSTS) {
        *more = "...".into();
    }
    let plural = |count: usize| if count == 1 { "" } else { "s" };
    match hosts.len() {
        0 => format!("rank{} {ranks}", plural(ranks.len())),
        count => format!("rank{} {ranks} (host{} {})", plural(ranks.len()), plural(count), hosts.join(", ")),
    }
}

/// Whether `bytes` is a message of the rendezvous in a group of `size`.
pub(crate) fn is_well_formed(bytes: &Bytes, size: u32) -> bool {
    Message::decode(bytes, size).is_ok()
}
