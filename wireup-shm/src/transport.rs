//! The [`Transport`] itself: the rings that are busy, and one epoll set for everything else.

use std::fmt;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use wireup_core::internal::Deaf;
use wireup_core::transport::{Full, LinkError, LinkErrorKind, LinkId, LinkLayer, Nic, Process, Sink, TransportInfo};
use wireup_core::{Buffer, Error, ErrorKind, Payload, Phase, Time, Transport};
use wireup_os::errors::setup_error;
use wireup_os::fork::Origin;
use wireup_os::unshared::Unshared;

use crate::link::{Common, Due, Link};
use crate::links::Links;
use crate::locator::Name;
use crate::segment::{self, Segment};
use crate::socket::{self, Socket, link_error};

/// The name of the transport, and of its one device.
const NAME: &str = "shm";
/// The keys of the events that are no link's.
const LISTENER: u64 = 0;
const OTHER: u64 = 1;
const EVENTS_PER_POLL: usize = 256;
const ACCEPTS_PER_POLL: usize = 64;
/// The pause after `accept` has run out of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// While rings are busy, the kernel is asked for events no more often than this.
pub(crate) const RATION: Duration = Duration::from_micros(50);
/// A ring that brings nothing for this long, or at most twice as long, is armed and no longer polled.
const SWEEP: Duration = Duration::from_millis(20);
/// The most rings that a poll of one link also looks at.
const FEW_RINGS: usize = 32;
/// A shorter bulk is not worth the system call.
const LEND_FROM_BYTES: usize = 32 << 10;

/// Links to other processes of this host, through shared memory.
///
/// It reaches those that share this process's network namespace. To reach others too, see
/// [`WithSharedMemory`](crate::WithSharedMemory).
///
/// Dropping it closes its links, and waits up to 3 s for those that still have a packet to deliver. In a forked child
/// the copy is inert, and holds neither a socket nor a mapping.
///
/// ```
/// use wireup_core::{Config, Endpoint};
/// use wireup_shm::ShmTransport;
///
/// let mut endpoint = Endpoint::new(ShmTransport::open()?, Config::default())?;
/// let (_listener, address) = endpoint.listen()?;
/// # Ok::<(), wireup_core::Error>(())
/// ```
pub struct ShmTransport {
    info: TransportInfo,
    origin: Instant,
    owner: Origin,
    common: Common,
    links: Links,
    /// There is none while the transport is dropped.
    listener: Option<Socket>,
    has_dials: bool,
    accepting: bool,
    accept_paused_until: Option<Instant>,
    /// When the kernel was last asked for events, unless a sleep has been allowed since.
    looked_at: Option<Instant>,
    /// `wait` has just collected events, so the next poll need not.
    collected: bool,
    swept_at: Instant,
    /// Lent buffers of links that the caller has ended.
    unfilled: Vec<(LinkId, u64, Buffer)>,
}

impl ShmTransport {
    /// Starts to listen. The error says why this process cannot use shared memory.
    pub fn open() -> Result<ShmTransport, Error> {
        ShmTransport::open_as(wireup_os::host::process())
    }

    pub(crate) fn open_as(process: Process) -> Result<ShmTransport, Error> {
        Segment::create(segment::MIN_BYTES).map_err(|error| {
            Error::new(ErrorKind::Unavailable, Phase::Setup, format!("cannot make shared memory: {error}"))
        })?;
        let name = Name(wireup_os::random::number()?);
        let listener = Socket::listen(name).map_err(|errno| setup_error("listen on a Unix socket", &errno.into()))?;
        let epoll = Unshared::open(|| epoll::create(CreateFlags::CLOEXEC))
            .and_then(|epoll| {
                epoll::add(&epoll, &listener, EventData::new_u64(LISTENER), EventFlags::IN).map(|()| epoll)
            })
            .map_err(|errno| setup_error("make an epoll set", &errno.into()))?;
        let nic = Nic::new(NAME, None, name.locator()).with_link_layer(LinkLayer::SharedMemory);
        let mut info = TransportInfo::new(NAME, process, vec![nic]);
        info.capabilities.returns_memory = true;
        let common = Common {
            epoll,
            packet: vec![0; info.capabilities.max_packet_bytes].into(),
            message: vec![0; socket::MAX_RECORD_BYTES + 2].into(),
            ring_bytes: 0,
            adopted_bytes: 0,
            lend_from: LEND_FROM_BYTES,
            has_company: false,
        };
        Ok(ShmTransport {
            info,
            origin: Instant::now(),
            owner: Origin::here(),
            common,
            links: Links::default(),
            listener: Some(listener),
            has_dials: false,
            accepting: true,
            accept_paused_until: None,
            looked_at: None,
            collected: false,
            swept_at: Instant::now(),
            unfilled: Vec::new(),
        })
    }

    /// Whether peers may read large payloads straight from this process's memory, which they do by default where
    /// the kernel allows it and that is the faster way. Otherwise those are always copied through the ring.
    #[must_use]
    pub fn single_copy(mut self, enabled: bool) -> ShmTransport {
        self.common.lend_from = if enabled { LEND_FROM_BYTES } else { usize::MAX };
        self
    }

    /// Takes on the limits of a network transport, and wakes for its descriptor too.
    pub(crate) fn stand_beside(&mut self, network: &impl Transport) -> Result<(), Error> {
        let (ours, theirs) = (&mut self.info.capabilities, &network.info().capabilities);
        (ours.max_packet_bytes, ours.max_bulk_bytes) = (theirs.max_packet_bytes, theirs.max_bulk_bytes);
        self.common.packet = vec![0; ours.max_packet_bytes].into();
        let descriptor = network.descriptor().ok_or(Errno::BADF);
        descriptor
            .and_then(|it| epoll::add(&self.common.epoll, it, EventData::new_u64(OTHER), EventFlags::IN))
            .map_err(|errno| setup_error("watch the network's descriptor", &errno.into()))
    }

    /// Whether some link has lately had traffic in a ring, or has work.
    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        !self.links.active.is_empty()
    }

    /// Turns the kernel's events into flags on the listener and the links. Says whether there were any.
    fn collect(&mut self, timeout: Option<Duration>) -> bool {
        // The call takes milliseconds, as an `int`.
        let timeout = timeout.and_then(|span| Timespec::try_from(span.min(Duration::from_secs(86_400))).ok());
        let mut room = [MaybeUninit::uninit(); EVENTS_PER_POLL];
        // The only error that a valid epoll set gives is an interruption, which is an early return.
        let Ok((events, _)) = epoll::wait(&self.common.epoll, &mut room, timeout.as_ref()) else { return false };
        for event in &*events {
            match event.data.u64() {
                LISTENER => self.has_dials = true,
                OTHER => {}
                id => _ = self.links.with(LinkId(id), |link| link.is_readable = true),
            }
        }
        !events.is_empty()
    }

    pub(crate) fn sleep(&mut self, timeout: Option<Duration>) {
        if timeout != Some(Duration::ZERO) && !self.owner.is_forked() {
            self.collected = self.collect(timeout);
        }
    }

    fn is_accepting(&self) -> bool {
        self.accepting && self.accept_paused_until.is_none()
    }

    /// A listener that is left waiting must not keep a sleeper awake.
    fn watch_listener(&mut self) {
        let events = if self.is_accepting() { EventFlags::IN } else { EventFlags::empty() };
        if let Some(listener) = self.listener.as_ref().filter(|_| !self.owner.is_forked()) {
            let _ = epoll::modify(&self.common.epoll, listener, EventData::new_u64(LISTENER), events);
        }
    }

    fn accept(&mut self, now: Instant, sink: &mut dyn Sink) {
        for _ in 0..ACCEPTS_PER_POLL {
            let Some(listener) = &self.listener else { return };
            let link = match listener.accept() {
                Err(Errno::AGAIN) => return,
                Err(Errno::INTR | Errno::CONNABORTED) => continue,
                Err(errno) => Err(link_error(errno)),
                Ok(socket) => Link::accepted(self.links.next_id(), socket, &self.common),
            };
            match link.map(|link| self.links.insert(link)) {
                Ok(link) => {
                    sink.accepted(link.id, &link.peer());
                    // Its hello is probably there, and it must not count as silent while more are accepted.
                    let id = link.id;
                    self.serve(id, sink);
                }
                Err(error) => {
                    self.accept_paused_until = Some(now + ACCEPT_RETRY);
                    self.watch_listener();
                    return sink.accept_failed(error);
                }
            }
        }
    }

    /// Says whether the link has to stay on the list.
    #[inline]
    fn serve(&mut self, id: LinkId, sink: &mut dyn Sink) -> bool {
        let Some(link) = self.links.get(id) else { return false };
        match link.serve(&mut self.common, sink) {
            Ok(()) => link.needs_polling(),
            Err(error) => {
                self.end(id, error, sink);
                false
            }
        }
    }

    #[cold]
    fn end(&mut self, id: LinkId, error: LinkError, sink: &mut dyn Sink) {
        let Some(mut link) = self.remove(id) else { return };
        let (places, is_closing) = (link.inbox.take_places(), link.is_closing());
        drop(link);
        places.for_each(|(label, buffer)| sink.unfilled(id, label, buffer));
        if !is_closing {
            sink.closed(id, error);
        }
    }

    fn remove(&mut self, id: LinkId) -> Option<Link> {
        let mut link = self.links.remove(id)?;
        link.leave(&mut self.common);
        Some(link)
    }

    #[inline]
    fn serve_active(&mut self, sink: &mut dyn Sink) {
        let mut at = 0;
        self.common.has_company = self.links.active.len() > 1;
        while let Some(&id) = self.links.active.get(at) {
            if self.serve(id, sink) {
                at += 1;
            } else {
                self.links.active.swap_remove(at);
                self.links.get(id).into_iter().for_each(|link| link.is_active = false);
            }
        }
    }

    /// Serves `id`, and the other busy links if they are few.
    #[inline(never)]
    fn poll_rings(&mut self, id: LinkId, sink: &mut dyn Sink) {
        // This lists the link, if it was not.
        self.with_open(id, |link, _| link.expect_traffic());
        if self.owner.is_forked() {
            return;
        }
        if self.links.active.len() <= FEW_RINGS { self.serve_active(sink) } else { _ = self.serve(id, sink) }
    }

    /// Stops polling the rings that have fallen quiet.
    #[cold]
    fn sweep(&mut self) {
        let mut active = std::mem::take(&mut self.links.active);
        active.retain(|&id| {
            self.links.get(id).is_some_and(|link| {
                let is_quiet = !std::mem::take(&mut link.is_stirred) && link.is_at_rest();
                link.is_active = !(is_quiet && matches!(link.arm(), Due::Never));
                link.is_active
            })
        });
        self.links.active = active;
    }

    /// A poll at the time `now`.
    #[inline]
    pub(crate) fn poll_at(&mut self, now: Instant, sink: &mut dyn Sink) {
        if self.owner.is_forked() {
            return;
        }
        for (id, label, buffer) in self.unfilled.drain(..) {
            sink.unfilled(id, label, buffer);
        }
        let has_sockets_alone = !self.is_busy() && !self.links.is_empty();
        let looks = has_sockets_alone || self.looked_at.is_none_or(|at| now.duration_since(at) >= RATION);
        if looks {
            self.looked_at = Some(now);
            if self.accept_paused_until.take_if(|until| *until <= now).is_some() {
                self.watch_listener();
            }
            if !std::mem::take(&mut self.collected) {
                self.collect(Some(Duration::ZERO));
            }
        }
        self.serve_active(sink);
        if std::mem::take(&mut self.has_dials) && self.is_accepting() {
            self.accept(now, sink);
        }
        if looks && now.duration_since(self.swept_at) >= SWEEP {
            self.swept_at = now;
            self.sweep();
        }
    }

    /// Changes a link that the caller has not closed.
    #[inline]
    fn with_open<R>(&mut self, id: LinkId, change: impl FnOnce(&mut Link, &Common) -> R) -> Option<R> {
        if self.owner.is_forked() {
            return None;
        }
        self.links.with(id, |link| (!link.is_closing()).then(|| change(link, &self.common)))?
    }

    /// Ends a link for the caller, unless it `stays` to deliver something.
    fn give_up(&mut self, id: LinkId, stays: impl FnOnce(&mut Link, &Common) -> bool) {
        if let Some((places, stays)) =
            self.with_open(id, |link, common| (link.inbox.take_places(), stays(link, common)))
        {
            self.unfilled.extend(places.map(|(label, buffer)| (id, label, buffer)));
            if !stays {
                self.remove(id);
            }
        }
    }
}

#[cold]
fn refuse_length(link: &mut Link, len: usize, limit: usize) -> Result<(), Full> {
    link.fail(LinkError::new(
        LinkErrorKind::Malformed,
        format!("cannot send {len} bytes; the limits are 1 and {limit}"),
    ));
    Ok(())
}

impl Transport for ShmTransport {
    fn info(&self) -> &TransportInfo {
        &self.info
    }

    fn now(&self) -> Time {
        Time::ZERO + self.origin.elapsed()
    }

    fn entropy(&mut self) -> Result<[u8; 32], Error> {
        wireup_os::random::bytes()
    }

    fn dial(&mut self, _: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError> {
        if self.owner.is_forked() {
            return Err(LinkError::new(LinkErrorKind::Unreachable, "a forked child cannot use its parent's transport"));
        }
        let name = Name::of(locator).ok_or(LinkError::new(LinkErrorKind::Malformed, "not a shared-memory address"))?;
        let link = Link::dial(self.links.next_id(), name, &self.common)?;
        Ok(self.links.insert(link).id)
    }

    #[inline(never)]
    fn send(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Full> {
        let len = parts.iter().map(|part| part.len()).sum();
        let send = |link: &mut Link, common: &Common| match common.packet.len() {
            limit if (1..=limit).contains(&len) => link.send(parts, len, common),
            limit => refuse_length(link, len, limit),
        };
        self.with_open(link, send).unwrap_or(Ok(()))
    }

    fn send_bulk(&mut self, link: LinkId, label: u64, payload: &Payload) -> Result<(), Full> {
        let limit = self.info.capabilities.max_bulk_bytes;
        let send = |link: &mut Link, common: &Common| match payload.len() {
            len if (1..=limit).contains(&len) => link.send_bulk(label, payload, common),
            len => refuse_length(link, len, limit),
        };
        self.with_open(link, send).unwrap_or(Ok(()))
    }

    #[inline]
    fn flush(&mut self, link: LinkId) -> bool {
        self.with_open(link, Link::flush).unwrap_or(true)
    }

    #[inline(always)]
    fn send_flushed(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Result<bool, Full> {
        let fits = (1..=self.common.packet.len()).contains(&(head.len() + body.len())) && !self.owner.is_forked();
        if fits && self.links.get(link).is_some_and(|link| link.send_at_rest(head, body)) {
            return Ok(true);
        }
        self.send(link, &[head, body]).map(|()| self.flush(link))
    }

    fn close(&mut self, link: LinkId) {
        self.give_up(link, Link::close);
    }

    fn abort(&mut self, link: LinkId) {
        self.give_up(link, |_, _| false);
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        self.poll_at(Instant::now(), sink);
    }

    #[inline(always)]
    fn poll_link(&mut self, id: LinkId, sink: &mut dyn Sink) {
        let is_alone = self.links.active[..] == [id] && !self.owner.is_forked();
        if is_alone
            && let Some(link) = self.links.get(id)
            && link.take_packet(&mut self.common, sink)
        {
            return;
        }
        self.poll_rings(id, sink);
    }

    fn prepare_wait(&mut self) -> Option<Duration> {
        if self.owner.is_forked() {
            return None;
        }
        (self.looked_at, self.collected) = (None, false);
        if !self.unfilled.is_empty() || self.has_dials {
            return Some(Duration::ZERO);
        }
        let mut next = self.accept_paused_until;
        for at in 0..self.links.active.len() {
            match self.links.get(self.links.active[at]).map(Link::arm) {
                Some(Due::Now) => return Some(Duration::ZERO),
                Some(Due::At(at)) => next = next.into_iter().chain([at]).min(),
                Some(Due::Never) | None => {}
            }
        }
        next.map(|at| at.saturating_duration_since(Instant::now()))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.common.epoll.as_fd())
    }

    fn wait(&mut self, timeout: Option<Duration>) {
        let timeout = self.prepare_wait().into_iter().chain(timeout).min();
        self.sleep(timeout);
    }

    fn proven(&mut self, link: LinkId) {
        self.with_open(link, |link, _| link.is_proven = true);
    }

    fn set_accepting(&mut self, accepting: bool) {
        if std::mem::replace(&mut self.accepting, accepting) != accepting {
            self.watch_listener();
        }
    }

    fn describe(&self, locator: &[u8]) -> String {
        Name::of(locator).map_or_else(|| "a malformed shared-memory address".to_owned(), |name| name.to_string())
    }

    fn link_detail(&self, link: LinkId) -> Option<String> {
        self.links.peek(link).map(|link| link.detail(&self.common))
    }

    fn host_answers(&self, link: LinkId) -> Option<bool> {
        self.links.peek(link).map(|_| true)
    }
}

impl Drop for ShmTransport {
    fn drop(&mut self) {
        if self.owner.is_another_process() {
            return;
        }
        self.listener = None;
        self.links.ids().into_iter().for_each(|id| self.close(id));
        while !self.links.is_empty() {
            let timeout = self.prepare_wait().unwrap_or_default();
            self.sleep(Some(timeout));
            self.poll(&mut Deaf);
        }
    }
}

impl fmt::Debug for ShmTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listening = self.describe(&self.info.nics[0].locator);
        f.debug_struct("ShmTransport").field("listening", &listening).finish_non_exhaustive()
    }
}
