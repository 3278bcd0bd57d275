//! Shared memory beside a network transport. Which of them a pair of processes uses is the protocol's choice.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use wireup_core::transport::{Full, LinkError, LinkId, MAX_NICS, Nic, Sink, TransportInfo};
use wireup_core::{Buffer, Error, Payload, Time, Transport};

use crate::links::is_ours;
use crate::locator::Name;
use crate::transport::{RATION, ShmTransport};

/// For how long after its last use the network is polled as often as the rings are.
const NETWORK_IN_USE: Duration = Duration::from_millis(2);

/// A network transport, with shared memory for the processes of this host.
///
/// It keeps the network's name, limits and addresses, and has one more address, of the device `shm`. Two processes of
/// one network namespace that both have it use it for their only link. Otherwise the network serves, so it also talks
/// to the bare network transport.
///
/// The ids of the network's links must be below 2⁶³.
///
/// ```
/// use wireup_core::Transport;
/// use wireup_shm::WithSharedMemory;
/// use wireup_tcp::TcpTransport;
///
/// let transport = WithSharedMemory::new(TcpTransport::loopback()?);
/// assert_eq!(transport.info().name, "tcp");
/// match transport.unavailable() {
///     None => assert!(transport.info().nics.iter().any(|nic| nic.name == "shm")),
///     Some(why) => eprintln!("neighbours use the network: {why}"),
/// }
/// # Ok::<(), wireup_core::Error>(())
/// ```
#[derive(Debug)]
pub struct WithSharedMemory<T> {
    /// It comes first, so that its descriptor has left the epoll set by the time that `memory` waits in its drop.
    network: T,
    memory: Result<ShmTransport, Error>,
    info: TransportInfo,
    /// The index of the address that is shared memory's.
    place: usize,
    /// Whether that stands in for one of the network's, which had no room to spare. If not, later ones move up by one.
    replaces: bool,
    /// Whether a link of the network has been used since the last poll.
    is_network_used: bool,
    network_used_at: Option<Instant>,
    /// When the network was last polled, unless a sleep has been allowed since.
    network_polled_at: Option<Instant>,
}

impl<T: Transport> WithSharedMemory<T> {
    /// Adds shared memory to `network`. If that cannot be set up, the network serves alone, and
    /// [`unavailable`](WithSharedMemory::unavailable) says why.
    pub fn new(network: T) -> WithSharedMemory<T> {
        let memory = ShmTransport::open_as(network.info().process.clone());
        WithSharedMemory::assemble(network, memory)
    }

    /// The same with a transport that the caller has opened.
    pub fn with(network: T, memory: ShmTransport) -> WithSharedMemory<T> {
        WithSharedMemory::assemble(network, Ok(memory))
    }

    fn assemble(network: T, memory: Result<ShmTransport, Error>) -> WithSharedMemory<T> {
        let memory = memory.and_then(|mut memory| memory.stand_beside(&network).map(|()| memory));
        let info = network.info().clone();
        let is_loopback = |nic: &Nic| nic.subnet.is_some_and(|(ip, _)| ip.is_loopback());
        let spare = info.nics.iter().rposition(|nic| !is_loopback(nic)).unwrap_or(MAX_NICS - 1);
        let replaces = info.nics.len() >= MAX_NICS;
        let mut both = WithSharedMemory {
            network,
            memory,
            place: if replaces { spare } else { info.nics.len() },
            replaces,
            info,
            is_network_used: false,
            network_used_at: None,
            network_polled_at: None,
        };
        both.info.nics = both.add_own(both.info.nics.clone());
        both
    }

    /// Why there is no shared memory.
    pub fn unavailable(&self) -> Option<&Error> {
        self.memory.as_ref().err()
    }

    /// The network transport.
    pub fn network(&self) -> &T {
        &self.network
    }

    fn add_own(&self, mut nics: Vec<Nic>) -> Vec<Nic> {
        if let Ok(memory) = &self.memory
            && self.place + usize::from(self.replaces) <= nics.len()
        {
            nics.splice(self.place..self.place + usize::from(self.replaces), memory.info().nics.iter().cloned());
            nics.truncate(MAX_NICS);
        }
        nics
    }

    /// The network's own index of an address, or `None` for that of shared memory.
    fn network_index(&self, index: usize) -> Option<usize> {
        match self.memory.is_ok() {
            true if index == self.place => None,
            true if index > self.place && !self.replaces => Some(index - 1),
            _ => Some(index),
        }
    }

    /// The transport that has `link`.
    fn owner(&self, link: LinkId) -> &dyn Transport {
        match &self.memory {
            Ok(memory) if is_ours(link) => memory,
            _ => &self.network,
        }
    }
}

/// Calls a method of the transport that has a link, with no dynamic dispatch.
macro_rules! on_owner {
    ($self:ident.$method:ident($link:ident $(, $argument:expr)*)) => {
        match &mut $self.memory {
            Ok(memory) if is_ours($link) => memory.$method($link $(, $argument)*),
            _ => {
                $self.is_network_used = true;
                $self.network.$method($link $(, $argument)*)
            }
        }
    };
}

impl<T: Transport> Transport for WithSharedMemory<T> {
    fn info(&self) -> &TransportInfo {
        &self.info
    }

    #[inline]
    fn now(&self) -> Time {
        self.network.now()
    }

    fn entropy(&mut self) -> Result<[u8; 32], Error> {
        self.network.entropy()
    }

    fn dial(&mut self, from: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError> {
        let from = from.map(|index| self.network_index(index));
        match &mut self.memory {
            Ok(memory) if from.map_or(Name::of(locator).is_some(), |from| from.is_none()) => memory.dial(None, locator),
            _ => {
                self.is_network_used = true;
                self.network.dial(from.flatten(), locator)
            }
        }
    }

    #[inline]
    fn send(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Full> {
        on_owner!(self.send(link, parts))
    }

    fn send_bulk(&mut self, link: LinkId, label: u64, payload: &Payload) -> Result<(), Full> {
        on_owner!(self.send_bulk(link, label, payload))
    }

    #[inline]
    fn flush(&mut self, link: LinkId) -> bool {
        on_owner!(self.flush(link))
    }

    #[inline]
    fn send_flushed(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Result<bool, Full> {
        on_owner!(self.send_flushed(link, head, body))
    }

    fn close(&mut self, link: LinkId) {
        on_owner!(self.close(link))
    }

    fn abort(&mut self, link: LinkId) {
        on_owner!(self.abort(link))
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        let Ok(memory) = &mut self.memory else { return self.network.poll(sink) };
        let now = Instant::now();
        memory.poll_at(now, sink);
        if std::mem::take(&mut self.is_network_used) {
            self.network_used_at = Some(now);
        }
        let is_within = |since: Option<Instant>, span| since.is_some_and(|since| now.duration_since(since) < span);
        if !memory.is_busy()
            || is_within(self.network_used_at, NETWORK_IN_USE)
            || !is_within(self.network_polled_at, RATION)
        {
            self.network_polled_at = Some(now);
            self.network.poll(sink);
        }
    }

    #[inline]
    fn poll_link(&mut self, link: LinkId, sink: &mut dyn Sink) {
        on_owner!(self.poll_link(link, sink))
    }

    fn prepare_wait(&mut self) -> Option<Duration> {
        self.network_polled_at = None;
        match self.memory.as_mut().ok().and_then(Transport::prepare_wait) {
            Some(Duration::ZERO) => Some(Duration::ZERO),
            allowed => allowed.into_iter().chain(self.network.prepare_wait()).min(),
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.memory.as_ref().map_or_else(|_| self.network.descriptor(), Transport::descriptor)
    }

    fn wait(&mut self, timeout: Option<Duration>) {
        if self.memory.is_err() {
            return self.network.wait(timeout);
        }
        let timeout = self.prepare_wait().into_iter().chain(timeout).min();
        self.memory.iter_mut().for_each(|memory| memory.sleep(timeout));
    }

    fn proven(&mut self, link: LinkId) {
        on_owner!(self.proven(link))
    }

    fn set_accepting(&mut self, accepting: bool) {
        self.network.set_accepting(accepting);
        self.memory.iter_mut().for_each(|memory| memory.set_accepting(accepting));
    }

    fn describe(&self, locator: &[u8]) -> String {
        Name::of(locator).map_or_else(|| self.network.describe(locator), |name| name.to_string())
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        self.network.allocate(len)
    }

    fn register(&mut self, memory: &Payload) {
        self.network.register(memory);
    }

    fn deregister(&mut self, memory: &Payload) {
        self.network.deregister(memory);
    }

    fn link_detail(&self, link: LinkId) -> Option<String> {
        self.owner(link).link_detail(link)
    }

    fn advice(&self, from: usize) -> Option<String> {
        self.network.advice(self.network_index(from)?)
    }

    fn host_answers(&self, link: LinkId) -> Option<bool> {
        self.owner(link).host_answers(link)
    }

    #[inline]
    fn poll_nics(&mut self) -> Option<Vec<Nic>> {
        self.network.poll_nics().map(|nics| self.add_own(nics))
    }

    fn seen_at(&mut self, link: Option<LinkId>, locator: &[u8]) {
        self.network.seen_at(link.filter(|&link| self.memory.is_err() || !is_ours(link)), locator);
    }
}
