//! A connection's rails: which link stays on each (I7), and what a lost link or a failed dial shows.
//!
//! [`Rails`] knows nothing of messages, and condemns no peer. It says what it has seen in [`RailEvent`]s.

mod dialling;
pub(crate) mod info;
mod moving;
mod neighbours;
pub(crate) mod probing;
mod search;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use smallvec::SmallVec;

use super::local::Local;
use super::matching::{Candidate, Tier};
use super::outside::{candidates, network_candidates};
use super::path::{Path, Problem};
use super::state::{Link, LinkState, Precedence};
use crate::transport::{LinkError, LinkErrorKind, LinkId};
use crate::types::ids::Incarnation;
use crate::wire::advert::{Advert, Identity};
use crate::wire::handshake::Refusal;
use crate::{ConnectionId, Rail, Time};

/// The local address of a dial that leaves by any route.
const ANY_ROUTE: u8 = u8::MAX;
/// How long the following end leaves a rail to the leading one.
pub(crate) const FOLLOWER_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RailEvent {
    /// A link is no more, for whatever reason.
    Removed(LinkId),
    Up(Rail),
    /// A rail that should work does not.
    Down(Rail, Problem),
    /// The last working link has been lost.
    CutOff(Problem),
    /// The process that had proven a link has been seen to exit.
    Exited,
    /// Every working link has been pinged.
    Probed,
    /// A dial has come to nothing. What that shows, if anything, follows.
    DialFailed,
    /// Nothing listens on a rail where the peer did.
    Vacated,
    /// No link was ever proven, and every address answers that the peer is not there.
    Absent,
    /// The peer itself has turned a dial away.
    TurnedAway(Refusal),
    /// With no link left, a rail could not be dialled for want of something here, for so many times running.
    Starved(LinkError, u32),
    /// The peer has told its addresses. They are taken in once its packet has been read, since links may end by them.
    Advertised(Box<Advert>),
}

/// What the connection wants of its rails just now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    /// Some link has been proven.
    pub open: bool,
    /// The peer has promised to answer promptly.
    pub heartbeats: bool,
    /// Whether more than one working link is of use.
    pub wants_spares: bool,
    /// No dial is wanted at all.
    pub is_hushed: bool,
    /// Others watch the peer, so a link in shared memory needs no ping while it is idle.
    pub is_covered: bool,
    /// From when a rail is dialled although it has a link, to see whether that has died without a word.
    pub redial_at: Time,
}

/// How the rails of one connection are to be used.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub owner: ConnectionId,
    /// Whether this is the connection's first end.
    pub connector: bool,
    /// Whether one link is all that is wanted.
    pub single: bool,
    /// The addresses that this end may use, if not all.
    pub pinned: Option<Advert>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rails {
    layout: Layout,
    peer: Identity,
    /// Whether this end dials at once, where the other waits to be dialled.
    leads: bool,
    /// Whether shared memory has failed this end, so that the network is dialled too.
    shuns_memory: bool,
    /// The rail that has last won the stream in a race.
    pub favourite: Option<Rail>,
    pub paths: SmallVec<[Path; 1]>,
    pub links: SmallVec<[Link; 1]>,
    events: VecDeque<RailEvent>,
}

impl Rails {
    /// Rails to be dialled after `hold_back`. The end that does not wait leads from then on.
    pub fn new(layout: Layout, peer: Identity, hold_back: Duration, local: &Local) -> Rails {
        let (paths, links, events) = Default::default();
        let leads = hold_back.is_zero();
        let mut rails = Rails { layout, peer, leads, shuns_memory: false, favourite: None, paths, links, events };
        rails.plan(local.now + hold_back, local);
        rails
    }

    #[inline]
    pub fn poll_event(&mut self) -> Option<RailEvent> {
        // Events are rare, and thousands of connections should not each keep room for some.
        self.events.pop_front().inspect(|_| {
            if self.events.is_empty() {
                self.events = VecDeque::new();
            }
        })
    }

    pub fn peer(&self) -> &Identity {
        &self.peer
    }

    pub fn local_advert<'a>(&'a self, local: &'a Local) -> &'a Advert {
        self.layout.pinned.as_ref().unwrap_or(&local.me.advert)
    }

    #[inline]
    pub fn position(&self, link: LinkId) -> Option<usize> {
        self.links.iter().position(|candidate| candidate.id == link)
    }

    #[inline]
    pub fn has_link(&self) -> bool {
        self.links.iter().any(Link::carries)
    }

    #[inline]
    fn path_of(&self, link: &Link) -> &Path {
        &self.paths[link.rail.index()]
    }

    /// The working link that is best for the stream.
    pub fn best(&self) -> Option<LinkId> {
        let ready = self.links.iter().filter(|link| link.carries());
        let standing = |link: &Link| (Some(link.rail) != self.favourite, self.path_of(link).ends.tier, link.rail);
        ready.min_by_key(|link| (link.outdone_at.is_some(), standing(link))).map(|link| link.id)
    }

    /// Adds the candidates that the peer's advert gives, to be dialled from `from` on.
    pub fn plan(&mut self, from: Time, local: &Local) {
        let connector = self.layout.connector;
        let candidates = if self.peer.incarnation == Incarnation::ANY {
            let direct = |remote: usize| Candidate { local: ANY_ROUTE, remote: remote as u8, tier: Tier::Direct };
            (0..self.peer.advert.nics.len()).map(direct).collect()
        } else {
            let candidates = if self.shuns_memory { network_candidates } else { candidates };
            candidates(self.local_advert(local), &self.peer.advert, connector, local.capabilities.local_bypass)
        };
        #[cfg(wireup_faults)]
        let candidates = candidates.into_iter().take(match crate::faults::Race::PeerByHalves.is_back() {
            true if !connector => self.paths.len() + 1,
            _ => usize::MAX,
        });
        for ends in candidates {
            match self.rail_between(ends.local, ends.remote) {
                Some(rail) => self.paths[rail].ends.tier = ends.tier,
                None if self.paths.len() < usize::from(u8::MAX) => self.paths.push(Path::new(ends, from)),
                None => {}
            }
        }
        self.plan_outside(from, local);
        self.review_cover(local);
    }

    fn rail_between(&self, local: u8, remote: u8) -> Option<usize> {
        self.paths.iter().position(|path| (path.ends.local, path.ends.remote) == (local, remote))
    }

    /// Records who the peer is, with all of its addresses at once (I3), before the first link is proven.
    pub fn learn(&mut self, peer: Identity, it_dialled: bool, local: &Local) {
        self.leads &= !it_dialled || self.layout.connector;
        if self.peer.incarnation == Incarnation::ANY {
            self.peer = Identity { advert: std::mem::take(&mut self.peer.advert), ..peer };
        } else if peer.advert.revision != self.peer.advert.revision {
            let advert = std::mem::replace(&mut self.peer, peer).advert;
            let advert = std::mem::replace(&mut self.peer.advert, advert);
            self.handle_advertised(advert);
        } else if std::mem::replace(&mut self.peer, peer).advert != self.peer.advert {
            self.plan(if self.leads { local.now } else { local.now + FOLLOWER_DELAY }, local);
        }
    }

    /// Takes on a link that the peer has dialled and confirmed, from its address `remote` to our `own`.
    pub fn handle_accepted(&mut self, id: LinkId, (remote, own): (u8, u8), precedence: Precedence, local: &mut Local) {
        let known = self.rail_between(own, remote);
        #[cfg(wireup_faults)]
        if known.is_none() && crate::faults::Race::PeerByHalves.is_back() {
            return local.doomed.push(id);
        }
        if known.is_none() && self.paths.len() > usize::from(u8::MAX) {
            return local.doomed.push(id);
        }
        let rail = known.unwrap_or_else(|| {
            let own = if usize::from(own) < local.me.advert.nics.len() { own } else { ANY_ROUTE };
            self.paths.push(Path::new(Candidate { local: own, remote, tier: Tier::Fallback }, local.now));
            self.paths.len() - 1
        });
        local.owners.insert(id, self.layout.owner);
        self.links.push(Link { precedence, ..Link::new(id, Rail(rail as u8), LinkState::Connected, local.now) });
        self.handle_proven(self.links.len() - 1, local);
    }

    /// Makes a link that has just been proven the one of its rail, unless that has a better one.
    pub fn handle_proven(&mut self, at: usize, local: &mut Local) {
        let (rail, precedence) = (self.links[at].rail, self.links[at].precedence);
        let rival = self.links.iter().position(|link| link.rail == rail && link.carries());
        if !self.paths.iter().any(Path::has_worked) {
            self.restart_search();
        }
        (self.links[at].state, self.links[at].heard_at) = (LinkState::Ready, local.now);
        // A rail that was pinged before this link came can be found dead only by an answer on this one.
        self.links[at].ping |= self.links.iter().any(|link| link.carries() && link.probed_at.is_some());
        let path = &mut self.paths[rail.index()];
        (path.generation, path.tries, path.problem) = (path.generation.max(precedence.generation), 0, None);
        path.hang_ups = None;
        match rival {
            None => self.events.push_back(RailEvent::Up(rail)),
            Some(rival) => {
                let (winner, loser) = if self.links[rival].precedence > precedence { (rival, at) } else { (at, rival) };
                self.links[winner].ping = true;
                self.links[loser].state = LinkState::Beaten;
                let loser = self.links[loser].id;
                self.drop_links(|link| link.rail == rail && link.state == LinkState::Beaten && link.id != loser, local);
                // Pieces that were asked of the loser cannot be moved while it is open.
                self.drop_links(|link| link.id == loser && link.window.is_busy(), local);
            }
        }
        let single = self.layout.single;
        self.drop_links(|link| !link.is_proven() && (single || link.rail == rail), local);
        self.review_cover(local);
        self.drop_superseded_guesses(local);
    }

    /// Aborts the links that `which` picks, as a matter of course and not for any fault.
    pub fn drop_links(&mut self, which: impl Fn(&Link) -> bool, local: &mut Local) {
        while let Some(at) = self.links.iter().position(&which) {
            let link = self.remove_link(at, local);
            local.doomed.push(link.id);
        }
    }

    pub fn remove_link(&mut self, at: usize, local: &mut Local) -> Link {
        let link = self.links.remove(at);
        local.owners.remove(&link.id);
        self.events.push_back(RailEvent::Removed(link.id));
        if link.carries() {
            self.review_cover(local);
        }
        link
    }

    /// A link has ended, or has been given up.
    pub fn handle_link_lost(&mut self, at: usize, problem: Problem, local: &mut Local) {
        let link = self.remove_link(at, local);
        let problem = self.paths[link.rail.index()].count_corruption(problem, local.now);
        match link.state {
            LinkState::Ready if problem.is(LinkErrorKind::Exited) && !self.layout.single => {
                self.paths[link.rail.index()].problem = Some(problem);
                return self.events.push_back(RailEvent::Exited);
            }
            LinkState::Ready => {}
            LinkState::Beaten => return,
            _ => {
                let problem = self.paths[link.rail.index()].weigh(problem, link.heard_at, local.now);
                return self.handle_dial_failed(link.rail.index(), problem, local);
            }
        }
        let (now, alone) = (local.now, !self.has_link());
        let path = &mut self.paths[link.rail.index()];
        path.failures = path.failures.saturating_add(1);
        path.dial_at = if alone || self.leads { now } else { now + FOLLOWER_DELAY };
        path.problem = Some(problem.clone());
        // The peer resets a fallback as soon as it has a better rail, which this end may not have heard of yet.
        if path.is_expected() && !(path.ends.tier == Tier::Fallback && problem.is(LinkErrorKind::Reset)) {
            self.events.push_back(RailEvent::Down(link.rail, problem.clone()));
        }
        if alone {
            self.events.push_back(RailEvent::CutOff(problem));
            for path in self.paths.iter_mut().filter(|path| path.has_worked()) {
                path.dial_at = path.dial_at.min(now);
            }
        }
    }
}
