//! A transport between two endpoints of one thread, on rails that have a rate and a queue, in virtual time.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::time::Duration;

use wireup_core::transport::{Full, LinkError, LinkErrorKind, LinkId, Nic, Process, Sink, TransportInfo};
use wireup_core::{Error, Payload, Time, Transport};

const DELAY: Duration = Duration::from_micros(50);
/// A link takes no more while it holds this much.
const QUEUE_BYTES: usize = 256 << 10;

enum Item {
    Accepted,
    Connected,
    Packet(Vec<u8>),
    Bulk(u64, Payload),
    Closed,
}

/// One direction of a link.
#[derive(Default)]
struct Lane {
    items: VecDeque<(Time, usize, Item)>,
    bytes: usize,
    was_full: bool,
    /// Its receiver has ended the link.
    is_deaf: bool,
}

#[derive(Default)]
pub struct Wire {
    pub now: Time,
    /// Mbit/s, for each rail.
    pub rates: Vec<u64>,
    /// What side 0 has put on each rail.
    pub sent: Vec<usize>,
    /// Each link's rail, and its lanes to the two sides.
    links: Vec<(usize, [Lane; 2])>,
}

impl Wire {
    fn put(&mut self, link: LinkId, to: usize, bytes: usize, item: Item) -> Result<(), Full> {
        let (rail, lanes) = &mut self.links[link.0 as usize];
        let lane = &mut lanes[to];
        if bytes > 0 && lane.bytes >= QUEUE_BYTES {
            lane.was_full = true;
            return Err(Full);
        }
        let start = lane.items.back().map_or(Time::ZERO, |last| last.0).max(self.now + DELAY);
        lane.items.push_back((start + Duration::from_nanos(bytes as u64 * 8000 / self.rates[*rail]), bytes, item));
        lane.bytes += bytes;
        self.sent[*rail] += bytes * to;
        Ok(())
    }

    /// Resets the links of a rail, which lose what is on its way.
    pub fn reset(&mut self, rail: usize) {
        for lane in self.links.iter_mut().filter(|link| link.0 == rail).flat_map(|link| &mut link.1) {
            (lane.items, lane.bytes) = ([(self.now, 0, Item::Closed)].into(), 0);
        }
    }
}

pub struct End {
    wire: Rc<RefCell<Wire>>,
    side: usize,
    info: TransportInfo,
}

impl End {
    pub fn new(wire: &Rc<RefCell<Wire>>, side: u8) -> End {
        let nic = |rail: u8| Nic::new(format!("eth{rail}"), Some(([10, 0, rail, side + 1].into(), 24)), vec![rail]);
        let nics = (0..wire.borrow().rates.len() as u8).map(nic).collect();
        let info = TransportInfo::new("timed", Process::new("host", 1, &[side]), nics);
        End { wire: wire.clone(), side: side.into(), info }
    }

    fn put(&self, link: LinkId, bytes: usize, item: Item) -> Result<(), Full> {
        self.wire.borrow_mut().put(link, 1 - self.side, bytes, item)
    }
}

impl Transport for End {
    fn info(&self) -> &TransportInfo {
        &self.info
    }
    fn now(&self) -> Time {
        self.wire.borrow().now
    }
    fn entropy(&mut self) -> Result<[u8; 32], Error> {
        Ok([self.side as u8; 32])
    }
    fn dial(&mut self, from: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError> {
        let (mut wire, rail) = (self.wire.borrow_mut(), usize::from(locator[0]));
        if from != Some(rail) {
            return Err(LinkError::new(LinkErrorKind::Unreachable, "no route"));
        }
        let link = LinkId(wire.links.len() as u64);
        wire.links.push((rail, Default::default()));
        wire.put(link, self.side, 0, Item::Connected).and(wire.put(link, 1 - self.side, 0, Item::Accepted)).unwrap();
        Ok(link)
    }
    fn send(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Full> {
        let packet = parts.concat();
        self.put(link, packet.len(), Item::Packet(packet))
    }
    fn send_bulk(&mut self, link: LinkId, label: u64, payload: &Payload) -> Result<(), Full> {
        self.put(link, payload.len(), Item::Bulk(label, payload.clone()))
    }
    fn flush(&mut self, _: LinkId) -> bool {
        true
    }
    fn close(&mut self, link: LinkId) {
        self.abort(link);
    }
    fn abort(&mut self, link: LinkId) {
        self.wire.borrow_mut().links[link.0 as usize].1[self.side].is_deaf = true;
        self.put(link, 0, Item::Closed).unwrap();
    }
    fn poll(&mut self, sink: &mut dyn Sink) {
        let wire = &mut *self.wire.borrow_mut();
        for (link, (_, lanes)) in (0..).map(LinkId).zip(&mut wire.links) {
            let lane = &mut lanes[self.side];
            while let Some((_, bytes, item)) = lane.items.pop_front_if(|item| item.0 <= wire.now) {
                lane.bytes -= bytes;
                match item {
                    _ if lane.is_deaf => {}
                    Item::Accepted => sink.accepted(link, &"the other end"),
                    Item::Connected => sink.connected(link),
                    Item::Packet(bytes) => sink.packet(link, &bytes),
                    Item::Bulk(label, payload) => {
                        if let Some(mut place) = sink.place(link, label, payload.len()) {
                            place.copy_from_slice(&payload);
                            sink.filled(link, label, place);
                        }
                    }
                    Item::Closed => {
                        lane.is_deaf = true;
                        sink.closed(link, LinkError::new(LinkErrorKind::Reset, "reset"));
                    }
                }
            }
            let out = &mut lanes[1 - self.side];
            if out.bytes < QUEUE_BYTES && std::mem::take(&mut out.was_full) {
                sink.writable(link);
            }
        }
    }
    fn prepare_wait(&mut self) -> Option<Duration> {
        Some(Duration::ZERO)
    }
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
    fn wait(&mut self, _: Option<Duration>) {}
    fn describe(&self, locator: &[u8]) -> String {
        format!("{locator:?}")
    }
}
