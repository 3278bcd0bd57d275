//! Which rails are dialled and when, and what a dial that fails shows.

use std::time::Duration;

use super::{ANY_ROUTE, Demand, RailEvent, Rails};
use crate::link::local::Local;
use crate::link::matching::Tier;
use crate::link::path::{Path, Problem};
use crate::link::state::{Link, LinkState};
use crate::transport::{LinkError, LinkErrorKind, LinkId};
use crate::wire::handshake::Grounds;
use crate::{Rail, Time, Transport};

/// How often a candidate that nothing speaks for is tried while another rail works.
const SPECULATIVE_TRIES: u32 = 3;

impl Rails {
    /// Stops waiting for the other end to make the first dial.
    pub fn hurry(&mut self, now: Time) {
        if !std::mem::replace(&mut self.leads, true) {
            self.paths.iter_mut().for_each(|path| path.dial_at = path.dial_at.min(Path::new(path.ends, now).dial_at));
        }
    }

    /// When `rail` is next to be dialled.
    #[inline]
    pub(super) fn dial_time(&self, rail: usize, demand: Demand) -> Time {
        match self.due_time(rail, demand) {
            at if at < Time::NEVER && self.paths[rail].is_guess() && self.is_search_full() => Time::NEVER,
            at => at,
        }
    }

    /// When `rail` is next to be dialled, if it need not wait for its turn.
    #[inline]
    pub(super) fn due_time(&self, rail: usize, demand: Demand) -> Time {
        let path = &self.paths[rail];
        if path.is_superseded() || demand.is_hushed {
            return Time::NEVER;
        }
        let mut at = path.dial_at.max(path.shunned_until());
        for link in self.links.iter().filter(|link| link.rail.index() == rail) {
            match link.state {
                LinkState::Beaten => {}
                LinkState::Ready if demand.redial_at < Time::NEVER => at = at.max(demand.redial_at),
                _ => return Time::NEVER,
            }
        }
        let is_hopeless = !path.has_worked() && path.tries >= SPECULATIVE_TRIES;
        let wanted = match path.ends.tier {
            _ if path.is_withdrawn => false,
            _ if demand.open && self.layout.single => false,
            _ if !self.has_link() => true,
            _ if !demand.wants_spares => false,
            Tier::Direct => true,
            Tier::Routed | Tier::Fallback => !is_hopeless,
            Tier::LastResort => false,
        };
        if wanted { at } else { Time::NEVER }
    }

    /// When an unproven link is given up, so that a new dial is not held up by the transport's own back-off.
    #[inline]
    pub(super) fn dial_deadline(&self, link: &Link, demand: Demand) -> Time {
        let path = self.path_of(link);
        let seconds = match link.state {
            LinkState::Ready | LinkState::Beaten => return Time::NEVER,
            LinkState::Dialling if self.has_link() && path.has_worked() => 3,
            LinkState::Dialling => 4 << path.tries.min(2),
            _ if self.has_link() && demand.heartbeats => 4,
            _ => 15 << path.tries.min(4),
        };
        (link.heard_at + Duration::from_secs(seconds)).min(self.end_of_turn(link, demand))
    }

    /// Starts every dial that is due, all at once (I6), and as many guesses as the search has room for.
    #[inline]
    pub fn dial(&mut self, demand: Demand, local: &mut Local, transport: &mut dyn Transport) {
        let mut guesses = Vec::new();
        for rail in 0..self.paths.len() {
            match self.dial_time(rail, demand) <= local.now {
                true if self.paths[rail].is_guess() => guesses.push(rail),
                true => self.dial_rail(rail, local, transport),
                false => {}
            }
        }
        // Each has a turn before any has another.
        guesses.sort_by_key(|&rail| self.paths[rail].tries);
        for rail in guesses {
            if !self.is_search_full() {
                self.dial_rail(rail, local, transport);
            }
        }
    }

    fn dial_rail(&mut self, rail: usize, local: &mut Local, transport: &mut dyn Transport) {
        match self.start_dial(rail, local, transport) {
            Ok(id) => self.links.push(Link::new(id, Rail(rail as u8), LinkState::Dialling, local.now)),
            Err(error) => self.handle_dial_failed(rail, Problem::Transport(error), local),
        }
    }

    /// Has the transport dial `rail`, for this connection.
    pub fn start_dial(
        &self,
        rail: usize,
        local: &mut Local,
        transport: &mut dyn Transport,
    ) -> Result<LinkId, LinkError> {
        let ends = self.paths[rail].ends;
        let locator = self.peer.advert.nics.get(usize::from(ends.remote)).map_or(&[][..], |nic| &nic.locator);
        let id = transport.dial((ends.local != ANY_ROUTE).then_some(ends.local.into()), locator)?;
        local.owners.insert(id, self.layout.owner);
        Ok(id)
    }

    pub fn handle_connected(&mut self, id: LinkId) {
        if let Some(link) = self.links.iter_mut().find(|link| link.id == id && link.state == LinkState::Dialling) {
            link.state = LinkState::Connected;
        }
    }

    pub(super) fn handle_dial_failed(&mut self, rail: usize, problem: Problem, local: &Local) {
        self.review_memory(rail, &problem, local);
        let (now, alone) = (local.now, !self.has_link());
        let path = &mut self.paths[rail];
        let worked = path.has_worked();
        let longest_ms = if alone || worked { 1000 } else { 30_000 };
        let pause = Duration::from_millis((10u64 << path.tries.min(12)).min(longest_ms));
        path.dial_at = if problem == Problem::Unanswered && worked { now } else { now + pause };
        path.tries = path.tries.saturating_add(1);
        path.problem = Some(problem.clone());
        let tries = path.tries;
        self.events.push_back(RailEvent::DialFailed);
        if !alone && ((tries == 1 && !worked) || problem == Problem::Corrupting) && path.is_expected() {
            self.events.push_back(RailEvent::Down(Rail(rail as u8), problem.clone()));
        }

        let first_choices_failed =
            |path: &Path| !path.has_worked() && (path.tries > 0 || path.ends.tier >= Tier::Fallback);
        match problem {
            Problem::TurnedAway(refusal) if !matches!(refusal.grounds, Grounds::Foreign | Grounds::Replaced) => {
                self.events.push_back(RailEvent::TurnedAway(refusal));
            }
            Problem::Transport(error) if error.kind == LinkErrorKind::Exhausted && alone => {
                self.events.push_back(RailEvent::Starved(error, tries));
            }
            _ if worked && problem.is_absence() => self.events.push_back(RailEvent::Vacated),
            _ if self.links.is_empty() && self.paths.iter().all(first_choices_failed) => self.handle_all_failed(now),
            _ => {}
        }
    }

    /// No link was ever proven, and no dial is under way: tries the guesses now, or gives up if the answer is plain.
    fn handle_all_failed(&mut self, now: Time) {
        self.paths.iter_mut().filter(|path| path.tries == 0).for_each(|path| path.dial_at = now);
        let problems = || self.paths.iter().filter(|path| !path.is_withdrawn).map(|path| path.problem.as_ref());
        let plain = |problem: &Problem| problem.is_absence() || problem.is(LinkErrorKind::Unreachable);
        if problems().all(|problem| problem.is_some_and(plain)) && problems().flatten().any(Problem::is_absence) {
            self.events.push_back(RailEvent::Absent);
        }
    }

    /// Whether the peer's host has taken a dial, whose hello has yet to be answered.
    pub fn is_being_heard(&self) -> bool {
        self.links.iter().any(|link| matches!(link.state, LinkState::Connected | LinkState::Greeted(_)))
    }

    /// Whether some address is held by a process of another job, attempt, secret or version.
    pub fn has_met_strangers(&self) -> bool {
        let mut problems = self.paths.iter().flat_map(|path| &path.problem);
        problems.any(|problem| matches!(problem, Problem::TurnedAway(refusal) if refusal.grounds == Grounds::Foreign))
    }
}
