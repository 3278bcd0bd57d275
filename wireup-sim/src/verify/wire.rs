//! The transport of the models. It only records what a process does, and replays what the network gives it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use wireup_core::transport::{Full, LinkError, LinkErrorKind, LinkId, Nic, Process, Sink, TransportInfo};
use wireup_core::{Buffer, Error, Payload, Time, Transport};

/// Small, so that a message of 9 KiB is pulled in two pieces.
const BULK_BYTES: usize = 5 << 10;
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
    pace: Pace,
    dials: BTreeMap<(u8, u8), u8>,
    links: BTreeMap<End, Open>,
    returns: Vec<(End, u64, Buffer)>,
    /// Whether a dial ends in [`Sink::connected`]. A process that would ignore it is spared the step.
    pub reports_connected: bool,
    pub now: Time,
    pub inbox: Vec<(End, Arrival)>,
    pub outputs: Vec<Output>,
}

impl Wire {
    /// Rail `r` is the subnet `10.0.r.0/24`, and no route joins two rails.
    pub fn new(process: u8, host: u8, rails: u8, pace: Pace, now: Time) -> Wire {
        let nic =
            |rail| Nic::new(format!("r{rail}"), Some((IpAddr::from([10, 0, rail, host + 1]), 24)), vec![host, rail]);
        let place = Process::new(&format!("h{host}"), process.into(), &[host]);
        let mut info = TransportInfo::new("model", place, (0..rails).map(nic).collect());
        info.capabilities.max_bulk_bytes = BULK_BYTES;
        let (dials, links, returns, inbox, outputs) = Default::default();
        Wire { info: info.into(), process, pace, dials, links, returns, reports_connected: true, now, inbox, outputs }
    }

    pub fn note(&mut self, text: impl Into<String>) {
        self.outputs.push(Output::Note(text.into()));
    }

    /// Whether some open link to `device` has carried a round trip that began at this end.
    pub fn has_round_trip(&self, device: &str) -> bool {
        self.links.iter().any(|(end, open)| open.answered && self.info.nics[usize::from(end.rail)].name == device)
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
            self.outputs.push(Output::Shut(end, orderly));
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
        };
        self.shut(end, false);
        sink.closed(link, LinkError::new(kind, detail));
    }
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
        let &[host, rail] = locator else { return Err(LinkError::new(LinkErrorKind::Malformed, "no locator")) };
        if from.is_some_and(|from| from != usize::from(rail)) {
            return Err(LinkError::new(LinkErrorKind::Unreachable, "no route"));
        }
        let serial = self.dials.entry((host, rail)).or_default();
        *serial = serial.checked_add(1).expect("no model dials one address 256 times");
        let end = End { dialler: self.process, host, rail, serial: *serial, accepts: false };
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
        let holding: Vec<End> = self.links.iter().filter(|link| !link.1.held.is_empty()).map(|link| *link.0).collect();
        for end in holding {
            self.release(end);
            sink.writable(end.id());
        }
        for (end, label, buffer) in std::mem::take(&mut self.returns) {
            sink.unfilled(end.id(), label, buffer);
        }
        for (end, arrival) in std::mem::take(&mut self.inbox) {
            self.report(end, arrival, sink);
        }
    }

    fn prepare_wait(&mut self) -> Option<Duration> {
        (!self.returns.is_empty() || self.links.values().any(|open| !open.held.is_empty())).then_some(Duration::ZERO)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn wait(&mut self, _: Option<Duration>) {}

    fn describe(&self, locator: &[u8]) -> String {
        format!("{locator:?}")
    }
}
