//! The transport of the models. It only records what a process does, and replays what the network gives it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use wireup_core::transport::{Full, LinkError, LinkErrorKind, LinkId, LinkLayer, Nic, Process, Sink, TransportInfo};
use wireup_core::{Buffer, Error, Payload, Time, Transport};

/// Small, so that a message of 33 KiB is pulled in two pieces.
const BULK_BYTES: usize = 17 << 10;
/// The first rail of a separate transport for data.
pub const DATA_RAIL: u8 = 2;
/// The rail through shared memory.
pub const MEMORY_RAIL: u8 = 7;
/// Is set in the serial number of a link from or to an address that has replaced another.
const RENEWED: u8 = 0x80;
/// The detail of a link that its other end closed in good order.
pub const FINISHED: &str = "closed by the other end";

/// One end of a link. Its number does not depend on what other links were made first, so more states coincide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct End {
    pub dialler: u8,
    pub host: u8,
    pub rail: u8,
    pub serial: u8,
    pub accepts: bool,
}

impl End {
    pub fn other(self) -> End {
        End { accepts: !self.accepts, ..self }
    }

    fn id(self) -> LinkId {
        LinkId(u64::from_be_bytes([0, 0, 0, self.dialler, self.host, self.rail, self.serial, self.accepts.into()]))
    }

    fn of(link: LinkId) -> End {
        let [.., dialler, host, rail, serial, accepts] = link.0.to_be_bytes();
        End { dialler, host, rail, serial, accepts: accepts == 1 }
    }
}

/// What can reach one end of a link. A bulk comes in two halves, so that its link can fail in between.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Arrival {
    Connected,
    Finished,
    Reset,
    Refused,
    Exited,
    Packet(Payload),
    BulkStart(u64, usize),
    BulkEnd(Payload),
}

/// What a process has done in one step.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    /// With whether the dialler is to hear that the link is up.
    Dial(End, bool),
    Put(End, Arrival),
    /// With whether it is in good order.
    Shut(End, bool),
    /// For the trace.
    Note(String),
}

/// When what is sent leaves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Pace {
    /// At once, as into a socket with room.
    #[default]
    Eager,
    /// With the next poll, as with UCX.
    Lazy,
    /// With the next poll, and a link that holds anything is full.
    Narrow,
}

/// Whether the processes are neighbours, with shared memory beside one network stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Memory {
    #[default]
    Apart,
    Shared,
    /// This process's dials of it are refused.
    BarredTo(u8),
}

/// What carries nothing any more, although nobody has been told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Outage {
    pub rail: Option<u8>,
    pub host: Option<u8>,
    /// The host whose first address on rail 0 has been replaced. Only that host is told.
    pub moved: Option<u8>,
}

impl Outage {
    /// A process that dials is on the host of its own number.
    pub fn covers(self, end: End) -> bool {
        let is_at = |host| host == end.host || host == end.dialler;
        let is_stale = end.rail == 0 && end.serial & RENEWED == 0 && self.moved.is_some_and(is_at);
        self.rail == Some(end.rail) || self.host.is_some_and(is_at) || is_stale
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Open {
    spoke: bool,
    /// Something has arrived since this end first spoke.
    answered: bool,
    held: Vec<Arrival>,
    lent: Option<(u64, Buffer)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Wire {
    info: Arc<TransportInfo>,
    process: u8,
    rails: Range<u8>,
    pace: Pace,
    memory: Memory,
    /// Whether the protocol has been told of this host's new address.
    has_moved: bool,
    dials: BTreeMap<(u8, u8), u8>,
    links: BTreeMap<End, Open>,
    returns: Vec<(End, u64, Buffer)>,
    /// Whether a dial ends in [`Sink::connected`]. A process that would ignore it is spared the step.
    pub reports_connected: bool,
    /// With no descriptor free, every dial fails and new links wait to be accepted.
    pub starved: bool,
    /// Whether a poll of one link alone has brought something.
    pub was_hot: bool,
    pub now: Time,
    pub outage: Outage,
    /// What has reached the host, and has not been reported.
    pub inbox: Vec<(End, Arrival)>,
    pub outputs: Vec<Output>,
}

impl Wire {
    /// Rail `r` is the subnet `10.0.r.0/24`, and no route joins two rails.
    pub fn new(process: u8, host: u8, rails: Range<u8>, pace: Pace, now: Time) -> Wire {
        let nic =
            |rail| Nic::new(format!("r{rail}"), Some((IpAddr::from([10, 0, rail, host + 1]), 24)), vec![host, rail]);
        let place = Process::new(&format!("h{host}"), process.into(), &[host]);
        let mut info = TransportInfo::new("model", place, rails.clone().map(nic).collect());
        info.capabilities.max_bulk_bytes = BULK_BYTES;
        let (dials, links, returns, starved, was_hot, outage, inbox, outputs) = Default::default();
        let (info, reports_connected) = (info.into(), true);
        Wire {
            info,
            process,
            rails,
            pace,
            memory: Memory::Apart,
            has_moved: false,
            dials,
            links,
            returns,
            reports_connected,
            starved,
            was_hot,
            now,
            outage,
            inbox,
            outputs,
        }
    }

    /// Each process keeps the addresses of its own host's number.
    pub fn with(mut self, memory: Memory) -> Wire {
        if memory != Memory::Apart {
            let info = Arc::make_mut(&mut self.info);
            let nic = Nic::new(format!("r{MEMORY_RAIL}"), None, vec![info.nics[0].locator[0], MEMORY_RAIL]);
            info.nics.push(nic.with_link_layer(LinkLayer::SharedMemory));
            info.process.network = 0;
        }
        Wire { memory, ..self }
    }

    pub fn carries(&self, end: End) -> bool {
        self.rails.contains(&end.rail) || (end.rail == MEMORY_RAIL && self.memory != Memory::Apart)
    }

    pub fn note(&mut self, text: impl Into<String>) {
        self.outputs.push(Output::Note(text.into()));
    }

    /// Whether some open link to `device` has carried a round trip that began at this end.
    pub fn has_round_trip(&self, device: &str) -> bool {
        self.links.iter().any(|(end, open)| open.answered && format!("r{}", end.rail) == device)
    }

    fn put(&mut self, link: LinkId, arrivals: impl IntoIterator<Item = Arrival>) -> Result<(), Full> {
        let Some(open) = self.links.get_mut(&End::of(link)) else { return Ok(()) };
        if self.pace == Pace::Narrow && !open.held.is_empty() {
            return Err(Full);
        }
        open.held.extend(arrivals);
        if self.pace == Pace::Eager {
            self.release(End::of(link));
        }
        Ok(())
    }

    fn release(&mut self, end: End) {
        if let Some(open) = self.links.get_mut(&end) {
            open.spoke |= !open.held.is_empty();
            self.outputs.extend(std::mem::take(&mut open.held).into_iter().map(|arrival| Output::Put(end, arrival)));
        }
    }

    fn shut(&mut self, end: End, orderly: bool) {
        if let Some(open) = self.links.remove(&end) {
            self.returns.extend(open.lent.map(|(label, buffer)| (end, label, buffer)));
            self.inbox.retain(|item| item.0 != end);
            self.outputs.push(Output::Shut(end, orderly));
        }
    }

    fn can_report(&self, end: End) -> bool {
        !self.starved || self.links.contains_key(&end)
    }

    fn poll_ends(&mut self, picked: impl Fn(End) -> bool, sink: &mut dyn Sink) {
        let holding = self.links.iter().filter(|link| picked(*link.0) && !link.1.held.is_empty());
        for end in holding.map(|link| *link.0).collect::<Vec<_>>() {
            self.release(end);
            sink.writable(end.id());
        }
        for (end, label, buffer) in self.returns.extract_if(.., |item| picked(item.0)) {
            sink.unfilled(end.id(), label, buffer);
        }
        while let Some(at) = self.inbox.iter().position(|item| picked(item.0) && self.can_report(item.0)) {
            let (end, arrival) = self.inbox.remove(at);
            self.report(end, arrival, sink);
        }
    }

    fn report(&mut self, end: End, arrival: Arrival, sink: &mut dyn Sink) {
        let link = end.id();
        let open = self.links.entry(end).or_insert_with(|| {
            sink.accepted(link, &"a model");
            Open::default()
        });
        let (kind, detail) = match arrival {
            Arrival::Connected => return sink.connected(link),
            Arrival::Packet(bytes) => {
                open.answered |= open.spoke;
                return sink.packet(link, &bytes);
            }
            Arrival::BulkStart(label, len) => {
                return open.lent = sink.place(link, label, len).map(|buffer| (label, buffer));
            }
            Arrival::BulkEnd(payload) => {
                if let Some((label, mut buffer)) = open.lent.take() {
                    buffer.copy_from_slice(&payload);
                    sink.filled(link, label, buffer);
                }
                return;
            }
            Arrival::Finished => (LinkErrorKind::Reset, FINISHED),
            Arrival::Reset => (LinkErrorKind::Reset, "reset"),
            Arrival::Refused => (LinkErrorKind::Refused, "refused"),
            Arrival::Exited => (LinkErrorKind::Exited, "exited"),
        };
        self.shut(end, false);
        sink.closed(link, LinkError::new(kind, detail));
    }
}

fn no_descriptor() -> LinkError {
    LinkError::new(LinkErrorKind::Exhausted, "no descriptor is free")
}

impl Transport for Wire {
    fn info(&self) -> &TransportInfo {
        &self.info
    }

    fn now(&self) -> Time {
        self.now
    }

    fn entropy(&mut self) -> Result<[u8; 32], Error> {
        Ok([self.process; 32])
    }

    fn dial(&mut self, from: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError> {
        let &[host, rail, ref renewed @ ..] = locator else {
            return Err(LinkError::new(LinkErrorKind::Malformed, "no locator"));
        };
        if self.starved {
            return Err(no_descriptor());
        }
        if rail == MEMORY_RAIL && self.memory == Memory::BarredTo(self.process) {
            return Err(LinkError::new(LinkErrorKind::Refused, "barred"));
        }
        // Only the root is dialled by any route.
        let is_needless = self.memory == Memory::Shared && rail != MEMORY_RAIL && from.is_some();
        assert!(!is_needless, "the network is dialled although shared memory works");
        if from.is_some_and(|from| self.info.nics.get(from).is_none_or(|nic| nic.locator[1] != rail)) {
            return Err(LinkError::new(LinkErrorKind::Unreachable, "no route"));
        }
        let serial = self.dials.entry((host, rail)).or_default();
        *serial += 1;
        assert!(*serial < RENEWED, "no model dials one address {RENEWED} times");
        let serial = *serial | if !renewed.is_empty() || (self.has_moved && rail == 0) { RENEWED } else { 0 };
        let end = End { dialler: self.process, host, rail, serial, accepts: false };
        self.links.insert(end, Open::default());
        self.outputs.push(Output::Dial(end, self.reports_connected));
        Ok(end.id())
    }

    fn send(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Full> {
        self.put(link, [Arrival::Packet(parts.concat().into())])
    }

    fn send_bulk(&mut self, link: LinkId, label: u64, payload: &Payload) -> Result<(), Full> {
        self.put(link, [Arrival::BulkStart(label, payload.len()), Arrival::BulkEnd(payload.clone())])
    }

    fn flush(&mut self, link: LinkId) -> bool {
        self.links.get(&End::of(link)).is_none_or(|open| open.held.is_empty())
    }

    fn close(&mut self, link: LinkId) {
        self.release(End::of(link));
        self.shut(End::of(link), true);
    }

    fn abort(&mut self, link: LinkId) {
        self.shut(End::of(link), false);
    }

    fn poll(&mut self, sink: &mut dyn Sink) {
        self.poll_ends(|_| true, sink);
        if !self.inbox.is_empty() {
            sink.accept_failed(no_descriptor());
        }
    }

    fn poll_link(&mut self, link: LinkId, sink: &mut dyn Sink) {
        self.was_hot |= self.inbox.iter().any(|item| item.0.id() == link);
        self.poll_ends(|end| end.id() == link, sink);
    }

    fn prepare_wait(&mut self) -> Option<Duration> {
        let holds = self.links.values().any(|open| !open.held.is_empty());
        let has_news = !self.returns.is_empty() || self.inbox.iter().any(|item| self.can_report(item.0));
        (holds || has_news).then_some(Duration::ZERO)
    }

    fn host_answers(&self, link: LinkId) -> Option<bool> {
        Some(!self.outage.covers(End::of(link)))
    }

    fn poll_nics(&mut self) -> Option<Vec<Nic>> {
        let host =
            self.outage.moved.filter(|&host| host == self.process && self.rails.start == 0 && !self.has_moved)?;
        self.has_moved = true;
        let mut nics = self.info.nics.clone();
        nics[0] = Nic::new("r0", Some((IpAddr::from([10, 0, 0, host + 101]), 24)), vec![host, 0, 1]);
        Some(nics)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn wait(&mut self, _: Option<Duration>) {}

    fn describe(&self, locator: &[u8]) -> String {
        format!("{locator:?}")
    }
}
