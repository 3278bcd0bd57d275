//! The [`Transport`] itself: one epoll set over the listeners and the links.

use std::collections::VecDeque;
use std::fmt;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use wireup_core::internal::Deaf;
use wireup_core::transport::{Full, LinkError, LinkErrorKind, LinkId, Sink, TransportInfo};
use wireup_core::{Buffer, Error, ErrorKind, InterfaceFilter, Payload, Phase, Time, Transport};

use crate::errors::link_error;
use crate::frame::{MAX_BULK_BYTES, MAX_PACKET_BYTES};
use crate::link::Link;
use crate::links::{Links, link_of};
use crate::listener::Listener;
use crate::outbox::Outbox;
use crate::pool::Pool;
use crate::route::Routes;
use crate::{TcpBuilder, socket_address, sys};

const SCRATCH_BYTES: usize = 128 << 10;
const EVENTS_PER_POLL: usize = 256;
const ACCEPTS_PER_POLL: usize = 64;
/// The pause after `accept` has run out of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// How long a closed link may take to deliver its last packets.
const LINGER: Duration = Duration::from_secs(3);
/// How long a drop waits for packets that have left to be acknowledged. The kernel still resends them afterwards.
const DROP_ACK_WAIT: Duration = Duration::from_millis(300);
/// Beyond this many closed links, the oldest is let go as soon as it has delivered, without waiting for its peer.
const PATIENT_LINGERERS: usize = 32;

/// TCP links over every usable NIC.
///
/// Dropping it closes its links, and waits up to 3 s for those that still have packets to deliver. In a forked child
/// the copy is inert: nothing done to it, dropping included, touches the parent's connections.
pub struct TcpTransport {
    info: TransportInfo,
    origin: Instant,
    owner: sys::Owner,
    routes: Routes,
    poll: Poll,
    events: Events,
    /// `wait` has just collected events, so the next poll need not.
    collected: bool,
    listeners: Vec<Listener>,
    next_listener: usize,
    accepting: bool,
    accept_paused_until: Option<Instant>,
    links: Links,
    /// Closed links and when to give up on them, oldest first. Some have ended already.
    lingering: VecDeque<(LinkId, Instant)>,
    /// Lent buffers of links that the caller has ended.
    unfilled: Vec<(LinkId, u64, Buffer)>,
    scratch: Box<[u8]>,
    pool: Pool,
}

impl TcpTransport {
    /// Starts from the default settings.
    pub fn builder() -> TcpBuilder {
        TcpBuilder::default()
    }

    /// A transport that listens on loopback alone.
    pub fn loopback() -> Result<TcpTransport, Error> {
        TcpTransport::builder().interfaces(InterfaceFilter::loopback()).build()
    }

    pub(crate) fn new(info: TransportInfo, routes: Routes, listeners: Vec<Listener>) -> io::Result<TcpTransport> {
        let poll = Poll::new()?;
        for (index, listener) in listeners.iter().enumerate() {
            poll.registry().register(&mut SourceFd(&listener.socket.as_raw_fd()), Token(index), Interest::READABLE)?;
        }
        Ok(TcpTransport {
            info,
            origin: Instant::now(),
            owner: sys::Owner::this_process(),
            routes,
            poll,
            events: Events::with_capacity(EVENTS_PER_POLL),
            collected: false,
            listeners,
            next_listener: 0,
            accepting: true,
            accept_paused_until: None,
            links: Links::default(),
            lingering: VecDeque::new(),
            unfilled: Vec::new(),
            scratch: vec![0; SCRATCH_BYTES].into(),
            pool: Pool::default(),
        })
    }

    /// Turns the kernel's events into flags on listeners and links. Says whether there were any.
    fn collect(&mut self, timeout: Option<Duration>) -> bool {
        // The only error that a valid epoll set gives is an interruption, which is an early return.
        if self.poll.poll(&mut self.events, timeout).is_err() {
            return false;
        }
        for event in &self.events {
            match link_of(event.token()) {
                None => self.listeners[event.token().0].pending = true,
                Some(id) => {
                    if let Some(link) = self.links.get(id) {
                        link.note(event);
                        self.links.schedule(id);
                    }
                }
            }
        }
        !self.events.is_empty()
    }

    fn has_waiting_dials(&self) -> bool {
        self.accepting && self.listeners.iter().any(|listener| listener.pending)
    }

    /// Takes from the listeners in turn, so that a flood at one does not starve another.
    fn accept(&mut self, sink: &mut dyn Sink) {
        self.accept_paused_until.take_if(|until| *until <= Instant::now());
        let mut budget = ACCEPTS_PER_POLL;
        while budget > 0 && self.accept_paused_until.is_none() && self.has_waiting_dials() {
            self.next_listener = (self.next_listener + 1) % self.listeners.len();
            if !self.listeners[self.next_listener].pending {
                continue;
            }
            budget -= 1;
            let Err(error) = self.accept_one(self.next_listener, sink) else { continue };
            match error.kind() {
                io::ErrorKind::WouldBlock => self.listeners[self.next_listener].pending = false,
                io::ErrorKind::Interrupted | io::ErrorKind::ConnectionAborted => {}
                _ => {
                    self.accept_paused_until = Some(Instant::now() + ACCEPT_RETRY);
                    sink.accept_failed(link_error(&error));
                }
            }
        }
    }

    fn accept_one(&mut self, index: usize, sink: &mut dyn Sink) -> io::Result<()> {
        let listener = &self.listeners[index];
        let (socket, peer) = listener.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
        let peer = peer.as_socket().ok_or(io::ErrorKind::ConnectionAborted)?;
        if let Some(nic) = listener.steered {
            self.routes.steer_accepted(&socket, &self.routes.nics[nic], peer);
        }
        // A listener that was handed over may have had connections before its options were set.
        if index >= self.info.nics.len() {
            let _ = socket.set_tcp_nodelay(true);
        }
        let id = self.links.insert(self.poll.registry(), socket, None, self.routes.is_local(peer.ip()))?;
        sink.accepted(id, &SocketAddr::new(peer.ip().to_canonical(), peer.port()));
        Ok(())
    }

    fn serve(&mut self, id: LinkId, sink: &mut dyn Sink) {
        let Some(link) = self.links.get(id) else { return };
        let Err(error) = link.serve(&mut self.scratch, &mut self.pool, sink) else { return self.links.schedule(id) };
        let Some(mut link) = self.links.remove(id) else { return };
        // A peer that has closed reads nothing more, and a reset leaves no port waiting at its end.
        if !link.is_over(&error) {
            link.reset();
        }
        if let Some((label, buffer)) = link.inbox.take_lent() {
            sink.unfilled(id, label, buffer);
        }
        if !link.closing {
            sink.closed(id, error);
        }
    }

    fn serve_ready(&mut self, sink: &mut dyn Sink) {
        for _ in 0..self.links.ready.len() {
            let Some(id) = self.links.ready.pop_front() else { break };
            if let Some(link) = self.links.get(id) {
                link.scheduled = false;
                self.serve(id, sink);
            }
        }
    }

    /// Lets go of the closed links that have waited long enough.
    fn reap(&mut self) {
        while let Some(&(id, deadline)) = self.lingering.front() {
            let crowded = self.lingering.len() > PATIENT_LINGERERS;
            if self
                .links
                .get(id)
                .is_some_and(|link| Instant::now() < deadline && !(crowded && link.has_delivered_all()))
            {
                break;
            }
            self.links.remove(id);
            self.lingering.pop_front();
        }
    }

    /// Queues one frame with `push`, writing first if that is what makes room.
    #[inline]
    fn queue(
        &mut self,
        id: LinkId,
        (len, limit): (usize, usize),
        has_room: fn(&Outbox) -> bool,
        push: impl FnOnce(&mut Outbox, &mut Pool),
    ) -> Result<(), Full> {
        if self.owner.is_elsewhere() {
            return Ok(());
        }
        let Some(link) = self.links.open(id) else { return Ok(()) };
        if !(1..=limit).contains(&len) {
            let detail = format!("cannot send a frame of {len} bytes; the limits are 1 and {limit}");
            link.fail(LinkError::new(LinkErrorKind::Malformed, detail));
        } else if !has_room(&link.outbox) {
            link.write(&mut self.pool);
        }
        if link.has_failed() {
            self.links.schedule(id);
        } else if has_room(&link.outbox) {
            push(&mut link.outbox, &mut self.pool);
        } else {
            link.awaits_room = true;
            return Err(Full);
        }
        Ok(())
    }

    fn recall_lent(unfilled: &mut Vec<(LinkId, u64, Buffer)>, link: &mut Link) {
        unfilled.extend(link.inbox.take_lent().map(|(label, buffer)| (link.id, label, buffer)));
    }
}

impl Transport for TcpTransport {
    fn info(&self) -> &TransportInfo {
        &self.info
    }

    fn now(&self) -> Time {
        Time::ZERO + self.origin.elapsed()
    }

    fn entropy(&mut self) -> Result<[u8; 32], Error> {
        let mut bytes = [0; 32];
        let failed = |error| Error::new(ErrorKind::Unavailable, Phase::Setup, format!("no random numbers: {error}"));
        getrandom::fill(&mut bytes).map_err(failed)?;
        Ok(bytes)
    }

    fn dial(&mut self, from: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError> {
        if self.owner.is_elsewhere() {
            return Err(LinkError::new(LinkErrorKind::Unreachable, "a forked child cannot use its parent's transport"));
        }
        let peer = socket_address(locator).ok_or(LinkError::new(LinkErrorKind::Malformed, "not a TCP address"))?;
        let socket = self.routes.connect(from, peer)?;
        let local = self.routes.is_local(peer.ip());
        self.links.insert(self.poll.registry(), socket, Some(peer), local).map_err(|error| link_error(&error))
    }

    fn send(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Full> {
        let len = parts.iter().map(|part| part.len()).sum();
        self.queue(link, (len, MAX_PACKET_BYTES), Outbox::takes_packet, |out, pool| out.push_packet(parts, len, pool))
    }

    fn send_bulk(&mut self, link: LinkId, label: u64, payload: &Payload) -> Result<(), Full> {
        self.queue(link, (payload.len(), MAX_BULK_BYTES), Outbox::takes_bulk, |out, _| out.push_bulk(label, payload))
    }

    fn flush(&mut self, id: LinkId) -> bool {
        let Some(link) = self.links.open(id).filter(|_| !self.owner.is_elsewhere()) else { return true };
        link.write(&mut self.pool);
        let flushed = link.outbox.is_empty() && !link.has_failed();
        link.awaits_drain |= !flushed;
        self.links.schedule(id);
        flushed
    }

    fn close(&mut self, id: LinkId) {
        let Some(link) = self.links.open(id).filter(|_| !self.owner.is_elsewhere()) else { return };
        if link.is_hung_up() || link.dialling.is_some() && link.outbox.is_empty() {
            return self.abort(id);
        }
        Self::recall_lent(&mut self.unfilled, link);
        (link.closing, link.awaits_room, link.awaits_drain) = (true, false, false);
        link.write(&mut self.pool);
        if link.is_local() && link.has_delivered_all() {
            return drop(self.links.remove(id));
        }
        self.links.schedule(id);
        self.lingering.push_back((id, Instant::now() + LINGER));
        self.reap();
    }

    fn abort(&mut self, id: LinkId) {
        if self.links.open(id).is_some()
            && !self.owner.is_elsewhere()
            && let Some(mut link) = self.links.remove(id)
        {
            Self::recall_lent(&mut self.unfilled, &mut link);
            link.reset();
        }
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        if self.owner.is_elsewhere() {
            return;
        }
        for (id, label, buffer) in self.unfilled.drain(..) {
            sink.unfilled(id, label, buffer);
        }
        if !std::mem::take(&mut self.collected) {
            self.collect(Some(Duration::ZERO));
        }
        self.serve_ready(sink);
        self.reap();
        self.accept(sink);
    }

    fn poll_link(&mut self, id: LinkId, sink: &mut dyn Sink) {
        match self.links.open(id) {
            Some(link) if link.suits_spinning() && !self.owner.is_elsewhere() => {
                link.assume_readable();
                self.serve(id, sink);
            }
            _ => self.poll(sink),
        }
    }

    fn prepare_wait(&mut self) -> Option<Duration> {
        if self.owner.is_elsewhere() {
            return None;
        }
        let accepts = self.has_waiting_dials();
        if !self.links.ready.is_empty() || !self.unfilled.is_empty() || accepts && self.accept_paused_until.is_none() {
            return Some(Duration::ZERO);
        }
        self.collected = false;
        let lingers = self.lingering.front().map(|&(_, deadline)| deadline);
        let next = lingers.into_iter().chain(self.accept_paused_until.filter(|_| accepts)).min()?;
        Some(next.saturating_duration_since(Instant::now()))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(sys::poll_descriptor(&self.poll))
    }

    fn wait(&mut self, timeout: Option<Duration>) {
        let timeout = self.prepare_wait().into_iter().chain(timeout).min();
        if timeout != Some(Duration::ZERO) && !self.owner.is_elsewhere() {
            self.collected = self.collect(timeout);
        }
    }

    fn set_accepting(&mut self, accepting: bool) {
        self.accepting = accepting;
    }

    fn describe(&self, locator: &[u8]) -> String {
        socket_address(locator).map_or_else(|| "a malformed TCP address".to_owned(), |address| address.to_string())
    }
}

impl Drop for TcpTransport {
    fn drop(&mut self) {
        if self.owner.is_elsewhere() {
            return;
        }
        // Dials must be refused from now on, even if a forked child holds a copy of the descriptor.
        for listener in &self.listeners {
            let _ = listener.socket.shutdown(Shutdown::Both);
        }
        for id in self.links.ids() {
            self.close(id);
        }
        let start = Instant::now();
        loop {
            let (now, links) = (Instant::now(), &mut self.links);
            self.lingering.retain(|&(id, deadline)| {
                let done = |link: &Link| link.has_delivered_all() || now - start > DROP_ACK_WAIT && link.has_sent_all();
                now < deadline && links.get(id).is_some_and(|link| !done(link))
            });
            if self.lingering.is_empty() {
                return;
            }
            // An acknowledgement raises no event, so look again shortly.
            self.collect(Some(if self.links.ready.is_empty() { Duration::from_millis(2) } else { Duration::ZERO }));
            self.serve_ready(&mut Deaf);
        }
    }
}

impl fmt::Debug for TcpTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.listeners.iter().map(|listener| listener.address).collect();
        f.debug_struct("TcpTransport").field("listening", &addresses).finish_non_exhaustive()
    }
}
