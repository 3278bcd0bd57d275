//! The rendezvous: from a process that knows only the root's address to one that holds the roster.
//!
//! Each joiner tells the root who it is, and is sent on to a parent among those that came earlier. The tree watches for
//! joiners that die, tells all who is still missing, and carries the roster. The root holds a socket only to its own
//! children, and to each joiner for one exchange. The joiners of one host may share that exchange: see [`speaking`].

mod as_joiner;
mod as_root;
mod driver;
mod explaining;
mod joiner;
pub(crate) mod messages;
mod partial;
mod root;
mod seats;
mod speaking;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;

pub use self::driver::{Channel, ChannelEnd, JoinAction, RendezvousConfig, RootDoubt, RootRole, Voice};
pub(crate) use self::explaining::describe_ranks;
use self::joiner::{Joiner, Uplink};
pub use self::messages::Claim;
use self::messages::{Message, Presence, Ticket};
use self::root::Root;
use self::speaking::Speaker;
use crate::roster::{Binder, Entry, Roster};
use wireup_core::internal::{Advert, Countdown};
use wireup_core::{Error, ErrorKind, Phase, Rank, RankSet, Time};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Outcome {
    Pending,
    Joined(Roster),
    Failed(Error),
}

/// Whether this process would go on without the ranks that are missing at the deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Partial {
    Refused,
    Accepted,
    /// Its deadline has passed, and it has asked the root for the roster.
    Awaited,
}

/// One process's part in the rendezvous. Inputs are `handle_*`; after any, drain [`poll_action`](Self::poll_action).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rendezvous {
    config: RendezvousConfig,
    deadline: Countdown,
    /// What this process lacks in order to do its part.
    hindrance: Option<String>,
    doubt: Option<RootDoubt>,
    /// Whether the root's address has led some process to the root.
    has_met: bool,
    /// What the root lacks, as the tree has been told. A joiner's deadline may come before the root's.
    root_hindrance: Option<String>,
    outcome: Outcome,
    partial: Partial,
    rank: Option<Rank>,
    root: Option<Box<Root>>,
    joiner: Joiner,
    speaker: Option<Box<Speaker>>,
    binder: Binder,
    /// The messages that carry the roster, or as much as has come. All children share them.
    pages: Vec<Bytes>,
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
        let voice = if config.claim.rank == Some(Rank::ROOT) { Voice::Own } else { config.voice.clone() };
        let speaker = (voice == Voice::Speaker).then(|| Box::new(Speaker::new(&config, now)));
        let dial_at = speaker.as_ref().map_or(now, |speaker| speaker.gathers_until);
        let mut rendezvous = Rendezvous {
            deadline: Countdown::timeout(now, config.timeout),
            hindrance: None,
            doubt: None,
            has_met: false,
            root_hindrance: None,
            outcome: Outcome::Pending,
            partial: Partial::Refused,
            rank: config.claim.rank,
            root: is_root.then(|| Box::new(Root::new(&config, now))),
            joiner: Joiner::new(seeks.then_some(dial_at), config.seed),
            speaker,
            binder: Binder::default(),
            pages: Vec::new(),
            guests,
            children,
            missing: None,
            channels: 0,
            actions,
            config,
        };
        if let Voice::Through(speaker) = voice {
            rendezvous.entrust(speaker, now);
        }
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
            Outcome::Pending => {
                self.deadline.due().min(self.joiner.next_deadline()).min(of_root).min(self.errand_time())
            }
            _ => of_root,
        }
    }

    /// This process's rank, once it has one.
    pub fn rank(&self) -> Option<Rank> {
        self.rank
    }

    /// Whether the others meet at this process.
    pub fn is_root(&self) -> bool {
        self.root.is_some()
    }

    /// How many ranks this process takes the job to have.
    pub(crate) fn size(&self) -> u32 {
        self.config.claim.size
    }

    /// The deadline for the roster.
    pub fn timeout(&self) -> Duration {
        self.config.timeout
    }

    /// How many joiners hang directly below this process.
    pub fn children(&self) -> usize {
        self.children.len()
    }

    /// Whether `channel` leads to one of them.
    pub fn is_child(&self, channel: Channel) -> bool {
        self.children.contains_key(&channel)
    }

    /// Who is missing, as far as this process has heard.
    pub fn missing(&self) -> Option<RankSet> {
        self.root.as_ref().map(|root| root.seats.missing(self.missing.as_ref())).or_else(|| self.missing.clone())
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
        self.joiner.root_has_answered |= self.joiner.uplink == Uplink::Asking(channel);
        self.speak(channel);
        self.handle_holder_answered(channel, now);
    }

    /// A control message has arrived. One that is malformed or out of place ends its channel, and nothing else.
    pub fn handle_message(&mut self, channel: Channel, bytes: &Bytes, now: Time) {
        self.handle_message_from(channel, bytes, None, now);
    }

    /// The same, where the channel has brought the sender's `addresses`. A claim waits for its link, and a joiner only
    /// learns on that link where it is seen, so these may be later than the ones in the claim.
    pub fn handle_message_from(&mut self, channel: Channel, bytes: &Bytes, addresses: Option<&Advert>, now: Time) {
        let (from_guest, from_child) = (self.guests.contains(&channel), self.children.contains_key(&channel));
        let from_above = self.joiner.channel() == Some(channel);
        let is_errand = self.is_errand(channel);
        let latest = |mut claim: Box<Claim>| {
            let claimed = &mut claim.entry.identity.advert;
            if let Some(later) = addresses.filter(|advert| advert.revision > claimed.revision) {
                *claimed = later.clone();
            }
            *claim
        };
        match Message::decode(bytes, self.config.claim.size) {
            Ok(Message::Join { claim, avoid, wards }) if from_guest && self.root.is_some() => {
                self.has_met = true;
                self.handle_join(channel, latest(claim), avoid, wards, now)
            }
            Ok(Message::Wards { speaker, incarnation, wards }) if from_guest && self.root.is_some() => {
                let seated = self.seat_wards(speaker, incarnation, wards, now);
                self.dismiss(channel, &seated);
            }
            Ok(Message::Entrust(claim)) if from_guest => self.handle_entrusted(channel, latest(claim), now),
            Ok(Message::Seated { speaker, ranks }) if is_errand || self.joiner.uplink == Uplink::Asking(channel) => {
                self.handle_seated(channel, speaker, ranks, now)
            }
            Ok(Message::Attach { rank, ticket }) if from_guest && self.root.is_none() => {
                self.adopt(channel, rank, ticket, now)
            }
            Ok(Message::Report(seats)) if from_child => {
                seats.into_iter().for_each(|(rank, ticket, presence)| self.note(rank, ticket, presence, now));
            }
            Ok(Message::Hurry) if from_child => self.handle_hurry(now),
            Ok(Message::Fail(error)) if from_child && matches!(self.outcome, Outcome::Joined(..)) => self.fail(error),
            Ok(message) if from_above => self.handle_from_above(message, bytes, now),
            other if from_guest || from_child || from_above || is_errand => {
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
            self.handle_speaking_ended(channel);
            self.handle_contest_ended(channel, now);
        }
    }

    /// Acts on the deadlines that have passed.
    pub fn handle_timeout(&mut self, now: Time) {
        self.handle_root_timeout(now);
        if self.outcome != Outcome::Pending {
            return;
        }
        // A busy root is often at a limit for a moment, so only the few steps of its deadline begin such news.
        if self.is_root() && (self.deadline.due() <= now || self.root_hindrance.is_some()) {
            self.handle_root_hindrance(self.hindrance.clone());
        }
        if !self.deadline.advance(now) && !self.joiner.is_orphaned(now) {
            self.seek(now);
            self.start_errand(now);
        } else if let Some(hindrance) = self.hindrance.clone() {
            self.fail_hindered(&hindrance);
        } else if self.settle_for_less(now) {
        } else if let Some(root) = &self.root {
            self.fail(self.missing_error(root.seats.missing(self.missing.as_ref())));
        } else {
            self.give_up();
        }
    }

    /// This process's addresses have changed. They may be what the last try at the root lacked.
    pub fn handle_own_moved(&mut self, entry: Entry, now: Time) {
        if self.outcome == Outcome::Pending {
            self.root.iter_mut().for_each(|root| root.seats.set_own(entry.clone()));
            self.config.claim.entry = entry;
            self.retry(now);
        }
    }

    /// What this process lacks just now in order to do its part. At the deadline it is blamed, and no other (I12).
    pub fn set_hindrance(&mut self, hindrance: Option<String>) {
        self.hindrance = hindrance;
    }

    /// Fails start-up because this process cannot do its part. A joiner's children find another parent.
    pub fn fail_hindered(&mut self, hindrance: &str) {
        if self.outcome != Outcome::Pending {
            return;
        }
        let error = self.hindered_error(self.rank.into_iter().collect(), hindrance);
        if self.is_root() { self.fail(error) } else { self.conclude(error) }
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
        self.stop_speaking();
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
        if let Some(missing) = self.missing.clone().filter(|_| self.outcome == Outcome::Pending) {
            self.send(channel, &Message::Progress(missing));
        }
        self.actions.extend(self.pages.iter().map(|page| JoinAction::Send(channel, page.clone())));
        if self.outcome == Outcome::Pending && self.root_hindrance.is_some() {
            self.send(channel, &Message::Hindered(self.root_hindrance.clone()));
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

    fn handle_root_hindrance(&mut self, hindrance: Option<String>) {
        if hindrance != self.root_hindrance {
            self.spread(&Message::Hindered(hindrance.clone()).encode());
            self.root_hindrance = hindrance;
        }
    }

    /// Passes a page on without waiting for the next, so that all levels of the tree send at once.
    fn pass_page(&mut self, number: usize, message: Bytes) {
        self.spread(&message);
        self.pages.truncate(number);
        self.pages.push(message);
    }

    /// The root has sealed `roster`.
    fn publish(&mut self, roster: Roster) {
        self.release();
        for (number, page) in roster.pages().enumerate() {
            self.pass_page(number, Message::Roster(page, roster.shortfall().cloned()).encode());
        }
        self.handle_roster(roster, Rank::ROOT);
    }

    fn handle_roster(&mut self, roster: Roster, rank: Rank) {
        self.stop_speaking();
        self.missing = Some(roster.shortfall().map(|error| error.blamed().clone()).unwrap_or_default());
        self.actions.push_back(JoinAction::Joined(roster.clone(), rank));
        self.outcome = Outcome::Joined(roster);
    }

    fn try_seal(&mut self) {
        let root =
            self.root.as_mut().filter(|root| root.contenders().next().is_none() && self.outcome == Outcome::Pending);
        if let Some(roster) = root.and_then(|root| root.seal(wireup_core::internal::epoch(self.config.seed))) {
            self.publish(roster);
        }
    }
}

/// Whether `bytes` is a message of the rendezvous in a group of `size`.
pub(crate) fn is_well_formed(bytes: &Bytes, size: u32) -> bool {
    Message::decode(bytes, size).is_ok()
}
