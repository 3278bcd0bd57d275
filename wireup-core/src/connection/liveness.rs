//! Telling a dead peer from a busy one, on evidence alone (I12).
//!
//! A peer is dead when nothing listens where it did, and no other rail shows otherwise; or when it has been silent for
//! the peer timeout. For a peer that has not promised heartbeats, only the silence of its host counts. Time in which
//! this process did not run, or could not dial, counts against nobody. A firewall refuses just as an empty port does, so
//! the owner, which hears what others see, may grant a reprieve.

use std::time::Duration;

use super::ending::Cause;
use super::sounding;
use crate::link::rails::probing::Host;
use crate::types::countdown::Countdown;
use crate::{Config, Time};

/// How long a peer that refuses our dial has to dial us, in case only one direction is open.
const REFUSED_GRACE: Duration = Duration::from_millis(300);
/// How long it has to answer on another rail, where a link still stands. It outlasts a lost dial and its first resend.
const OTHER_RAIL_GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Finding {
    Nothing,
    /// The process is silent and its host may not be.
    Busy {
        /// The host has answered, and needs something new to answer.
        ping: bool,
        /// It has gone on for the peer timeout, for the first time.
        warn: bool,
    },
    Dead(Cause),
}

/// The time that a peer has to show itself, once nothing listens where it should.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Vacancy {
    grace: Option<Countdown>,
    /// The owner has set the grace, and further refusals tell it nothing new.
    is_reprieved: bool,
}

impl Vacancy {
    /// Says whether the owner should hear of it.
    pub fn handle_refused(&mut self, has_link: bool, now: Time) -> bool {
        if !self.is_reprieved {
            let grace = Countdown::new(now, if has_link { OTHER_RAIL_GRACE } else { REFUSED_GRACE });
            self.grace = self.grace.into_iter().chain([grace]).min_by_key(Countdown::due);
        }
        !self.is_reprieved
    }

    /// Gives a peer that has refused `span` from now, whether that is more than it had or less.
    pub fn reprieve(&mut self, now: Time, span: Duration) {
        if self.is_running() {
            *self = Vacancy { grace: Some(Countdown::new(now, span)), is_reprieved: true };
        }
    }

    pub fn is_running(&self) -> bool {
        self.grace.is_some()
    }

    pub fn next_deadline(&self) -> Time {
        self.grace.map_or(Time::NEVER, |grace| grace.due())
    }

    /// Says whether the peer is not there. A dial that the host has taken or a link that it serves, and so
    /// `is_being_heard`, outweighs a dial that it has refused.
    pub fn handle_timeout(&mut self, now: Time, is_being_heard: bool) -> bool {
        let is_over = self.grace.take_if(|grace| grace.advance(now)).is_some();
        self.is_reprieved &= !is_over;
        is_over && !is_being_heard
    }
}

/// What there is while the peer owes a sign of life.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Doubt {
    redial_at: Time,
    /// There is none once it is plain that silence can show nothing.
    silence: Option<Countdown>,
    /// Runs while there is no link.
    outage: Option<Countdown>,
    vacancy: Vacancy,
    /// When to ask why it is silent, unless that has been done.
    sound_at: Time,
    /// Whether this process has been unable to dial since the silence began to count.
    was_short: bool,
    has_warned: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Liveness {
    pub heartbeats: bool,
    pub heard_at: Time,
    doubt: Option<Box<Doubt>>,
}

fn silence(now: Time, span: Duration) -> Option<Countdown> {
    Some(Countdown::timeout(now, span))
}

impl Liveness {
    pub fn new(heartbeats: bool, now: Time) -> Liveness {
        Liveness { heartbeats, heard_at: now, doubt: None }
    }

    #[inline]
    pub fn is_in_doubt(&self) -> bool {
        self.doubt.is_some()
    }

    /// From when to dial beside a link that stands. One can die without a word, as when a firewall forgets it.
    #[inline]
    pub fn redial_at(&self) -> Time {
        self.doubt.as_ref().map_or(Time::NEVER, |doubt| doubt.redial_at)
    }

    #[inline]
    pub fn handle_heard(&mut self, now: Time) {
        (self.heard_at, self.doubt) = (now, None);
    }

    fn doubt(&mut self, now: Time, config: &Config) -> &mut Doubt {
        // At least half of the time comes after the peer has been asked.
        let span = (self.heard_at + config.peer_timeout - now).max(config.peer_timeout / 2);
        self.doubt.get_or_insert_with(|| {
            let (redial_at, silence) = (now + config.peer_timeout / 4, silence(now, span));
            let (vacancy, sound_at) = (Vacancy::default(), now + sounding::pause(config.peer_timeout));
            Box::new(Doubt { redial_at, silence, outage: None, vacancy, sound_at, was_short: false, has_warned: false })
        })
    }

    /// The peer has been pinged.
    pub fn handle_probed(&mut self, now: Time, config: &Config) {
        self.doubt(now, config);
    }

    /// The last link has been lost.
    pub fn handle_cut_off(&mut self, now: Time, config: &Config) {
        let doubt = self.doubt(now, config);
        doubt.outage = Some(Countdown::timeout(now, config.timeout));
        doubt.silence = doubt.silence.or(silence(now, config.peer_timeout));
    }

    /// Nothing listens on a rail where the peer did. Says whether the owner should hear of it.
    pub fn handle_vacated(&mut self, has_link: bool, now: Time, config: &Config) -> bool {
        let doubt = self.doubt(now, config);
        doubt.redial_at = doubt.redial_at.min(now + REFUSED_GRACE);
        doubt.vacancy.handle_refused(has_link, now)
    }

    pub fn is_vacated(&self) -> bool {
        self.doubt.as_ref().is_some_and(|doubt| doubt.vacancy.is_running())
    }

    /// See [`Vacancy::reprieve`].
    pub fn reprieve(&mut self, now: Time, span: Duration) {
        self.doubt.iter_mut().for_each(|doubt| doubt.vacancy.reprieve(now, span));
    }

    /// When [`take_sounding`](Liveness::take_sounding) is next due.
    #[inline]
    pub fn sound_at(&self) -> Time {
        self.doubt.as_ref().map_or(Time::NEVER, |doubt| doubt.sound_at)
    }

    /// Whether to begin this silence's sounding now. Unless the silence `is_odd`, that waits until a redial is due.
    pub fn take_sounding(&mut self, now: Time, is_odd: impl FnOnce() -> bool) -> bool {
        let Some(doubt) = self.doubt.as_mut().filter(|doubt| doubt.sound_at <= now) else { return false };
        doubt.sound_at = if is_odd() || doubt.redial_at <= now { Time::NEVER } else { doubt.redial_at };
        doubt.sound_at == Time::NEVER
    }

    /// Whether the silence that was sounded still lasts.
    pub fn is_sounded(&self) -> bool {
        self.doubt.as_ref().is_some_and(|doubt| doubt.sound_at == Time::NEVER)
    }

    /// This process could not dial.
    pub fn handle_shortage(&mut self, now: Time, config: &Config) {
        let doubt = self.doubt(now, config);
        if !std::mem::replace(&mut doubt.was_short, true) {
            doubt.silence = silence(now, config.peer_timeout);
        }
    }

    #[inline]
    pub fn next_deadline(&self) -> Time {
        let Some(doubt) = &self.doubt else { return Time::NEVER };
        [&doubt.silence, &doubt.outage]
            .into_iter()
            .flatten()
            .map(Countdown::due)
            .fold(doubt.vacancy.next_deadline(), Time::min)
    }

    /// See [`Vacancy::handle_timeout`] for `is_being_heard`.
    pub fn handle_timeout(
        &mut self,
        now: Time,
        config: &Config,
        is_being_heard: bool,
        host: impl FnOnce() -> Host,
    ) -> Finding {
        let Some(doubt) = &mut self.doubt else { return Finding::Nothing };
        let (quiet, afresh) = (now - self.heard_at, silence(now, config.peer_timeout));
        let has_run_out = |countdown: &mut Option<Countdown>| countdown.as_mut().is_some_and(|it| it.advance(now));
        if doubt.vacancy.handle_timeout(now, is_being_heard) {
            return Finding::Dead(Cause::Gone);
        }
        let is_cut_off = has_run_out(&mut doubt.outage);
        if !is_cut_off && doubt.silence.is_none_or(|silence| now < silence.due()) {
            return Finding::Nothing;
        }
        let is_over = has_run_out(&mut doubt.silence) || is_cut_off;
        match host() {
            Host::OutOfReach(error) if is_over => Finding::Dead(Cause::Exhausted(error)),
            _ if is_cut_off => Finding::Dead(Cause::Silent(quiet)),
            host @ (Host::Answers | Host::Unknown) if !self.heartbeats => {
                let (ping, warn) = (host == Host::Answers, !doubt.has_warned && quiet >= config.peer_timeout);
                doubt.has_warned |= warn;
                doubt.silence = afresh.filter(|_| ping || !doubt.has_warned || doubt.outage.is_some());
                Finding::Busy { ping, warn }
            }
            _ if !is_over => Finding::Nothing,
            _ if std::mem::take(&mut doubt.was_short) => {
                doubt.silence = afresh;
                Finding::Nothing
            }
            _ => Finding::Dead(Cause::Silent(quiet)),
        }
    }
}

#[cfg(test)]
mod tests;
