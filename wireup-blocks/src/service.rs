//! A whole agent, but for threads and waiting.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use wireup_core::{Address, Config, ConnectionId, Endpoint, Error, ErrorKind, Event, ListenerId, Phase, RailInfo};
use wireup_core::{Time, Transport, printable};

use crate::blob::{Blob, RemoteRegion};
use crate::list::Plan;
use crate::place::{Access, Key};
use crate::regions::{Memory, Region, Regions};
use crate::request::{MAX_AGENT_NAME_BYTES, MAX_NOTIFICATION_BYTES, MAX_REQUEST_BYTES, Notification};
pub use crate::session::TransferId;
use crate::session::{Session, Shared, about};

/// The most transfers that are posted and have not ended, or whose outcome has not been taken.
const MAX_TRANSFERS: usize = 1 << 20;
const MAX_WARNINGS: usize = 64;

/// Names a remote agent that has been added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(u64);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Peer {
    name: String,
    address: Address,
    connection: ConnectionId,
}

/// Nothing blocks. What is posted leaves with the next [`flush`](Service::flush) or [`poll`](Service::poll).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Service<T, M> {
    shared: Shared<T, M>,
    listener: ListenerId,
    address: Address,
    peers: BTreeMap<PeerId, Peer>,
    sessions: BTreeMap<ConnectionId, Session>,
    /// The sessions that may have something to do, and those that have a deadline.
    stirred: BTreeSet<ConnectionId>,
    timed: BTreeSet<ConnectionId>,
    warnings: VecDeque<String>,
    serial: u64,
    changes: u64,
    is_closing: bool,
}

fn usage(problem: impl AsRef<str>) -> Error {
    Error::new(ErrorKind::Usage, Phase::Transfer, problem)
}

impl<T: Transport, M: Memory> Service<T, M> {
    /// An agent with no regions, which listens.
    pub fn new(transport: T, mut config: Config, name: &str) -> Result<Service<T, M>, Error> {
        let name = printable(name);
        if name.len() > MAX_AGENT_NAME_BYTES {
            let problem = format!("an agent's name may have at most {MAX_AGENT_NAME_BYTES} bytes");
            return Err(Error::new(ErrorKind::Settings, Phase::Setup, problem));
        }
        config.max_message_bytes = MAX_REQUEST_BYTES;
        let mut endpoint = Endpoint::new(transport, config)?;
        let (listener, address) = endpoint.listen()?;
        let (duties, outcomes, notifications, promised_notifications, segments) = Default::default();
        let regions = Regions(BTreeMap::new());
        let shared =
            Shared { endpoint, name, regions, duties, outcomes, notifications, promised_notifications, segments };
        let (peers, sessions, stirred, timed, warnings, serial, changes, is_closing) = Default::default();
        Ok(Service {
            shared,
            listener,
            address,
            peers,
            sessions,
            stirred,
            timed,
            warnings,
            serial,
            changes,
            is_closing,
        })
    }

    /// The transport, to ask about itself or to simulate it.
    pub fn transport(&mut self) -> &mut T {
        self.shared.endpoint.transport_mut()
    }

    fn check_open(&self) -> Result<(), Error> {
        if self.is_closing { Err(Error::new(ErrorKind::Closed, Phase::Close, "this agent has closed")) } else { Ok(()) }
    }

    /// A key for [`register`](Service::register).
    pub fn mint(&mut self) -> Result<Key, Error> {
        self.check_open()?;
        let entropy = self.transport().entropy()?;
        Ok(Key(std::array::from_fn(|at| entropy[at])))
    }

    /// Keeps `memory` until it is [taken back](Service::take_revoked).
    pub fn register(&mut self, key: Key, memory: M, access: Access) {
        self.transport().register(&memory.lend(0..memory.size()));
        self.shared.regions.0.insert(key, Region { memory, access, is_revoked: false });
    }

    /// A region that has not been taken back.
    pub fn memory(&mut self, key: Key) -> Option<&mut M> {
        self.shared.regions.0.get_mut(&key).map(|region| &mut region.memory)
    }

    /// What lets another agent reach this one, and these regions.
    pub fn export(&self, keys: impl IntoIterator<Item = Key>) -> Result<Blob, Error> {
        self.check_open()?;
        let describe = |key| match self.shared.regions.live(key) {
            None => Err(usage("the region is not registered with this agent")),
            Some(Region { access: Access::Local, .. }) => Err(usage("a region for local use cannot be exported")),
            Some(region) => Ok(RemoteRegion { key, len: region.memory.size() as u64, access: region.access }),
        };
        let regions = keys.into_iter().map(describe).collect::<Result<_, _>>()?;
        Ok(Blob { name: self.shared.name.clone(), address: self.address.clone(), regions })
    }

    /// Fails the transfers that use a region, now and later.
    pub fn revoke(&mut self, key: Key) {
        let now = self.transport().now();
        self.shared.regions.0.entry(key).and_modify(|region| region.is_revoked = true);
        for (&connection, session) in self.sessions.iter_mut().filter(|(_, session)| session.is_busy()) {
            session.handle_revoked(key, now);
            self.stirred.insert(connection);
        }
    }

    /// The memory of a revoked region, once no operation has any of it (I15).
    pub fn take_revoked(&mut self, key: Key) -> Option<M> {
        if self.sessions.values().any(|session| session.lends(key)) {
            return None;
        }
        let memory = self.shared.regions.0.remove(&key)?.memory;
        self.transport().deregister(&memory.lend(0..memory.size()));
        Some(memory)
    }

    /// Begins to connect.
    pub fn add_peer(&mut self, blob: &Blob) -> Result<PeerId, Error> {
        let (name, address) = (blob.name.clone(), blob.address.clone());
        let connection = self.connect(&name, &address)?;
        self.serial += 1;
        self.peers.insert(PeerId(self.serial), Peer { name, address, connection });
        Ok(PeerId(self.serial))
    }

    fn connect(&mut self, name: &str, address: &Address) -> Result<ConnectionId, Error> {
        self.check_open()?;
        let connection = self.shared.endpoint.connect(address).map_err(|error| about(name, &error))?;
        self.sessions.insert(connection, Session::new(connection, Some(name.into())));
        Ok(connection)
    }

    /// Closes the connection once its transfers have ended, or else `cancels` them.
    pub fn remove_peer(&mut self, peer: PeerId, cancels: bool) {
        let Some(Peer { connection, .. }) = self.peers.remove(&peer) else { return };
        if let Some(session) = self.sessions.get_mut(&connection) {
            if cancels && session.is_busy() {
                session.abort(Error::new(ErrorKind::Cancelled, Phase::Transfer, "it was removed"), &mut self.shared);
            }
            session.is_retired = true;
            self.stirred.insert(connection);
        }
    }

    /// The rails of the connection to a peer.
    pub fn rails(&self, peer: PeerId) -> Vec<RailInfo> {
        self.peers.get(&peer).map(|peer| self.shared.endpoint.rails(peer.connection)).unwrap_or_default()
    }

    /// Posts a transfer, which waits for the connection (I6). One that has ended is made again.
    pub fn post(&mut self, peer: PeerId, plan: &Plan, notification: Option<&[u8]>) -> Result<TransferId, Error> {
        self.check_open()?;
        let Peer { connection, name, address } =
            self.peers.get(&peer).ok_or_else(|| usage("the remote agent has been removed"))?;
        let mut connection = *connection;
        if let Some(len) = notification.map(<[u8]>::len).filter(|&len| len > MAX_NOTIFICATION_BYTES) {
            let problem = format!("the notification has {len} bytes, and the limit is {MAX_NOTIFICATION_BYTES}");
            return Err(Error::new(ErrorKind::TooLarge, Phase::Transfer, problem));
        }
        let waiting = self.sessions.get(&connection).map_or(0, Session::waiting);
        if self.shared.outcomes.len().max(waiting) >= MAX_TRANSFERS {
            return Err(Error::new(
                ErrorKind::Exhausted,
                Phase::Transfer,
                format!("{MAX_TRANSFERS} transfers are posted already"),
            ));
        }
        if !self.sessions.get(&connection).is_some_and(Session::is_usable) {
            connection = self.connect(&name.clone(), &address.clone())?;
            self.peers.entry(peer).and_modify(|peer| peer.connection = connection);
        }
        self.serial += 1;
        let (id, notification) = (TransferId(self.serial), notification.map(<[u8]>::to_vec));
        self.shared.outcomes.insert(id, None);
        self.sessions.entry(connection).and_modify(|session| session.post(id, plan.clone(), notification));
        self.stirred.insert(connection);
        Ok(id)
    }

    /// How a transfer has ended, if it has.
    pub fn outcome(&self, id: TransferId) -> Option<Result<(), Error>> {
        self.shared.outcomes.get(&id)?.clone()
    }

    /// Keeps no outcome of a transfer, which goes on.
    pub fn forget(&mut self, id: TransferId) {
        self.shared.outcomes.remove(&id);
    }

    /// The oldest that has not been taken. It is an error if there is none, and none can come.
    pub fn poll_notification(&mut self) -> Result<Option<Notification>, Error> {
        self.shared.notifications.pop_front().map_or_else(|| self.check_open().map(|()| None), |it| Ok(Some(it)))
    }

    /// Something that an operator should know.
    pub fn poll_warning(&mut self) -> Option<String> {
        self.warnings.pop_front()
    }

    /// Whether a transfer that this agent has posted has not ended.
    pub fn has_transfers(&self) -> bool {
        self.sessions.values().any(|it| it.is_initiator() && it.is_busy())
    }

    /// Whether bytes are on their way, for this agent's transfers or for others'.
    pub fn is_moving(&self) -> bool {
        self.shared.segments > 0
    }

    /// Grows whenever a transfer, a notification, a revocation or the close may have come to something.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// Takes leave of the peers. Transfers that have not ended fail.
    pub fn close(&mut self) {
        self.is_closing = true;
        let error = Error::new(ErrorKind::Closed, Phase::Close, format!("agent \"{}\" has closed", self.shared.name));
        for (&connection, session) in self.sessions.iter_mut().filter(|(_, session)| session.is_busy()) {
            session.abort(error.clone(), &mut self.shared);
            self.stirred.insert(connection);
        }
        self.shared.endpoint.close();
        self.changes += 1;
    }

    /// Whether the close has finished.
    pub fn is_closed(&self) -> bool {
        self.shared.endpoint.is_closed() && self.shared.duties.is_empty()
    }

    /// Takes in what has arrived, acts on deadlines, and flushes.
    pub fn poll(&mut self) {
        self.shared.endpoint.poll();
        let now = self.transport().now();
        for connection in &self.timed {
            if let Some(session) = self.sessions.get_mut(connection).filter(|session| session.deadline() <= now) {
                session.handle_timeout(now, &mut self.shared);
                self.stirred.insert(*connection);
            }
        }
        self.flush();
    }

    /// Starts all that can be started.
    pub fn flush(&mut self) {
        loop {
            while let Some(event) = self.shared.endpoint.next_event() {
                self.handle_event(event);
            }
            while let Some((op, completion)) = self.shared.endpoint.next_completion() {
                let Some((connection, duty)) = self.shared.duties.remove(&op) else { continue };
                self.sessions
                    .entry(connection)
                    .and_modify(|it| it.handle_completion(duty, completion, &mut self.shared));
                self.stirred.insert(connection);
            }
            if self.stirred.is_empty() {
                return;
            }
            while let Some(connection) = self.stirred.pop_first() {
                self.advance(connection);
            }
            self.changes += 1;
            self.shared.endpoint.flush();
        }
    }

    fn advance(&mut self, connection: ConnectionId) {
        let Some(session) = self.sessions.get_mut(&connection) else { return };
        session.advance(&mut self.shared);
        match session.deadline() {
            Time::NEVER => self.timed.remove(&connection),
            _ if session.is_over() => self.timed.remove(&connection),
            _ => self.timed.insert(connection),
        };
        if session.is_over() {
            self.sessions.remove(&connection);
            self.shared.endpoint.disconnect(connection);
        }
    }

    fn handle_event(&mut self, event: Event) {
        self.changes += 1;
        let warning = match event {
            Event::Left { connection, .. } | Event::Failed { connection, .. } | Event::Closed { connection, .. } => {
                self.sessions.entry(connection).and_modify(|session| session.is_retired = true);
                self.stirred.insert(connection);
                None
            }
            Event::RailDown { connection, rail, reason, .. } => {
                let rails = self.shared.endpoint.rails(connection);
                let others = rails.iter().filter(|other| other.rail != rail).count();
                let lost = rails.iter().find(|lost| lost.rail == rail && others > 0);
                lost.map(|it| format!("the rail from {} to {} is down: {reason}", it.device, it.peer_address))
            }
            Event::Warning(text) => Some(text),
            _ => None,
        };
        self.warnings.extend(warning.filter(|_| self.warnings.len() < MAX_WARNINGS));
        while let Ok(Some(connection)) = self.shared.endpoint.accept(self.listener) {
            self.sessions.insert(connection, Session::new(connection, None));
            self.stirred.insert(connection);
        }
    }

    /// Arms the transport's descriptor, and says how long the owner may sleep on it.
    pub fn prepare_wait(&mut self) -> Option<Duration> {
        self.flush();
        let now = self.transport().now();
        let deadlines =
            self.timed.iter().filter_map(|connection| Some(self.sessions.get(connection)?.deadline() - now));
        deadlines.chain(self.shared.endpoint.prepare_wait()).min()
    }
}
