//! All the connections of one process on one transport. `Endpoint` and `wireup-job` are both built on it.

mod addresses;
mod admission;
mod commands;
mod contexts;
pub(crate) mod gate;
mod names;
mod posting;
mod recalling;
mod sink;
mod taking;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use self::gate::Gate;
use self::names::Names;
use crate::connection::Connection;
use crate::connection::live::{Live, Name};
use crate::connection::shared::{Notice, Shared, Terms};
use crate::delivery::budget::Pool;
use crate::delivery::mailbox::Mailbox;
use crate::delivery::store::Store;
use crate::link::lobby::Lobby;
use crate::link::local::Local;
use crate::link::rails::probing::LONE_STALL;
use crate::transport::{Capabilities, LinkId, MIN_PACKET_BYTES};
use crate::types::arena::Arena;
use crate::types::ids::{Incarnation, Issuer, Lane};
use crate::wire::advert::{Advert, Identity};
use crate::wire::handshake::{Nonces, Purpose};
use crate::{Config, ConnectionId, Error, ErrorKind, OpId, Phase, RailInfo, Time, Transport};

/// What a hub is to its process.
#[derive(Clone, Copy, Debug)]
pub enum HubRole {
    /// Its only hub or its first, which lists only the completions that are watched.
    First,
    /// Like the first, for another transport of the process with this incarnation.
    Second(Incarnation),
    /// Its only hub, which lists every completion.
    Listing,
}

/// A connection, and when it is to be serviced.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Slot {
    id: ConnectionId,
    connection: Connection,
    /// Whether it is on the list for the next flush.
    dirty: bool,
    /// Whether it was at rest when it was last serviced, and nothing but small messages has been added since.
    resting: bool,
    wake_at: Time,
}

impl Slot {
    #[inline]
    fn live_mut(&mut self) -> Option<&mut Live> {
        self.connection.live_mut()
    }
}

/// The connections on one transport, their timers, and the operations posted on them.
///
/// The owner calls [`poll`](Hub::poll) and [`flush`](Hub::flush), and then takes every [notice](Hub::poll_notice).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Hub<G> {
    shared: Shared,
    gate: G,
    leaving: bool,
    lobby: Lobby,
    /// Those who have dialled in to join or to ask.
    guests: BTreeSet<ConnectionId>,
    slots: Arena<Slot>,
    names: Names,
    dirty: Vec<ConnectionId>,
    /// Those whose peers are waiting for this end, or soon will be.
    busy: BTreeSet<ConnectionId>,
    timers: BTreeSet<(Time, ConnectionId)>,
    /// The link that last brought a packet, and so the likeliest to bring the next.
    hot: Option<(LinkId, ConnectionId)>,
    /// The recalled operations of which the transport holds memory, and when their links are reset if it still does.
    recalls: VecDeque<(Time, OpId, ConnectionId)>,
}

impl<G: Gate> Hub<G> {
    /// A hub for `transport`.
    pub fn new(transport: &mut dyn Transport, config: Config, gate: G, role: HubRole) -> Result<Hub<G>, Error> {
        config.check()?;
        let mut nonces = Nonces::new(transport.entropy()?);
        let info = transport.info();
        if info.capabilities.max_packet_bytes < MIN_PACKET_BYTES || info.capabilities.max_bulk_bytes == 0 {
            let problem =
                format!("the {} transport must carry packets of {MIN_PACKET_BYTES} bytes, and bulks", info.name);
            return Err(Error::new(ErrorKind::Unavailable, Phase::Setup, problem));
        }
        let (incarnation, issuer) = match role {
            HubRole::Second(incarnation) => (incarnation, !incarnation.0),
            HubRole::First | HubRole::Listing => {
                let number = nonces.number();
                (Incarnation(number), number)
            }
        };
        let mailbox = Mailbox::new(Issuer(issuer as u32), config.max_message_bytes, matches!(role, HubRole::Listing));
        let store = Store {
            mailbox,
            pools: Pool::pair(config.budget_bytes),
            returns: Default::default(),
            copied_bytes: 0,
            changes: 0,
        };
        let local = Local {
            config,
            me: Identity {
                incarnation,
                host: info.process.host.clone(),
                pid: info.process.pid,
                advert: Advert::of(info)?,
            },
            capabilities: info.capabilities.clone(),
            now: transport.now(),
            nonces,
            owners: BTreeMap::new(),
            doomed: Vec::new(),
            sightings: Vec::new(),
        };
        let shared =
            Shared { local, store, notices: Default::default(), scratch: Vec::new(), tally: Default::default() };
        let (guests, slots, names, dirty, busy, timers) = Default::default();
        Ok(Hub {
            shared,
            gate,
            leaving: false,
            lobby: Lobby::new(),
            guests,
            slots,
            names,
            dirty,
            busy,
            timers,
            hot: None,
            recalls: VecDeque::new(),
        })
    }

    /// Its settings.
    #[inline]
    pub fn config(&self) -> &Config {
        &self.shared.local.config
    }

    /// This process, with its addresses on this transport.
    pub fn me(&self) -> &Identity {
        &self.shared.local.me
    }

    /// What the transport can do.
    pub fn capabilities(&self) -> &Capabilities {
        &self.shared.local.capabilities
    }

    /// A random number that is never zero.
    pub fn draw_number(&mut self) -> u64 {
        self.shared.local.nonces.number()
    }

    /// The time that it was last told.
    #[inline]
    pub fn now(&self) -> Time {
        self.shared.local.now
    }

    /// Tells it the time.
    #[inline]
    pub fn set_now(&mut self, now: Time) {
        self.shared.local.now = now;
    }

    #[inline]
    pub(crate) fn issuer(&self) -> Issuer {
        self.shared.store.mailbox.ops.issuer()
    }

    /// Starts a connection, which the next [`flush`](Hub::flush) dials. If the peer has already begun it, gives that.
    pub fn open(&mut self, terms: Terms) -> ConnectionId {
        let (purpose, issuer) = (terms.purpose, self.issuer());
        let name = Name { peer: terms.peer.incarnation, serial: terms.serial, connector: terms.connector };
        if let Some((id, _)) = self.names.get(name).filter(|_| !purpose.is_brief()) {
            return id;
        }
        let key = self.slots.insert_with(|key| {
            let id = ConnectionId(key, issuer);
            let connection = Connection::Live(Box::new(Live::new(id, terms, &mut self.shared)));
            Slot { id, connection, dirty: true, resting: false, wake_at: Time::NEVER }
        });
        let id = ConnectionId(key, issuer);
        self.names.insert(name, id, purpose);
        self.dirty.push(id);
        id
    }

    /// Starts a connection of one link, to join or to ask.
    pub fn open_brief(&mut self, purpose: Purpose, peer: Identity, timeout: Duration) -> ConnectionId {
        self.open(Terms { purpose, peer, serial: 0, connector: true, pinned: None, hold_back: Duration::ZERO, timeout })
    }

    /// A connection of this hub that has not ended.
    #[inline]
    pub fn get(&self, id: ConnectionId) -> Option<&Live> {
        self.slots.get(id.0).filter(|slot| slot.id == id)?.connection.live()
    }

    /// The connections that have not ended.
    pub fn connections(&self) -> impl Iterator<Item = &Live> {
        self.slots.values().filter_map(|slot| slot.connection.live())
    }

    /// Whether every connection has ended, and given back all that it held.
    pub fn is_empty(&self) -> bool {
        self.slots.len() == 0 && self.shared.store.returns.is_empty()
    }

    /// Changes a connection that has not ended, and has it serviced by the next flush.
    #[inline]
    fn with<R>(&mut self, id: ConnectionId, change: impl FnOnce(&mut Live, &mut Shared) -> R) -> Option<R> {
        let slot = self.slots.get_mut(id.0).filter(|slot| slot.id == id)?;
        let live = slot.connection.live_mut()?;
        slot.resting = false;
        if !std::mem::replace(&mut slot.dirty, true) {
            self.dirty.push(id);
        }
        Some(change(live, &mut self.shared))
    }

    /// Has a connection serviced by the next flush.
    #[inline(never)]
    fn touch(&mut self, id: ConnectionId) {
        self.with(id, |_, _| ());
    }

    /// Takes in what has arrived, and only then looks at the deadlines, so that a late poll condemns nobody.
    /// A `hot` poll looks at one link alone.
    #[inline]
    pub fn poll(&mut self, hot: bool, transport: &mut dyn Transport) {
        if let Some((link, _)) = self.hot.filter(|(link, _)| hot && self.shared.local.owners.contains_key(link)) {
            return self.poll_link(link, transport);
        }
        transport.poll(self);
        self.follow_addresses(transport);
        self.lobby.handle_timeout(&mut self.shared.local);
        self.handle_recall_timeouts();
        let due: Vec<_> = self.timers.iter().take_while(|timer| timer.0 <= self.now()).copied().collect();
        for timer in due {
            self.timers.remove(&timer);
            self.service(timer.1, true, transport);
        }
    }

    #[inline(always)]
    fn poll_link(&mut self, link: LinkId, transport: &mut dyn Transport) {
        transport.poll_link(link, self);
        if !self.shared.local.sightings.is_empty() {
            self.follow_addresses(transport);
        }
    }

    /// Gives the transport all that is ready to go.
    #[inline]
    pub fn flush(&mut self, transport: &mut dyn Transport) {
        let mut next = 0;
        loop {
            if !self.shared.store.mailbox.withdrawn.is_empty() {
                self.repost_withdrawn();
            }
            let guests = self.guests.len();
            self.lobby.flush(guests, &self.shared.local, transport);
            while let Some(&id) = self.dirty.get(next) {
                self.service(id, false, transport);
                next += 1;
            }
            for lane in Lane::ALL {
                for id in self.shared.store.pools[lane as usize].take_starved() {
                    self.touch(id);
                }
            }
            let is_lobby_served = guests == self.guests.len() && !self.lobby.has_answers();
            if next == self.dirty.len() && is_lobby_served && self.shared.store.mailbox.withdrawn.is_empty() {
                break;
            }
        }
        self.dirty.clear();
        self.shared.local.doomed.drain(..).for_each(|link| transport.abort(link));
        let store = &mut self.shared.store;
        if !store.returns.is_empty() {
            store.returns.review(&mut store.mailbox);
        }
    }

    #[inline]
    fn service(&mut self, id: ConnectionId, timer: bool, transport: &mut dyn Transport) {
        let Some(slot) = self.slots.get_mut(id.0) else { return };
        let Some(live) = slot.connection.live_mut() else { return };
        if timer {
            slot.wake_at = Time::NEVER;
        } else {
            slot.dirty = false;
            // What is sent has to be answered in time, so this needs a timer that is due by then.
            let is_timed = slot.wake_at <= self.shared.local.now + LONE_STALL;
            if slot.resting && is_timed && live.transmit_at_rest(&mut self.shared, transport) {
                return;
            }
        }
        let has_heartbeat = live.rails.has_heartbeat();
        if live.service(timer, &mut self.shared, transport) {
            self.names.remove(live.name, live.purpose());
            self.guests.remove(&id);
            self.timers.remove(&(slot.wake_at, id));
            slot.connection.end(&mut self.shared, transport);
            // A dialler that it has welcomed may count on the link, and this process may be gone before that is confirmed.
            if self.leaving && self.lobby.is_busy() {
                self.change_gate(|_| ());
            }
            return;
        }
        // A deadline that has moved later is left as it is, and put right when it fires: that is cheaper. But a
        // heartbeat means that the process may be idle, and would wake for nothing else.
        let deadline = live.next_deadline(&self.shared);
        if deadline < slot.wake_at || (has_heartbeat && deadline < Time::NEVER) {
            self.timers.remove(&(std::mem::replace(&mut slot.wake_at, deadline), id));
            self.timers.insert((deadline, id));
        }
        slot.resting = live.is_at_rest();
        if live.is_busy() {
            self.busy.insert(id);
        } else if self.busy.remove(&id) {
            self.shared.store.changes += 1;
        }
    }

    /// Forgets a connection that has ended, once it holds nothing.
    fn sweep(&mut self, id: ConnectionId) {
        if self.slots.get(id.0).is_some_and(|slot| matches!(slot.connection, Connection::Spent)) {
            self.slots.remove(id.0);
            self.busy.remove(&id);
            self.shared.store.changes += 1;
        }
    }

    /// The next thing that a connection has to tell the owner.
    #[inline]
    pub fn poll_notice(&mut self) -> Option<(ConnectionId, Purpose, Notice)> {
        self.shared.notices.pop_front()
    }

    /// Whether there is a notice to take.
    #[inline]
    pub fn has_notices(&self) -> bool {
        !self.shared.notices.is_empty()
    }

    /// Something about strangers that an operator should know.
    #[inline]
    pub fn poll_warning(&mut self) -> Option<String> {
        self.lobby.poll_warning()
    }

    /// Whether a flush has something to do.
    #[inline]
    fn is_dirty(&self) -> bool {
        !self.dirty.is_empty()
            || !self.shared.local.doomed.is_empty()
            || !self.shared.store.mailbox.withdrawn.is_empty()
            || self.lobby.has_answers()
    }

    /// Whether the owner should flush or take a notice now.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.is_dirty() || self.has_notices()
    }

    /// Whether some peer is waiting for this end, or soon will be.
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.is_dirty() || !self.busy.is_empty() || !self.shared.store.returns.is_empty() || self.lobby.is_busy()
    }

    /// Grows whenever something has happened that could end a wait.
    #[inline]
    pub fn changes(&self) -> u64 {
        self.shared.store.changes + self.shared.store.mailbox.ops.completed
    }

    /// When a poll is next due if nothing arrives.
    pub fn next_deadline(&self) -> Time {
        if self.has_work() {
            return Time::ZERO;
        }
        let of_recalls = self.recalls.front().map_or(Time::NEVER, |recall| recall.0);
        self.timers.first().map_or(Time::NEVER, |timer| timer.0).min(self.lobby.next_deadline()).min(of_recalls)
    }

    /// What is wrong with the rails of a connection that are not ready.
    pub fn explain(&self, id: ConnectionId, transport: &dyn Transport) -> String {
        self.get(id).map(|live| live.explain(&self.shared, transport)).unwrap_or_default()
    }

    /// The rails of a connection that have been tried, or are about to be.
    pub fn rails(&self, id: ConnectionId, transport: &dyn Transport) -> Vec<RailInfo> {
        self.get(id).map(|live| live.rails.info(&self.shared.local, transport)).unwrap_or_default()
    }
}

/// How long one may sleep, given the next deadline and what a transport allows.
pub fn sleep_time(now: Time, deadline: Time, allowed: Option<Duration>) -> Option<Duration> {
    (deadline < Time::NEVER).then(|| deadline - now).into_iter().chain(allowed).min()
}
