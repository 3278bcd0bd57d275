//! The control links of a running group, and the news that travels on them.
//!
//! Each rank keeps a link to some of the ranks that differ from it in one bit, and to its two neighbours in the ring:
//! O(log N) links, with many paths between any two ranks. When a neighbour goes, the next rank that is still there takes
//! its place. Failures are passed on at once. Departures, and who has entered a stalled collective, are sets that only
//! grow, and are passed on after a pause that lets many changes travel together.

pub(crate) mod calls;
mod chords;
mod renewal;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;

use self::chords::chords;
use crate::codec::{PutRanks, ReadRanks};
use wireup_core::internal::{Decoded, Malformed, Put, Reader};
use wireup_core::{Error, ErrorKind, FailurePolicy, Phase, Rank, RankSet, Time};

/// How many stalled collectives are followed at once.
const MAX_STALLS: usize = 4;
/// How many failures are kept, with their causes, for a new neighbour. Of the others it hears only the ranks.
const MAX_KEPT_FAILURES: usize = 64;
const NEWS: u8 = 16;

/// Each round of gossip wakes every rank, so a larger group has fewer.
pub(crate) fn gossip_pause(size: u32) -> Duration {
    Duration::from_millis(25) + Duration::from_micros(100) * size.min(5000)
}

/// When a collective counts as stalled: late enough that one of a loaded job is not slowed by talk about it.
pub(crate) fn stall_delay(size: u32, patience: Option<Duration>) -> Duration {
    let usual = Duration::from_millis(500) + Duration::from_millis(2) * size.min(5000);
    patience.map_or(usual, |patience| usual.min(patience / 4))
}

/// What an [`Overlay`] asks its driver to do, or tells it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum OverlayAction {
    /// Have a connection to this rank, and report what becomes of it. It is `mutual` if that rank wants one too.
    Link {
        /// The neighbour.
        rank: Rank,
        /// Whether it is known to be asking for the same link.
        mutual: bool,
    },
    /// Send a control message.
    Send(Rank, Bytes),
    /// These ranks have closed.
    Left(RankSet),
    /// The ranks that this error blames have failed, and the group goes on.
    PeerFailed(Error),
    /// A rank that had failed is now known to be dead.
    Proven,
    /// The group has failed. The message is the news of it, for every connection that is not a control link.
    GroupFailed(Error, Bytes),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct News {
    /// The sender has taken the receiver as a neighbour, and wants all that it knows.
    subscribes: bool,
    /// Each with whether it fails the group under any policy.
    failures: Vec<(bool, Error)>,
    failed: RankSet,
    left: RankSet,
    /// Those of the failed that will never take part anywhere again. It is left out if there are none.
    proven: RankSet,
    /// Every rank has entered every collective up to this one.
    passed: u64,
    /// Who is known to have entered each stalled collective.
    stalls: BTreeMap<u64, RankSet>,
}

impl News {
    fn encode(&self) -> Bytes {
        let mut out = vec![NEWS];
        out.flag(self.subscribes).u16(self.failures.len() as u16);
        for (fatal, error) in &self.failures {
            out.flag(*fatal).error(error);
        }
        out.ranks(&self.failed).ranks(&self.left).u64(self.passed).u8(self.stalls.len() as u8);
        for (&number, entered) in &self.stalls {
            out.u64(number).ranks(entered);
        }
        if !self.proven.is_empty() {
            out.ranks(&self.proven);
        }
        out.into()
    }

    fn decode(bytes: &[u8], size: u32) -> Decoded<News> {
        let reader = &mut Reader(bytes);
        if reader.u8()? != NEWS {
            return Err(Malformed("a control message is of no known kind"));
        }
        let subscribes = reader.flag()?;
        let failures = (0..reader.u16()?).map(|_| Ok((reader.flag()?, reader.error(size)?))).collect::<Decoded<_>>()?;
        let (failed, left, passed) = (reader.ranks(size)?, reader.ranks(size)?, reader.u64()?);
        let stalls = (0..reader.u8()?).map(|_| Ok((reader.u64()?, reader.ranks(size)?))).collect::<Decoded<_>>()?;
        let proven = if reader.0.is_empty() { RankSet::new() } else { reader.ranks(size)? };
        Ok(News { subscribes, failures, failed, left, proven, passed, stalls })
    }
}

/// The control message that tells of one failure.
pub(crate) fn news_of(error: &Error, fatal: bool) -> Bytes {
    News { failures: vec![(fatal, error.clone())], ..News::default() }.encode()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Neighbour {
    /// Its link is not ready. If it is a stand-in, it does not know that it is a neighbour.
    Awaited {
        stand_in: bool,
    },
    Linked,
}

/// One rank's view of the group. Inputs are `handle_*`; after any, drain [`poll_action`](Self::poll_action).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Overlay {
    me: Rank,
    size: u32,
    policy: FailurePolicy,
    neighbours: BTreeMap<Rank, Neighbour>,
    known: News,
    /// Ranks that this one cannot link to. That is no proof of anything, so it is told to nobody.
    vanished: RankSet,
    /// Closing or failed: it passes nothing on, and repairs nothing.
    stopped: bool,
    /// The last collective that this rank has entered, and when to say that it is stalled there.
    entered: u64,
    stalled_at: Time,
    /// Its caller's patience, until that time has been worked out.
    untimed: Option<Option<Duration>>,
    gossip_at: Time,
    repair_at: Time,
    actions: VecDeque<OverlayAction>,
}

impl Overlay {
    /// Starts, by asking for the links of rank `me` in a group of `size`.
    pub fn new(me: Rank, size: u32, policy: FailurePolicy) -> Overlay {
        Overlay::without(me, size, policy, RankSet::new())
    }

    /// The same for a rank that comes later, when some have `failed`.
    pub(crate) fn without(me: Rank, size: u32, policy: FailurePolicy, failed: RankSet) -> Overlay {
        let (known, (neighbours, vanished, actions)) = (News { failed, ..News::default() }, Default::default());
        let never = Time::NEVER;
        let mut overlay = Overlay {
            me,
            size,
            policy,
            neighbours,
            known,
            vanished,
            stopped: false,
            entered: 0,
            stalled_at: never,
            untimed: None,
            gossip_at: never,
            repair_at: never,
            actions,
        };
        overlay.repair();
        overlay
    }

    /// The next thing to do.
    #[inline]
    pub fn poll_action(&mut self) -> Option<OverlayAction> {
        self.actions.pop_front()
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due.
    #[inline]
    pub fn next_deadline(&self) -> Time {
        if self.stopped { Time::NEVER } else { self.stalled_at.min(self.gossip_time()).min(self.repair_at) }
    }

    /// Inside a collective, departures are those of ranks that have passed it. That news waits until this one has too.
    #[inline]
    fn gossip_time(&self) -> Time {
        if self.stalled_at < Time::NEVER && self.known.stalls.is_empty() { Time::NEVER } else { self.gossip_at }
    }

    /// Whether this rank is closing, or the group has failed.
    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// Whether every control link is ready.
    pub fn is_linked(&self) -> bool {
        self.repair_at == Time::NEVER && self.neighbours.values().all(|&neighbour| neighbour == Neighbour::Linked)
    }

    /// Whether `rank` is at the other end of a control link.
    pub fn is_neighbour(&self, rank: Rank) -> bool {
        self.neighbours.contains_key(&rank)
    }

    /// The ranks at the other ends of the control links.
    pub fn neighbours(&self) -> impl Iterator<Item = Rank> {
        self.neighbours.keys().copied()
    }

    /// Whether a link to `rank` has been asked for in place of another, and is not ready.
    pub(crate) fn awaits_stand_in(&self, rank: Rank) -> bool {
        self.neighbours.get(&rank) == Some(&Neighbour::Awaited { stand_in: true })
    }

    /// The ranks known to have closed.
    pub fn left(&self) -> &RankSet {
        &self.known.left
    }

    /// The ranks known to have failed.
    pub fn failed(&self) -> &RankSet {
        &self.known.failed
    }

    /// Whether no other rank is left, as far as this one can find out.
    pub fn is_alone(&self) -> bool {
        let mut gone = self.vanished.clone();
        gone.merge(&self.known.left);
        gone.merge(&self.known.failed);
        self.size > 1 && gone.complement(self.size).iter().all(|rank| rank == self.me)
    }

    /// The oldest stalled collective, and who is not known to have entered it.
    pub fn stall(&self) -> Option<(u64, RankSet)> {
        self.known.stalls.first_key_value().map(|(&number, entered)| (number, entered.complement(self.size)))
    }

    /// Who is not known to have entered collective `number`, once it has stalled for long enough to ask.
    pub fn not_entered(&self, number: u64) -> Option<RankSet> {
        self.known.stalls.get(&number).map(|entered| entered.complement(self.size))
    }

    fn is_gone(&self, rank: Rank) -> bool {
        self.known.left.contains(rank) || self.known.failed.contains(rank) || self.vanished.contains(rank)
    }

    pub(crate) fn pause(&self) -> Duration {
        gossip_pause(self.size)
    }

    /// Asks for the links that are missing.
    fn repair(&mut self) {
        self.repair_at = Time::NEVER;
        let (me, size) = (self.me.0, self.size);
        let cube = chords(me, size).map(|rank| (rank, 1));
        for (first, step) in cube.chain([((me + 1) % size, 1), ((me + size - 1) % size, size - 1)]) {
            let onwards = std::iter::successors(Some(first), |rank| Some((rank + step) % size)).map(Rank);
            let Some(rank) = onwards.take_while(|&rank| rank != self.me).find(|&rank| !self.is_gone(rank)) else {
                continue;
            };
            if !self.is_neighbour(rank) {
                self.neighbours.insert(rank, Neighbour::Awaited { stand_in: rank.0 != first });
                self.actions.push_back(OverlayAction::Link { rank, mutual: rank.0 == first });
            }
        }
    }

    /// Drops the neighbours that have gone. Others are found after a pause, since at the end of a job all are going.
    fn prune(&mut self, now: Time) {
        let gone: Vec<Rank> = self.neighbours.keys().copied().filter(|&rank| self.is_gone(rank)).collect();
        for rank in gone {
            self.neighbours.remove(&rank);
            let pause = if self.vanished.contains(rank) {
                Duration::ZERO
            } else {
                self.pause() * 8 + Duration::from_millis(1) * self.size.min(5000)
            };
            self.repair_at = self.repair_at.min(now + pause);
        }
    }

    fn tell(&mut self, message: &Bytes) {
        self.actions.extend(self.neighbours.keys().map(|&rank| OverlayAction::Send(rank, message.clone())));
    }

    fn changed(&mut self, now: Time) {
        self.gossip_at = self.gossip_at.min(now + self.pause());
    }

    /// A connection to `rank` is ready, whoever asked for it.
    pub fn handle_linked(&mut self, rank: Rank) {
        // It could not be dialled, but can dial, and takes its place again.
        if self.vanished.contains(rank) {
            self.vanished.remove(rank);
            self.repair_at = Time::ZERO;
        }
        let Some(Neighbour::Awaited { stand_in }) = self.neighbours.get(&rank).copied() else { return };
        self.neighbours.insert(rank, Neighbour::Linked);
        if stand_in || self.known != News::default() {
            self.actions
                .push_back(OverlayAction::Send(rank, News { subscribes: stand_in, ..self.known.clone() }.encode()));
        }
    }

    /// `rank` has said goodbye.
    pub fn handle_left(&mut self, rank: Rank, now: Time) {
        if self.known.left.insert(rank) {
            self.actions.push_back(OverlayAction::Left(rank.into()));
            self.changed(now);
            self.prune(now);
        }
    }

    /// No link to `rank` could be made.
    pub fn handle_vanished(&mut self, rank: Rank, now: Time) {
        self.vanished.insert(rank);
        self.prune(now);
    }

    /// The ranks that `error` blames have failed. If it is `fatal`, the group fails whatever the policy.
    pub fn handle_failure(&mut self, error: Error, fatal: bool, now: Time) {
        if self.stopped || !(self.known.failed.merge(error.blamed()) || fatal) {
            return;
        }
        let proven = error.blamed().iter().filter(|&rank| self.known.proven.contains(rank)).collect();
        let message = News { failures: vec![(fatal, error.clone())], proven, ..News::default() }.encode();
        self.tell(&message);
        let ends = self.ends(self.me, &error, fatal);
        if ends || self.known.failures.len() < MAX_KEPT_FAILURES {
            self.known.failures.push((fatal, error.clone()));
        }
        self.stopped = ends;
        self.actions.push_back(if ends {
            OverlayAction::GroupFailed(error, message)
        } else {
            OverlayAction::PeerFailed(error)
        });
        self.prune(now);
    }

    /// A control message has arrived from `from`.
    pub fn handle_message(&mut self, from: Rank, bytes: &[u8], now: Time) -> Result<(), Malformed> {
        if self.stopped {
            return Ok(());
        }
        let news = News::decode(bytes, self.bound())?;
        if news.subscribes {
            self.neighbours.insert(from, Neighbour::Linked);
            self.actions.push_back(OverlayAction::Send(from, self.known.encode()));
        }
        self.note_proven(&news.proven);
        for (fatal, error) in news.failures {
            self.handle_failure(error, fatal, now);
        }
        let unknown =
            |set: &RankSet, known: &RankSet| set.iter().filter(|&rank| !known.contains(rank)).collect::<RankSet>();
        let failed = unknown(&news.failed, &self.known.failed);
        if !failed.is_empty() {
            let error = Error::new(
                ErrorKind::PeerFailed,
                Phase::Transfer,
                format!("rank {from} reports that ranks {failed} have failed"),
            );
            self.handle_failure(error.blaming(failed), false, now);
        }
        let left = unknown(&news.left, &self.known.left);
        if self.known.left.merge(&left) {
            self.actions.push_back(OverlayAction::Left(left));
            self.changed(now);
            self.prune(now);
        }
        if news.passed > self.known.passed {
            self.pass(news.passed, true, now);
        }
        for (number, entered) in news.stalls {
            self.note_entered(number, &entered, now);
        }
        Ok(())
    }

    /// Like [`handle_message`](Self::handle_message) for a rank that is closing, which only takes note of who has left.
    /// Gives the failure for which `from` is about to go, if it tells of one.
    pub fn overhear(&mut self, from: Rank, bytes: &[u8]) -> Option<Error> {
        let news = News::decode(bytes, self.bound()).ok()?;
        self.known.left.merge(&news.left);
        news.failures.into_iter().find(|(fatal, error)| self.ends(from, error, *fatal)).map(|failure| failure.1)
    }

    /// Whether a failure has ended the group for this rank, while the others go on.
    pub fn has_failed_alone(&self) -> bool {
        let is_own = |(fatal, error): &(bool, Error)| !fatal && error.blamed().contains(self.me);
        self.policy != FailurePolicy::FailGroup && self.known.failures.last().is_some_and(is_own)
    }

    /// Whether a failure ends the group for `rank`.
    fn ends(&self, rank: Rank, error: &Error, fatal: bool) -> bool {
        fatal || self.policy == FailurePolicy::FailGroup || error.blamed().contains(rank)
    }

    fn pass(&mut self, number: u64, tell: bool, now: Time) {
        self.known.passed = self.known.passed.max(number);
        if self.known.stalls.first_key_value().is_some_and(|(&oldest, _)| oldest <= number) {
            self.known.stalls.retain(|&stalled, _| stalled > number);
            if tell {
                self.changed(now);
            }
        }
    }

    fn note_entered(&mut self, number: u64, ranks: &RankSet, now: Time) {
        let stalls = &mut self.known.stalls;
        let crowded_out = stalls.len() >= MAX_STALLS && stalls.last_key_value().is_some_and(|(&last, _)| last < number);
        if number <= self.known.passed || crowded_out {
            return;
        }
        let entered = stalls.entry(number).or_default();
        let grew = entered.merge(ranks) | (self.entered >= number && entered.insert(self.me));
        if entered.len() == self.size as usize {
            self.pass(number, true, now);
        } else if grew {
            self.changed(now);
        }
        if self.known.stalls.len() > MAX_STALLS {
            self.known.stalls.pop_last();
        }
    }

    /// This rank has entered collective `number`, and will wait for it at most `patience`.
    #[inline]
    pub fn handle_entered(&mut self, number: u64, patience: Option<Duration>, now: Time) {
        self.entered = self.entered.max(number);
        self.untimed = Some(patience);
        if self.known.stalls.contains_key(&number) {
            self.note_entered(number, &RankSet::new(), now);
        }
    }

    /// Starts the clock for a collective that has been entered, and still waits. Most are over before that is needed.
    #[inline]
    pub fn time_wait(&mut self, now: Time) {
        if let Some(patience) = self.untimed.take() {
            self.stalled_at = self.stalled_at.min(now + stall_delay(self.size, patience));
        }
    }

    /// This rank is done with collective `number`. If that was a barrier, every rank has entered it.
    #[inline]
    pub fn handle_finished(&mut self, number: u64, was_barrier: bool, now: Time) {
        if number >= self.entered {
            (self.stalled_at, self.untimed) = (Time::NEVER, None);
        }
        if was_barrier {
            self.pass(number, false, now);
        }
    }

    /// Acts on the deadlines that have passed.
    pub fn handle_timeout(&mut self, now: Time) {
        if self.stopped {
            return;
        }
        if self.stalled_at <= now {
            self.stalled_at = Time::NEVER;
            self.note_entered(self.entered, &RankSet::new(), now);
        }
        if self.repair_at <= now {
            self.repair();
        }
        if self.gossip_time() <= now {
            self.gossip_at = Time::NEVER;
            self.tell(&News { failures: Vec::new(), failed: RankSet::new(), ..self.known.clone() }.encode());
        }
    }

    /// This rank is closing.
    pub fn close(&mut self) {
        self.stopped = true;
    }
}
