//! The transport's state, and the calls that the protocol makes on it.

mod connect;
mod end;
mod link;
mod receive;
mod send;
mod sleep;

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use wireup_core::transport::{Full, LinkError, LinkId, Sink, TransportInfo};
use wireup_core::{Buffer, Error, Payload, Time, Transport};
use wireup_os::side::Listeners;

use self::link::{Link, Stage};
use crate::ffi::{ConnRequest, EndpointId, Inbox, Worker};
use crate::host::Host;
use crate::library::version;
use crate::locator::Locator;
use crate::resources;
use crate::routes::Routes;
use crate::side::WorkerAddress;
use crate::table::Table;

/// Any other token is a link's key, which is never this small.
const WORKER: Token = Token(0);
const LISTENERS: Token = Token(1);
/// Rounds of UCX progress in one poll, if each finds work.
const ROUNDS_PER_POLL: usize = 16;
/// Rounds for a caller that spins, if none finds work. An idle round costs less than the caller's own loop.
const ROUNDS_PER_SPIN: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    /// A link's deadline, whose meaning depends on its stage.
    Link(u64),
    /// An ended link's buffers are due.
    Reclaim(u64),
    /// An endpoint without links is closed if it is still busy, or else at `Idle`.
    Settle(EndpointId),
    Idle(EndpointId),
}

/// UCP active messages as a [`Transport`].
///
/// It owns one UCP worker. UCX moves nothing unless that is polled, so [`flush`](Transport::flush) answers false more
/// often than TCP's does. Dropping it waits up to two seconds for links that were closed to deliver their packets.
pub struct UcxTransport {
    info: TransportInfo,
    origin: Instant,
    host: Host,
    locator: Locator,
    address: WorkerAddress,
    links: Table<Link>,
    routes: Routes,
    timers: BTreeSet<(Instant, Timer)>,
    poller: Poll,
    events: Events,
    listeners: Listeners,
    accepting: bool,
    requests: VecDeque<ConnRequest>,
    /// Accepted links that have not shown the proof yet, oldest first.
    strangers: VecDeque<u64>,
    /// Buffers of links that ended outside a poll: link, label, buffer.
    unfilled: Vec<(u64, u64, Buffer)>,
    inbox: Inbox,
    /// How often in a row UCX would not let this end sleep, and yet did nothing.
    restless: u32,
    /// Whether a process of this host can reach into this one's memory.
    pub(crate) has_cma: bool,
    /// Whether one of the transports has no events, so that every sleep has to be a nap.
    pub(crate) is_polled: bool,
    worker: Worker,
}

impl UcxTransport {
    pub(crate) fn new(
        worker: Worker,
        address: WorkerAddress,
        mut listeners: Listeners,
        locator: Locator,
        host: Host,
        info: TransportInfo,
        seed: u32,
    ) -> io::Result<UcxTransport> {
        let poller = Poll::new()?;
        poller.registry().register(&mut SourceFd(&worker.descriptor().as_raw_fd()), WORKER, Interest::READABLE)?;
        listeners.register(poller.registry(), LISTENERS)?;
        Ok(UcxTransport {
            info,
            origin: Instant::now(),
            host,
            locator,
            address,
            links: Table::new(seed),
            routes: Routes::default(),
            timers: BTreeSet::new(),
            poller,
            events: Events::with_capacity(256),
            listeners,
            accepting: true,
            requests: VecDeque::new(),
            strangers: VecDeque::new(),
            unfilled: Vec::new(),
            inbox: Inbox::default(),
            restless: 0,
            has_cma: false,
            is_polled: false,
            worker,
        })
    }

    fn set_deadline(&mut self, key: u64, after: Option<Duration>) {
        let Some(link) = self.links.get_mut(key) else { return };
        let deadline = after.map(|after| Instant::now() + after);
        if let Some(old) = mem::replace(&mut link.deadline, deadline) {
            self.timers.remove(&(old, Timer::Link(key)));
        }
        self.timers.extend(deadline.map(|deadline| (deadline, Timer::Link(key))));
    }

    fn poll_sockets(&mut self, sink: &mut dyn Sink) {
        // Only a signal can make this fail, and the events are then still there for the next poll.
        if self.poller.poll(&mut self.events, Some(Duration::ZERO)).is_ok() {
            let tokens = self.events.iter().map(|event| event.token());
            for token in tokens.filter(|&token| token != WORKER).collect::<Vec<_>>() {
                match token {
                    LISTENERS => self.listeners.notify(),
                    Token(key) => self.on_socket(key as u64),
                }
            }
        }
        if self.can_accept() {
            self.accept(sink);
        }
    }
}

impl Transport for UcxTransport {
    fn info(&self) -> &TransportInfo {
        &self.info
    }

    fn now(&self) -> Time {
        Time::ZERO + self.origin.elapsed()
    }

    fn entropy(&mut self) -> Result<[u8; 32], Error> {
        wireup_os::random::bytes()
    }

    fn dial(&mut self, _from: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError> {
        self.start_dial(locator).map(LinkId)
    }

    #[inline]
    fn send(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Full> {
        self.send_packet(link.0, parts)
    }

    fn send_bulk(&mut self, link: LinkId, label: u64, payload: &Payload) -> Result<(), Full> {
        self.start_bulk(link.0, label, payload)
    }

    #[inline]
    fn flush(&mut self, link: LinkId) -> bool {
        self.flush_link(link.0)
    }

    fn close(&mut self, link: LinkId) {
        self.start_close(link.0);
    }

    fn abort(&mut self, link: LinkId) {
        if self.links.get(link.0).is_some_and(|link| !matches!(link.stage, Stage::Closing { .. })) {
            self.remove(link.0);
        }
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        self.poll_sockets(sink);
        let quiet = (0..ROUNDS_PER_POLL).any(|_| !self.progress(sink));
        if !self.timers.is_empty() {
            self.expire(quiet, sink);
        }
        self.return_unfilled(sink);
    }

    #[inline]
    fn poll_link(&mut self, _link: LinkId, sink: &mut dyn Sink) {
        for _ in 0..ROUNDS_PER_SPIN {
            if self.progress(sink) {
                return;
            }
            std::hint::spin_loop();
        }
    }

    fn prepare_wait(&mut self) -> Option<Duration> {
        self.arm()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.registry().as_fd())
    }

    fn wait(&mut self, timeout: Option<Duration>) {
        self.sleep(timeout);
    }

    fn set_accepting(&mut self, accepting: bool) {
        self.accepting = accepting;
    }

    fn describe(&self, locator: &[u8]) -> String {
        Locator::decode(locator).map_or_else(|| "a malformed UCX locator".to_owned(), |locator| locator.to_string())
    }

    fn link_detail(&self, link: LinkId) -> Option<String> {
        let link = self.links.get(link.0).filter(|link| link.is_up())?;
        let description = self.worker.describe(link.endpoint?)?;
        Some(format!("UCX {}: {}", version(), resources::lanes(&description).join(", ")))
    }

    /// Known only of a dial that waits for the peer's offer, since the side channel carries nothing after that.
    fn host_answers(&self, link: LinkId) -> Option<bool> {
        match self.links.get(link.0).filter(|link| link.endpoint.is_none())? {
            Link { stage: Stage::Dialling(_), channel: Some(channel), .. } => channel.socket.host_answers(),
            Link { stage: Stage::Dialling(dial), .. } => dial.racing.host_answers(),
            _ => None,
        }
    }
}

impl fmt::Debug for UcxTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UcxTransport")
            .field("detail", &self.info.detail)
            .field("listening", &format_args!("{}", self.locator))
            .field("links", &self.links.len())
            .finish_non_exhaustive()
    }
}
