//! Failure detection: telling a dead rail from a dead peer from a busy one, and every other deadline.
//!
//! - A **rail** is dead when it stays silent although another rail has answered a ping sent at the same time.
//! - A **peer** is dead when nothing listens where it did, or when it promised heartbeats and has been silent on every
//!   rail for the peer timeout.
//! - Otherwise it is **busy**, and is waited for.

use std::time::Duration;

use super::link::{Link, LinkState};
use super::rails::Problem;
use super::verdict::Verdict;
use super::{Connection, Shared};
use crate::Time;

/// With several rails, how long one may owe an answer before all are pinged.
const STALL: Duration = Duration::from_millis(200);
/// How long a rail may stay silent after another has answered. It outlasts a lost packet and its first resend.
const OUTDONE: Duration = Duration::from_millis(800);
/// How long a close that has nothing left to deliver waits for the peer to acknowledge it.
const LINGER: Duration = Duration::from_secs(1);

impl Connection {
    #[inline]
    pub(super) fn handle_sign_of_life(&mut self, now: Time) {
        (self.heard_at, self.doubted_since, self.gone_at) = (now, None, None);
    }

    /// Something has arrived on a proven link.
    #[inline]
    pub(super) fn handle_heard(&mut self, at: usize, now: Time) {
        let link = &mut self.links[at];
        (link.heard_at, link.probed_at, link.outdone_at) = (now, None, None);
        link.expecting_since = link.window.is_busy().then_some(now);
        self.confirmed = true;
        self.handle_sign_of_life(now);
    }

    pub(super) fn handle_pong(&mut self, at: usize, stamp: u64, shared: &Shared) {
        let pinged_at = Time::ZERO + Duration::from_nanos(stamp);
        self.links[at].answered = Some(pinged_at);
        for link in self.links.iter_mut().filter(|link| link.probed_at.is_some_and(|at| at <= pinged_at)) {
            link.outdone_at.get_or_insert(shared.now);
        }
    }

    /// Records round trips. A transport may have spun before it brought the answer, so that waits for a fresh clock.
    #[inline]
    pub(super) fn time_pongs(&mut self, shared: &mut Shared) {
        for link in &mut self.links {
            if let Some(pinged_at) = link.answered.take() {
                let path = &mut self.paths[link.rail.index()];
                (path.rtt, path.pongs) = (Some(shared.now - pinged_at), path.pongs + 1);
                shared.changes += 1;
            }
        }
    }

    /// Pings every rail.
    pub fn ping(&mut self) {
        self.links.iter_mut().filter(|link| link.carries()).for_each(|link| link.ping = true);
    }

    fn probe_time(&self, link: &Link, shared: &Shared) -> Time {
        // The follower waits a little longer, so that one ping usually serves both ends.
        let idle = shared.config.peer_timeout / if self.leads { 5 } else { 4 };
        match link.probed_at {
            _ if !link.carries() || link.outdone_at.is_some() => Time::NEVER,
            None if self.links.len() > 1 => {
                (link.heard_at + idle).min(link.expecting_since.map_or(Time::NEVER, |at| at + STALL))
            }
            None => link.heard_at + idle,
            Some(_) => Time::NEVER,
        }
    }

    fn rail_deadline(link: &Link) -> Time {
        link.outdone_at.filter(|_| link.carries()).map_or(Time::NEVER, |at| at + (OUTDONE + link.window.delay * 2))
    }

    /// The earliest of the deadlines that end the whole connection, and what it would mean.
    fn fate(&self, shared: &Shared) -> (Time, Verdict) {
        let mut fate = (Time::NEVER, Verdict::Closed);
        let mut consider = |at: Time, verdict: Verdict| {
            if at < fate.0 {
                fate = (at, verdict);
            }
        };
        let patience = shared.config.peer_timeout;
        match self.doubted_since {
            _ if !self.ready => consider(self.started_at + self.timeout, Verdict::NeverProven),
            // Half of the time must come after our ping, so that this end's own pause is never held against the peer.
            Some(since) if self.peer_heartbeats => {
                consider((self.heard_at + patience).max(since + patience / 2), Verdict::Silent)
            }
            Some(since) if !self.has_link() => consider(since + shared.config.timeout, Verdict::Silent),
            _ => {}
        }
        consider(self.gone_at.unwrap_or(Time::NEVER), Verdict::Gone);
        consider(self.mute_until.unwrap_or(Time::NEVER), Verdict::Silent);
        if let Some(closing) = &self.closing {
            consider(closing.deadline, Verdict::Undelivered);
            if let Some((_, at)) = closing.said.filter(|_| self.outbox.is_delivered()) {
                // A peer that answers on another rail gets longer, so that the close record can move to that rail.
                consider(self.heard_at.clamp(at, at + LINGER) + LINGER, Verdict::Closed);
            }
        }
        fate
    }

    /// Acts on the deadlines that have passed.
    pub(super) fn handle_timeouts(&mut self, shared: &mut Shared) {
        let now = shared.now;
        let expired = |this: &Self, link: &Link| this.dial_deadline(link).min(Self::rail_deadline(link)) <= now;
        while let Some(at) = self.links.iter().position(|link| expired(self, link)) {
            shared.doomed.push(self.links[at].id);
            let problem = match self.links[at].state {
                LinkState::Dialling => Problem::Unanswered,
                LinkState::Ready => Problem::Silent,
                _ if self.has_link()
                    && self.doubted_since.is_none()
                    && self.paths[self.links[at].rail.index()].generation > 0 =>
                {
                    Problem::Swallowed
                }
                _ => Problem::Ungreeted,
            };
            self.handle_link_lost(at, problem, shared);
        }
        if self.links.iter().any(|link| self.probe_time(link, shared) <= now) {
            self.doubted_since.get_or_insert(now);
            for link in self.links.iter_mut().filter(|link| link.carries()) {
                link.ping = true;
                link.probed_at.get_or_insert(now);
            }
        }
        let (at, verdict) = self.fate(shared);
        if at <= now {
            self.verdict.get_or_insert(verdict);
        }
    }

    /// When the connection next needs service if nothing arrives.
    #[inline]
    pub fn next_deadline(&self, shared: &Shared) -> Time {
        if self.ended.is_some() {
            return Time::NEVER;
        }
        let links = self
            .links
            .iter()
            .map(|link| self.dial_deadline(link).min(Self::rail_deadline(link)).min(self.probe_time(link, shared)));
        links.chain((0..self.paths.len()).map(|rail| self.dial_time(rail, shared))).fold(self.fate(shared).0, Time::min)
    }
}
