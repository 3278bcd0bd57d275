//! What a rank can tell about itself and its group (I9).

use super::closing::Stage;
use super::{CONTROL, Job, Member};
use crate::frame::Lane;
use crate::rendezvous::describe_ranks;
use crate::status::MAX_HOSTS;
use crate::{Epoch, Error, Phase, RailInfo, Rank, RankSet, Status, Transport};

impl<T: Transport> Job<T> {
    /// This rank, once it has one.
    #[inline]
    pub fn rank(&self) -> Option<Rank> {
        self.rendezvous.rank()
    }

    /// The epoch, once the roster has arrived.
    pub fn epoch(&self) -> Option<Epoch> {
        self.membership.as_ref().map(|membership| membership.roster.epoch())
    }

    /// Where `rank` runs, once the roster has arrived.
    pub fn member(&self, rank: Rank) -> Option<Member> {
        let identity = self.membership.as_ref()?.roster.entry(rank)?.identity;
        Some(Member { rank, host: identity.host, pid: identity.pid })
    }

    /// Whether two ranks give the same host name. It is cheap enough to ask of every rank.
    pub fn share_host(&self, a: Rank, b: Rank) -> bool {
        self.membership.as_ref().is_some_and(|membership| membership.roster.host(a) == membership.roster.host(b))
    }

    /// The error that a message to or from `rank` would get now.
    pub fn peer_error(&self, rank: Rank) -> Option<Error> {
        self.error_for(self.side_of(Lane::User), rank)
    }

    /// The rails of the connection that carries messages to `rank`.
    pub fn rails(&self, rank: Rank) -> Vec<RailInfo> {
        let side = &self.sides[self.side_of(Lane::User)];
        let connection = side.peers.get(&rank).and_then(|peer| peer.connection);
        connection.map(|connection| side.hub.rails(connection, &side.transport)).unwrap_or_default()
    }

    /// How much of the budget is used by messages that no receive has taken.
    pub fn unmatched_bytes(&self) -> usize {
        self.sides.iter().map(|side| side.hub.unmatched_bytes()).sum()
    }

    fn host_of(&self, rank: Rank) -> Option<String> {
        self.member(rank).map(|member| member.host).or_else(|| self.rendezvous.host_of(rank))
    }

    /// Ranks for people, with their hosts: `rank 3 (host b)`.
    pub fn describe(&self, ranks: &RankSet) -> String {
        describe_ranks(ranks, |rank| self.host_of(rank))
    }

    /// What holds up a wait on one rank or any, if it is more than that rank not having got there yet.
    pub fn explain_wait(&self, lane: Lane, rank: Option<Rank>) -> Option<String> {
        let side = &self.sides[self.side_of(lane)];
        let mut pairs = side
            .hub
            .connections()
            .filter(|c| c.purpose.rank().is_some_and(|peer| rank.is_none_or(|rank| rank == peer)));
        pairs.find_map(|connection| {
            let (who, budget) = (connection.who(), side.hub.shared.config.budget_bytes);
            if connection.is_starved(lane) {
                let held = self.unmatched_bytes();
                Some(format!(
                    "{who} is held back: messages that no receive has taken fill {held} bytes of the budget of {budget}"
                ))
            } else if rank.is_none() {
                None
            } else if !connection.is_ready() {
                Some(format!(
                    "the link to {who} is not up: {}",
                    connection.explain_rails(&side.hub.shared, &side.transport)
                ))
            } else if connection.outbox.is_blocked(lane) {
                Some(format!("{who} has no room: its budget is full of messages that it has not received"))
            } else {
                let offers =
                    Some(connection.outbox.open_offers()).filter(|&offers| offers > 0 && lane == Lane::User)?;
                Some(format!("{who} has not received {offers} of the large messages sent to it"))
            }
        })
    }

    pub(super) fn phase(&self) -> Phase {
        match self.stage {
            Stage::Running if self.membership.is_none() => Phase::Join,
            Stage::Running if self.in_collective => Phase::Collective,
            Stage::Running if !self.unconnected.is_empty() => Phase::Connect,
            Stage::Running => Phase::Transfer,
            _ => Phase::Close,
        }
    }

    /// What this rank knows of the job.
    pub fn status(&self) -> Status {
        let (config, overlay) = (&self.sides[CONTROL].hub.shared.config, self.membership.as_ref().map(|m| &m.overlay));
        // Until the root has been heard from, it is the one that is missing, and nobody else is known to be there.
        let heard = self.rendezvous.missing();
        let missing = heard.clone().unwrap_or_else(|| Rank::ROOT.into());
        let (left, failed) =
            overlay.map(|overlay| (overlay.left().clone(), overlay.failed().clone())).unwrap_or_default();
        let stall = overlay.and_then(|overlay| overlay.stall());
        let (collective, not_entered) =
            (stall.as_ref().map(|stall| stall.0), stall.map(|stall| stall.1).unwrap_or_default());
        let mut named = missing.clone();
        named.merge(&failed);
        let mut absent = named.clone();
        absent.merge(&left);
        named.merge(&not_entered);
        Status {
            job: config.job.clone(),
            attempt: config.attempt.clone(),
            rank: self.rank(),
            size: self.size,
            phase: self.phase(),
            present: if heard.is_some() { absent.complement(self.size) } else { self.rank().into_iter().collect() },
            hosts: named.iter().take(MAX_HOSTS).filter_map(|rank| Some((rank, self.host_of(rank)?))).collect(),
            error: self.failure().cloned(),
            missing,
            left,
            failed,
            collective,
            not_entered,
        }
    }
}
