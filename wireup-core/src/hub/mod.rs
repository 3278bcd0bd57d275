//! All the connections of one process on one transport. `Endpoint` and `Job` are both built on it.

mod admission;
mod posting;
mod sink;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub(crate) use self::admission::Door;
use self::admission::Lobby;
use crate::advert::{Advert, Identity, Incarnation};
use crate::arena::Arena;
use crate::budget::Pool;
use crate::connection::{Connection, Notice, Shared, Terms};
use crate::frame::Lane;
use crate::handshake::{Nonces, Purpose};
use crate::mailbox::Mailbox;
use crate::transport::{LinkId, MAX_NICS, MIN_PACKET_BYTES, Nic};
use crate::{Config, ConnectionId, Error, ErrorKind, Phase, RailInfo, Time, Transport};

/// How both ends know a connection: the peer, the serial number, and whether this end is the first.
type Name = (Incarnation, u64, bool);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Hub {
    pub shared: Shared,
    pub door: Door,
    lobby: Lobby,
    connections: Arena<Box<Connection>>,
    by_name: BTreeMap<Name, ConnectionId>,
    dirty: Vec<ConnectionId>,
    /// Those whose peers are waiting for this end, or soon will be.
    busy: BTreeSet<ConnectionId>,
    timers: BTreeSet<(Time, ConnectionId)>,
    /// The link that last brought a packet, and so the likeliest to bring the next.
    hot: Option<LinkId>,
}

impl Hub {
    /// A hub for `transport`. A process with two gives the second the first's `incarnation`.
    pub fn new(
        transport: &mut dyn Transport,
        config: Config,
        incarnation: Option<Incarnation>,
        lists_completions: bool,
    ) -> Result<Hub, Error> {
        config.check()?;
        let mut nonces = Nonces::new(transport.entropy()?);
        let info = transport.info();
        if info.capabilities.max_packet_bytes < MIN_PACKET_BYTES || info.capabilities.max_bulk_bytes == 0 {
            let problem =
                format!("the {} transport must carry packets of {MIN_PACKET_BYTES} bytes, and bulks", info.name);
            return Err(Error::new(ErrorKind::Unavailable, Phase::Setup, problem));
        }
        let incarnation = incarnation.unwrap_or_else(|| Incarnation(nonces.number()));
        let shared = Shared {
            me: Identity {
                incarnation,
                host: info.process.host.clone(),
                pid: info.process.pid,
                advert: Advert::of(info)?,
            },
            capabilities: info.capabilities.clone(),
            now: transport.now(),
            nonces,
            mailbox: Mailbox::new(config.max_message_bytes, lists_completions),
            pools: Pool::pair(config.budget_bytes),
            copied_bytes: 0,
            changes: 0,
            notices: Default::default(),
            owners: BTreeMap::new(),
            doomed: Vec::new(),
            scratch: Vec::new(),
            config,
        };
        let (door, lobby, connections, by_name, dirty, busy, timers) = Default::default();
        Ok(Hub { shared, door, lobby, connections, by_name, dirty, busy, timers, hot: None })
    }

    /// Starts a connection. It is dialled by the next [`flush`](Hub::flush).
    pub fn open(&mut self, terms: Terms) -> ConnectionId {
        let name = (!terms.purpose.is_brief()).then_some((terms.peer.incarnation, terms.serial, terms.connector));
        let make = |key| Box::new(Connection::new(ConnectionId(key), terms, &mut self.shared));
        let id = ConnectionId(self.connections.insert_with(make));
        self.by_name.extend(name.map(|name| (name, id)));
        self.with(id, |_, _| ());
        id
    }

    /// Starts a connection of one link, to join or to ask.
    pub fn open_brief(&mut self, purpose: Purpose, peer: Identity, timeout: Duration) -> ConnectionId {
        self.open(Terms { purpose, peer, serial: 0, connector: true, pinned: None, hold_back: Duration::ZERO, timeout })
    }

    /// Whoever listens at one of `locators`.
    pub fn whoever(locators: &[Vec<u8>]) -> Identity {
        let nics = locators.iter().take(MAX_NICS).map(|locator| Nic::new("", None, locator.clone())).collect();
        Identity { incarnation: Incarnation::ANY, host: String::new(), pid: 0, advert: Advert { network: 0, nics } }
    }

    /// A connection that has not ended.
    #[inline]
    pub fn get(&self, id: ConnectionId) -> Option<&Connection> {
        self.connections.get(id.0).map(Box::as_ref).filter(|connection| !connection.has_ended())
    }

    pub fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.connections.values().map(Box::as_ref).filter(|connection| !connection.has_ended())
    }

    pub fn is_empty(&self) -> bool {
        self.connections.len() == 0
    }

    /// Changes a connection, and has it serviced by the next flush.
    #[inline]
    pub fn with<R>(&mut self, id: ConnectionId, change: impl FnOnce(&mut Connection, &mut Shared) -> R) -> Option<R> {
        let connection = self.connections.get_mut(id.0)?;
        connection.resting = false;
        if !std::mem::replace(&mut connection.dirty, true) {
            self.dirty.push(id);
        }
        Some(change(connection, &mut self.shared))
    }

    pub fn with_each(&mut self, mut change: impl FnMut(&mut Connection, &mut Shared)) {
        for id in self.connections().map(|connection| connection.id).collect::<Vec<_>>() {
            self.with(id, &mut change);
        }
    }

    /// Takes in what has arrived, and only then looks at the deadlines, so that a late poll condemns nobody.
    /// A `hot` poll looks at one link alone. The caller flushes afterwards.
    #[inline]
    pub fn poll(&mut self, now: Time, hot: bool, transport: &mut dyn Transport) {
        self.shared.now = now;
        if let Some(link) = self.hot.filter(|link| hot && self.shared.owners.contains_key(link)) {
            return transport.poll_link(link, self);
        }
        transport.poll(self);
        self.expire_lobby();
        let due: Vec<_> = self.timers.iter().take_while(|timer| timer.0 <= now).copied().collect();
        for timer in due {
            self.timers.remove(&timer);
            self.service(timer.1, true, transport);
        }
    }

    /// Gives the transport all that is ready to go.
    #[inline]
    pub fn flush(&mut self, transport: &mut dyn Transport) {
        self.flush_lobby(transport);
        let mut next = 0;
        loop {
            while let Some(&id) = self.dirty.get(next) {
                self.service(id, false, transport);
                next += 1;
            }
            for lane in Lane::ALL {
                for id in self.shared.pools[lane as usize].take_starved() {
                    self.with(id, |_, _| ());
                }
            }
            if next == self.dirty.len() {
                break;
            }
        }
        self.dirty.clear();
        self.shared.doomed.drain(..).for_each(|link| transport.abort(link));
    }

    #[inline]
    fn service(&mut self, id: ConnectionId, timer: bool, transport: &mut dyn Transport) {
        let Some(connection) = self.connections.get_mut(id.0) else { return };
        let had_ended = connection.has_ended();
        if timer {
            connection.wake_at = Time::NEVER;
        } else {
            connection.dirty = false;
        }
        connection.service(timer, &mut self.shared, transport);

        // A deadline that has moved later is left as it is, and put right when it fires: that is cheaper.
        let deadline = connection.next_deadline(&self.shared);
        if deadline < connection.wake_at || connection.has_ended() {
            self.timers.remove(&(std::mem::replace(&mut connection.wake_at, deadline), id));
            self.timers.extend((deadline < Time::NEVER).then_some((deadline, id)));
        }
        connection.resting = connection.is_at_rest();
        if connection.is_busy() {
            self.busy.insert(id);
        } else if self.busy.remove(&id) {
            self.shared.changes += 1;
        }
        if connection.has_ended() && !had_ended {
            let (name, purpose) =
                ((connection.peer.incarnation, connection.serial, connection.connector), connection.purpose);
            if !purpose.is_brief() {
                self.by_name.remove(&name);
            }
            self.lobby.handle_ended(name, purpose);
        }
        if connection.is_spent() {
            self.connections.remove(id.0);
            self.shared.changes += 1;
        }
    }

    #[inline]
    pub fn poll_notice(&mut self) -> Option<(ConnectionId, Purpose, Notice)> {
        self.shared.notices.pop_front()
    }

    pub fn poll_warning(&mut self) -> Option<String> {
        self.lobby.warning.take()
    }

    /// Whether a flush has something to do.
    #[inline]
    pub fn is_dirty(&self) -> bool {
        !self.dirty.is_empty() || !self.shared.doomed.is_empty() || self.lobby.has_answers()
    }

    /// Whether the owner should flush or take a notice now.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.is_dirty() || !self.shared.notices.is_empty()
    }

    /// Whether some peer is waiting for this end, or soon will be.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.is_dirty() || !self.busy.is_empty() || self.lobby.is_busy()
    }

    /// Whether all that was sent on proven links, and could leave, has left.
    pub fn is_flushed(&self) -> bool {
        !self.is_dirty() && !self.busy.iter().filter_map(|&id| self.get(id)).any(Connection::is_unflushed)
    }

    pub fn changes(&self) -> u64 {
        self.shared.changes + self.shared.mailbox.completed
    }

    pub fn next_deadline(&self) -> Time {
        if self.has_work() {
            return Time::ZERO;
        }
        self.timers.first().map_or(Time::NEVER, |timer| timer.0).min(self.lobby.wake_at)
    }

    /// What is wrong with the rails of a connection that are not ready.
    pub fn explain(&self, id: ConnectionId, transport: &dyn Transport) -> String {
        self.get(id).map(|connection| connection.explain_rails(&self.shared, transport)).unwrap_or_default()
    }

    pub fn rails(&self, id: ConnectionId, transport: &dyn Transport) -> Vec<RailInfo> {
        self.get(id).map(|connection| connection.rails(&self.shared, transport)).unwrap_or_default()
    }
}

/// How long one may sleep, given the next deadline and what a transport allows.
pub(crate) fn sleep_time(now: Time, deadline: Time, allowed: Option<Duration>) -> Option<Duration> {
    (deadline < Time::NEVER).then(|| deadline - now).into_iter().chain(allowed).min()
}
