//! The one connection to each rank, and what its end means for the group.

use std::time::Duration;

use bytes::Bytes;

use super::closing::Stage;
use super::{CONTROL, Job, JobEvent};
use crate::advert::Identity;
use crate::connection::{End, Notice, Terms};
use crate::frame::Lane;
use crate::handshake::{Cause, Purpose, Refusal};
use crate::mailbox::Source;
use crate::matching::{Tier, match_rails};
use crate::overlay::{FailurePolicy, OverlayAction, news_of};
use crate::{ConnectionId, Error, ErrorKind, Phase, Rank, RankSet, Transport};

/// How long news that a rank has left may take in a small group, before a dial that it refused counts as its failure.
const DOUBT: Duration = Duration::from_millis(500);

/// Why a connection is wanted, which decides what it means if none can be made. Weakest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Need {
    /// As a control link, for which another rank will do.
    #[default]
    Control,
    /// For a receive, which would otherwise wait for a rank that has gone.
    Watch,
    /// For the caller's messages.
    Traffic,
    /// To see whether a rank is alive whose link in the start-up tree broke.
    Suspicion,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Peer {
    pub connection: Option<ConnectionId>,
    need: Need,
    /// Latched: every later operation with the rank gets it.
    pub error: Option<Error>,
    was_ready: bool,
    /// The last collective that this rank had entered when it first wanted the connection.
    wanted_in: u64,
    /// Nothing listened where the rank should be.
    absent: bool,
}

impl<T: Transport> Job<T> {
    /// The error for anything to do with `rank` on one side, if there is one.
    pub(super) fn error_for(&self, side: usize, rank: Rank) -> Option<Error> {
        let peer = self.sides[side].peers.get(&rank);
        if let Some(error) = self.refusal().or_else(|| peer?.error.clone()) {
            return Some(error);
        }
        if peer.is_some_and(|peer| peer.connection.is_some()) {
            return None;
        }
        let overlay = &self.membership.as_ref()?.overlay;
        let (kind, what) = match rank {
            _ if rank.0 >= self.size => {
                return Some(Error::new(
                    ErrorKind::Usage,
                    Phase::Transfer,
                    format!("there is no rank {rank} in a group of {}", self.size),
                ));
            }
            _ if overlay.failed().contains(rank) => (ErrorKind::PeerFailed, "has failed"),
            _ if overlay.left().contains(rank) => (ErrorKind::PeerLeft, "has closed and left"),
            _ => return None,
        };
        Some(Error::new(kind, Phase::Transfer, format!("{} {what}", self.describe(&rank.into()))).blaming(rank))
    }

    /// The connection to `rank`, which is started if need be. If that rank is known to want it too, only one dials.
    pub(super) fn link(&mut self, side: usize, rank: Rank, need: Need, mutual: bool) -> Result<ConnectionId, Error> {
        if let Some(error) = self.error_for(side, rank) {
            return Err(error);
        }
        let Some(membership) = &self.membership else { return Err(super::closing::not_joined()) };
        let (me, roster, now) = (membership.rank, &membership.roster, self.control().now());
        let super::Side { hub, peers, .. } = &mut self.sides[side];
        let peer = peers.entry(rank).or_default();
        peer.need = peer.need.max(need);
        if let Some(connection) = peer.connection {
            return Ok(connection);
        }
        let identity = roster.entry(rank).and_then(|entry| match side {
            CONTROL => Some(entry.identity),
            _ => Some(Identity { advert: entry.data?, ..entry.identity }),
        });
        let malformed = || {
            Error::new(ErrorKind::Protocol, Phase::Connect, format!("the roster's entry for rank {rank} is malformed"))
        };
        // Each rank dials about half of the others.
        let waits = mutual && (me < rank) == (me.0 ^ rank.0).count_ones().is_multiple_of(2);
        let hold_back =
            (Duration::from_secs(1) + Duration::from_millis(10) * self.size.min(2000)).min(self.connect_timeout / 4);
        hub.shared.now = now;
        let connection = hub.open(Terms {
            purpose: Purpose::Pair { epoch: roster.epoch(), local: me, peer: rank },
            peer: identity.ok_or_else(malformed)?,
            serial: 0,
            connector: me <= rank,
            pinned: None,
            hold_back: if waits { hold_back } else { Duration::ZERO },
            timeout: self.connect_timeout,
        });
        peer.wanted_in = self.last_collective;
        Ok(*peer.connection.insert(connection))
    }

    /// Like `link`, for a message. It is the steady path.
    #[inline]
    pub(super) fn route(&mut self, side: usize, rank: Rank) -> Result<ConnectionId, Error> {
        match self.sides[side].peers.get(&rank) {
            Some(&Peer { connection: Some(connection), was_ready: true, error: None, .. }) if self.is_running() => {
                Ok(connection)
            }
            _ => self.link(side, rank, Need::Traffic, false),
        }
    }

    /// Starts the connection to `rank`.
    pub fn connect(&mut self, rank: Rank) {
        self.want(rank, false);
    }

    /// Starts the connection to every other rank at once. It is quickest if every rank does the same.
    pub fn connect_all(&mut self) {
        let (me, size) = (self.rank().map_or(0, |rank| rank.0), self.size);
        (1..size).for_each(|step| self.want(Rank((me + step) % size), true));
    }

    /// How many more links a full mesh takes: one for each rail that is tried at once and is not up.
    pub fn links_lacking(&self) -> usize {
        let (Some(membership), hub) = (&self.membership, &self.sides[CONTROL].hub) else { return 0 };
        let lacking = |rank: Rank| {
            let theirs = membership.roster.entry(rank)?.identity.advert;
            let bypass = hub.shared.capabilities.local_bypass;
            let rails = match_rails(&hub.shared.me.advert, &theirs, membership.rank < rank, bypass);
            let connection = self.sides[CONTROL].peers.get(&rank).and_then(|peer| hub.get(peer.connection?));
            let wanted = rails.iter().filter(|rail| rail.tier <= Tier::Routed).count();
            wanted.checked_sub(connection.map_or(0, |connection| connection.link_count()))
        };
        (0..self.size).map(Rank).filter(|&rank| rank != membership.rank).filter_map(lacking).sum()
    }

    fn want(&mut self, rank: Rank, mutual: bool) {
        let side = self.side_of(Lane::User);
        if let Ok(connection) = self.link(side, rank, Need::Traffic, mutual) {
            if !mutual {
                self.hurry(side, connection);
            }
            if !self.sides[side].peers[&rank].was_ready {
                self.unconnected.insert(rank);
            }
        }
    }

    fn hurry(&mut self, side: usize, connection: ConnectionId) {
        self.sides[side].hub.with(connection, |connection, shared| connection.hurry(shared.now));
    }

    /// Whether the connection to `rank` has been proven, or why it will not be. A rank may have left since.
    pub fn poll_connect(&self, rank: Rank) -> Result<bool, Error> {
        let side = self.side_of(Lane::User);
        let was_ready =
            Some(rank) == self.rank() || self.sides[side].peers.get(&rank).is_some_and(|peer| peer.was_ready);
        self.error_for(side, rank)
            .filter(|error| !was_ready || error.kind() != ErrorKind::PeerLeft)
            .map_or(Ok(was_ready), Err)
    }

    /// The ranks to which a connection was asked for, and is neither ready nor failed.
    pub fn unconnected(&self) -> &RankSet {
        &self.unconnected
    }

    /// Says that a receive from `source` is dragging on. That rank is dialled, so that its absence would be seen.
    pub fn note_slow_wait(&mut self, source: Option<Rank>) {
        if let Some(rank) = source.filter(|&rank| Some(rank) != self.rank()) {
            let _ = self.link(CONTROL, rank, Need::Watch, false);
        }
    }

    pub(super) fn suspect(&mut self, rank: Rank) {
        if let Ok(connection) = self.link(CONTROL, rank, Need::Suspicion, false) {
            self.hurry(CONTROL, connection);
        }
    }

    pub(super) fn handle_pair_notice(&mut self, side: usize, connection: ConnectionId, rank: Rank, notice: Notice) {
        let (now, carries_data) = (self.now, side == self.side_of(Lane::User));
        let Some(membership) = &mut self.membership else { return };
        let peer = self.sides[side].peers.entry(rank).or_default();
        // A rank's connection to itself has two ends here, and the dialling one stands for both.
        if rank == membership.rank && peer.connection != Some(connection) {
            return;
        }
        match notice {
            Notice::Ready { .. } => {
                (peer.connection, peer.was_ready) = (Some(connection), true);
                if side == CONTROL {
                    membership.overlay.handle_linked(rank);
                }
                if carries_data {
                    self.unconnected.remove(rank);
                }
                self.handle_late_connection(side, connection);
            }
            Notice::Control(bytes) => {
                if let Err(malformed) = membership.overlay.handle_message(rank, &bytes, now) {
                    let text = format!("{} broke the protocol: {malformed}", self.describe(&rank.into()));
                    self.report(Error::new(ErrorKind::Protocol, Phase::Transfer, text).blaming(rank), false);
                }
            }
            Notice::RailUp(rail) if carries_data => self.push_event(JobEvent::RailUp(rank, rail)),
            Notice::RailDown(rail, why) if carries_data => {
                self.push_event(JobEvent::RailDown(rank, rail, crate::printable(&why)))
            }
            Notice::RailUp(_) | Notice::RailDown(..) => {}
            Notice::Ended { end, error, was_open, absent } => {
                (peer.connection, peer.absent) = (None, absent);
                let (need, latched) = (peer.need, peer.error.is_some());
                if latched || !self.is_running() {
                    // A control link that was still being made carried nothing, and its rank may simply have left.
                    let matters = was_open || (need >= Need::Traffic && !self.may_have_finished(rank));
                    if matches!(end, End::Failed(_)) && !latched && matters {
                        self.close_error.get_or_insert(error);
                    }
                } else {
                    self.handle_pair_ended(side, rank, end, error, was_open, need);
                }
            }
        }
    }

    fn handle_pair_ended(&mut self, side: usize, rank: Rank, end: End, error: Error, was_open: bool, need: Need) {
        let (now, fails_group) = (self.now, self.policy == FailurePolicy::FailGroup);
        let Some(overlay) = self.membership.as_mut().map(|membership| &mut membership.overlay) else { return };
        match end {
            End::Left { goodbye: true } if side == CONTROL => overlay.handle_left(rank, now),
            // Its goodbye was lost, but others have heard it.
            End::Failed(_) if overlay.left().contains(rank) => {
                let error = self.left_error(rank);
                self.latch(side, rank, &error, false);
                return self.check_alone();
            }
            End::Condemned(error) => {
                let me = self.rank().into_iter().collect::<RankSet>();
                return self.report(error.blaming(me), false);
            }
            End::Failed(_) if was_open => return self.report(error, false),
            End::Failed(_) if error.kind() == ErrorKind::Exhausted && fails_group => {
                let me = self.rank().into_iter().collect::<RankSet>();
                let text = format!("{} {error}", self.describe(&me));
                return self.report(Error::new(ErrorKind::Exhausted, Phase::Connect, text).blaming(me), true);
            }
            End::Failed(_) if need == Need::Suspicion => {
                let text = format!("{error}; it died just as the group formed");
                return self.report(Error::new(ErrorKind::PeerFailed, Phase::Connect, text).blaming(rank), false);
            }
            _ if side == CONTROL => overlay.handle_vanished(rank, now),
            _ => {}
        }
        match end {
            End::Failed(_) if need == Need::Control => {}
            End::Failed(_) => {
                if need == Need::Traffic && fails_group {
                    let slower = Duration::from_millis(2) * self.size.min(5000);
                    self.doubts.push_back((now + DOUBT + slower, rank, error.clone()));
                }
                // A receive is watched over the control side, whichever carries it.
                let sides = if side == CONTROL { 0..self.sides.len() } else { side..side + 1 };
                sides.for_each(|side| self.latch(side, rank, &error, false));
            }
            _ => self.latch(side, rank, &error, false),
        }
        self.check_alone();
    }

    /// Fails all that has to do with `rank` on one side, now and from now on. A connection that has been proven is
    /// left to bring its own news, after what it still carries, unless the rank is `condemned`.
    fn latch(&mut self, side: usize, rank: Rank, error: &Error, condemned: bool) {
        let carries_data = side == self.side_of(Lane::User);
        let super::Side { hub, peers, .. } = &mut self.sides[side];
        let peer = peers.entry(rank).or_default();
        if peer.error.is_some()
            || (!condemned && peer.connection.and_then(|id| hub.get(id)).is_some_and(|live| live.is_open()))
        {
            return;
        }
        peer.error = Some(error.clone());
        peer.connection.and_then(|connection| hub.with(connection, |connection, _| connection.kill(error.clone())));
        let cause = if condemned {
            Cause::Condemned
        } else if error.kind() == ErrorKind::PeerLeft {
            Cause::Leaving
        } else {
            Cause::Unwanted
        };
        hub.door.barred.insert(rank, Refusal::new(cause, error.message()));
        hub.shared.mailbox.fail_topics(|topic| topic.source == Source::Rank(rank), error);
        if carries_data {
            self.unconnected.remove(rank);
        }
        self.changes += 1;
    }

    fn left_error(&self, rank: Rank) -> Error {
        let text = format!("{} has closed and left", self.describe(&rank.into()));
        Error::new(ErrorKind::PeerLeft, Phase::Transfer, text).blaming(rank)
    }

    /// The ranks of `set` that one side has dealings with.
    fn known_among(&self, side: usize, set: &RankSet) -> Vec<Rank> {
        let side = &self.sides[side];
        if set.len() == 1 {
            return set.iter().collect();
        }
        let mut ranks: RankSet = side.peers.keys().copied().collect();
        ranks.merge(&side.hub.shared.mailbox.awaited_ranks());
        ranks.iter().filter(|&rank| set.contains(rank)).collect()
    }

    fn check_alone(&mut self) {
        let connected = |side: &super::Side<T>| {
            side.peers.iter().any(|(&rank, peer)| peer.connection.is_some() && Some(rank) != self.rank())
        };
        if self.sides.iter().any(connected) || !self.membership.as_ref().is_some_and(|m| m.overlay.is_alone()) {
            return;
        }
        let error =
            self.alone.insert(Error::new(ErrorKind::PeerLeft, Phase::Transfer, "every other rank has left or failed"));
        for side in &mut self.sides {
            side.hub.shared.mailbox.fail_topics(|topic| topic.source == Source::Any, error);
        }
    }

    /// Whether a rank that was not there to be dialled may have passed a later collective and closed.
    ///
    /// A closing rank can no longer hear that news. If the other has died instead, its own neighbours report it.
    pub(super) fn may_have_finished(&self, rank: Rank) -> bool {
        let mut peers = self.sides.iter().filter_map(|side| side.peers.get(&rank));
        peers.any(|peer| peer.absent && peer.wanted_in < self.last_collective)
            || self.membership.as_ref().is_some_and(|membership| membership.overlay.left().contains(rank))
    }

    /// Tells the group of the ranks that could not be dialled, and are not known to have left by `until`.
    pub(super) fn voice_doubts(&mut self, until: crate::Time) {
        while let Some((_, rank, error)) = self.doubts.pop_front_if(|doubt| doubt.0 <= until) {
            if !self.membership.as_ref().is_some_and(|membership| membership.overlay.left().contains(rank)) {
                self.report(error, false);
            }
        }
    }

    /// Tells every rank of a failure.
    pub(super) fn report(&mut self, error: Error, fatal: bool) {
        match &mut self.membership {
            Some(membership) if self.stage == Stage::Running => {
                membership.overlay.handle_failure(error, fatal, self.now)
            }
            // Ranks that did get the roster may be dialling this one, and should hear why it has none.
            None if !error.blamed().is_empty() => self.handle_group_failed(error.clone(), news_of(&error, true)),
            _ => self.handle_group_failed(error, Bytes::new()),
        }
    }

    pub(super) fn run_overlay_action(&mut self, action: OverlayAction) {
        match action {
            OverlayAction::Link { rank, mutual } => {
                let linked =
                    self.link(CONTROL, rank, Need::Control, mutual).map(|_| self.sides[CONTROL].peers[&rank].was_ready);
                match (linked, &mut self.membership) {
                    (Ok(true), Some(membership)) => membership.overlay.handle_linked(rank),
                    (Err(_), Some(membership)) => membership.overlay.handle_vanished(rank, self.now),
                    _ => {}
                }
            }
            OverlayAction::Send(rank, bytes) => {
                let side = &mut self.sides[CONTROL];
                if let Some(connection) = side.peers.get(&rank).and_then(|peer| peer.connection) {
                    side.hub.with(connection, |connection, _| connection.send_control(&bytes, false));
                }
            }
            OverlayAction::Left(ranks) => {
                for side in 0..self.sides.len() {
                    for rank in self.known_among(side, &ranks) {
                        if self.sides[side].peers.get(&rank).is_none_or(|peer| peer.error.is_none()) {
                            self.latch(side, rank, &self.left_error(rank), false);
                        }
                    }
                }
                ranks.iter().take(super::MAX_EVENTS).for_each(|rank| self.push_event(JobEvent::PeerLeft(rank)));
                self.check_alone();
            }
            OverlayAction::PeerFailed(error) => {
                self.condemn(&error);
                self.push_event(JobEvent::PeerFailed(error));
                self.check_alone();
            }
            OverlayAction::GroupFailed(error, news) => self.handle_group_failed(error, news),
        }
    }

    pub(super) fn condemn(&mut self, error: &Error) {
        for side in 0..self.sides.len() {
            for rank in self.known_among(side, error.blamed()) {
                self.latch(side, rank, error, true);
            }
        }
    }
}
