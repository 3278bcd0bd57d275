//! The root's table of who has joined, and where each hangs in the tree.

use std::collections::BTreeMap;

use super::messages::{FIRST_TICKET, Presence, Ticket};
use crate::roster::{Entry, Roster};
use wireup_core::internal::Incarnation;
use wireup_core::{Epoch, Error, Rank, RankSet};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Seat {
    entry: Entry,
    /// Its place in the order of arrival. A parent always has a lower one, so the tree has no cycles. A speaker's ward
    /// has none, and is nobody's parent.
    slot: Option<usize>,
    ticket: Ticket,
    parent: Rank,
    children: Vec<Rank>,
    presence: Presence,
}

impl Seat {
    fn is_live(&self) -> bool {
        self.presence <= Presence::Attached
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Seats {
    by_rank: Vec<Option<Seat>>,
    by_slot: Vec<Rank>,
    /// The ranks that were given out, so that a process that joins again keeps its own.
    assigned: BTreeMap<Incarnation, Rank>,
    first_vacant: usize,
    attached: usize,
    fanout: usize,
    page_bits: u8,
}

impl Seats {
    pub fn new(root: Entry, size: u32, fanout: u32, page_bits: u8) -> Seats {
        let mut by_rank = vec![None; size as usize];
        let presence = Presence::Attached;
        by_rank[0] =
            Some(Seat { entry: root, slot: Some(0), ticket: 0, parent: Rank::ROOT, children: Vec::new(), presence });
        let fanout = fanout.max(1) as usize;
        Seats {
            by_rank,
            by_slot: vec![Rank::ROOT],
            assigned: BTreeMap::new(),
            first_vacant: 1,
            attached: 1,
            fanout,
            page_bits,
        }
    }

    /// The root's own addresses have changed.
    pub fn set_own(&mut self, entry: Entry) {
        if let Some(seat) = &mut self.by_rank[0] {
            seat.entry = entry;
        }
    }

    fn get(&self, rank: Rank) -> Option<&Seat> {
        self.by_rank.get(rank.index())?.as_ref()
    }

    /// Whoever holds `rank`, or last did.
    pub fn entry(&self, rank: Rank) -> Option<&Entry> {
        self.get(rank).map(|seat| &seat.entry)
    }

    /// Whoever holds `rank`, unless it is known to have gone.
    pub fn holder(&self, rank: Rank) -> Option<&Entry> {
        self.get(rank).filter(|seat| seat.is_live()).map(|seat| &seat.entry)
    }

    /// Whether `rank` had a holder, which has gone without a word.
    pub fn has_vanished(&self, rank: Rank) -> bool {
        self.get(rank).is_some_and(|seat| seat.presence == Presence::Lost)
    }

    /// The rank that a process was given earlier.
    pub fn assigned(&self, incarnation: Incarnation) -> Option<Rank> {
        let holds = |rank: &Rank| self.entry(*rank).is_some_and(|entry| entry.identity.incarnation == incarnation);
        self.assigned.get(&incarnation).copied().filter(holds)
    }

    /// The lowest rank that nobody has had.
    fn vacant(&mut self) -> Option<Rank> {
        while self.by_rank.get(self.first_vacant).is_some_and(Option::is_some) {
            self.first_vacant += 1;
        }
        (self.first_vacant < self.by_rank.len()).then_some(Rank(self.first_vacant as u32))
    }

    /// Seats `entry` below the `speaker` that has brought it, if nobody has had its rank and it has had no other.
    pub fn place_ward(&mut self, claimed: Option<Rank>, entry: Entry, speaker: Rank) -> Option<Rank> {
        let incarnation = entry.identity.incarnation;
        let rank = claimed.or_else(|| self.vacant().filter(|_| !self.assigned.contains_key(&incarnation)))?;
        let seat = self.by_rank.get_mut(rank.index()).filter(|seat| seat.is_none())?;
        let (ticket, presence) = (FIRST_TICKET, Presence::Placed);
        *seat = Some(Seat { entry, slot: None, ticket, parent: speaker, children: Vec::new(), presence });
        self.assigned.extend(claimed.is_none().then_some((incarnation, rank)));
        self.by_rank[speaker.index()].iter_mut().for_each(|seat| seat.children.push(rank));
        Some(rank)
    }

    /// A rank for a process that has none: its own again, or the next, or that of one that has gone.
    pub fn assign(&mut self, incarnation: Incarnation) -> Option<Rank> {
        let vacant = self.vacant();
        let rank = self
            .assigned(incarnation)
            .or(vacant)
            .or_else(|| self.ranks(|seat| !seat.is_some_and(Seat::is_live)).iter().next())?;
        if let Some(before) = self.entry(rank).map(|entry| entry.identity.incarnation) {
            self.assigned.remove(&before);
        }
        self.assigned.insert(incarnation, rank);
        Some(rank)
    }

    /// Seats `entry`, and gives its ticket and its parent: the nearest ancestor that is live and above `avoid`.
    pub fn place(&mut self, rank: Rank, entry: Entry, avoid: Option<Rank>) -> (Ticket, Rank) {
        let replaces = self.entry(rank).is_some_and(|before| before.identity.incarnation != entry.identity.incarnation);
        if replaces {
            self.vacate(rank);
        }
        self.set(rank, Presence::Placed);
        let (slot, ticket, children) = match self.by_rank[rank.index()].take() {
            Some(seat) => (seat.slot, seat.ticket.saturating_add(1), seat.children),
            None => (None, FIRST_TICKET, Vec::new()),
        };
        let slot = slot.unwrap_or_else(|| {
            self.by_slot.push(rank);
            self.by_slot.len() - 1
        });
        let above = std::iter::successors(Some(slot), |&slot| Some(slot.checked_sub(1)? / self.fanout));
        let ancestors: Vec<Rank> = above.skip(1).map(|slot| self.by_slot[slot]).collect();
        let skip = ancestors.iter().position(|&ancestor| Some(ancestor) == avoid).map_or(0, |at| at + 1);
        let parent =
            ancestors.into_iter().skip(skip).find(|&ancestor| self.holder(ancestor).is_some()).unwrap_or(Rank::ROOT);
        if let Some(seat) =
            self.by_rank[parent.index()].as_mut().filter(|seat| parent != Rank::ROOT && !seat.children.contains(&rank))
        {
            seat.children.push(rank);
        }
        self.by_rank[rank.index()] =
            Some(Seat { entry, slot: Some(slot), ticket, parent, children, presence: Presence::Placed });
        (ticket, parent)
    }

    fn set(&mut self, rank: Rank, presence: Presence) {
        if let Some(seat) = &mut self.by_rank[rank.index()] {
            self.attached -= usize::from(seat.presence == Presence::Attached);
            self.attached += usize::from(presence == Presence::Attached);
            seat.presence = presence;
        }
    }

    /// Records that the holder of `rank` has gone.
    pub fn vacate(&mut self, rank: Rank) {
        if let Some(seat) = self.get(rank) {
            self.handle_report(rank, seat.ticket, Presence::Lost);
        }
    }

    pub fn handle_report(&mut self, rank: Rank, ticket: Ticket, presence: Presence) {
        let Some(seat) =
            self.get(rank).filter(|seat| rank != Rank::ROOT && seat.ticket == ticket && seat.presence < presence)
        else {
            return;
        };
        if presence == Presence::Attached && self.holder(seat.parent).is_none() {
            return;
        }
        let orphans = if presence == Presence::Attached { Vec::new() } else { seat.children.clone() };
        self.set(rank, presence);
        // Nobody watches its children now, so they count again only when it or they have joined again.
        for orphan in orphans {
            if self.get(orphan).is_some_and(|seat| seat.parent == rank && seat.is_live()) {
                self.set(orphan, Presence::Placed);
            }
        }
    }

    fn ranks(&self, which: impl Fn(Option<&Seat>) -> bool) -> RankSet {
        (0..).zip(&self.by_rank).filter(|(_, seat)| which(seat.as_ref())).map(|(rank, _)| Rank(rank)).collect()
    }

    pub fn attached(&self) -> RankSet {
        self.ranks(|seat| seat.is_some_and(|seat| seat.presence == Presence::Attached))
    }

    /// Who holds the job up: ranks that never came or have died; else those that were `named` before and have still not
    /// attached. Ranks that only gave up waiting, or are between parents, count only if nobody else does.
    pub fn missing(&self, named: Option<&RankSet>) -> RankSet {
        let with = |cause: Presence| self.ranks(|seat| seat.map_or(Presence::Lost, |seat| seat.presence) == cause);
        let stuck =
            with(Presence::Placed).iter().filter(|&rank| named.is_some_and(|named| named.contains(rank))).collect();
        let sets = [with(Presence::Lost), stuck, with(Presence::GaveUp), with(Presence::Placed)];
        sets.into_iter().find(|set| !set.is_empty()).unwrap_or_default()
    }

    /// The roster of the live ranks that `shortfall` does not blame, if there are two or more.
    pub fn seal_partial(&self, epoch: Epoch, shortfall: Error) -> Option<Roster> {
        let entry = |rank| self.holder(Rank(rank)).filter(|_| !shortfall.blamed().contains(Rank(rank)));
        let entries: Vec<_> = (0..self.by_rank.len() as u32).map(entry).collect();
        entries.iter().flatten().nth(1)?;
        Roster::seal_with(epoch, self.page_bits, entries.into_iter(), Some(shortfall))
    }

    /// The roster, once every rank is in the tree that will carry it.
    pub fn seal(&self, epoch: Epoch) -> Option<Roster> {
        #[cfg(wireup_faults)]
        if wireup_core::internal::Race::PartialRoster.is_back() {
            // A rank's addresses are taken to come with the report that it has attached.
            let mut seats = self.by_rank.clone();
            let unreported = seats.iter_mut().flatten().filter(|seat| seat.presence == Presence::Placed);
            unreported.for_each(|seat| seat.entry.identity.advert.nics.clear());
            return Roster::seal(epoch, seats.iter().map(|seat| seat.as_ref().map(|seat| &seat.entry)));
        }
        let entries = self.by_rank.iter().map(|seat| seat.as_ref().map(|seat| &seat.entry));
        (self.attached == self.by_rank.len()).then(|| Roster::seal_with(epoch, self.page_bits, entries, None))?
    }
}
