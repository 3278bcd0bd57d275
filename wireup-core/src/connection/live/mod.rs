//! A connection that has not ended: its rails, its two halves, and the machines that watch and close it, joined up.
//!
//! Inputs are the `handle_*` methods, which only change state. [`Live::service`] then does all that is due, and is the
//! only place where the transport is called.

mod first;
mod input;
mod output;
mod racing;
mod resting;
mod sound;
mod upkeep;

use std::time::Duration;

use super::closing::Closing;
use super::ending::Cause;
use super::liveness::{Liveness, Vacancy};
use super::shared::{Notice, Shared, Terms};
use super::sounding::Sounding;
use crate::delivery::inbox::Inbox;
use crate::delivery::outbox::Outbox;
use crate::link::local::Local;
use crate::link::race::Race;
use crate::link::rails::{Layout, Rails};
use crate::transport::LinkId;
use crate::types::countdown::Countdown;
use crate::types::ids::{Context, Incarnation, Lane, Source};
use crate::wire::advert::{Advert, Identity};
use crate::wire::frame::Record;
use crate::wire::handshake::Purpose;
use crate::{ConnectionId, Time};

/// How both ends know a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Name {
    pub peer: Incarnation,
    pub serial: u64,
    /// Whether this end is the first.
    pub connector: bool,
}

/// How far both ends are known to have the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Standing {
    /// This end has, and its confirmation has yet to leave.
    Proven,
    /// The owner has been told.
    Ready,
    /// The peer has been heard on it.
    Confirmed,
    /// The peer has turned a link away because it is leaving.
    PeerLeaving,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Stage {
    /// It has been told to hold on since `held_at`, if at all.
    Connecting {
        timeout: Duration,
        deadline: Countdown,
        vacancy: Vacancy,
        held_at: Option<Time>,
    },
    Open {
        standing: Standing,
        liveness: Liveness,
        features: u64,
    },
}

/// A connection that has not ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Live {
    id: ConnectionId,
    purpose: Purpose,
    pub(crate) name: Name,
    stage: Stage,
    closing: Option<Closing>,
    sounding: Option<Box<Sounding>>,
    /// Once there is one, the next service ends the connection.
    cause: Option<Cause>,
    pub(crate) rails: Rails,
    /// The link that the stream runs on.
    primary: Option<LinkId>,
    race: Race,
    /// When a guest that has said nothing is sent away.
    mute_until: Time,
    /// Links to reset once the packet has been read.
    stale_links: Vec<LinkId>,
    /// See [`Hub::set_covered`](crate::hub::Hub::set_covered).
    pub(crate) is_covered: bool,
    /// The start of the peer's stream, from a welcome, until the confirmation has left.
    first: Vec<u8>,
    /// The owner wants no dial just now.
    is_hushed: bool,
    pub(crate) outbox: Outbox,
    pub(crate) inbox: Inbox,
}

impl Live {
    pub(crate) fn new(id: ConnectionId, terms: Terms, shared: &mut Shared) -> Live {
        let Terms { purpose, peer, serial, connector, pinned, hold_back, timeout } = terms;
        let source = match purpose {
            Purpose::Member { .. } => Source::Member(peer.incarnation),
            _ => Source::Connection(id),
        };
        let layout = Layout { owner: id, connector, single: purpose.is_brief(), pinned };
        Live {
            id,
            purpose,
            name: Name { peer: peer.incarnation, serial, connector },
            stage: Stage::Connecting {
                timeout,
                deadline: Countdown::timeout(shared.local.now, timeout),
                vacancy: Vacancy::default(),
                held_at: None,
            },
            closing: None,
            sounding: None,
            cause: None,
            rails: Rails::new(layout, peer, hold_back, &shared.local),
            primary: None,
            race: Race::default(),
            mute_until: Time::NEVER,
            stale_links: Vec::new(),
            is_covered: false,
            first: Vec::new(),
            is_hushed: false,
            outbox: Outbox::new(),
            inbox: Inbox::new(id, source, &mut shared.store),
        }
    }

    /// Its id.
    pub fn id(&self) -> ConnectionId {
        self.id
    }

    /// What it is for.
    pub fn purpose(&self) -> Purpose {
        self.purpose
    }

    /// The other end.
    pub fn peer(&self) -> &Identity {
        self.rails.peer()
    }

    /// Whether this end is its first.
    pub fn is_connector(&self) -> bool {
        self.name.connector
    }

    /// The optional features of the protocol that both ends have.
    pub fn features(&self) -> u64 {
        if let Stage::Open { features, .. } = self.stage { features } else { 0 }
    }

    #[inline]
    fn standing(&self) -> Option<Standing> {
        if let Stage::Open { standing, .. } = self.stage { Some(standing) } else { None }
    }

    #[inline]
    fn liveness(&self) -> Option<&Liveness> {
        if let Stage::Open { liveness, .. } = &self.stage { Some(liveness) } else { None }
    }

    /// Whether some link has been proven.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.standing().is_some()
    }

    /// Whether the owner has been told that it is ready.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.standing() >= Some(Standing::Ready)
    }

    /// Whether its dials are refused, and the peer has not shown itself since.
    pub fn is_refused(&self) -> bool {
        match &self.stage {
            Stage::Connecting { vacancy, .. } => vacancy.is_running(),
            Stage::Open { liveness, .. } => liveness.is_vacated(),
        }
    }

    /// Whether a proven link stands, and nothing suggests that the peer has gone.
    pub fn is_standing(&self) -> bool {
        self.rails.has_link() && !self.is_refused()
    }

    /// Whether the peer's host has taken a dial, whose hello has yet to be answered.
    pub fn is_being_heard(&self) -> bool {
        self.rails.is_being_heard()
    }

    /// Whether this end is closing it.
    #[inline]
    pub fn is_closing(&self) -> bool {
        self.closing.is_some()
    }

    /// Whether all that a close has to deliver is known to have arrived.
    pub fn is_delivered(&self) -> bool {
        self.outbox.is_delivered()
    }

    /// Whether a message in `context` is still to enter the stream, or to be taken.
    pub fn is_sending(&self, context: Context) -> bool {
        self.outbox.holds(context)
    }

    /// Whether no operation needs it any longer. Messages may still be unacknowledged.
    pub fn is_unneeded(&self) -> bool {
        self.outbox.is_complete() && self.inbox.transfers.is_empty()
    }

    /// How much its stream holds.
    pub fn unacknowledged_bytes(&self) -> usize {
        self.outbox.stream.unacked_bytes()
    }

    /// How many links and dials it has.
    pub fn link_count(&self) -> usize {
        self.rails.links.len()
    }

    /// Whether the peer waits for credit that the budget cannot give.
    pub fn is_starved(&self, lane: Lane) -> bool {
        self.inbox.is_starved(lane)
    }

    /// Whether messages wait for the peer's credit.
    pub fn is_blocked(&self, lane: Lane) -> bool {
        self.outbox.is_blocked(lane)
    }

    /// How many large messages the peer has yet to take.
    pub fn open_offers(&self) -> usize {
        self.outbox.open_offers()
    }

    /// Whether something that this end has begun will only go on if it is polled.
    fn is_unflushed(&self) -> bool {
        self.rails.links.iter().any(|link| link.unflushed) || !self.outbox.stream.unsent().is_empty()
    }

    /// Whether the peer is waiting for this end, or soon will be.
    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        !self.is_ready() || !self.outbox.is_drained() || !self.inbox.transfers.is_empty() || self.is_unflushed()
    }

    /// Whether it has one working link, and [`service`](Live::service) has nothing to do. A packet that finds it so and
    /// leaves it so has only put its deadlines off, and needs no service either.
    #[inline]
    pub(crate) fn is_at_rest(&self) -> bool {
        let ([link], Stage::Open { standing, liveness, .. }) = (&self.rails.links[..], &self.stage) else {
            return false;
        };
        let unquestioned = !liveness.is_in_doubt() && self.closing.is_none() && self.cause.is_none();
        (*standing >= Standing::Ready && unquestioned && link.is_at_rest() && self.primary == Some(link.id))
            && (self.outbox.is_at_rest() && self.inbox.is_at_rest())
    }

    /// Queues a control message. A close waits for it only if it is `owed`.
    pub(crate) fn send_control(&mut self, bytes: &[u8], owed: bool) {
        if self.closing.as_ref().and_then(Closing::goodbye_end).is_none() {
            self.outbox.push_control(bytes, owed);
        }
    }

    /// Tells the peer this end's addresses, if they have ever changed.
    fn advertise(&mut self, local: &Local) {
        let advert = self.rails.local_advert(local);
        if advert.revision > 0 && self.is_open() && self.closing.as_ref().and_then(Closing::goodbye_end).is_none() {
            self.outbox.stream.push(&Record::Advert(Box::new(advert.clone())));
        }
    }

    /// This end's addresses have changed from `before`.
    pub(crate) fn handle_own_moved(&mut self, before: &Advert, shared: &mut Shared) {
        self.rails.handle_own_moved(before, &mut shared.local);
        self.advertise(&shared.local);
        self.digest(shared);
    }

    /// Others say that these are the peer's addresses now.
    pub(crate) fn handle_peer_moved(&mut self, advert: Advert, shared: &mut Shared) {
        self.rails.handle_advertised(advert);
        self.digest(shared);
    }

    /// Stops waiting for the other end to make the first dial.
    pub(crate) fn hurry(&mut self, now: Time) {
        if !self.is_open() {
            self.rails.hurry(now);
        }
    }

    pub(crate) fn reprieve(&mut self, now: Time, span: Duration) {
        match &mut self.stage {
            Stage::Connecting { vacancy, .. } => vacancy.reprieve(now, span),
            Stage::Open { liveness, .. } => liveness.reprieve(now, span),
        }
    }

    pub(crate) fn close(&mut self, now: Time, patience: Duration) {
        self.closing.get_or_insert(Closing::new(now, patience));
    }

    pub(crate) fn hush(&mut self, is_hushed: bool) {
        self.is_hushed = is_hushed;
    }

    /// Whether the next service ends it.
    #[inline]
    pub fn is_ending(&self) -> bool {
        self.cause.is_some()
    }

    /// Has the next service end it, unless something else already does.
    pub(crate) fn end(&mut self, cause: Cause) {
        self.cause.get_or_insert(cause);
    }

    /// Moves its standing forward, and tells the owner when that makes it ready.
    #[inline]
    fn advance_to(&mut self, reached: Standing, shared: &mut Shared) {
        if let Stage::Open { standing, .. } = &mut self.stage
            && *standing < reached
            && std::mem::replace(standing, reached) == Standing::Proven
        {
            self.notify(Notice::Ready { connector: self.name.connector }, shared);
            if reached > Standing::Ready {
                self.take_first(shared);
            }
        }
    }

    fn notify(&self, notice: Notice, shared: &mut Shared) {
        shared.store.changes += 1;
        shared.notices.push_back((self.id, self.purpose, notice));
    }
}
