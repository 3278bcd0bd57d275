//! A transport between two endpoints of one thread that costs next to nothing, so that only core is measured.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::time::Duration;

use wireup_core::transport::{Full, LinkError, LinkErrorKind, LinkId, Nic, Process, Sink, TransportInfo};
use wireup_core::{Error, Payload, Time, Transport};

enum Item {
    Accepted,
    Connected,
    Packet(Vec<u8>),
    Bulk(u64, Payload),
    Closed,
}

#[derive(Default)]
struct Wire {
    inboxes: [VecDeque<(LinkId, Item)>; 2],
    links: u64,
}

pub struct Pipe {
    wire: Rc<RefCell<Wire>>,
    side: usize,
    info: TransportInfo,
}

impl Pipe {
    pub fn pair() -> [Pipe; 2] {
        let (wire, info) = (
            Rc::default(),
            TransportInfo::new("pipe", Process::new("here", 1, b""), vec![Nic::new("pipe", None, vec![0])]),
        );
        [0, 1].map(|side| Pipe { wire: Rc::clone(&wire), side, info: info.clone() })
    }

    fn put(&self, link: LinkId, item: Item) {
        self.wire.borrow_mut().inboxes[1 - self.side].push_back((link, item));
    }
}

impl Transport for Pipe {
    fn info(&self) -> &TransportInfo {
        &self.info
    }
    fn now(&self) -> Time {
        Time::ZERO
    }
    fn entropy(&mut self) -> Result<[u8; 32], Error> {
        Ok([self.side as u8; 32])
    }
    fn dial(&mut self, _: Option<usize>, _: &[u8]) -> Result<LinkId, LinkError> {
        let wire = &mut *self.wire.borrow_mut();
        wire.links += 1;
        wire.inboxes[self.side].push_back((LinkId(wire.links), Item::Connected));
        wire.inboxes[1 - self.side].push_back((LinkId(wire.links), Item::Accepted));
        Ok(LinkId(wire.links))
    }
    fn send(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Full> {
        self.put(link, Item::Packet(parts.concat()));
        Ok(())
    }
    fn send_bulk(&mut self, link: LinkId, label: u64, payload: &Payload) -> Result<(), Full> {
        self.put(link, Item::Bulk(label, payload.clone()));
        Ok(())
    }
    fn flush(&mut self, _: LinkId) -> bool {
        true
    }
    fn close(&mut self, link: LinkId) {
        self.put(link, Item::Closed);
    }
    fn abort(&mut self, link: LinkId) {
        self.put(link, Item::Closed);
    }
    fn poll(&mut self, sink: &mut dyn Sink) {
        for (link, item) in self.wire.borrow_mut().inboxes[self.side].drain(..) {
            match item {
                Item::Accepted => sink.accepted(link, &"the other end"),
                Item::Connected => sink.connected(link),
                Item::Packet(bytes) => sink.packet(link, &bytes),
                Item::Bulk(label, payload) => {
                    if let Some(mut place) = sink.place(link, label, payload.len()) {
                        place.copy_from_slice(&payload);
                        sink.filled(link, label, place);
                    }
                }
                Item::Closed => sink.closed(link, LinkError::new(LinkErrorKind::Reset, "closed")),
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
    fn describe(&self, _: &[u8]) -> String {
        "the pipe".into()
    }
}
