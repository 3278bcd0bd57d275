//! The [`Transport`] itself: one epoll set over the listeners and the links.

use std::collections::VecDeque;
use std::fmt;
use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use mio::{Events, Poll};
use wireup_core::internal::Deaf;
use wireup_core::transport::{Full, LinkError, LinkErrorKind, LinkId, Nic, Sink, TransportInfo};
use wireup_core::{Buffer, Error, Payload, Time, Transport};
use wireup_os::errors::link_error;
use wireup_os::fork::Origin;

use crate::follow::{self, Follower};
use crate::frame::{MAX_BULK_BYTES, MAX_PACKET_BYTES};
use crate::interfaces::survey;
use crate::link::Link;
use crate::links::{Links, link_of};
use crate::listener::Listener;
use crate::locator::{locator, socket_address};
use crate::offer::Offer;
use crate::outbox::Outbox;
use crate::pool::Pool;
use crate::sys;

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
/// the copy is inert and holds no socket: nothing done to it, dropping included, touches the parent's connections.
pub struct TcpTransport {
    info: TransportInfo,
    origin: Instant,
    owner: Origin,
    offer: Offer,
    follower: Option<Follower>,
    /// Whether the offer may have changed since the protocol last asked.
    has_moved: bool,
    /// Whether it has said that one NIC takes the traffic of another.
    has_warned: bool,
    poll: Poll,
    events: Events,
    /// `wait` has just collected events, so the next poll need not.
    collected: bool,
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
    pub(crate) fn new(info: TransportInfo, poll: Poll, offer: Offer, follower: Option<Follower>) -> TcpTransport {
        TcpTransport {
            info,
            origin: Instant::now(),
            owner: Origin::here(),
            offer,
            follower,
            has_moved: false,
            has_warned: false,
            poll,
            events: Events::with_capacity(EVENTS_PER_POLL),
            collected: false,
            next_listener: 0,
            accepting: true,
            accept_paused_until: None,
            links: Links::default(),
            lingering: VecDeque::new(),
            unfilled: Vec::new(),
            scratch: vec![0; SCRATCH_BYTES].into(),
            pool: Pool::default(),
        }
    }

    /// Turns the kernel's events into flags on listeners and links. Says whether there were any.
    fn collect(&mut self, timeout: Option<Duration>) -> bool {
        // The only error that a valid epoll set gives is an interruption, which is an early return.
        if self.poll.poll(&mut self.events, timeout).is_err() {
            return false;
        }
        for event in &self.events {
            match link_of(event.token()) {
                None if event.token() == follow::TOKEN => self.follower.iter_mut().for_each(Follower::handle_notified),
                None => self.offer.listeners[event.token().0].pending = true,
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
        self.accepting && self.offer.listeners.iter().any(|listener| listener.pending)
    }

    /// Takes from the listeners in turn, so that a flood at one does not starve another.
    fn accept(&mut self, sink: &mut dyn Sink) {
        self.accept_paused_until.take_if(|until| *until <= Instant::now());
        let mut budget = ACCEPTS_PER_POLL;
        while budget > 0 && self.accept_paused_until.is_none() && self.has_waiting_dials() {
            self.next_listener = (self.next_listener + 1) % self.offer.listeners.len();
            if !self.offer.listeners[self.next_listener].pending {
                continue;
            }
            budget -= 1;
            let Err(error) = self.accept_one(self.next_listener, sink) else { continue };
            match error.kind() {
                io::ErrorKind::WouldBlock => self.offer.listeners[self.next_listener].pending = false,
                io::ErrorKind::Interrupted | io::ErrorKind::ConnectionAborted => {}
                _ => {
                    self.accept_paused_until = Some(Instant::now() + ACCEPT_RETRY);
                    sink.accept_failed(link_error(&error));
                }
            }
        }
    }

    fn accept_one(&mut self, index: usize, sink: &mut dyn Sink) -> io::Result<()> {
        let listener = &self.offer.listeners[index];
        let (socket, peer) = listener.accept()?;
        let peer = peer.as_socket().ok_or(io::ErrorKind::ConnectionAborted)?;
        if let Some(nic) = listener.steered.map(|at| &self.offer.routes.nics[at])
            && self.offer.routes.steer_accepted(&socket, nic, peer)
            && !self.has_warned
            && let Some(advice) = self.offer.routes.advice(nic)
        {
            self.has_warned = true;
            sink.warning(&format!("traffic for {} arrives by another NIC than its own: {advice}", nic.address));
        }
        // A listener that was handed over may have had connections before its options were set.
        if listener.is_adopted {
            let _ = socket.set_tcp_nodelay(true);
        }
        let id = self.links.insert(self.poll.registry(), socket, None, self.offer.routes.is_local(peer.ip()))?;
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        sink.accepted(id, &peer);
        if !peer.ip().is_loopback() {
            sink.came_from(id, &locator(peer));
        }
        Ok(())
    }

    /// Brings the offer up to date, and ends the links whose own address has gone: they would only fall silent.
    #[cold]
    fn look_again(&mut self) {
        let Some(follower) = &mut self.follower else { return };
        let offer = &mut self.offer;
        let before: Vec<IpAddr> = offer.routes.all.iter().map(|interface| interface.address).collect();
        follower.look(|| {
            survey(offer.wishes.interfaces.as_ref()).is_ok_and(|all| offer.update(all, self.poll.registry()).is_empty())
        });
        self.has_moved = true;
        let gone: Vec<IpAddr> = before.into_iter().filter(|&ip| !self.offer.routes.is_local(ip)).collect();
        for id in if gone.is_empty() { Vec::new() } else { self.links.ids() } {
            if let Some(ip) =
                self.local_address(id).map(|local| local.ip().to_canonical()).filter(|ip| gone.contains(ip))
                && let Some(link) = self.links.get(id)
            {
                link.fail(LinkError::new(LinkErrorKind::Unreachable, format!("this host no longer has {ip}")));
                self.links.schedule(id);
            }
        }
    }

    fn local_address(&self, id: LinkId) -> Option<SocketAddr> {
        self.links.socket(id)?.local_addr().ok()?.as_socket()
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
        if self.owner.is_forked() {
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
        wireup_os::random::bytes()
    }

    fn dial(&mut self, from: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError> {
        if self.owner.is_forked() {
            return Err(LinkError::new(LinkErrorKind::Unreachable, "a forked child cannot use its parent's transport"));
        }
        let peer = socket_address(locator).ok_or(LinkError::new(LinkErrorKind::Malformed, "not a TCP address"))?;
        let socket = self.offer.routes.connect(from, peer)?;
        let local = self.offer.routes.is_local(peer.ip());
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
        let Some(link) = self.links.open(id).filter(|_| !self.owner.is_forked()) else { return true };
        link.write(&mut self.pool);
        let flushed = link.outbox.is_empty() && !link.has_failed();
        link.awaits_drain |= !flushed;
        self.links.schedule(id);
        flushed
    }

    fn close(&mut self, id: LinkId) {
        let Some(link) = self.links.open(id).filter(|_| !self.owner.is_forked()) else { return };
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
            && !self.owner.is_forked()
            && let Some(mut link) = self.links.remove(id)
        {
            Self::recall_lent(&mut self.unfilled, &mut link);
            link.reset();
        }
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        if self.owner.is_forked() {
            return;
        }
        for (id, label, buffer) in self.unfilled.drain(..) {
            sink.unfilled(id, label, buffer);
        }
        if !std::mem::take(&mut self.collected) {
            self.collect(Some(Duration::ZERO));
        }
        if self.follower.as_ref().is_some_and(Follower::is_due) {
            self.look_again();
        }
        self.serve_ready(sink);
        self.reap();
        self.accept(sink);
    }

    fn poll_link(&mut self, id: LinkId, sink: &mut dyn Sink) {
        match self.links.open(id) {
            Some(link) if link.suits_spinning() && !self.owner.is_forked() => {
                link.assume_readable();
                self.serve(id, sink);
            }
            _ => self.poll(sink),
        }
    }

    fn prepare_wait(&mut self) -> Option<Duration> {
        if self.owner.is_forked() {
            return None;
        }
        let accepts = self.has_waiting_dials();
        if !self.links.ready.is_empty() || !self.unfilled.is_empty() || accepts && self.accept_paused_until.is_none() {
            return Some(Duration::ZERO);
        }
        self.collected = false;
        let lingers = self.lingering.front().map(|&(_, deadline)| deadline);
        let looks = self.follower.as_ref().and_then(|follower| follower.due);
        let next = lingers.into_iter().chain(looks).chain(self.accept_paused_until.filter(|_| accepts)).min()?;
        Some(next.saturating_duration_since(Instant::now()))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(sys::poll_descriptor(&self.poll))
    }

    fn wait(&mut self, timeout: Option<Duration>) {
        let timeout = self.prepare_wait().into_iter().chain(timeout).min();
        if timeout != Some(Duration::ZERO) && !self.owner.is_forked() {
            self.collected = self.collect(timeout);
        }
    }

    fn set_accepting(&mut self, accepting: bool) {
        self.accepting = accepting;
    }

    fn describe(&self, locator: &[u8]) -> String {
        socket_address(locator).map_or_else(|| "a malformed TCP address".to_owned(), |address| address.to_string())
    }

    fn advice(&self, from: usize) -> Option<String> {
        self.offer.routes.advice(self.offer.routes.nics.get(from)?)
    }

    fn host_answers(&self, link: LinkId) -> Option<bool> {
        wireup_os::tcp::host_answers(self.links.socket(link)?)
    }

    fn poll_nics(&mut self) -> Option<Vec<Nic>> {
        std::mem::take(&mut self.has_moved).then(|| self.offer.nics())
    }

    fn seen_at(&mut self, link: Option<LinkId>, locator: &[u8]) {
        let Some(at) = socket_address(locator).map(|at| SocketAddr::new(at.ip().to_canonical(), at.port())) else {
            return;
        };
        if at.ip().is_loopback() || self.offer.has(at.ip()) || self.offer.was_seen_at(at.ip()) || self.owner.is_forked()
        {
            return;
        }
        // A link can be up a second before the kernel tells of the carrier.
        if self.follower.as_ref().is_some_and(Follower::may_look) {
            self.look_again();
        }
        if self.offer.would_take(at.ip()) {
            self.offer.add_seen(at, link.and_then(|link| self.local_address(link)));
            self.has_moved = true;
        }
    }
}

impl Drop for TcpTransport {
    fn drop(&mut self) {
        if self.owner.is_forked() {
            return;
        }
        // Dials must be refused from now on, even if a forked child holds a copy of the descriptor.
        for socket in self.offer.listeners.iter().flat_map(Listener::sockets) {
            let _ = socket.shutdown(Shutdown::Both);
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
        let addresses: Vec<_> = self.offer.listeners.iter().map(|listener| listener.address).collect();
        f.debug_struct("TcpTransport").field("listening", &addresses).finish_non_exhaustive()
    }
}
