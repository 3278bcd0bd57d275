//! What a rank can tell about itself and its group (I9).

use wireup_core::internal::{Lane, Purpose};
use wireup_core::{Epoch, Error, Member, Phase, RailInfo, Rank, RankSet, Status, Transport};

use super::Job;
use crate::gate::{CONTROL, Hub};
use crate::members::Members;
use crate::rendezvous::describe_ranks;
use crate::status::MAX_HOSTS;
use crate::views::view::View;

static NOBODY: RankSet = RankSet::new();

impl<T: Transport> Job<T> {
    /// This rank, once it has one.
    #[inline]
    pub fn rank(&self) -> Option<Rank> {
        self.members.as_ref().map(Members::me).or_else(|| self.joining.rendezvous.rank())
    }

    /// How many ranks there are, and have been.
    #[inline]
    pub fn size(&self) -> u32 {
        self.members.as_ref().map_or(self.size, |members| members.roster().size())
    }

    /// The largest message that is sent, or received into new memory.
    pub fn max_message_bytes(&self) -> usize {
        self.hubs[CONTROL].config().max_message_bytes
    }

    /// The ranks known to have failed.
    #[inline]
    pub fn failed(&self) -> &RankSet {
        self.members.as_ref().map_or(&NOBODY, |members| members.overlay().failed())
    }

    /// The ranks to which a connection was asked for, and is neither ready nor failed.
    pub fn unconnected(&self) -> &RankSet {
        self.members.as_ref().map_or(&NOBODY, Members::unconnected)
    }

    /// How many more links a full mesh of `view` takes: one for each rail that is tried at once and is not up.
    pub fn links_lacking(&self, view: &View) -> usize {
        self.members.as_ref().map_or(0, |members| members.links_lacking(view.members(), &self.hubs[CONTROL]))
    }

    /// The epoch, once the roster has arrived.
    pub fn epoch(&self) -> Option<Epoch> {
        self.members.as_ref().map(|members| members.roster().epoch())
    }

    /// Where `rank` runs, once the roster has arrived.
    pub fn member(&self, rank: Rank) -> Option<Member> {
        let identity = self.members.as_ref()?.roster().entry(rank)?.identity;
        Some(Member::new(rank, identity.host, identity.pid))
    }

    /// Whether two ranks give the same host name. It is cheap enough to ask of every rank.
    pub fn share_host(&self, a: Rank, b: Rank) -> bool {
        self.members.as_ref().is_some_and(|members| members.roster().host(a) == members.roster().host(b))
    }

    /// What the ranks that need no network between them have in common. Hosts may share a name.
    pub fn host_key(&self, rank: Rank) -> Option<u64> {
        self.members.as_ref()?.roster().network(rank)
    }

    /// Why `rank` can no longer be reached, if it has failed or left. A rank that has only heard of the group's failure
    /// has done neither.
    pub fn peer_error(&self, rank: Rank) -> Option<Error> {
        let blaming_it = self.failure().filter(|failure| failure.blamed().contains(rank)).cloned();
        blaming_it.or_else(|| self.members.as_ref()?.error_for(self.side_of(Lane::User), rank))
    }

    /// The rails of the connection that carries messages to `rank`.
    pub fn rails(&self, rank: Rank) -> Vec<RailInfo> {
        let side = self.side_of(Lane::User);
        let connection = self.members.as_ref().and_then(|members| members.connection(side, rank));
        connection.map(|connection| self.hubs[side].rails(connection, &self.transports[side])).unwrap_or_default()
    }

    /// How much of the budget is used by messages that no receive has taken.
    pub fn unmatched_bytes(&self) -> usize {
        self.hubs.iter().map(Hub::unmatched_bytes).sum()
    }

    /// How many messages have been sent, and how many received.
    pub fn message_counts(&self) -> (u64, u64) {
        self.hubs.iter().map(Hub::message_counts).fold((0, 0), |all, it| (all.0 + it.sent, all.1 + it.received))
    }

    /// How much of the copy budget is used.
    pub fn copied_bytes(&self) -> usize {
        self.hubs.iter().map(Hub::copied_bytes).sum()
    }

    /// The host of `rank`, or where it should have been.
    pub fn host_of(&self, rank: Rank) -> Option<String> {
        self.member(rank).map(|member| member.host).or_else(|| self.joining.rendezvous.host_of(rank))
    }

    /// Ranks for people, with their hosts: `rank 3 (host b)`.
    pub fn describe(&self, ranks: &RankSet) -> String {
        match self.members.as_ref().filter(|_| self.recovery.is_some()) {
            Some(members) => members.describe(ranks),
            None => describe_ranks(ranks, |rank| self.host_of(rank)),
        }
    }

    /// What holds up a wait on one rank or any, if it is more than that rank not having got there yet.
    pub fn explain_wait(&self, lane: Lane, rank: Option<Rank>) -> Option<String> {
        let (hub, transport) = (&self.hubs[self.side_of(lane)], &self.transports[self.side_of(lane)]);
        let obstacle = hub.connections().find_map(|live| {
            let Purpose::Member { peer, .. } = live.purpose() else { return None };
            let who = || format!("rank {} ({})", self.launch_rank(Rank(peer)), live.peer());
            if rank.is_some_and(|rank| rank.0 != peer) {
                None
            } else if live.is_swallowed() {
                Some(format!("{} is cut off: {}", who(), hub.explain(live.id(), transport)))
            } else if live.is_starved(lane) {
                let (who, held, budget) = (who(), self.unmatched_bytes(), hub.config().budget_bytes);
                Some(format!(
                    "{who} is held back: messages that no receive has taken fill {held} bytes of the budget of {budget}"
                ))
            } else if rank.is_none() {
                None
            } else if !live.is_ready() {
                Some(format!("the link to {} is not up: {}", who(), hub.explain(live.id(), transport)))
            } else if live.is_blocked(lane) {
                Some(format!("{} has no room: its budget is full of messages that it has not received", who()))
            } else {
                let offers = Some(live.open_offers()).filter(|&offers| offers > 0 && lane == Lane::User)?;
                Some(format!("{} has not received {offers} of the large messages sent to it", who()))
            }
        });
        let gone = self.members.as_ref().filter(|_| rank.is_none()).and_then(Members::gone);
        obstacle.into_iter().chain(gone).reduce(|all, next| format!("{all}; {next}"))
    }

    /// What this process knows of why the group has not formed, beyond who is missing.
    pub fn explain_join(&self) -> Option<String> {
        self.newcomer.as_ref().and_then(|newcomer| newcomer.explain()).or_else(|| self.joining.rendezvous.explain())
    }

    pub(super) fn phase(&self) -> Phase {
        match &self.members {
            _ if self.leaving.is_some() => Phase::Close,
            None => Phase::Join,
            Some(_) if self.in_collective => Phase::Collective,
            Some(members) if !members.unconnected().is_empty() => Phase::Connect,
            Some(_) => Phase::Transfer,
        }
    }

    /// What this rank knows of the job.
    pub fn status(&self) -> Status {
        let (config, overlay) = (self.hubs[CONTROL].config(), self.members.as_ref().map(Members::overlay));
        // Until the root has been heard from, it is the one that is missing, and nobody else is known to be there.
        let heard = if self.is_late { Some(RankSet::new()) } else { self.joining.rendezvous.missing() };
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
        let mut status = Status::new(config.job.clone(), config.attempt.clone(), self.rank(), self.size, self.phase());
        status.present = if heard.is_some() { absent.complement(self.size) } else { self.rank().into_iter().collect() };
        status.hosts = named.iter().take(MAX_HOSTS).filter_map(|rank| Some((rank, self.host_of(rank)?))).collect();
        (status.missing, status.left, status.failed) = (missing, left, failed);
        (status.collective, status.not_entered, status.error) = (collective, not_entered, self.failure().cloned());
        self.name_as_launched(&mut status);
        status
    }

    /// A later generation is shown by the ranks that its members were launched with. One that has been replaced is present.
    fn name_as_launched(&self, status: &mut Status) {
        let (Some(members), Some(recovery)) = (&self.members, &self.recovery) else { return };
        if recovery.current.lineage.number > 0 {
            let mut gone = members.lost();
            gone.merge(&recovery.current.seats.complement(self.size()));
            status.present = members.names(&gone.complement(self.size()));
            status.size = status.present.iter().last().map_or(0, |last| last.0 + 1).max(self.size);
            let absent = status.present.complement(status.size);
            let left = members.names(&status.left);
            (status.left, status.failed) = (
                absent.iter().filter(|&it| left.contains(it)).collect(),
                absent.iter().filter(|&it| !left.contains(it)).collect(),
            );
            status.hosts =
                std::mem::take(&mut status.hosts).into_iter().map(|(seat, host)| (members.name(seat), host)).collect();
            status.hosts.retain(|&rank, host| absent.contains(rank) && !host.is_empty());
            status.rank = status.rank.map(|seat| members.name(seat));
        }
    }
}
