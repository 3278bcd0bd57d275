//! The members that this rank has dealings with, by incarnation: the connections to each, and its latch.

use std::collections::BTreeMap;
use std::time::Duration;

use wireup_core::internal::{Advert, Grounds, Identity, Incarnation, Purpose, Refusal, Source, Terms};
use wireup_core::{ConnectionId, Error, ErrorKind, Phase, Rank, RankSet};

use super::moves::{Moves, is_news};
use super::outcome::Need;
use crate::gate::{CONTROL, Hub};
use crate::roster::Roster;

/// This rank's dealings with one peer on one transport.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Contact {
    pub connection: Option<ConnectionId>,
    pub need: Need,
    pub was_ready: bool,
    /// The peer's latch is closed here.
    is_shut: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Peer {
    pub rank: Rank,
    pub contacts: [Contact; 2],
    /// The first cause of its end. It is closed on each transport once that has nothing more to bring.
    latch: Option<Error>,
    /// The last collective that this rank had entered when it last began a connection.
    pub wanted_in: u64,
    /// Nothing listened where it should be.
    pub is_absent: bool,
    /// The failure for which it is going, as it has said while this rank was closing.
    pub parting_cause: Option<Error>,
}

impl Peer {
    /// What every operation with it gets on one transport, if its latch is closed there.
    #[inline]
    pub fn error(&self, side: usize) -> Option<&Error> {
        self.latch.as_ref().filter(|_| self.contacts[side].is_shut)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Peers {
    pub roster: Roster,
    pub moves: Moves,
    pub me: Rank,
    connect_timeout: Duration,
    table: BTreeMap<Incarnation, Peer>,
}

impl Peers {
    pub fn new(roster: Roster, me: Rank, connect_timeout: Duration) -> Peers {
        Peers { roster, moves: Moves::default(), me, connect_timeout, table: BTreeMap::new() }
    }

    #[inline]
    pub fn get(&self, rank: Rank) -> Option<&Peer> {
        self.table.get(&self.roster.incarnation(rank)?)
    }

    /// The entry of `rank`, which is made if need be, unless the roster has no such rank.
    #[inline]
    pub fn entry(&mut self, rank: Rank) -> Option<(Incarnation, &mut Peer)> {
        let incarnation = self.roster.incarnation(rank)?;
        let new = || {
            let (contacts, latch, wanted_in, is_absent, parting_cause) = Default::default();
            Peer { rank, contacts, latch, wanted_in, is_absent, parting_cause }
        };
        Some((incarnation, self.table.entry(incarnation).or_insert_with(new)))
    }

    #[inline]
    pub fn rank_of(&self, source: Source) -> Option<Rank> {
        if let Source::Member(incarnation) = source { Some(self.table.get(&incarnation)?.rank) } else { None }
    }

    #[inline]
    pub fn connection(&self, side: usize, rank: Rank) -> Option<ConnectionId> {
        self.get(rank)?.contacts[side].connection
    }

    /// The ranks of `set` that news concerns: one by itself, or else those that there are dealings with.
    pub fn among(&self, set: &RankSet) -> Vec<Rank> {
        match set.len() {
            1 => set.iter().collect(),
            _ => self.table.values().map(|peer| peer.rank).filter(|&rank| set.contains(rank)).collect(),
        }
    }

    /// Forgets the peers that are not to be `kept`, once their connections have ended.
    pub fn forget(&mut self, kept: impl Fn(Rank) -> bool, hubs: &mut [Hub]) {
        let is_over =
            |peer: &Peer| !kept(peer.rank) && peer.contacts.iter().all(|contact| contact.connection.is_none());
        for (incarnation, _) in self.table.extract_if(.., |_, peer| is_over(peer)) {
            hubs.iter_mut().for_each(|hub| _ = hub.gate_mut().barred.remove(&incarnation));
        }
    }

    /// Whether there is a connection to any other rank.
    pub fn has_company(&self) -> bool {
        self.table.values().any(|peer| peer.rank != self.me && peer.contacts.iter().any(|it| it.connection.is_some()))
    }

    /// The control connections that are wanted for `need`.
    pub fn connections_for(&self, need: Need) -> impl Iterator<Item = ConnectionId> {
        let contacts = self.table.values().map(|peer| &peer.contacts[CONTROL]);
        contacts.filter(move |contact| contact.need == need).filter_map(|contact| contact.connection)
    }

    /// Who `rank` is, with the latest addresses that the group has of it on one transport.
    pub fn identity(&self, side: usize, rank: Rank) -> Option<Identity> {
        let entry = self.roster.entry(rank)?;
        match (self.moves.get(rank, side), side) {
            (Some(advert), _) => Some(Identity { advert: advert.clone(), ..entry.identity }),
            (None, CONTROL) => Some(entry.identity),
            (None, _) => Some(Identity { advert: entry.data?, ..entry.identity }),
        }
    }

    /// This rank's addresses on one transport may have changed. Once the group has heard of one change, it hears of
    /// every one that is not link-local.
    pub fn handle_own_advert(&mut self, side: usize, advert: &Advert) {
        let Some(listed) = self.identity(side, self.me).map(|me| me.advert) else { return };
        let has_moved = self.moves.get(self.me, side).is_some();
        if is_news(&listed, advert) || (has_moved && !listed.routable().eq(advert.routable())) {
            self.moves.note(self.me, side, advert);
        }
    }

    /// Another rank says where `rank` is now.
    pub fn handle_moved(&mut self, side: usize, rank: Rank, advert: Advert, hub: &mut Hub) {
        if rank != self.me
            && self.moves.note(rank, side, &advert)
            && let Some(connection) = self.connection(side, rank)
        {
            hub.readdress(connection, advert);
        }
    }

    /// How long one end of a connection that both want leaves the dialling to the other.
    pub fn head_start(&self) -> Duration {
        (Duration::from_secs(1) + Duration::from_millis(10) * self.roster.size().min(2000))
            .min(self.connect_timeout / 4)
    }

    /// Starts the connection to `rank`. If that rank is known to want it too, it is `mutual`, and only one dials.
    pub fn open(&mut self, side: usize, rank: Rank, mutual: bool, hub: &mut Hub) -> Result<ConnectionId, Error> {
        let identity = self.identity(side, rank);
        let malformed = || {
            Error::new(ErrorKind::Protocol, Phase::Connect, format!("the roster's entry for rank {rank} is malformed"))
        };
        // Each rank dials about half of the others.
        let waits = mutual && (self.me < rank) == (self.me.0 ^ rank.0).count_ones().is_multiple_of(2);
        Ok(hub.open(Terms {
            purpose: Purpose::Member { epoch: self.roster.epoch(), local: self.me.0, peer: rank.0 },
            peer: identity.ok_or_else(malformed)?,
            serial: 0,
            connector: self.me <= rank,
            pinned: None,
            hold_back: if waits { self.head_start() } else { Duration::ZERO },
            timeout: self.connect_timeout,
        }))
    }

    /// Closes the latch of `rank` on one transport: all that has to do with it fails, now and from now on, and it is
    /// told these `grounds` if it dials. Unless it is condemned, a connection that has been proven is left to bring
    /// what it still carries, and its own end. Says whether the latch is now closed.
    pub fn latch(&mut self, side: usize, rank: Rank, cause: &Error, grounds: Grounds, hub: &mut Hub) -> bool {
        let Some((incarnation, peer)) = self.entry(rank) else { return false };
        let contact = &mut peer.contacts[side];
        let is_open = contact.connection.and_then(|id| hub.get(id)).is_some_and(|live| live.is_open());
        if contact.is_shut || (is_open && grounds != Grounds::Condemned) {
            return contact.is_shut;
        }
        let first = peer.latch.get_or_insert_with(|| cause.clone());
        contact.is_shut = true;
        contact.connection.into_iter().for_each(|connection| hub.kill(connection, cause.clone()));
        hub.gate_mut().barred.insert(incarnation, Refusal::new(grounds, cause.message()));
        hub.fail_receives(Source::Member(incarnation), first);
        true
    }
}
