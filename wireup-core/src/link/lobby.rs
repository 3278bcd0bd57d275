//! The acceptor's half of the handshake, and the limits on those who have not finished it.
//!
//! A link waits in the lobby until its confirmation arrives. Nothing outside the lobby changes before then, so a
//! stranger, a replay or a dial that was given up can do no harm.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::local::Local;
use crate::transport::{LinkError, LinkId, MAX_LOCATOR_BYTES};
use crate::wire::codec::Reader;
use crate::wire::frame::Frame;
use crate::wire::handshake::{Grounds, Hello, Proof, Refusal, Welcome, confirms, hold};
use crate::{Time, Transport};

/// How long a link may stay silent before its hello. A dialler that was only slow dials again.
const SILENT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a link that has sent its hello keeps its place once the lobby is full.
const CROWDED_TIMEOUT: Duration = Duration::from_secs(30);
/// How many hellos are remembered. Anyone can repeat one without the secret, and must not get a place by that.
const REMEMBERED_HELLOS: usize = 2048;
/// How long a hello waits for the gate before its dialler is told so. In a healthy start-up few wait this long.
const FIRST_HOLD: Duration = Duration::from_millis(100);
/// How often it is told again, unless the peer timeout asks for more.
const HOLD_EVERY: Duration = Duration::from_secs(2);
const WARN_EVERY: Duration = Duration::from_secs(5);

/// What becomes of a dialler whose hello is sound.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    /// It may go ahead.
    Admit,
    /// It is too early to say. The dialler waits, and is vetted again when the gate has changed (I3).
    Wait,
    /// It is turned away.
    Refuse(Refusal),
}

impl Admission {
    /// A refusal with no last words.
    pub fn refuse(grounds: Grounds, reason: impl Into<String>) -> Admission {
        Admission::Refuse(Refusal::new(grounds, reason))
    }
}

/// What the lobby asks of the hub about a dialler.
pub(crate) trait Host {
    fn vet(&self, hello: &Hello) -> Admission;

    /// What is to ride on its welcome.
    fn first_bytes(&self, hello: &Hello) -> &[u8];
}

/// A link that has been confirmed.
pub(crate) struct Proven<'a> {
    pub hello: Hello,
    /// How much of this end's stream the welcome has brought the dialler.
    pub first_bytes: usize,
    /// What followed the confirmation.
    pub rest: &'a [u8],
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Stage {
    Silent,
    /// With the hello's proof, and when the dialler is next told to hold on.
    Early(Box<Hello>, Proof, Time),
    /// With the welcome's proof, and how many first bytes it carried.
    Welcomed(Box<Hello>, Proof, usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Visitor {
    stage: Stage,
    from: String,
    /// The same as a locator, if the transport has told.
    seen: Vec<u8>,
    deadline: Time,
}

impl Visitor {
    fn wake_at(&self) -> Time {
        if let Stage::Early(.., hold_at) = self.stage { self.deadline.min(hold_at) } else { self.deadline }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Answer {
    /// A welcome or a hold.
    Keep(Vec<u8>),
    Refuse(Vec<u8>),
    Flush,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lobby {
    visitors: BTreeMap<LinkId, Visitor>,
    /// Those that have said nothing, oldest first.
    silent: BTreeSet<(Time, LinkId)>,
    /// The start of the proof of each hello that has been seen.
    seen: BTreeSet<u64>,
    answers: Vec<(LinkId, Answer)>,
    accepting: bool,
    /// Why the last link could not be accepted, unless one has been since.
    accept_error: Option<LinkError>,
    wake_at: Time,
    warning: Option<String>,
    warn_at: Time,
}

/// The most links that may be silent. One more ends the oldest.
fn max_silent(local: &Local) -> usize {
    (local.config.descriptor_limit / 8).clamp(8, 512)
}

/// The most links that may be past their hello but not confirmed, or be guests. Further ones are left waiting.
fn max_greeted(local: &Local) -> usize {
    (local.config.descriptor_limit / 4).clamp(48, 1024)
}

impl Lobby {
    pub fn new() -> Lobby {
        let (visitors, silent, seen, answers, accept_error, warning) = Default::default();
        let (wake_at, warn_at) = (Time::NEVER, Time::ZERO);
        Lobby { visitors, silent, seen, answers, accepting: true, accept_error, wake_at, warning, warn_at }
    }

    fn insert(&mut self, link: LinkId, visitor: Visitor) {
        self.wake_at = self.wake_at.min(visitor.wake_at());
        self.silent.extend((visitor.stage == Stage::Silent).then_some((visitor.deadline, link)));
        self.visitors.insert(link, visitor);
    }

    fn remove(&mut self, link: LinkId) -> Option<Visitor> {
        let visitor = self.visitors.remove(&link)?;
        self.silent.remove(&(visitor.deadline, link));
        if self.visitors.is_empty() {
            self.wake_at = Time::NEVER;
        }
        Some(visitor)
    }

    /// Aborts `link`, if it is here.
    pub fn evict(&mut self, link: LinkId, local: &mut Local) {
        local.doomed.extend(self.remove(link).map(|_| link));
    }

    fn evict_oldest(&mut self, local: &mut Local) {
        if let Some(&(_, link)) = self.silent.first() {
            self.evict(link, local);
        }
    }

    pub fn warn(&mut self, now: Time, text: impl FnOnce() -> String) {
        if now >= self.warn_at {
            (self.warning, self.warn_at) = (Some(crate::printable(&text())), now + WARN_EVERY);
        }
    }

    pub fn handle_accepted(&mut self, link: LinkId, from: String, local: &mut Local) {
        if self.silent.len() >= max_silent(local) {
            self.evict_oldest(local);
        }
        self.accept_error = None;
        self.insert(
            link,
            Visitor { stage: Stage::Silent, from, seen: Vec::new(), deadline: local.now + SILENT_TIMEOUT },
        );
    }

    pub fn handle_came_from(&mut self, link: LinkId, locator: &[u8]) {
        if let Some(visitor) = self.visitors.get_mut(&link).filter(|_| locator.len() <= MAX_LOCATOR_BYTES) {
            visitor.seen = locator.to_vec();
        }
    }

    pub fn handle_accept_failed(&mut self, error: LinkError, local: &mut Local) {
        (0..self.silent.len().div_ceil(2)).for_each(|_| self.evict_oldest(local));
        self.warn(local.now, || format!("cannot accept a link: {error}"));
        self.accept_error = Some(error);
    }

    pub fn handle_closed(&mut self, link: LinkId) {
        self.remove(link);
    }

    pub fn handle_writable(&mut self, link: LinkId) {
        self.answers.extend(self.visitors.contains_key(&link).then_some((link, Answer::Flush)));
    }

    /// Takes a visitor's packet. That may prove the link.
    pub fn handle_packet<'a>(
        &mut self,
        link: LinkId,
        packet: &'a [u8],
        local: &mut Local,
        host: &impl Host,
    ) -> Option<Proven<'a>> {
        let mut visitor = self.remove(link)?;
        let refusal = match std::mem::replace(&mut visitor.stage, Stage::Silent) {
            Stage::Silent => match Hello::check(packet, &local.config, local.me.incarnation) {
                Ok((hello, proof)) if self.is_fresh(&proof) => {
                    // The dialler may yield as soon as it has our welcome, so from here on it is not hurried (I2).
                    visitor.stage = Stage::Early(hello.into(), proof, local.now + FIRST_HOLD);
                    visitor.deadline = local.now + local.config.timeout;
                    self.review_visitor(link, visitor, local, host);
                    return None;
                }
                Ok(_) => Refusal::new(Grounds::Foreign, "its hello is a repeat of an earlier one"),
                Err(refusal) => refusal,
            },
            Stage::Welcomed(hello, welcome, first_bytes) => {
                let mut reader = Reader(packet);
                match (Frame::decode(&mut reader), host.vet(&hello)) {
                    (Ok(Frame::Confirm(proof)), admission) if confirms(&local.config, &welcome, &proof) => {
                        let Admission::Refuse(refusal) = admission else {
                            return Some(Proven { hello: *hello, first_bytes, rest: reader.rest() });
                        };
                        refusal
                    }
                    _ => Refusal::new(Grounds::Foreign, "the dialler did not prove itself"),
                }
            }
            Stage::Early(..) => {
                local.doomed.push(link);
                return None;
            }
        };
        self.refuse(link, &visitor, &refusal, local);
        None
    }

    fn is_fresh(&mut self, proof: &Proof) -> bool {
        let mark = u64::from_le_bytes(std::array::from_fn(|at| proof[at]));
        if self.seen.len() >= REMEMBERED_HELLOS && !self.seen.contains(&mark) {
            // The marks are random, and so is the one that is forgotten.
            let next = self.seen.range(mark..).next().or(self.seen.first()).copied();
            next.map(|next| self.seen.remove(&next));
        }
        self.seen.insert(mark)
    }

    /// Looks again at those who wait, after the gate has changed.
    pub fn review(&mut self, local: &mut Local, host: &impl Host) {
        for link in self.visitors.keys().copied().collect::<Vec<_>>() {
            if let Some(visitor) = self.remove(link) {
                self.review_visitor(link, visitor, local, host);
            }
        }
    }

    fn review_visitor(&mut self, link: LinkId, mut visitor: Visitor, local: &mut Local, host: &impl Host) {
        if let Stage::Early(hello, proof, _) | Stage::Welcomed(hello, proof, _) = &visitor.stage {
            match host.vet(hello) {
                // A dialler that has been welcomed may count on the link, and must not take our leaving for a death.
                Admission::Refuse(refusal) => return self.refuse(link, &visitor, &refusal, local),
                Admission::Admit if matches!(visitor.stage, Stage::Early(..)) => {
                    let welcome = Welcome {
                        features: hello.common_features(),
                        from: local.me.clone(),
                        heartbeats: local.config.heartbeats,
                        nonce: local.nonces.draw(),
                        seen: std::mem::take(&mut visitor.seen),
                        first: host.first_bytes(hello).to_vec(),
                        padded_bytes: hello.padded_bytes.min(local.padded_bytes()),
                    };
                    let (packet, proof) = welcome.encode(&local.config, proof);
                    self.answers.push((link, Answer::Keep(packet)));
                    if let Stage::Early(mut hello, ..) = std::mem::replace(&mut visitor.stage, Stage::Silent) {
                        // A dialler that has part of this end's stream must not be given another from the start (I11).
                        hello.resumes |= !welcome.first.is_empty();
                        visitor.stage = Stage::Welcomed(hello, proof, welcome.first.len());
                    }
                }
                Admission::Admit | Admission::Wait => {}
            }
        }
        self.insert(link, visitor);
    }

    fn refuse(&mut self, link: LinkId, visitor: &Visitor, refusal: &Refusal, local: &Local) {
        if matches!(refusal.grounds, Grounds::Foreign | Grounds::Unwanted) {
            self.warn(local.now, || format!("refused a link from {}: {}", visitor.from, refusal.reason));
        }
        let packet = match &visitor.stage {
            Stage::Early(_, hello, _) => refusal.answer(&local.config, hello),
            Stage::Silent | Stage::Welcomed(..) => refusal.encode(),
        };
        self.answers.push((link, Answer::Refuse(packet)));
    }

    #[inline]
    pub fn handle_timeout(&mut self, local: &mut Local) {
        if self.wake_at > local.now {
            return;
        }
        let late = self.visitors.iter().filter(|(_, visitor)| visitor.deadline <= local.now);
        for link in late.map(|(&link, _)| link).collect::<Vec<_>>() {
            self.evict(link, local);
        }
        for (&link, visitor) in &mut self.visitors {
            if let Stage::Early(_, hello, hold_at) = &mut visitor.stage
                && *hold_at <= local.now
            {
                *hold_at = local.now + HOLD_EVERY.min(local.config.peer_timeout / 4);
                self.answers.push((link, Answer::Keep(hold(&local.config, hello))));
            }
        }
        self.wake_at = self.visitors.values().map(Visitor::wake_at).min().unwrap_or(Time::NEVER);
    }

    /// Sends the answers, and takes new links only while these visitors and so many `guests` leave room.
    #[inline]
    pub fn flush(&mut self, guests: usize, local: &Local, transport: &mut dyn Transport) {
        for (link, answer) in self.answers.drain(..) {
            // A few small packets always fit a new link.
            if let Answer::Keep(packet) | Answer::Refuse(packet) = &answer {
                let _ = transport.send(link, &[packet]);
            }
            match answer {
                Answer::Refuse(_) => transport.close(link),
                _ => drop(transport.flush(link)),
            }
        }
        let accepting = self.visitors.len() - self.silent.len() + guests < max_greeted(local);
        if std::mem::replace(&mut self.accepting, accepting) != accepting {
            transport.set_accepting(accepting);
            for visitor in self.visitors.values_mut().filter(|visitor| !accepting && visitor.stage != Stage::Silent) {
                visitor.deadline = visitor.deadline.min(local.now + CROWDED_TIMEOUT);
                self.wake_at = self.wake_at.min(visitor.deadline);
            }
        }
    }

    /// Why whoever dials this process now is kept waiting.
    pub fn hindrance(&self, local: &Local) -> Option<String> {
        let (most, limit) = (max_greeted(local), local.config.descriptor_limit);
        match &self.accept_error {
            Some(error) => Some(format!("it cannot accept a link: {error}")),
            None if self.accepting => None,
            None => Some(format!(
                "it serves {most} links at once, as its limit of {limit} descriptors (`ulimit -n`) allows"
            )),
        }
    }

    pub fn poll_warning(&mut self) -> Option<String> {
        self.warning.take()
    }

    #[inline]
    pub fn next_deadline(&self) -> Time {
        self.wake_at
    }

    #[inline]
    pub fn has_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.visitors.len() > self.silent.len()
    }
}
