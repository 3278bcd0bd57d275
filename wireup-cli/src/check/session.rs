//! The loop that every phase of `check` waits in. It answers the other ranks, who are each in a phase of their own.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use wireup_group::{ANY_RANK, Buffer, Error, ErrorKind, Group, Message, Payload, Rank, RankSet, Request, Tag};

use super::report::Report;
use super::retest::Pair;
use super::sample::Sample;
use super::verdict::Failure;
use crate::pattern::Pattern;
use crate::progress::Progress;

/// More than the largest MTU, which is loopback's 65,536.
pub const PROBE_BYTES: usize = 72 << 10;
/// The largest message that is timed for throughput.
pub const MAX_BULK_BYTES: usize = 16 << 20;

/// The longest sleep, which is how late a stall can be noticed.
const TICK: Duration = Duration::from_millis(50);

/// All [`Note`]s use this tag. The answer to one has the tag that it asks for, so a late answer confuses nothing.
const NOTES: Tag = Tag(0);

#[derive(Serialize, Deserialize)]
pub enum Note {
    /// Asks for a message to verify.
    Probe { tag: u64 },
    /// Asks for an empty message once no other rank is timing this one's links.
    Reserve { tag: u64 },
    /// Asks for a message to time.
    Bulk { tag: u64, bytes: usize },
    /// Ends or withdraws a `Reserve`.
    Release,
    /// For rank 0. Any other rank passes it on.
    Report { from: u32, patience: Duration, filed: Filed },
    /// From rank 0, outwards from rank to rank. Each has a higher round than the last.
    Order { round: u32, order: Order },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Filed {
    /// That of the last order which its rank had carried out.
    pub round: u32,
    pub report: Report,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    /// These pairs are to be tested within this time, and their ranks are to report again.
    Retest(Vec<Pair>, Duration),
    Verdict(Option<Failure>),
}

pub struct Session<'a> {
    pub group: &'a Group,
    pub progress: &'a Progress,
    pub pattern: Pattern,
    /// The ranks that did not join.
    pub absent: RankSet,
    /// When `check` must have ended.
    pub deadline: Instant,
    /// The same for any rank whose report has come this way.
    pub earliest_deadline: Instant,
    /// Whom this rank tests: at first, starting from the next, so that the ranks do not all turn to the same one.
    pub peers: Vec<Rank>,
    /// If the job is sampled, how many links each rank is from rank 0.
    pub distances: Option<Vec<u32>>,
    /// The latest report of each rank that has come this way.
    pub reports: BTreeMap<u32, Filed>,
    /// Those that are new.
    pub fresh: Vec<u32>,
    pub own_report_is_back: bool,
    /// The peers that have handed this rank a report.
    reporters: BTreeSet<Rank>,
    /// That of the latest order.
    pub round: u32,
    /// The orders that concern this rank.
    pub orders: VecDeque<Order>,
    /// `None` once no peer is left to hear from.
    inbox: Option<Request<Message>>,
    /// Who wants to time this rank's links, and the tag to tell each by. The first has the turn.
    reservations: VecDeque<(Rank, Tag)>,
    bulk: Option<Payload>,
    last_tag: u64,
}

impl<'a> Session<'a> {
    pub fn new(
        group: &'a Group,
        progress: &'a Progress,
        sample: Option<&Sample>,
        deadline: Instant,
    ) -> Result<Self, Error> {
        let (me, size) = (group.rank(), group.size());
        let absent: RankSet = (0..size).map(Rank).filter(|&rank| absence(group, rank).is_some()).collect();
        let everyone = || (me.0 + 1..size).chain(0..me.0).map(Rank).filter(|&rank| !absent.contains(rank)).collect();
        Ok(Session {
            group,
            progress,
            pattern: Pattern::new(group.allocate(Pattern::room_for(PROBE_BYTES))?),
            peers: sample.map_or_else(everyone, |sample| sample.peers(me).collect()),
            distances: sample.map(Sample::distances),
            absent,
            deadline,
            earliest_deadline: deadline,
            reports: BTreeMap::new(),
            fresh: Vec::new(),
            own_report_is_back: false,
            reporters: BTreeSet::new(),
            round: 0,
            orders: VecDeque::new(),
            inbox: (group.size() > 1).then(|| group.post_recv(ANY_RANK, NOTES, None)),
            reservations: VecDeque::new(),
            bulk: None,
            last_tag: NOTES.0,
        })
    }

    pub fn peers(&self) -> impl Iterator<Item = Rank> + use<> {
        self.peers.clone().into_iter()
    }

    /// How many tested links `rank` is from rank 0.
    pub fn distance(&self, rank: Rank) -> u32 {
        self.distances.as_ref().map_or(rank.0.min(1), |distances| distances[rank.index()])
    }

    pub fn shares_network(&self, rank: Rank) -> bool {
        self.group.placement(rank).1 == self.group.placement(self.group.rank()).1
    }

    /// Takes an order, or on rank 0 gives one, and passes it to those that are further out or report through this rank.
    pub fn order(&mut self, round: u32, order: Order) {
        let (me, note) = (self.group.rank(), Note::Order { round, order: order.clone() });
        let outwards = self.peers().filter(|&peer| self.distance(peer) > self.distance(me));
        outwards
            .chain(self.reporters.iter().copied())
            .collect::<BTreeSet<_>>()
            .iter()
            .for_each(|&to| self.tell(to, &note));
        self.group.flush();
        self.round = round;
        if !matches!(&order, Order::Retest(pairs, _) if !pairs.iter().any(|pair| pair.ranks.contains(&me.0))) {
            self.orders.push_back(order);
        }
    }

    /// The time by which `share` of what is left will have been spent. No phase takes all, so the later ones can run.
    pub fn after(&self, share: f64) -> Instant {
        let now = Instant::now();
        now + self.deadline.saturating_duration_since(now).mul_f64(share)
    }

    pub fn fresh_tag(&mut self) -> Tag {
        self.last_tag += 1;
        Tag(self.last_tag)
    }

    /// Sends `note` without waiting. If it cannot be sent, the wait for its answer will say so.
    pub fn tell(&self, peer: Rank, note: &Note) {
        drop(self.group.post_send(peer, NOTES, postcard::to_stdvec(note).unwrap_or_default()));
    }

    /// Answers the others until `ready` gives something, or until `deadline`.
    pub fn wait<T>(&mut self, deadline: Instant, mut ready: impl FnMut(&mut Self) -> Option<T>) -> Option<T> {
        loop {
            self.serve();
            let result = ready(self);
            self.group.flush();
            let left = deadline.saturating_duration_since(Instant::now());
            if result.is_some() || left.is_zero() {
                return result;
            }
            self.group.progress(left.min(TICK));
        }
    }

    /// Answers the others until `request` ends. `None` means that `deadline` came first.
    pub fn finish<T>(&mut self, request: &mut Request<T>, deadline: Instant) -> Option<Result<T, Error>> {
        self.wait(deadline, |_| request.test().transpose())
    }

    /// Handles the notes that have come.
    pub fn serve(&mut self) {
        while let Some(&(holder, _)) = self.reservations.front()
            && self.group.peer_error(holder).is_some()
        {
            self.release(holder);
        }
        // Bounded, so that a peer that never stops asking cannot hold this rank past its deadline.
        for _ in 0..1024 {
            match self.inbox.as_mut().map(Request::test) {
                Some(Ok(Some(message))) => {
                    self.inbox = Some(self.group.post_recv(ANY_RANK, NOTES, None));
                    if let (sender, Ok(note)) = (message.source(), postcard::from_bytes(message.payload())) {
                        self.handle(sender, note);
                    }
                }
                Some(Err(_)) => self.inbox = None,
                Some(Ok(None)) | None => return,
            }
        }
    }

    fn handle(&mut self, sender: Rank, note: Note) {
        let (group, me) = (self.group, self.group.rank());
        match note {
            Note::Probe { tag } => {
                let payload = self.pattern.message(probe_key(me, sender, Tag(tag)), PROBE_BYTES);
                drop(group.post_send(sender, Tag(tag), payload));
            }
            Note::Reserve { tag } => {
                self.release(sender);
                self.reservations.push_back((sender, Tag(tag)));
                if self.reservations.len() == 1 {
                    self.grant();
                }
            }
            Note::Bulk { tag, bytes } => {
                self.bulk = self.bulk.take().or_else(|| bulk_buffer(group).ok().map(Payload::from));
                if let Some(bulk) = &self.bulk {
                    drop(group.post_send(sender, Tag(tag), bulk.slice(..bytes.min(MAX_BULK_BYTES))));
                }
            }
            Note::Release => self.release(sender),
            Note::Report { from, .. } if from == me.0 => self.own_report_is_back = true,
            Note::Report { from, patience, filed } => {
                self.reporters.insert(sender);
                let is_new = self.reports.get(&from).is_none_or(|known| known.round < filed.round);
                if is_new && from != 0 && from < group.size() && filed.report.is_sound(group.size()) {
                    // A rank that started earlier than this one also gives up earlier.
                    let theirs = Instant::now().checked_add(patience).unwrap_or(self.deadline);
                    self.earliest_deadline = self.earliest_deadline.min(theirs);
                    if me == Rank::ROOT {
                        self.deadline = self.deadline.min(theirs);
                    }
                    self.reports.insert(from, filed);
                    self.fresh.push(from);
                }
            }
            Note::Order { round, order } if round > self.round && me != Rank::ROOT => self.order(round, order),
            Note::Order { .. } => {}
        }
    }

    fn release(&mut self, peer: Rank) {
        let had_turn = self.reservations.front().is_some_and(|&(holder, _)| holder == peer);
        self.reservations.retain(|&(holder, _)| holder != peer);
        if had_turn {
            self.grant();
        }
    }

    fn grant(&self) {
        if let Some(&(peer, tag)) = self.reservations.front() {
            drop(self.group.post_send(peer, tag, Payload::default()));
        }
    }
}

/// The error that names the missing ranks, if the group has formed without `rank`.
pub fn absence(group: &Group, rank: Rank) -> Option<Error> {
    group.peer_error(rank).filter(|error| error.kind() == ErrorKind::Missing)
}

/// Makes a probe's bytes depend on who sends it, to whom, and in answer to what.
pub fn probe_key(from: Rank, to: Rank, tag: Tag) -> u64 {
    (u64::from(from.0) * 1009 + u64::from(to.0) * 101).wrapping_add(tag.0)
}

/// Room for the largest timed message: memory that the transport moves fastest, or else any.
pub fn bulk_buffer(group: &Group) -> Result<Buffer, Error> {
    group.allocate(MAX_BULK_BYTES).or_else(|_| Buffer::try_zeroed(MAX_BULK_BYTES))
}
