//! A connection's rails: which to dial and when, which link stays on each (I7), and what a lost link means.

use std::time::Duration;

use super::link::{Link, LinkState, Precedence};
use super::verdict::Verdict;
use super::{Connection, Notice, Shared};
use crate::advert::{Advert, Identity, Incarnation};
use crate::handshake::{Cause, Hello, Refusal};
use crate::matching::{Candidate, MAX_CANDIDATES, Tier, device_of, match_rails};
use crate::transport::{LinkError, LinkErrorKind, LinkId};
use crate::{Rail, Time, Transport};

/// The local address of a dial that leaves by any route.
const ANY_ROUTE: u8 = u8::MAX;
/// How long the following end leaves a rail to the leading one.
pub(crate) const FOLLOWER_DELAY: Duration = Duration::from_secs(1);
/// How long a peer that refuses our dial has to dial us, in case only one direction is open.
const REFUSED_GRACE: Duration = Duration::from_millis(300);
/// How often a candidate that nothing speaks for is tried while another rail works.
const SPECULATIVE_TRIES: u32 = 3;
/// How often a dial may fail for want of descriptors, which strangers may be holding, before that is the verdict.
const EXHAUSTED_TRIES: u32 = 7;

/// Why a dial or a link came to nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub(crate) enum Problem {
    #[error("{0}")]
    Transport(LinkError),
    #[error("turned away: {}", .0.reason)]
    TurnedAway(Refusal),
    #[error("no answer, not even a refusal: a firewall may be dropping packets")]
    Unanswered,
    #[error("it accepts connections but does not answer the hello: the process may be stopped, or not polling")]
    Ungreeted,
    #[error(
        "it connects, but a large packet is not answered although another rail works: compare the MTUs on the path"
    )]
    Swallowed,
    #[error("it went silent while another rail answered")]
    Silent,
}

impl Problem {
    /// Whether it shows that the peer's process is not there.
    fn is_absence(&self) -> bool {
        match self {
            Problem::Transport(error) => matches!(error.kind, LinkErrorKind::Refused | LinkErrorKind::Malformed),
            problem => matches!(problem, Problem::TurnedAway(_)),
        }
    }

    fn is(&self, kind: LinkErrorKind) -> bool {
        matches!(self, Problem::Transport(error) if error.kind == kind)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    pub ends: Candidate,
    /// The highest generation of any link proven on it.
    pub generation: u32,
    dial_at: Time,
    /// Dials that have failed since it last worked.
    tries: u32,
    pub problem: Option<Problem>,
    pub rtt: Option<Duration>,
    pub pongs: u64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub failures: u32,
}

impl Path {
    fn new(ends: Candidate, from: Time) -> Path {
        let dial_at = from
            + Duration::from_millis(match ends.tier {
                Tier::Direct | Tier::Routed => 0,
                Tier::Fallback => 250,
                Tier::LastResort => 2000,
            });
        Path {
            ends,
            generation: 0,
            dial_at,
            tries: 0,
            problem: None,
            rtt: None,
            pongs: 0,
            bytes_sent: 0,
            bytes_received: 0,
            failures: 0,
        }
    }

    pub fn is_expected(&self) -> bool {
        self.ends.tier == Tier::Direct || (self.ends.tier == Tier::Routed && self.generation > 0)
    }
}

impl Connection {
    pub(super) fn local_advert<'a>(&'a self, shared: &'a Shared) -> &'a Advert {
        self.pinned.as_ref().unwrap_or(&shared.me.advert)
    }

    /// Adds the candidates that the peer's advert gives, to be dialled from `from` on.
    pub(super) fn plan(&mut self, from: Time, shared: &Shared) {
        let candidates = if self.peer.incarnation == Incarnation::ANY {
            let direct = |remote: usize| Candidate { local: ANY_ROUTE, remote: remote as u8, tier: Tier::Direct };
            (0..self.peer.advert.nics.len()).map(direct).collect()
        } else {
            match_rails(self.local_advert(shared), &self.peer.advert, self.connector, shared.capabilities.local_bypass)
        };
        #[cfg(wireup_faults)]
        let candidates = candidates.into_iter().take(match crate::faults::Race::PeerByHalves.is_back() {
            true if !self.connector => self.paths.len() + 1,
            _ => usize::MAX,
        });
        for ends in candidates {
            match self.rail_between(ends.local, ends.remote) {
                Some(rail) => self.paths[rail].ends.tier = ends.tier,
                None if self.paths.len() < MAX_CANDIDATES => self.paths.push(Path::new(ends, from)),
                None => {}
            }
        }
    }

    fn rail_between(&self, local: u8, remote: u8) -> Option<usize> {
        self.paths.iter().position(|path| (path.ends.local, path.ends.remote) == (local, remote))
    }

    /// Stops waiting for the other end to dial.
    pub fn hurry(&mut self, now: Time) {
        if !self.open && !self.leads {
            self.leads = true;
            self.paths.iter_mut().for_each(|path| path.dial_at = path.dial_at.min(Path::new(path.ends, now).dial_at));
        }
    }

    /// Whether a working link, better than a guess, already uses either device of `ends`.
    fn is_covered(&self, ends: Candidate, shared: &Shared) -> bool {
        let devices = |ends: Candidate| {
            (device_of(self.local_advert(shared), ends.local.into()), device_of(&self.peer.advert, ends.remote.into()))
        };
        let (local, remote) = devices(ends);
        let others = self.links.iter().filter(|link| link.carries()).map(|link| self.paths[link.rail.index()].ends);
        others.filter(|&other| other != ends).map(devices).any(|other| other.0 == local || other.1 == remote)
    }

    /// When `rail` is next to be dialled.
    pub(super) fn dial_time(&self, rail: usize, shared: &Shared) -> Time {
        let path = &self.paths[rail];
        let mut at = path.dial_at;
        for link in self.links.iter().filter(|link| link.rail.index() == rail) {
            match (&link.state, self.doubted_since) {
                (LinkState::Beaten, _) => {}
                // A link can die without a word, as when a firewall forgets it. A new one tells that from a dead peer.
                (LinkState::Ready, Some(since)) => at = at.max(since + shared.config.peer_timeout / 4),
                _ => return Time::NEVER,
            }
        }
        let unwanted = match path.ends.tier {
            _ if self.open && self.purpose.is_brief() => true,
            _ if !self.has_link() => false,
            _ if self.closing.as_ref().is_some_and(|closing| closing.said.is_some())
                && self.doubted_since.is_none() =>
            {
                true
            }
            Tier::Direct => false,
            Tier::Routed => path.generation == 0 && path.tries >= SPECULATIVE_TRIES,
            Tier::Fallback => {
                (path.generation == 0 && path.tries >= SPECULATIVE_TRIES) || self.is_covered(path.ends, shared)
            }
            Tier::LastResort => true,
        };
        if unwanted { Time::NEVER } else { at }
    }

    /// When an unproven link is given up, so that a new dial is not held up by the transport's own back-off.
    pub(super) fn dial_deadline(&self, link: &Link) -> Time {
        let path = &self.paths[link.rail.index()];
        let seconds = match link.state {
            LinkState::Ready | LinkState::Beaten => return Time::NEVER,
            LinkState::Dialling if self.has_link() && path.generation > 0 => 3,
            LinkState::Dialling => 4 << path.tries.min(2),
            _ if self.has_link() && self.peer_heartbeats => 4,
            _ => 15 << path.tries.min(4),
        };
        link.heard_at + Duration::from_secs(seconds)
    }

    /// Starts every dial that is due, all at once (I6).
    pub(super) fn dial(&mut self, shared: &mut Shared, transport: &mut dyn Transport) {
        for rail in 0..self.paths.len() {
            if self.verdict.is_some() || self.dial_time(rail, shared) > shared.now {
                continue;
            }
            let ends = self.paths[rail].ends;
            let locator = self.peer.advert.nics.get(usize::from(ends.remote)).map_or(&[][..], |nic| &nic.locator);
            match transport.dial((ends.local != ANY_ROUTE).then_some(ends.local.into()), locator) {
                Ok(id) => {
                    shared.owners.insert(id, self.id);
                    self.links.push(Link::new(id, Rail(rail as u8), LinkState::Dialling, shared.now));
                }
                Err(error) => self.handle_dial_failed(rail, Problem::Transport(error), shared),
            }
        }
    }

    /// Takes on a link that the peer dialled, and has confirmed.
    pub fn handle_accepted(&mut self, id: LinkId, hello: Hello, shared: &mut Shared) {
        self.leads &= self.open || self.connector;
        self.confirmed = true;
        if self.purpose.is_brief() {
            self.mute_until = Some(shared.now + Duration::from_secs(30));
        }
        self.learn(hello.from, hello.heartbeats, shared);
        let (remote, local) = hello.rail;
        let known = self.rail_between(local, remote);
        #[cfg(wireup_faults)]
        if known.is_none() && crate::faults::Race::PeerByHalves.is_back() {
            return shared.doomed.push(id);
        }
        if known.is_none() && self.paths.len() >= 2 * MAX_CANDIDATES {
            return shared.doomed.push(id);
        }
        let rail = known.unwrap_or_else(|| {
            let local = if usize::from(local) < shared.me.advert.nics.len() { local } else { ANY_ROUTE };
            self.paths.push(Path::new(Candidate { local, remote, tier: Tier::Fallback }, shared.now));
            self.paths.len() - 1
        });
        let mut link = Link::new(id, Rail(rail as u8), LinkState::Connected, shared.now);
        link.precedence =
            Precedence { generation: hello.generation, by_connector: hello.connector, nonce: hello.nonce };
        shared.owners.insert(id, self.id);
        self.links.push(link);
        self.handle_proven(id, shared);
        self.announce(shared);
    }

    /// Records who the peer is, with all of its addresses at once (I3).
    pub(super) fn learn(&mut self, peer: Identity, heartbeats: bool, shared: &Shared) {
        if self.open {
            return;
        }
        self.peer_heartbeats = heartbeats;
        let from = if self.leads { shared.now } else { shared.now + FOLLOWER_DELAY };
        if self.peer.incarnation == Incarnation::ANY {
            self.peer = Identity { advert: std::mem::take(&mut self.peer.advert), ..peer };
        } else if std::mem::replace(&mut self.peer, peer).advert != self.peer.advert {
            self.plan(from, shared);
        }
    }

    pub(super) fn announce(&mut self, shared: &mut Shared) {
        if !std::mem::replace(&mut self.ready, true) {
            self.notify(Notice::Ready { connector: self.connector }, shared);
        }
    }

    /// Makes a link that has just been proven the one of its rail, unless that has a better one.
    pub(super) fn handle_proven(&mut self, id: LinkId, shared: &mut Shared) {
        let Some(at) = self.position(id) else { return };
        let (rail, precedence) = (self.links[at].rail, self.links[at].precedence);
        let rival = self.links.iter().position(|link| link.rail == rail && link.carries());
        self.links[at].state = LinkState::Ready;
        self.links[at].heard_at = shared.now;
        self.open = true;
        self.handle_sign_of_life(shared.now);

        let path = &mut self.paths[rail.index()];
        (path.generation, path.tries, path.problem) = (path.generation.max(precedence.generation), 0, None);
        match rival {
            None => self.notify(Notice::RailUp(rail), shared),
            Some(rival) => {
                let (winner, loser) = if self.links[rival].precedence > precedence { (rival, at) } else { (at, rival) };
                self.links[winner].ping = true;
                self.links[loser].state = LinkState::Beaten;
                let loser = self.links[loser].id;
                self.drop_links(
                    |link| link.rail == rail && link.state == LinkState::Beaten && link.id != loser,
                    shared,
                );
                // Pieces that were asked of the loser cannot be moved while it is open.
                self.drop_links(|link| link.id == loser && link.window.is_busy(), shared);
            }
        }
        let brief = self.purpose.is_brief();
        self.drop_links(|link| !link.is_proven() && (brief || link.rail == rail), shared);
    }

    /// Aborts the links that `which` picks, as a matter of course and not for any fault.
    pub(super) fn drop_links(&mut self, which: impl Fn(&Link) -> bool, shared: &mut Shared) {
        while let Some(at) = self.links.iter().position(&which) {
            let link = self.remove_link(at, shared);
            shared.doomed.push(link.id);
        }
    }

    /// Gives up guesses that were needed only until a better rail of the same devices was proven.
    pub(super) fn drop_needless_rails(&mut self, shared: &mut Shared) {
        let tier = |link: &Link| self.paths[link.rail.index()].ends.tier;
        let needless = self.links.iter().find(|link| {
            let settled = |other: &Link| other.carries() && tier(other) < tier(link) && other.probed_at.is_none();
            let ends = self.paths[link.rail.index()].ends;
            ends.tier >= Tier::Fallback && self.links.iter().any(settled) && self.is_covered(ends, shared)
        });
        if let Some(id) = needless.map(|link| link.id).filter(|_| self.connector && self.confirmed) {
            self.drop_links(|link| link.id == id, shared);
        }
    }

    pub(super) fn remove_link(&mut self, at: usize, shared: &mut Shared) -> Link {
        let link = self.links.remove(at);
        shared.owners.remove(&link.id);
        self.transfers.handle_link_lost(link.id, shared);
        link
    }

    /// A link has ended, or has been given up.
    pub(super) fn handle_link_lost(&mut self, at: usize, problem: Problem, shared: &mut Shared) {
        let link = self.remove_link(at, shared);
        if !link.is_proven() {
            return self.handle_dial_failed(link.rail.index(), problem, shared);
        }
        if link.state == LinkState::Beaten {
            return;
        }
        let (now, alone) = (shared.now, !self.has_link());
        let path = &mut self.paths[link.rail.index()];
        path.failures = path.failures.saturating_add(1);
        path.dial_at = if alone || self.leads { now } else { now + FOLLOWER_DELAY };
        path.problem = Some(problem.clone());
        if path.is_expected() && self.closing.is_none() {
            self.notify(Notice::RailDown(link.rail, problem.to_string()), shared);
        }
        if self.purpose.is_brief() {
            self.verdict.get_or_insert(Verdict::LinkLost(problem));
        } else if alone {
            self.doubted_since.get_or_insert(now);
            for path in self.paths.iter_mut().filter(|path| path.generation > 0) {
                path.dial_at = path.dial_at.min(now);
            }
        }
    }

    fn handle_dial_failed(&mut self, rail: usize, problem: Problem, shared: &mut Shared) {
        let (now, alone) = (shared.now, !self.has_link());
        let path = &mut self.paths[rail];
        let longest_ms = if alone || path.generation > 0 { 1000 } else { 30_000 };
        let pause = Duration::from_millis((10u64 << path.tries.min(12)).min(longest_ms));
        path.dial_at = if problem == Problem::Unanswered && path.generation > 0 { now } else { now + pause };
        path.tries = path.tries.saturating_add(1);
        path.problem = Some(problem.clone());
        let (tries, worked) = (path.tries, path.generation > 0);
        if !alone && tries == 1 && !worked && path.is_expected() {
            self.notify(Notice::RailDown(Rail(rail as u8), problem.to_string()), shared);
        }
        shared.changes += 1;

        let first_choices_failed = self.paths.iter().all(|path| path.tries > 0 || path.ends.tier >= Tier::Fallback);
        match problem {
            Problem::TurnedAway(refusal) if !matches!(refusal.cause, Cause::Foreign | Cause::Replaced) => {
                self.handle_refusal(refusal, shared);
            }
            Problem::Transport(error)
                if error.kind == LinkErrorKind::Exhausted && alone && tries >= EXHAUSTED_TRIES =>
            {
                self.verdict.get_or_insert(Verdict::Exhausted(error));
            }
            _ if alone && worked && problem.is_absence() => {
                self.gone_at.get_or_insert(now + REFUSED_GRACE);
            }
            _ if !self.open && self.links.is_empty() && first_choices_failed => self.handle_all_dials_failed(now),
            _ => {}
        }
    }

    /// The peer itself has turned a link away.
    pub(super) fn handle_refusal(&mut self, refusal: Refusal, shared: &mut Shared) {
        if !refusal.last_words.is_empty() && self.purpose.rank().is_some() {
            self.notify(Notice::Control(refusal.last_words.clone()), shared);
        }
        self.peer_leaving |= refusal.cause == Cause::Leaving;
        // A working link may yet bring the close record, after all that came before it.
        if refusal.cause != Cause::Leaving || !self.has_link() {
            self.verdict.get_or_insert(Verdict::TurnedAway(refusal));
        }
    }

    /// No link was ever proven, and no dial is under way: tries the guesses now, or gives up if the answer is plain.
    fn handle_all_dials_failed(&mut self, now: Time) {
        self.paths.iter_mut().filter(|path| path.tries == 0).for_each(|path| path.dial_at = now);
        let problems = || self.paths.iter().map(|path| path.problem.as_ref());
        let plain = |problem: &Problem| problem.is_absence() || problem.is(LinkErrorKind::Unreachable);
        if problems().all(|problem| problem.is_some_and(plain)) && problems().flatten().any(Problem::is_absence) {
            self.verdict.get_or_insert(Verdict::Absent);
        }
    }
}
