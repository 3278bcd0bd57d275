//! A rank among the others, once the roster has arrived: its connections to them, and the news of them, joined up.

mod calling;
mod ends;
mod moves;
mod outcome;
mod peers;
pub(crate) mod renewal;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use wireup_core::internal::{Countdown, Decoded, Incarnation, Malformed, Source, Tier, candidates};
use wireup_core::{ConnectionId, Error, ErrorKind, FailurePolicy, Phase, Rank, RankSet, Time};

use self::calling::Calling;
use self::moves::{MOVES, Moves};
pub(crate) use self::outcome::Need;
use self::peers::Peers;
use crate::gate::{CONTROL, Hub};
use crate::overlay::calls::CallMessage;
use crate::overlay::{Overlay, OverlayAction};
use crate::rendezvous::describe_ranks;
use crate::roster::{Entry, Roster};

/// What the rest of the job has to act on.
pub(crate) enum MemberNews {
    /// The control links have taken over from the start-up tree.
    Linked,
    Left(RankSet),
    PeerFailed(Error),
    /// A rank that had failed is now known to be dead.
    Proven,
    /// With the news of it, for every connection.
    GroupFailed(Error, Bytes),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Standing {
    Running,
    /// It still listens, but tells the group nothing more.
    Closing,
    Failed,
}

/// Inputs are `handle_*`; after any, drain [`poll`](Members::poll).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Members {
    peers: Peers,
    overlay: Overlay,
    calling: Calling,
    policy: FailurePolicy,
    standing: Standing,
    is_linked: bool,
    /// The ranks to which a connection for messages was asked for, and is neither ready nor failed.
    unconnected: RankSet,
    /// Ranks that could not be dialled, and when to tell the group if no news of their leaving has come.
    doubts: VecDeque<(Countdown, Rank, Error)>,
    /// Each connection that has ended with messages unacknowledged, and whether it had been proven.
    losses: Vec<(Rank, bool, Error)>,
    /// The error for a receive from any rank, once no other is left.
    alone: Option<Error>,
    last_collective: u64,
    /// By seat, the rank that each newcomer was launched with.
    names: BTreeMap<Rank, Rank>,
}

impl Members {
    /// Opens the gates to the roster's ranks that have not `failed`, and asks for the control links.
    pub fn new(
        roster: Roster,
        me: Rank,
        failed: RankSet,
        policy: FailurePolicy,
        connect_timeout: Duration,
        now: Time,
        hubs: &mut [Hub],
    ) -> Members {
        for hub in hubs.iter_mut() {
            hub.change_gate(|gate| gate.membership = Some((roster.clone(), me)));
        }
        let peers = Peers::new(roster, me, connect_timeout);
        let members = Members {
            overlay: Overlay::without(me, peers.roster.size(), policy, failed),
            calling: Calling::new(now + peers.head_start()),
            peers,
            policy,
            standing: Standing::Running,
            is_linked: false,
            unconnected: RankSet::new(),
            doubts: VecDeque::new(),
            losses: Vec::new(),
            alone: None,
            last_collective: 0,
            names: BTreeMap::new(),
        };
        if policy == FailurePolicy::Recover {
            members.shut_out_the_failed(hubs);
        }
        members
    }

    pub fn roster(&self) -> &Roster {
        &self.peers.roster
    }

    fn size(&self) -> u32 {
        self.peers.roster.size()
    }

    /// What the group knows of its ranks.
    #[inline]
    pub fn overlay(&self) -> &Overlay {
        &self.overlay
    }

    pub fn is_linked(&self) -> bool {
        self.is_linked
    }

    pub fn unconnected(&self) -> &RankSet {
        &self.unconnected
    }

    pub fn describe(&self, ranks: &RankSet) -> String {
        let host = |seat| Some(self.roster().entry(seat)?.identity.host).filter(|host| !host.is_empty());
        if self.names.is_empty() {
            return describe_ranks(ranks, host);
        }
        let seats: BTreeMap<Rank, Rank> = ranks.iter().map(|seat| (self.name(seat), seat)).collect();
        describe_ranks(&seats.keys().copied().collect(), |name| host(*seats.get(&name)?))
    }

    /// Who has failed and who has left, in words, if anyone has.
    pub fn gone(&self) -> Option<String> {
        let sets = [(self.overlay.failed(), "failed"), (self.overlay.left(), "left")];
        let say = |(ranks, what): (&RankSet, &str)| {
            format!("{} {} {what}", self.describe(ranks), if ranks.len() == 1 { "has" } else { "have" })
        };
        sets.into_iter().filter(|set| !set.0.is_empty()).map(say).reduce(|all, next| format!("{all}, and {next}"))
    }

    #[inline]
    pub fn rank_of(&self, source: Source) -> Option<Rank> {
        self.peers.rank_of(source)
    }

    pub fn connection(&self, side: usize, rank: Rank) -> Option<ConnectionId> {
        self.peers.connection(side, rank)
    }

    /// Whether the connection to `rank` has ever been ready.
    pub fn was_ready(&self, side: usize, rank: Rank) -> bool {
        self.peers.get(rank).is_some_and(|peer| peer.contacts[side].was_ready)
    }

    /// Why `rank` itself can take no more part on one side, if it cannot.
    pub fn error_for(&self, side: usize, rank: Rank) -> Option<Error> {
        match self.peers.get(rank) {
            Some(peer) if peer.error(side).is_some() => peer.error(side).cloned(),
            Some(peer) if peer.contacts[side].connection.is_some() => None,
            _ if rank.0 >= self.size() => {
                let problem = format!("there is no rank {rank} in a group of {}", self.size());
                Some(Error::new(ErrorKind::Usage, Phase::Transfer, problem))
            }
            None if self.roster().incarnation(rank).is_none() => self.roster().shortfall().cloned(),
            _ if self.overlay.failed().contains(rank) => {
                let problem = format!("{} has failed", self.describe(&rank.into()));
                Some(Error::new(ErrorKind::PeerFailed, Phase::Transfer, problem).blaming(rank))
            }
            _ => self.overlay.left().contains(rank).then(|| self.left_error(rank)),
        }
    }

    /// The source for a receive from one rank or any, and why nothing more will come from there, if that is so.
    #[inline]
    pub fn source(&mut self, side: usize, from: Option<Rank>) -> (Source, Option<Error>) {
        let Some(rank) = from else { return (Source::Any, self.alone.clone()) };
        match self.peers.entry(rank) {
            Some((incarnation, peer)) if peer.contacts[side].connection.is_some() => {
                (Source::Member(incarnation), peer.error(side).cloned())
            }
            entry => (Source::Member(entry.map_or(Incarnation::ANY, |entry| entry.0)), self.error_for(side, rank)),
        }
    }

    /// The connection to `rank`, if it is ready and takes messages. It is the steady path.
    #[inline]
    pub fn ready_connection(&self, side: usize, rank: Rank) -> Option<ConnectionId> {
        let contact = &self.peers.get(rank).filter(|peer| peer.error(side).is_none())?.contacts[side];
        contact.connection.filter(|_| contact.was_ready)
    }

    /// The connection to `rank`, which is started if need be. It is `mutual` if that rank is known to want it too.
    pub fn link(
        &mut self,
        side: usize,
        rank: Rank,
        need: Need,
        mutual: bool,
        hubs: &mut [Hub],
    ) -> Result<ConnectionId, Error> {
        if let Some(error) = self.error_for(side, rank) {
            return Err(error);
        }
        let known = self.peers.connection(side, rank);
        let connection = known.map_or_else(|| self.peers.open(side, rank, mutual, &mut hubs[side]), Ok)?;
        if let Some((_, peer)) = self.peers.entry(rank) {
            let contact = &mut peer.contacts[side];
            let is_needed_more = need > contact.need || (known.is_none() && need > Need::Control);
            (contact.connection, contact.need) = (Some(connection), contact.need.max(need));
            if known.is_none() {
                peer.wanted_in = self.last_collective;
            }
            if is_needed_more {
                self.handle_needed(side, rank, mutual, hubs);
            }
        }
        Ok(connection)
    }

    /// Starts the connection that carries messages to `rank`, for a caller that will wait for it.
    pub fn connect(&mut self, rank: Rank, mutual: bool, hubs: &mut [Hub]) {
        let side = hubs.len() - 1;
        let Ok(connection) = self.link(side, rank, Need::Traffic, mutual, hubs) else { return };
        if !mutual {
            hubs[side].hurry(connection);
        }
        if !self.was_ready(side, rank) {
            self.unconnected.insert(rank);
        }
    }

    /// How many more links a full mesh takes: one for each rail that is tried at once and is not up.
    pub fn links_lacking(&self, ranks: impl Iterator<Item = Rank>, hub: &Hub) -> usize {
        let (me, bypass) = (self.peers.me, hub.capabilities().local_bypass);
        let lacking = |rank: Rank| {
            let rails = candidates(&hub.me().advert, &self.roster().entry(rank)?.identity.advert, me < rank, bypass);
            let live = self.connection(CONTROL, rank).and_then(|connection| hub.get(connection));
            let wanted = rails.iter().filter(|rail| rail.tier <= Tier::Routed).count();
            wanted.checked_sub(live.map_or(0, |live| live.link_count()))
        };
        ranks.filter(|&rank| rank != me).filter_map(lacking).sum()
    }

    /// The connections to the ranks whose links in the start-up tree have broken.
    pub fn to_suspects(&self) -> Vec<ConnectionId> {
        self.peers.connections_for(Need::Suspicion).collect()
    }

    /// A rank's connection to itself has two ends here, and the dialling one stands for both.
    pub fn is_far_end(&self, side: usize, rank: Rank, connection: ConnectionId) -> bool {
        rank == self.peers.me && self.connection(side, rank) != Some(connection)
    }

    pub fn handle_ready(&mut self, side: usize, rank: Rank, connection: ConnectionId, hubs: &mut [Hub]) {
        self.calling.forget(side, rank);
        let Some((_, peer)) = self.peers.entry(rank) else { return };
        (peer.contacts[side].connection, peer.contacts[side].was_ready) = (Some(connection), true);
        // It was admitted in the same poll as the news that closed the latch.
        if let Some(error) = peer.error(side) {
            return hubs[side].kill(connection, error.clone());
        }
        if side == CONTROL {
            self.overlay.handle_linked(rank);
            hubs[side].set_covered(connection, !self.overlay.is_neighbour(rank));
            if self.overlay.is_neighbour(rank) {
                self.peers.moves.all().iter().for_each(|news| hubs[side].send_control(connection, news, false));
            }
        }
        if side == hubs.len() - 1 {
            self.unconnected.remove(rank);
        }
    }

    /// This rank's addresses may have changed.
    pub fn handle_own_adverts(&mut self, hubs: &[Hub]) {
        hubs.iter().enumerate().for_each(|(side, hub)| self.peers.handle_own_advert(side, &hub.me().advert));
    }

    fn handle_moves(&mut self, bytes: &[u8], hubs: &mut [Hub]) -> Decoded<()> {
        for (rank, side, advert) in Moves::decode(bytes, self.overlay.bound(), hubs.len())? {
            self.peers.handle_moved(side, rank, advert, &mut hubs[side]);
        }
        Ok(())
    }

    #[cold]
    fn pass_moves(&mut self, hub: &mut Hub) {
        self.peers.moves.take_untold().iter().for_each(|news| self.tell_neighbours(news, hub));
    }

    fn tell_neighbours(&self, news: &[u8], hub: &mut Hub) {
        let neighbours = self.overlay.neighbours().filter_map(|rank| self.connection(CONTROL, rank));
        neighbours.for_each(|connection| hub.send_control(connection, news, false));
    }

    pub fn handle_control(&mut self, from: Rank, bytes: &[u8], hubs: &mut [Hub]) {
        let now = hubs[CONTROL].now();
        match (self.standing, CallMessage::decode(bytes, self.overlay.bound())) {
            (Standing::Failed, _) => {}
            _ if self.policy == FailurePolicy::Recover && self.overlay.failed().contains(from) => {}
            (_, Ok(Some(message))) => self.handle_call_message(from, message, hubs),
            (Standing::Running, other) => {
                let read = other.and_then(|_| match bytes.first() {
                    Some(&MOVES) => self.handle_moves(bytes, hubs),
                    _ => self.overlay.handle_message(from, bytes, now),
                });
                if let Err(malformed) = read {
                    self.handle_malformed(from, malformed, now);
                }
            }
            (Standing::Closing, _) => {
                if let Some((cause, (_, peer))) = self.overlay.overhear(from, bytes).zip(self.peers.entry(from)) {
                    peer.parting_cause.get_or_insert(cause);
                }
                self.stop_calling_the_left(hubs);
            }
        }
    }

    /// `rank` has refused a dial because it is leaving.
    pub fn handle_departure(&mut self, rank: Rank, now: Time) {
        self.overlay.handle_left(rank, now);
    }

    /// The entry of `seat`, with the latest addresses that the group has of it.
    pub fn latest_entry(&self, seat: Rank) -> Option<Entry> {
        Some(Entry {
            identity: self.peers.identity(CONTROL, seat)?,
            data: self.peers.identity(CONTROL + 1, seat).map(|it| it.advert),
        })
    }

    pub fn handle_malformed(&mut self, from: Rank, malformed: Malformed, now: Time) {
        let text = format!("{} broke the protocol: {malformed}", self.describe(&from.into()));
        self.overlay.handle_failure(Error::new(ErrorKind::Protocol, Phase::Transfer, text).blaming(from), false, now);
    }

    /// Fails the group on every rank, whatever the policy.
    pub fn handle_fatal(&mut self, error: Error, now: Time) {
        self.overlay.handle_failure(error, true, now);
    }

    #[inline]
    pub fn handle_entered(&mut self, number: u64, patience: Option<Duration>, now: Time) {
        self.last_collective = number;
        self.overlay.handle_entered(number, patience, now);
    }

    #[inline]
    pub fn time_wait(&mut self, now: Time) {
        self.overlay.time_wait(now);
    }

    #[inline]
    pub fn handle_finished(&mut self, number: u64, was_barrier: bool, now: Time) {
        self.overlay.handle_finished(number, was_barrier, now);
    }

    #[inline]
    pub fn next_deadline(&self) -> Time {
        let of_doubts = self.doubts.front().map_or(Time::NEVER, |doubt| doubt.0.due());
        self.overlay.next_deadline().min(of_doubts).min(self.calling.next_deadline())
    }

    pub fn handle_timeout(&mut self, now: Time, hubs: &mut [Hub]) {
        self.overlay.handle_timeout(now);
        self.call(now, hubs);
        self.voice_doubts(now);
    }

    /// This rank is about to close, and can wait for no more news of the ranks that it could not dial.
    pub fn settle_doubts(&mut self, now: Time) {
        for (_, rank, error) in std::mem::take(&mut self.doubts) {
            if !self.may_have_finished(rank) {
                self.overlay.handle_failure(error, false, now);
            }
        }
    }

    pub fn handle_closing(&mut self) {
        self.stop(if self.standing == Standing::Running { Standing::Closing } else { self.standing });
    }

    pub fn handle_group_failed(&mut self, error: &Error, hubs: &mut [Hub]) {
        if error.kind() == ErrorKind::PeerFailed && !error.blamed().contains(self.peers.me) {
            self.condemn(error, hubs);
        }
        self.stop(Standing::Failed);
    }

    fn stop(&mut self, standing: Standing) {
        (self.standing, self.unconnected) = (standing, RankSet::new());
        self.doubts.clear();
        self.overlay.close();
    }

    /// Does what the control links ask, until there is something to say.
    #[inline]
    pub fn poll(&mut self, hubs: &mut [Hub]) -> Option<MemberNews> {
        while let Some(action) = self.overlay.poll_action() {
            if let Some(news) = self.run(action, hubs) {
                return Some(news);
            }
        }
        if self.peers.moves.has_untold() {
            self.pass_moves(&mut hubs[CONTROL]);
        }
        let is_new = !self.is_linked && self.overlay.is_linked();
        self.is_linked |= is_new;
        is_new.then_some(MemberNews::Linked)
    }

    fn run(&mut self, action: OverlayAction, hubs: &mut [Hub]) -> Option<MemberNews> {
        match action {
            OverlayAction::Link { .. } if self.standing != Standing::Running => {}
            OverlayAction::Link { rank, mutual } => match self.link(CONTROL, rank, Need::Control, mutual, hubs) {
                Ok(connection) if self.was_ready(CONTROL, rank) => {
                    hubs[CONTROL].set_covered(connection, false);
                    self.overlay.handle_linked(rank)
                }
                Ok(_) => {}
                Err(_) => self.overlay.handle_vanished(rank, hubs[CONTROL].now()),
            },
            OverlayAction::Send(rank, bytes) => {
                hubs[CONTROL].send_control(self.connection(CONTROL, rank)?, &bytes, false);
            }
            OverlayAction::Left(ranks) => {
                self.handle_left(&ranks, hubs);
                return Some(MemberNews::Left(ranks));
            }
            OverlayAction::PeerFailed(error) => {
                self.condemn(&error, hubs);
                if self.policy == FailurePolicy::Recover {
                    self.shut_out_the_failed(hubs);
                }
                self.check_alone(hubs);
                return Some(MemberNews::PeerFailed(error));
            }
            OverlayAction::Proven => return Some(MemberNews::Proven),
            OverlayAction::GroupFailed(error, news) => return Some(MemberNews::GroupFailed(error, news)),
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use wireup_core::internal::{Advert, Identity, epoch};

    use super::*;

    /// Rank 0 of eight.
    fn members() -> Members {
        let entry = |number| Entry {
            identity: Identity { incarnation: Incarnation(number), ..Identity::whoever(&[]) },
            data: None,
        };
        let entries: Vec<_> = (1..=8).map(entry).collect();
        let roster = Roster::seal(epoch(1), entries.iter().map(Some)).unwrap();
        Members::new(roster, Rank(0), RankSet::new(), FailurePolicy::Isolate, Duration::MAX, Time::ZERO, &mut [])
    }

    #[test]
    fn a_rank_that_has_moved_is_dialled_at_its_latest_addresses() {
        let mut peers = members().peers;
        let mut moved = peers.identity(CONTROL, Rank(3)).unwrap();
        moved.advert = Advert { revision: 1, ..Identity::whoever(&[b"elsewhere".to_vec()]).advert };
        peers.moves.note(Rank(3), CONTROL, &moved.advert);
        assert_eq!(peers.identity(CONTROL, Rank(3)), Some(moved));
    }

    #[test]
    fn ranks_that_fail_together_are_each_failed_although_this_one_never_dealt_with_them() {
        let mut members = members();
        let both = RankSet::from_iter([Rank(3), Rank(5)]);
        members.overlay.handle_failure(
            Error::new(ErrorKind::PeerFailed, Phase::Transfer, "").blaming(both),
            false,
            Time::ZERO,
        );
        let error = members.error_for(CONTROL, Rank(3)).unwrap();
        assert_eq!((error.kind(), error.blamed()), (ErrorKind::PeerFailed, &Rank(3).into()));
        assert_eq!(members.error_for(CONTROL, Rank(4)), None);
    }
}
