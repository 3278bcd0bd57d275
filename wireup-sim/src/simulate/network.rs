//! A virtual network of hosts with several rails, and the [`Transport`] that a process on it uses.
//!
//! A link behaves as TCP does: what is sent while a cable is cut arrives once it is mended, unless the link has been
//! reset by then. Each link has its own delay, so traffic is reordered across links.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::net::Ipv4Addr;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use wireup_core::transport::{Full, LinkError, LinkErrorKind, LinkId, Nic, Process, Sink, TransportInfo};
use wireup_core::{Buffer, Error, Payload, Time, Transport};

/// How much may be on its way on one link before the sender is pushed back.
const QUEUE_ITEMS: usize = 6;

enum Item {
    Syn,
    SynAck,
    Packet(Vec<u8>),
    BulkBegins(u64, usize),
    BulkEnds(Payload),
    Closed(LinkErrorKind),
}

/// One end of a link. Ends `2n` and `2n + 1` belong together, and the even one dialled.
struct End {
    process: usize,
    /// Which of its process's transports it belongs to.
    plane: usize,
    rail: usize,
    open: bool,
    delay: Duration,
    /// What has left the other end, with its time of arrival.
    inbound: VecDeque<(Time, Item)>,
    /// What this end has queued, and has not left.
    outbound: Vec<Item>,
    lent: Option<(u64, Buffer)>,
    wants_writable: bool,
}

#[derive(Default)]
struct Host {
    listening: bool,
    ends: Vec<usize>,
    /// How many faults hold each rail down.
    cuts: Vec<u32>,
    /// How many faults keep its process from opening a descriptor.
    shortages: u32,
}

pub(super) struct Network {
    pub now: Time,
    pub rng: Rng,
    ends: Vec<End>,
    hosts: Vec<Host>,
    wakes: BinaryHeap<Reverse<(Time, usize)>>,
    longest_delay: Duration,
    /// Whether a flush can leave packets behind until the next poll, as with UCX.
    lazy: bool,
    /// Which side of a wall each host is on, if there is one, and whether that rejects what comes or drops it.
    wall: (Vec<bool>, bool),
}

impl Network {
    pub fn new(mut rng: Rng, rails: &[usize], longest_delay: Duration) -> Network {
        let hosts = rails.iter().map(|&rails| Host { cuts: vec![0; rails], ..Host::default() }).collect();
        Network {
            now: Time::ZERO,
            lazy: rng.bool(),
            rng,
            ends: Vec::new(),
            hosts,
            wakes: BinaryHeap::new(),
            longest_delay,
            wall: Default::default(),
        }
    }

    pub fn wake(&mut self, process: usize, at: Time) {
        self.wakes.push(Reverse((at.max(self.now), process)));
    }

    pub fn next_wake(&self) -> Time {
        self.wakes.peek().map_or(Time::NEVER, |wake| wake.0.0)
    }

    pub fn pop_wake(&mut self) -> Option<usize> {
        let wake = self.wakes.pop()?;
        while self.wakes.peek() == Some(&wake) {
            self.wakes.pop();
        }
        self.now = wake.0.0;
        Some(wake.0.1)
    }

    pub fn open_links(&self, process: usize) -> Vec<LinkId> {
        self.hosts[process].ends.iter().filter(|&&end| self.ends[end].open).map(|&end| LinkId(end as u64)).collect()
    }

    fn passes(&self, end: usize) -> bool {
        [end, end ^ 1].iter().all(|&end| self.hosts[self.ends[end].process].cuts[self.ends[end].rail] == 0)
            && (self.wall.1 || !self.is_walled(self.ends[end].process, self.ends[end ^ 1].process))
    }

    fn is_walled(&self, a: usize, b: usize) -> bool {
        self.wall.0.get(a) != self.wall.0.get(b)
    }

    /// Puts a wall between two sides, or with no `sides` takes it away. One that `rejects` resets the links across it.
    pub fn partition(&mut self, sides: Vec<bool>, rejects: bool) {
        self.wall = (sides, rejects);
        for end in 0..self.ends.len() {
            if rejects && self.ends[end].open && self.is_walled(self.ends[end].process, self.ends[end ^ 1].process) {
                self.ends[end].inbound.clear();
                self.ends[end].outbound.clear();
                self.put(end, Item::Closed(LinkErrorKind::Reset));
            }
        }
    }

    /// Cuts one rail of a host, or all of them, or mends it.
    pub fn cut(&mut self, host: usize, rail: Option<usize>, mend: bool) {
        for (_, cuts) in
            self.hosts[host].cuts.iter_mut().enumerate().filter(|(index, _)| rail.is_none_or(|rail| rail == *index))
        {
            *cuts = if mend { *cuts - 1 } else { *cuts + 1 };
        }
        (0..self.hosts.len()).for_each(|process| self.wake(process, self.now));
    }

    /// Takes all free descriptors from a process, or gives them back.
    pub fn starve(&mut self, process: usize, relieve: bool) {
        let shortages = &mut self.hosts[process].shortages;
        *shortages = if relieve { *shortages - 1 } else { *shortages + 1 };
        self.wake(process, self.now);
    }

    /// Resets some of a host's links, losing what is on its way. Gives the hosts at both ends of those.
    pub fn reset_links(&mut self, host: usize) -> Vec<usize> {
        let (all, mut hit) = (self.rng.bool(), Vec::new());
        for end in self.hosts[host].ends.clone() {
            if all || self.rng.bool() {
                for end in [end, end ^ 1] {
                    self.ends[end].inbound.clear();
                    self.ends[end].outbound.clear();
                    self.put(end, Item::Closed(LinkErrorKind::Reset));
                    hit.push(self.ends[end].process);
                }
            }
        }
        hit
    }

    /// The process has gone, and its kernel ends its links.
    pub fn exit(&mut self, process: usize) {
        self.end_process(process, LinkErrorKind::Reset);
    }

    /// The same, for a process whose peers are told of its exit, as those of its host are.
    pub fn exit_in_sight(&mut self, process: usize) {
        self.end_process(process, LinkErrorKind::Exited);
    }

    fn end_process(&mut self, process: usize, kind: LinkErrorKind) {
        self.hosts[process].listening = false;
        for end in std::mem::take(&mut self.hosts[process].ends) {
            let unanswered = matches!(self.ends[end].inbound.front(), Some((at, Item::Syn)) if *at > self.now);
            if unanswered {
                self.ends[end ^ 1].inbound.clear();
            }
            self.shut(end, if unanswered { LinkErrorKind::Refused } else { kind });
        }
    }

    fn shut(&mut self, end: usize, kind: LinkErrorKind) {
        if std::mem::replace(&mut self.ends[end].open, false) {
            self.ends[end].outbound.clear();
            self.put(end ^ 1, Item::Closed(kind));
            self.wake(self.ends[end].process, self.now);
        }
    }

    /// Sends `item` on its way to `end`.
    fn put(&mut self, end: usize, item: Item) {
        let delay = self.ends[end].delay.mul_f64(0.5 + self.rng.f64());
        let to = &mut self.ends[end];
        let at = (self.now + delay).max(to.inbound.back().map_or(Time::ZERO, |last| last.0));
        to.inbound.push_back((at, item));
        self.wake(self.ends[end].process, at);
    }

    fn release(&mut self, end: usize) {
        std::mem::take(&mut self.ends[end].outbound).into_iter().for_each(|item| self.put(end ^ 1, item));
    }

    fn queue(&mut self, link: LinkId, items: impl IntoIterator<Item = Item>) -> Result<(), Full> {
        let end = link.0 as usize;
        if !self.ends[end].open {
            return Ok(());
        }
        if self.ends[end].outbound.len() + self.ends[end ^ 1].inbound.len() >= QUEUE_ITEMS {
            self.ends[end].wants_writable = true;
            return Err(Full);
        }
        self.ends[end].outbound.extend(items);
        Ok(())
    }

    fn poll_end(&mut self, end: usize, sink: &mut dyn Sink) {
        let link = LinkId(end as u64);
        let is_new = matches!(self.ends[end].inbound.front(), Some((at, Item::Syn)) if *at <= self.now);
        if is_new && self.hosts[self.ends[end].process].shortages > 0 {
            return sink.accept_failed(no_descriptor());
        }
        self.release(end);
        while self.ends[end].open
            && self.passes(end)
            && let Some((_, item)) = self.ends[end].inbound.pop_front_if(|item| item.0 <= self.now)
        {
            if self.ends[end ^ 1].wants_writable {
                self.wake(self.ends[end ^ 1].process, self.now);
            }
            match item {
                Item::Syn => sink.accepted(link, &"a simulated host"),
                Item::SynAck => sink.connected(link),
                Item::Packet(bytes) => sink.packet(link, &bytes),
                Item::BulkBegins(label, len) => {
                    self.ends[end].lent = sink.place(link, label, len).map(|place| (label, place))
                }
                Item::BulkEnds(payload) => {
                    if let Some((label, mut place)) = self.ends[end].lent.take() {
                        place.copy_from_slice(&payload);
                        sink.filled(link, label, place);
                    }
                }
                Item::Closed(kind) => {
                    self.ends[end].open = false;
                    sink.closed(link, LinkError::new(kind, format!("{kind:?}")));
                }
            }
        }
        let has_room = self.ends[end ^ 1].inbound.len() < QUEUE_ITEMS;
        let end = &mut self.ends[end];
        if end.open && has_room && std::mem::take(&mut end.wants_writable) {
            sink.writable(link);
        }
        if let Some((label, mut place)) = end.lent.take_if(|_| !end.open) {
            place.fill(0xEE);
            sink.unfilled(link, label, place);
        }
    }
}

pub(super) struct SimTransport {
    network: Rc<RefCell<Network>>,
    process: usize,
    plane: usize,
    info: TransportInfo,
    /// The wire has copies of these payloads, which are let go at the next poll or when their links end.
    held: Vec<(LinkId, Payload)>,
}

fn no_descriptor() -> LinkError {
    LinkError::new(LinkErrorKind::Exhausted, "no descriptor is free")
}

pub(super) fn locator(host: usize, rail: usize) -> Vec<u8> {
    vec![host as u8, rail as u8]
}

impl SimTransport {
    /// Plane 0 is for control, and plane 1 for a separate transport for data. They share the rails.
    pub fn new(network: &Rc<RefCell<Network>>, process: usize, plane: usize) -> SimTransport {
        let host = &mut network.borrow_mut().hosts[process];
        host.listening = true;
        let nic = |rail: usize| {
            let ip = Ipv4Addr::new(10, 0, rail as u8, process as u8 + 1);
            Nic::new(format!("rail{rail}"), Some((ip.into(), 24)), locator(process, rail))
        };
        let name = format!("h{process}");
        let mut info =
            TransportInfo::new("sim", Process::new(&name, 1, name.as_bytes()), (0..host.cuts.len()).map(nic).collect());
        (info.capabilities.max_packet_bytes, info.capabilities.max_bulk_bytes) = (8192, 16 << 10);
        info.capabilities.returns_memory = true;
        SimTransport { network: network.clone(), process, plane, info, held: Vec::new() }
    }

    /// Tells it from the earlier processes of its host.
    pub fn with_pid(mut self, pid: u32) -> SimTransport {
        self.info.process.pid = pid;
        self
    }
}

impl Transport for SimTransport {
    fn info(&self) -> &TransportInfo {
        &self.info
    }

    fn now(&self) -> Time {
        self.network.borrow().now
    }

    fn entropy(&mut self) -> Result<[u8; 32], Error> {
        Ok(std::array::from_fn(|_| self.network.borrow_mut().rng.u8(..)))
    }

    fn dial(&mut self, from: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError> {
        let (network, host, rail) = (&mut *self.network.borrow_mut(), usize::from(locator[0]), usize::from(locator[1]));
        if network.hosts[self.process].shortages > 0 {
            return Err(no_descriptor());
        }
        if from.is_some_and(|from| from != rail) {
            return Err(LinkError::new(LinkErrorKind::Unreachable, "no route"));
        }
        let (near, delay) = (network.ends.len(), network.longest_delay.mul_f64(0.05 + network.rng.f64()));
        let listening = network.hosts[host].listening && !(network.wall.1 && network.is_walled(self.process, host));
        for (process, open) in [(self.process, true), (host, listening)] {
            network.hosts[process].ends.extend(open.then_some(network.ends.len()));
            let (plane, (inbound, outbound, lent, wants_writable)) = (self.plane, Default::default());
            network.ends.push(End { process, plane, rail, open, delay, inbound, outbound, lent, wants_writable });
        }
        if listening {
            // The host answers, whether or not its process is running.
            network.put(near + 1, Item::Syn);
            network.put(near, Item::SynAck);
        } else {
            network.put(near, Item::Closed(LinkErrorKind::Refused));
        }
        Ok(LinkId(near as u64))
    }

    fn send(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Full> {
        self.network.borrow_mut().queue(link, [Item::Packet(parts.concat())])
    }

    fn send_bulk(&mut self, link: LinkId, label: u64, payload: &Payload) -> Result<(), Full> {
        let copy = Item::BulkEnds(Payload::copy_from_slice(payload));
        self.network.borrow_mut().queue(link, [Item::BulkBegins(label, payload.len()), copy])?;
        self.held.push((link, payload.clone()));
        Ok(())
    }

    fn flush(&mut self, link: LinkId) -> bool {
        let (network, end) = (&mut *self.network.borrow_mut(), link.0 as usize);
        let lags = network.lazy && !network.ends[end].outbound.is_empty() && network.rng.bool();
        if lags {
            network.ends[end].wants_writable = true;
            network.wake(self.process, network.now);
        } else {
            network.release(end);
        }
        !lags
    }

    fn close(&mut self, link: LinkId) {
        self.network.borrow_mut().release(link.0 as usize);
        self.abort(link);
    }

    fn abort(&mut self, link: LinkId) {
        self.held.retain(|held| held.0 != link);
        self.network.borrow_mut().shut(link.0 as usize, LinkErrorKind::Reset);
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        self.held.clear();
        let network = &mut *self.network.borrow_mut();
        let mut ends = std::mem::take(&mut network.hosts[self.process].ends);
        network.rng.shuffle(&mut ends);
        ends.retain(|&end| {
            network.ends[end].plane != self.plane || {
                network.poll_end(end, sink);
                network.ends[end].open
            }
        });
        network.hosts[self.process].ends = ends;
    }

    fn poll_link(&mut self, link: LinkId, sink: &mut dyn Sink) {
        self.network.borrow_mut().poll_end(link.0 as usize, sink);
    }

    fn host_answers(&self, link: LinkId) -> Option<bool> {
        Some(self.network.borrow().passes(link.0 as usize))
    }

    fn prepare_wait(&mut self) -> Option<Duration> {
        None
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn wait(&mut self, _: Option<Duration>) {}

    fn describe(&self, locator: &[u8]) -> String {
        format!("{locator:?}")
    }
}
