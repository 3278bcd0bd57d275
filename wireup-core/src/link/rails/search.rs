//! The search for rails that names and subnets do not reveal.
//!
//! Eight NICs on each side can be paired in 64 ways, and a dial may lock memory. So only a few guesses are in flight at
//! once, in the order that matching gave, and one that gets no answer makes way for the next. A device that has found a
//! partner leaves the search.

use std::time::Duration;

use super::{Demand, Rails};
use crate::Time;
use crate::link::local::Local;
use crate::link::matching::{Candidate, Tier, device_of};
use crate::link::path::{Cover, Problem};
use crate::link::state::{Link, LinkState};

/// The most guesses in flight while nothing has answered, which may only mean that the peer is late.
const BLIND_GUESSES: usize = 4;
/// The most once a rail works.
const GUESSES: usize = 8;
/// How long a guess has to connect while another waits. It doubles with each try.
const TURN: Duration = Duration::from_millis(400);

impl Rails {
    pub(super) fn is_search_full(&self) -> bool {
        let in_flight = self.links.iter().filter(|link| self.path_of(link).is_guess()).count();
        in_flight >= if self.has_link() { GUESSES } else { BLIND_GUESSES }
    }

    /// When a dial has to make way for another.
    pub(super) fn end_of_turn(&self, link: &Link, demand: Demand) -> Time {
        let path = self.path_of(link);
        if !path.is_guess() || !self.is_search_full() {
            return Time::NEVER;
        }
        // One that has connected is probably right, and waits for the peer's process.
        let turns = if link.state == LinkState::Dialling { 1 } else { 4 } << path.tries.min(6);
        let guesses = (0..self.paths.len()).filter(|&rail| self.paths[rail].is_guess());
        let next = guesses.map(|rail| self.due_time(rail, demand)).fold(Time::NEVER, Time::min);
        next.max(link.heard_at + TURN * turns)
    }

    /// Forgets the silence that guesses met before the peer first answered: it may have been late.
    pub(super) fn restart_search(&mut self) {
        for path in self.paths.iter_mut().filter(|path| path.is_guess()) {
            if matches!(path.problem, Some(Problem::Unanswered | Problem::Ungreeted)) {
                (path.tries, path.problem) = (0, None);
            }
        }
    }

    /// The two devices of a rail.
    pub(super) fn devices(&self, ends: Candidate, local: &Local) -> (usize, usize) {
        (device_of(self.local_advert(local), ends.local.into()), device_of(&self.peer.advert, ends.remote.into()))
    }

    /// Brings every rail's [`Cover`] up to date, after a change to the rails or to their working links.
    pub(super) fn review_cover(&mut self, local: &Local) {
        if self.paths.len() < 2 {
            return;
        }
        let working = self.links.iter().filter(|link| link.carries());
        let working: Vec<_> =
            working.map(|link| (link.rail.index(), self.devices(self.path_of(link).ends, local))).collect();
        for rail in 0..self.paths.len() {
            let (ours, theirs) = self.devices(self.paths[rail].ends, local);
            let others = working.iter().filter(|other| other.0 != rail);
            let has = |shared| others.clone().any(|(_, other)| (other.0 == ours, other.1 == theirs) == shared);
            let is_memory = |rail: usize| self.is_memory(self.paths[rail].ends, local);
            self.paths[rail].cover = match (has((true, true)), has((true, false)), has((false, true))) {
                _ if others.clone().any(|other| is_memory(other.0) != is_memory(rail)) => Cover::Bypassed,
                (false, false, false) => Cover::Neither,
                (false, true, true) => Cover::Crossed,
                _ => Cover::Partly,
            };
        }
    }

    /// Ends the guesses at devices that have just found a partner.
    pub(super) fn drop_superseded_guesses(&mut self, local: &mut Local) {
        let paths = self.links.iter().map(|link| (link.id, self.path_of(link)));
        let pointless: Vec<_> =
            paths.filter(|(_, path)| path.is_guess() && path.is_superseded()).map(|(id, _)| id).collect();
        self.drop_links(|link| !link.is_proven() && pointless.contains(&link.id), local);
    }

    /// Gives up a guess that was needed only until a better rail of the same devices was proven.
    pub fn drop_needless_rail(&mut self, local: &mut Local) {
        let tier = |link: &Link| self.path_of(link).ends.tier;
        let needless = self.links.iter().find(|link| {
            let settled = |other: &Link| other.carries() && tier(other) < tier(link) && other.probed_at.is_none();
            tier(link) >= Tier::Fallback && self.path_of(link).is_superseded() && self.links.iter().any(settled)
        });
        if let Some(id) = needless.map(|link| link.id).or_else(|| self.bypassed_link(local)) {
            self.drop_links(|link| link.id == id, local);
        }
    }
}
