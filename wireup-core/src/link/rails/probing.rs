//! Pings, and the rails' deadlines. A rail is dead when it stays silent although another has answered a ping.

use std::time::Duration;

use super::{Demand, RailEvent, Rails};
use crate::link::local::Local;
use crate::link::path::Problem;
use crate::link::state::{Link, LinkState};
use crate::transport::{LinkError, LinkErrorKind};
use crate::{Time, Transport};

/// With several rails, how long one may owe an answer before all are pinged.
const STALL: Duration = Duration::from_millis(200);
/// With one, how long a peer that has promised heartbeats may, so that the cause is known by a wait's first warning.
pub(crate) const LONE_STALL: Duration = Duration::from_secs(2);

/// What the rails show of the peer's host, whatever its process does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Host {
    Answers,
    Silent,
    /// The transport cannot tell.
    Unknown,
    /// This process lacks what it takes to find out.
    OutOfReach(LinkError),
}

impl Rails {
    /// Pings every rail.
    pub fn ping(&mut self) {
        self.links.iter_mut().filter(|link| link.carries()).for_each(|link| link.ping = true);
    }

    /// Pings every rail, and holds its silence against it once another has answered.
    pub fn probe(&mut self, now: Time) {
        for link in self.links.iter_mut().filter(|link| link.carries()) {
            link.ping = true;
            link.probed_at.get_or_insert(now);
        }
        self.events.push_back(RailEvent::Probed);
    }

    pub fn handle_pong(&mut self, at: usize, pinged_at: Time, now: Time) {
        self.links[at].answered = Some(pinged_at);
        for link in self.links.iter_mut().filter(|link| link.probed_at.is_some_and(|at| at <= pinged_at)) {
            link.outdone_at.get_or_insert(now);
        }
    }

    /// Whether a ping or its answer has come since the last service.
    #[inline]
    pub fn has_heartbeat(&self) -> bool {
        self.links.iter().any(|link| link.pong.is_some() || link.answered.is_some())
    }

    /// Records round trips, and says how many. A transport may have spun before it brought the answer, so this waits
    /// for a fresh clock.
    #[inline]
    pub fn time_pongs(&mut self, now: Time) -> u64 {
        let mut count = 0;
        for link in &mut self.links {
            if let Some(pinged_at) = link.answered.take() {
                let path = &mut self.paths[link.rail.index()];
                (path.rtt, path.pongs, count) = (Some(now - pinged_at), path.pongs + 1, count + 1);
            }
        }
        count
    }

    #[inline]
    fn probe_time(&self, link: &Link, demand: Demand, local: &Local) -> Time {
        if !link.carries() || link.outdone_at.is_some() || link.probed_at.is_some() {
            return Time::NEVER;
        }
        // The follower waits a little longer, so that one ping usually serves both ends. The leader's go on a beat, so
        // that an idle process wakes once for all its links.
        let timeout = local.config.peer_timeout;
        let idle = match self.leads {
            true => (link.heard_at + timeout / 5).round_down(timeout / 20),
            false => link.heard_at + timeout / 4,
        };
        let idle = if demand.is_covered && self.is_in_memory(local) { Time::NEVER } else { idle };
        let stall = if self.links.len() > 1 {
            Some(STALL)
        } else {
            (demand.heartbeats && local.has_few_links()).then_some(LONE_STALL)
        };
        link.expecting_since.zip(stall).map_or(idle, |(since, stall)| idle.min(since + stall))
    }

    #[inline]
    fn link_deadline(&self, link: &Link, demand: Demand) -> Time {
        self.dial_deadline(link, demand).min(link.outdone_deadline())
    }

    /// When a link is next to be dialled, pinged or given up.
    #[inline]
    pub fn next_deadline(&self, demand: Demand, local: &Local) -> Time {
        let links =
            self.links.iter().map(|link| self.link_deadline(link, demand).min(self.probe_time(link, demand, local)));
        links.chain((0..self.paths.len()).map(|rail| self.dial_time(rail, demand))).fold(Time::NEVER, Time::min)
    }

    /// Gives up the links whose time is over, and pings if that is due.
    pub fn handle_timeout(&mut self, demand: Demand, local: &mut Local) {
        let now = local.now;
        while let Some(at) = self.links.iter().position(|link| self.link_deadline(link, demand) <= now) {
            let link = &self.links[at];
            let others_work = self.has_link() && demand.redial_at == Time::NEVER;
            let problem = match link.state {
                LinkState::Dialling => Problem::Unanswered,
                LinkState::Ready => Problem::Silent,
                _ if others_work && self.path_of(link).has_worked() => Problem::Swallowed,
                _ => Problem::Ungreeted,
            };
            local.doomed.push(link.id);
            self.handle_link_lost(at, problem, local);
        }
        if self.links.iter().any(|link| self.probe_time(link, demand, local) <= now) {
            self.probe(now);
        }
    }

    /// What this process lacks, if that is why it has neither a link nor a dial.
    pub fn shortage(&self) -> Option<LinkError> {
        self.paths.iter().filter(|_| self.links.is_empty()).find_map(|path| match &path.problem {
            Some(Problem::Transport(error)) if error.kind == LinkErrorKind::Exhausted => Some(error.clone()),
            _ => None,
        })
    }

    /// Whether the peer's host still serves a proven link, as it would not for a process that has gone.
    pub fn is_served(&self, transport: &dyn Transport) -> bool {
        self.links.iter().any(|link| link.carries() && transport.host_answers(link.id) == Some(true))
    }

    /// What the links and dials show of the host or, with none, how the last dials ended.
    pub fn host(&self, transport: &dyn Transport) -> Host {
        let answers = || self.links.iter().map(|link| transport.host_answers(link.id));
        let problems = || self.paths.iter().filter(|path| path.has_worked()).flat_map(|path| &path.problem);
        let is_lost = |problem: &Problem| {
            matches!(problem, Problem::Unanswered | Problem::Withdrawn) || problem.is(LinkErrorKind::Unreachable)
        };
        if let Some(error) = self.shortage() {
            Host::OutOfReach(error)
        } else if answers().any(|answers| answers == Some(true)) {
            Host::Answers
        } else if answers().any(|answers| answers.is_none()) || (self.links.is_empty() && !problems().all(is_lost)) {
            Host::Unknown
        } else {
            Host::Silent
        }
    }
}
