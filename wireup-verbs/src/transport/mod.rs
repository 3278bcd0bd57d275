//! The transport: its links, and the loop that drives them.

#[cfg(test)]
mod failure_tests;
mod setup;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use wireup_core::internal::Deaf;
use wireup_core::transport::{Full, LinkError, LinkErrorKind, LinkId, Sink, TransportInfo};
use wireup_core::{Buffer, Error, Payload, Time, Transport};
use wireup_os::fork::Origin;

use self::setup::Dial;
use crate::allocations::Allocations;
use crate::choice::label;
use crate::ffi::{AsyncEvent, Completion};
use crate::link::{Lent, Link, Shared, Stage};
use crate::rail::Rail;
use crate::side::Acceptor;
use crate::wire::Locator;

/// How long a closed link may take to deliver its packets.
const LINGER: Duration = Duration::from_secs(3);
/// How often, at most, a poll looks for registered memory that the application has dropped.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// How often a caller that spins looks at the completion queues in one go. That costs less than the caller's own loop.
const ROUNDS_PER_SPIN: usize = 64;

/// What a readiness event is about.
#[derive(Clone, Copy)]
enum Source {
    Listeners,
    Completions(usize),
    DeviceEvents(usize),
    /// The side channel of a link, a dial or a stranger.
    Link(LinkId),
}

impl Source {
    fn token(self) -> Token {
        Token(match self {
            Source::Listeners => 0,
            Source::Completions(rail) => rail << 2 | 1,
            Source::DeviceEvents(rail) => rail << 2 | 2,
            Source::Link(link) => (link.0 as usize) << 2 | 3,
        })
    }

    fn of(Token(token): Token) -> Source {
        match token & 3 {
            0 => Source::Listeners,
            1 => Source::Completions(token >> 2),
            2 => Source::DeviceEvents(token >> 2),
            _ => Source::Link(LinkId(token as u64 >> 2)),
        }
    }
}

fn watch(poller: &Poll, index: usize, rail: &Rail) -> io::Result<()> {
    let watch = |descriptor, source: Source| {
        poller.registry().register(&mut SourceFd(&descriptor), source.token(), Interest::READABLE)
    };
    watch(rail.channel.descriptor(), Source::Completions(index))?;
    match watch(rail.device.event_descriptor(), Source::DeviceEvents(index)) {
        // Another port of the device watches it.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}

/// Reliable-connected queue pairs on InfiniBand or RoCE. Each active port is a rail.
///
/// Dropping it waits, for three seconds at most, until the packets that it has taken are delivered.
pub struct VerbsTransport {
    info: TransportInfo,
    token: u64,
    own_addresses: Vec<IpAddr>,
    origin: Instant,
    owner: Origin,
    last_id: u64,
    links: BTreeMap<LinkId, Box<Link>>,
    dials: BTreeMap<LinkId, Dial>,
    /// Links that are over, to be destroyed once what had arrived on them is delivered.
    over: BTreeSet<LinkId>,
    /// Closed links by their deadline. They may have ended since.
    lingering: BTreeSet<(Instant, LinkId)>,
    /// New links by when they are due to have had an answer, where the device itself would wait for longer.
    unproven: BTreeSet<(Instant, LinkId)>,
    unfilled: Vec<(LinkId, Lent)>,
    /// Taken from the devices and the poller, and not yet handled.
    completions: Vec<Completion>,
    ready: Vec<Source>,
    allocations: Allocations,
    swept: Instant,
    rails: Vec<Rail>,
    acceptor: Acceptor,
    poller: Poll,
    events: Events,
}

impl VerbsTransport {
    pub(crate) fn new(
        info: TransportInfo,
        token: u64,
        rails: Vec<Rail>,
        mut acceptor: Acceptor,
        own_addresses: Vec<IpAddr>,
    ) -> io::Result<VerbsTransport> {
        let poller = Poll::new()?;
        for (index, rail) in rails.iter().enumerate() {
            watch(&poller, index, rail)?;
        }
        acceptor.listeners.register(poller.registry(), Source::Listeners.token())?;
        Ok(VerbsTransport {
            info,
            token,
            own_addresses,
            origin: Instant::now(),
            owner: Origin::here(),
            last_id: 0,
            links: BTreeMap::new(),
            dials: BTreeMap::new(),
            over: BTreeSet::new(),
            lingering: BTreeSet::new(),
            unproven: BTreeSet::new(),
            unfilled: Vec::new(),
            completions: Vec::new(),
            ready: Vec::new(),
            allocations: Allocations::default(),
            swept: Instant::now(),
            rails,
            acceptor,
            poller,
            events: Events::with_capacity(256),
        })
    }

    fn with_link<R>(&mut self, id: LinkId, act: impl FnOnce(&mut Link, &mut Shared) -> R) -> Option<R> {
        let link = self.links.get_mut(&id)?;
        let result = act(link, &mut Shared { rail: &mut self.rails[link.rail], allocations: &self.allocations });
        if link.is_over() {
            self.over.insert(id);
        }
        Some(result)
    }

    /// Like [`with_link`](Self::with_link), for calls of the protocol, to which a closed link no longer exists.
    fn with_open_link<R>(&mut self, id: LinkId, act: impl FnOnce(&mut Link, &mut Shared) -> R) -> Option<R> {
        self.with_link(id, |link, shared| (!link.is_closing()).then(|| act(link, shared))).flatten()
    }

    fn fail_links(&mut self, affected: impl Fn(usize, &Rail) -> bool, why: &str) {
        for (id, link) in self.links.iter_mut().filter(|(_, link)| affected(link.rail, &self.rails[link.rail])) {
            link.fail(LinkErrorKind::Unreachable, why);
            self.over.insert(*id);
        }
    }

    /// Fails the links of rails that no new link could use either, until they are [mended](Self::mend).
    fn break_rails(&mut self, affected: impl Fn(usize, &Rail) -> bool, why: &str) {
        self.fail_links(&affected, why);
        for (index, rail) in self.rails.iter_mut().enumerate() {
            rail.broken |= affected(index, rail);
        }
    }

    /// Opens a broken rail anew, once its links are gone. The protocol keeps dialling, so this needs no timer.
    fn mend(&mut self, index: usize) -> Result<(), LinkError> {
        let old = &self.rails[index];
        if !old.broken {
            return Ok(());
        }
        let failed = |why: String| LinkError::new(LinkErrorKind::Unreachable, format!("{} {why}", old.name));
        if self.links.values().any(|link| link.rail == index) {
            return Err(failed("has just failed".into()));
        }
        let rail = old.reopen()?;
        watch(&self.poller, index, &rail).map_err(|error| failed(format!("cannot be watched: {error}")))?;
        self.rails[index] = rail;
        Ok(())
    }

    fn add_link(&mut self, mut link: Link) {
        self.unproven.extend(link.await_first_answer(Instant::now()).map(|due| (due, link.id)));
        self.links.insert(link.id, Box::new(link));
    }

    fn destroy(&mut self, link: Box<Link>) {
        let (id, rail) = (link.id, &mut self.rails[link.rail]);
        if !self.owner.is_another_process() {
            link.side.channel.hang_up();
        }
        self.unfilled.extend(link.destroy(rail).into_iter().map(|lent| (id, lent)));
    }

    fn gather_events(&mut self, timeout: Option<Duration>) {
        // The only error that a valid poller gives is an interruption, and callers expect early returns.
        if self.poller.poll(&mut self.events, timeout).is_ok() {
            self.ready.extend(self.events.iter().map(|event| Source::of(event.token())));
        }
    }

    fn gather_completions(&mut self, rail: usize, all: bool) {
        if let Err(error) = self.rails[rail].poll(all, &mut self.completions) {
            self.break_rails(|index, _| index == rail, &error.to_string());
        }
    }

    fn handle_completions(&mut self, sink: &mut dyn Sink) {
        let mut completions = std::mem::take(&mut self.completions);
        for completion in completions.drain(..) {
            self.with_link(LinkId(completion.link()), |link, shared| link.complete(completion, shared, sink));
        }
        self.completions = completions;
    }

    fn handle_device_events(&mut self, rail: usize) {
        let device = self.rails[rail].device.clone();
        let on_device = |rail: &Rail| std::sync::Arc::ptr_eq(&rail.device, &device);
        while let Some(event) = device.next_event() {
            match event {
                AsyncEvent::PortDown(number) => {
                    self.fail_links(|_, rail| on_device(rail) && rail.number == number, "the port went down");
                }
                AsyncEvent::PartitionsChanged(number) => {
                    let rails = self.rails.iter_mut().filter(|rail| on_device(rail) && rail.number == number);
                    rails.for_each(Rail::read_keys);
                }
                AsyncEvent::DeviceFailed(why) => self.break_rails(|_, rail| on_device(rail), why),
                AsyncEvent::QueuePairFailed(link, why) => {
                    self.with_link(LinkId(link), |link, _| link.fail(LinkErrorKind::Unreachable, why));
                }
                AsyncEvent::Other => {}
            }
        }
    }

    fn handle_deadlines(&mut self, sink: &mut dyn Sink) {
        let now = Instant::now();
        self.admit(now, sink);
        while let Some(&(_, id)) = self.lingering.first().filter(|(deadline, _)| now >= *deadline) {
            self.lingering.pop_first();
            self.with_link(id, |link, _| link.fail(LinkErrorKind::Unreachable, "closing took too long"));
        }
        while let Some(&(_, id)) = self.unproven.first().filter(|(due, _)| now >= *due) {
            self.unproven.pop_first();
            let Some(rail) = self.links.get(&id).map(|link| link.rail) else { continue };
            self.gather_completions(rail, true);
            self.handle_completions(sink);
            let again = self.with_link(id, |link, _| link.await_first_answer(now)).flatten();
            self.unproven.extend(again.map(|due| (due, id)));
        }
        if now >= self.swept + SWEEP_INTERVAL {
            self.swept = now;
            self.allocations.sweep();
        }
    }

    fn has_work(&self) -> bool {
        !(self.completions.is_empty() && self.ready.is_empty() && self.over.is_empty() && self.unfilled.is_empty())
    }
}

impl Transport for VerbsTransport {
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
        self.start_dial(from, locator)
    }

    fn send(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Full> {
        self.with_open_link(link, |link, shared| link.send(parts, shared)).unwrap_or(Ok(()))
    }

    fn send_bulk(&mut self, link: LinkId, label: u64, payload: &Payload) -> Result<(), Full> {
        self.with_open_link(link, |link, shared| link.send_bulk(label, payload, shared)).unwrap_or(Ok(()))
    }

    fn flush(&mut self, link: LinkId) -> bool {
        self.with_open_link(link, |link, _| link.flush()).unwrap_or(true)
    }

    fn close(&mut self, link: LinkId) {
        if self.links.get(&link).is_none_or(|link| link.stage == Stage::AwaitingReply) {
            self.abort(link);
        } else if self.with_open_link(link, Link::close).is_some() {
            self.lingering.insert((Instant::now() + LINGER, link));
        }
    }

    fn abort(&mut self, link: LinkId) {
        self.dials.remove(&link);
        if self.links.get(&link).is_some_and(|link| !link.is_closing())
            && let Some(link) = self.links.remove(&link)
        {
            self.destroy(link);
        }
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        if self.ready.is_empty() {
            self.gather_events(Some(Duration::ZERO));
        }
        while let Some(source) = self.ready.pop() {
            match source {
                Source::Listeners => self.acceptor.listeners.notify(),
                Source::Completions(rail) => self.rails[rail].drain_channel(),
                Source::DeviceEvents(rail) => self.handle_device_events(rail),
                Source::Link(id) => self.handle_side_channel(id, sink),
            }
        }
        self.handle_deadlines(sink);

        // A link's end is reported after all that had arrived by the time that it was noticed.
        let over = std::mem::take(&mut self.over);
        for rail in 0..self.rails.len() {
            self.gather_completions(rail, !over.is_empty());
        }
        self.handle_completions(sink);
        for id in over {
            self.over.remove(&id);
            let Some(mut link) = self.links.remove(&id) else { continue };
            let failure = link.failure.take().filter(|_| !link.is_closing());
            self.destroy(link);
            if let Some(error) = failure {
                tracing::debug!(link = id.0, %error, "verbs link ended");
                sink.closed(id, error);
            }
        }
        for (id, Lent { label, buffer }) in self.unfilled.drain(..) {
            sink.unfilled(id, label, buffer);
        }
    }

    fn poll_link(&mut self, link: LinkId, sink: &mut dyn Sink) {
        if !self.over.is_empty() || self.links.get(&link).is_none_or(|link| link.stage != Stage::Open) {
            return self.poll(sink);
        }
        for _ in 0..ROUNDS_PER_SPIN {
            (0..self.rails.len()).for_each(|rail| self.gather_completions(rail, false));
            if self.has_work() {
                break;
            }
        }
        self.handle_completions(sink);
    }

    fn prepare_wait(&mut self) -> Option<Duration> {
        for rail in 0..self.rails.len() {
            if self.has_work() {
                break;
            }
            if let Err(error) = self.rails[rail].arm() {
                self.break_rails(|index, _| index == rail, &format!("cannot arm a completion queue: {error}"));
            }
            self.gather_completions(rail, false);
        }
        if self.has_work() {
            return Some(Duration::ZERO);
        }
        while self.lingering.first().is_some_and(|(_, id)| !self.links.contains_key(id)) {
            self.lingering.pop_first();
        }
        let now = Instant::now();
        let deadlines = self.lingering.first().into_iter().chain(self.unproven.first());
        let deadlines = deadlines.map(|(deadline, _)| *deadline).chain(self.acceptor.deadline(now));
        deadlines.min().map(|deadline| deadline.saturating_duration_since(now))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.registry().as_fd())
    }

    fn wait(&mut self, timeout: Option<Duration>) {
        let timeout = self.prepare_wait().into_iter().chain(timeout).min();
        if timeout != Some(Duration::ZERO) {
            self.gather_events(timeout);
        }
    }

    fn set_accepting(&mut self, accepting: bool) {
        self.acceptor.suspended = !accepting;
    }

    fn describe(&self, locator: &[u8]) -> String {
        Locator::decode(locator).map_or("a malformed verbs address".into(), |locator| {
            format!("{} via {}", label(&locator.name, locator.gid), locator.addresses[0])
        })
    }

    /// Registered memory, while that keeps the process within half of its locked-memory limit.
    fn allocate(&mut self, len: usize) -> Result<Buffer, Error> {
        self.allocations.allocate(&self.rails, len)
    }

    fn register(&mut self, memory: &Payload) {
        self.allocations.register(&self.rails, memory);
    }

    fn deregister(&mut self, memory: &Payload) {
        self.allocations.deregister(memory);
    }

    fn link_detail(&self, link: LinkId) -> Option<String> {
        self.links.get(&link).map(|link| link.detail())
    }

    /// Known only of a dial, since the side channel of an open link carries nothing.
    fn host_answers(&self, link: LinkId) -> Option<bool> {
        match self.dials.get(&link) {
            Some(dial) => dial.attempts.dials.host_answers(),
            None => {
                self.links.get(&link).filter(|link| link.stage == Stage::AwaitingReply)?.side.channel.host_answers()
            }
        }
    }
}

impl Drop for VerbsTransport {
    /// Unlike a socket, a queue pair takes its unsent packets with it.
    fn drop(&mut self) {
        self.acceptor = Acceptor::default();
        self.dials.clear();
        if self.owner.is_another_process() {
            return;
        }
        for link in self.links.keys().copied().collect::<Vec<_>>() {
            self.close(link);
        }
        while !self.links.is_empty() {
            self.wait(Some(LINGER));
            self.poll(&mut Deaf);
        }
    }
}

impl fmt::Debug for VerbsTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VerbsTransport").field("ports", &self.info.detail).field("links", &self.links.len()).finish()
    }
}
