//! The acceptor's half of the handshake, and the limits on those who have not finished it.
//!
//! A link waits in the lobby until its confirmation arrives. Nothing outside the lobby changes before then, so a
//! stranger, a replay or a dial that was given up can do no harm.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;

use super::{Hub, Name};
use crate::connection::Terms;
use crate::frame::Frame;
use crate::handshake::{Cause, Hello, Proof, Purpose, Refusal, Welcome, confirms};
use crate::roster::Roster;
use crate::transport::{LinkError, LinkId, Sink};
use crate::wire::Reader;
use crate::{Rank, Time, Transport};

/// How long a link may stay silent before its hello. A dialler that was only slow dials again.
const SILENT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a link that has sent its hello keeps its place once the lobby is full. Hellos can be replayed without the
/// secret, and must not shut everyone else out for the whole timeout.
const CROWDED_TIMEOUT: Duration = Duration::from_secs(30);
/// The most connections that may wait at one listener for `accept`.
pub(crate) const MAX_BACKLOG: usize = 4096;
/// How many ended connections are remembered, so that a link of theirs that arrives late does not start them again.
const REMEMBERED: usize = 1024;
const WARN_EVERY: Duration = Duration::from_secs(5);

/// Why a process takes no joiner.
pub(crate) type ServiceRefusal = &'static str;

/// Whom the hub's owner lets in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Door {
    /// The open listeners, and how many connections wait at each.
    pub listeners: BTreeMap<u32, usize>,
    /// Whether joiners and operators are served.
    pub service: Result<(), ServiceRefusal>,
    /// Whether this process is, or will be, in a group.
    pub expects_pairs: bool,
    /// Its roster and rank, once it has them.
    pub membership: Option<(Roster, Rank)>,
    /// Ranks whose one connection has been and gone.
    pub barred: BTreeMap<Rank, Refusal>,
    /// No new connection is taken.
    pub leaving: bool,
    /// Why the group has failed, for a rank that is turned away.
    pub last_words: Bytes,
}

impl Default for Door {
    fn default() -> Door {
        let service = Err("this process is not in a group");
        Door {
            listeners: BTreeMap::new(),
            service,
            expects_pairs: false,
            membership: None,
            barred: BTreeMap::new(),
            leaving: false,
            last_words: Bytes::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Stage {
    Silent,
    /// Its hello came before the roster that will vouch for it, and waits (I3).
    Early(Box<Hello>, Proof),
    Welcomed(Box<Hello>, Proof),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Visitor {
    stage: Stage,
    from: String,
    deadline: Time,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Answer {
    Welcome(Vec<u8>),
    Refuse(Vec<u8>),
    Flush,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Lobby {
    visitors: BTreeMap<LinkId, Visitor>,
    /// Those that have said nothing, oldest first.
    silent: BTreeSet<(Time, LinkId)>,
    /// Connections that joiners and operators have open.
    guests: usize,
    answers: Vec<(LinkId, Answer)>,
    ended: VecDeque<Name>,
    accepting: bool,
    pub wake_at: Time,
    pub warning: Option<String>,
    warn_at: Time,
}

impl Default for Lobby {
    fn default() -> Lobby {
        let (visitors, silent, answers, ended) = Default::default();
        Lobby {
            visitors,
            silent,
            guests: 0,
            answers,
            ended,
            accepting: true,
            wake_at: Time::NEVER,
            warning: None,
            warn_at: Time::ZERO,
        }
    }
}

impl Lobby {
    fn insert(&mut self, link: LinkId, visitor: Visitor) {
        self.wake_at = self.wake_at.min(visitor.deadline);
        self.silent.extend((visitor.stage == Stage::Silent).then_some((visitor.deadline, link)));
        self.visitors.insert(link, visitor);
    }

    pub fn remove(&mut self, link: LinkId) -> Option<Visitor> {
        let visitor = self.visitors.remove(&link)?;
        self.silent.remove(&(visitor.deadline, link));
        if self.visitors.is_empty() {
            self.wake_at = Time::NEVER;
        }
        Some(visitor)
    }

    fn hurry(&mut self, deadline: Time) {
        for visitor in self.visitors.values_mut().filter(|visitor| visitor.stage != Stage::Silent) {
            visitor.deadline = visitor.deadline.min(deadline);
            self.wake_at = self.wake_at.min(deadline);
        }
    }

    pub fn handle_writable(&mut self, link: LinkId) {
        self.answers.extend(self.visitors.contains_key(&link).then_some((link, Answer::Flush)));
    }

    pub fn handle_ended(&mut self, name: Name, purpose: Purpose) {
        match purpose {
            Purpose::Join | Purpose::Status => self.guests -= usize::from(!name.2),
            Purpose::Listener(_) => {
                self.ended.truncate(REMEMBERED - 1);
                self.ended.push_front(name);
            }
            Purpose::Pair { .. } => {}
        }
    }

    #[inline]
    pub fn has_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.visitors.len() > self.silent.len()
    }

    fn warn(&mut self, now: Time, text: impl FnOnce() -> String) {
        if now >= self.warn_at {
            (self.warning, self.warn_at) = (Some(crate::printable(&text())), now + WARN_EVERY);
        }
    }
}

fn name_of(hello: &Hello) -> Name {
    (hello.from.incarnation, hello.serial, !hello.connector)
}

impl Hub {
    /// The most links that may be silent. One more ends the oldest.
    fn max_silent(&self) -> usize {
        (self.shared.config.descriptor_limit / 8).clamp(8, 512)
    }

    /// The most links that may be past their hello but not confirmed, or be guests. Further ones are left waiting.
    fn max_greeted(&self) -> usize {
        (self.shared.config.descriptor_limit / 4).clamp(48, 1024)
    }

    pub(super) fn handle_stranger(&mut self, link: LinkId, from: String) {
        if self.lobby.silent.len() >= self.max_silent() {
            self.evict_oldest();
        }
        self.lobby.insert(link, Visitor { stage: Stage::Silent, from, deadline: self.shared.now + SILENT_TIMEOUT });
    }

    fn evict_oldest(&mut self) {
        if let Some(&(_, link)) = self.lobby.silent.first() {
            self.lobby.remove(link);
            self.shared.doomed.push(link);
        }
    }

    pub(super) fn handle_accept_failed(&mut self, error: &LinkError) {
        (0..self.lobby.silent.len().div_ceil(2)).for_each(|_| self.evict_oldest());
        self.lobby.warn(self.shared.now, || format!("cannot accept a link: {error}"));
    }

    pub(super) fn handle_lobby_packet(&mut self, link: LinkId, packet: &[u8]) {
        let Some(mut visitor) = self.lobby.remove(link) else { return };
        match std::mem::replace(&mut visitor.stage, Stage::Silent) {
            Stage::Silent => match Hello::check(packet, &self.shared.config, self.shared.me.incarnation) {
                Ok((hello, proof)) => {
                    // The dialler may yield as soon as it has our welcome, so from here on it is not hurried (I2).
                    visitor.deadline = self.shared.now + self.shared.config.timeout;
                    self.answer(link, visitor, Box::new(hello), proof);
                }
                Err(refusal) => self.refuse(link, &visitor, &refusal),
            },
            Stage::Welcomed(hello, welcome) => {
                let mut reader = Reader(packet);
                match Frame::decode(&mut reader) {
                    Ok(Frame::Confirm(proof)) if confirms(&self.shared.config, &welcome, &proof) => {
                        self.handle_confirmed(link, &visitor, *hello, reader.rest());
                    }
                    _ => self.refuse(link, &visitor, &Refusal::new(Cause::Foreign, "the dialler did not prove itself")),
                }
            }
            Stage::Early(..) => self.shared.doomed.push(link),
        }
    }

    /// Whether a hello may go ahead, or `None` if it is too early to say.
    fn vet(&self, hello: &Hello) -> Option<Result<(), Refusal>> {
        let refuse = |cause: Cause, reason: &str| Some(Err(Refusal::new(cause, reason)));
        let (door, name) = (&self.door, name_of(hello));
        match hello.purpose {
            Purpose::Join | Purpose::Status => {
                return Some(door.service.map_err(|reason| Refusal::new(Cause::Leaving, reason)));
            }
            _ if self
                .by_name
                .get(&name)
                .and_then(|&id| self.get(id))
                .is_some_and(|known| known.purpose == hello.purpose) =>
            {
                return Some(Ok(()));
            }
            _ if self.by_name.contains_key(&name) => {
                return refuse(Cause::Unwanted, "the connection is for something else");
            }
            Purpose::Pair { epoch, local, peer } => match &door.membership {
                None if door.expects_pairs && !door.leaving => return None,
                None if door.expects_pairs => return refuse(Cause::Leaving, "it has given up joining"),
                None => return refuse(Cause::Unwanted, "this process is not in a group"),
                Some((roster, rank)) => {
                    let listed = roster.incarnation(peer) == Some(hello.from.incarnation);
                    let in_order = hello.serial == 0 && (peer == local || hello.connector == (peer < local));
                    if roster.epoch() != epoch || local != *rank || !listed || !in_order {
                        return refuse(Cause::Unwanted, "the dialler is not in the roster of this epoch");
                    }
                    if let Some(refusal) = door.barred.get(&peer) {
                        return Some(Err(refusal.clone()));
                    }
                }
            },
            Purpose::Listener(listener) => match door.listeners.get(&listener) {
                _ if self.lobby.ended.contains(&name) => return refuse(Cause::Leaving, "the connection has ended"),
                _ if hello.resumes || !hello.connector => {}
                None => return refuse(Cause::Unwanted, "the listener has been closed"),
                Some(&waiting) if waiting >= MAX_BACKLOG => {
                    return refuse(Cause::Unwanted, &format!("{MAX_BACKLOG} connections already wait to be accepted"));
                }
                Some(_) => {}
            },
        }
        let answers_ours = matches!(hello.purpose, Purpose::Listener(_)) && !hello.connector;
        if door.leaving || hello.resumes || answers_ours {
            refuse(Cause::Leaving, "it has closed")
        } else {
            Some(Ok(()))
        }
    }

    fn answer(&mut self, link: LinkId, mut visitor: Visitor, hello: Box<Hello>, proof: Proof) {
        visitor.stage = match self.vet(&hello) {
            None => Stage::Early(hello, proof),
            Some(Err(refusal)) => return self.refuse(link, &visitor, &refusal),
            Some(Ok(())) => {
                let (from, heartbeats) = (self.shared.me.clone(), self.shared.config.heartbeats);
                let (packet, proof) =
                    Welcome { from, heartbeats, nonce: self.shared.nonces.draw(), padded: hello.padded }
                        .encode(&self.shared.config, &proof);
                self.lobby.answers.push((link, Answer::Welcome(packet)));
                Stage::Welcomed(hello, proof)
            }
        };
        self.lobby.insert(link, visitor);
    }

    fn refuse(&mut self, link: LinkId, visitor: &Visitor, refusal: &Refusal) {
        if matches!(refusal.cause, Cause::Foreign | Cause::Unwanted) {
            self.lobby.warn(self.shared.now, || format!("refused a link from {}: {}", visitor.from, refusal.reason));
        }
        let last_words = if refusal.cause == Cause::Leaving { self.door.last_words.clone() } else { Bytes::new() };
        self.lobby.answers.push((link, Answer::Refuse(Refusal { last_words, ..refusal.clone() }.encode())));
    }

    fn handle_confirmed(&mut self, link: LinkId, visitor: &Visitor, hello: Hello, rest: &[u8]) {
        if let Some(Err(refusal)) = self.vet(&hello) {
            return self.refuse(link, visitor, &refusal);
        }
        let known = self.by_name.get(&name_of(&hello)).copied().filter(|_| !hello.purpose.is_brief());
        let id = known.unwrap_or_else(|| {
            match hello.purpose {
                Purpose::Listener(listener) => *self.door.listeners.entry(listener).or_default() += 1,
                purpose => self.lobby.guests += usize::from(purpose.is_brief()),
            }
            self.open(Terms {
                purpose: hello.purpose,
                peer: hello.from.clone(),
                serial: hello.serial,
                connector: !hello.connector && !hello.purpose.is_brief(),
                pinned: None,
                hold_back: crate::connection::FOLLOWER_DELAY,
                timeout: self.shared.config.timeout,
            })
        });
        self.with(id, |connection, shared| connection.handle_accepted(link, hello, shared));
        if !rest.is_empty() {
            self.packet(link, rest);
        }
    }

    /// Looks again at those who wait, after the door has changed.
    pub fn review_lobby(&mut self) {
        for link in self.lobby.visitors.keys().copied().collect::<Vec<_>>() {
            let Some(visitor) = self.lobby.remove(link) else { continue };
            match visitor.stage.clone() {
                Stage::Early(hello, proof) => self.answer(link, visitor, hello, proof),
                // Its dialler may already count on it, and must not take our leaving for a death.
                Stage::Welcomed(hello, _) if let Some(Err(refusal)) = self.vet(&hello) => {
                    self.refuse(link, &visitor, &refusal)
                }
                _ => self.lobby.insert(link, visitor),
            }
        }
    }

    #[inline]
    pub(super) fn expire_lobby(&mut self) {
        if self.lobby.wake_at > self.shared.now {
            return;
        }
        let late = self.lobby.visitors.iter().filter(|(_, visitor)| visitor.deadline <= self.shared.now);
        for link in late.map(|(&link, _)| link).collect::<Vec<_>>() {
            self.lobby.remove(link);
            self.shared.doomed.push(link);
        }
        self.lobby.wake_at = self.lobby.visitors.values().map(|visitor| visitor.deadline).min().unwrap_or(Time::NEVER);
    }

    #[inline]
    pub(super) fn flush_lobby(&mut self, transport: &mut dyn Transport) {
        for (link, answer) in self.lobby.answers.drain(..) {
            // Two small packets always fit a new link.
            if let Answer::Welcome(packet) | Answer::Refuse(packet) = &answer {
                let _ = transport.send(link, &[packet]);
            }
            match answer {
                Answer::Refuse(_) => transport.close(link),
                _ => drop(transport.flush(link)),
            }
        }
        let accepting = self.lobby.visitors.len() - self.lobby.silent.len() + self.lobby.guests < self.max_greeted();
        if std::mem::replace(&mut self.lobby.accepting, accepting) != accepting {
            transport.set_accepting(accepting);
            if !accepting {
                self.lobby.hurry(self.shared.now + CROWDED_TIMEOUT);
            }
        }
    }
}
