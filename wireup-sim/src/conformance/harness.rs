//! Two transports, and a sink that records their reports and checks the rules that hold in every case.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use wireup_core::transport::{LinkError, LinkId, Sink};
use wireup_core::{Buffer, Payload, Transport};

pub(super) const DEADLINE: Duration = Duration::from_secs(60);
/// How long to watch for something that must not happen.
pub(super) const QUIET: Duration = Duration::from_millis(100);

/// Bytes that differ with `seed` and with position, so that a shifted or swapped run shows.
pub(super) fn pattern(seed: u64, len: usize) -> Vec<u8> {
    // A prime period lines up with no buffer size, and repeating it is fast even under emulation.
    let mut state = seed;
    let next = |_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as u8
    };
    let mut bytes = (0..len.min(1021)).map(next).collect::<Vec<_>>().repeat(len.div_ceil(1021));
    bytes.truncate(len);
    bytes
}

#[derive(Default)]
pub(super) struct Log {
    pub accepted: Vec<LinkId>,
    pub connected: BTreeSet<LinkId>,
    pub packets: BTreeMap<LinkId, Vec<Vec<u8>>>,
    /// The buffers to lend, by label.
    pub places: BTreeMap<u64, Buffer>,
    /// The link, address and length of each buffer that the transport holds.
    pub lent: BTreeMap<u64, (LinkId, usize, usize)>,
    pub declined: usize,
    pub filled: BTreeMap<u64, Buffer>,
    pub unfilled: BTreeSet<u64>,
    pub writable: BTreeSet<LinkId>,
    pub closed: BTreeMap<LinkId, LinkError>,
    seen: BTreeSet<LinkId>,
    dialling: BTreeSet<LinkId>,
    open: BTreeSet<LinkId>,
}

impl Log {
    pub fn packets(&self, link: LinkId) -> &[Vec<u8>] {
        self.packets.get(&link).map_or(&[], |packets| packets)
    }

    fn assert_open(&self, link: LinkId, report: &str) {
        assert!(self.open.contains(&link), "`{report}` was reported for {link:?}, which is not open");
    }

    fn returned(&mut self, link: LinkId, label: u64, buffer: &Buffer) -> usize {
        let (borrower, address, len) = self.lent.remove(&label).expect("a buffer came back that was not on loan");
        assert_eq!((link, buffer.len()), (borrower, len), "the link and length of returned buffer {label}");
        address
    }
}

impl Sink for Log {
    fn accepted(&mut self, link: LinkId, from: &dyn std::fmt::Display) {
        assert!(self.seen.insert(link), "{link:?}, from {from}, has been used before");
        self.open.insert(link);
        self.accepted.push(link);
    }

    fn connected(&mut self, link: LinkId) {
        assert!(self.dialling.remove(&link), "`connected` was reported for {link:?}, which is not being dialled");
        self.open.insert(link);
        self.connected.insert(link);
    }

    fn packet(&mut self, link: LinkId, bytes: &[u8]) {
        self.assert_open(link, "packet");
        self.packets.entry(link).or_default().push(bytes.to_vec());
    }

    fn place(&mut self, link: LinkId, label: u64, len: usize) -> Option<Buffer> {
        self.assert_open(link, "place");
        let Some(buffer) = self.places.remove(&label) else {
            self.declined += 1;
            return None;
        };
        assert_eq!(len, buffer.len(), "the length of bulk {label}");
        self.lent.insert(label, (link, buffer.as_ptr().addr(), len));
        Some(buffer)
    }

    fn filled(&mut self, link: LinkId, label: u64, buffer: Buffer) {
        let address = self.returned(link, label, &buffer);
        assert_eq!(buffer.as_ptr().addr(), address, "bulk {label} came back in other memory than was lent");
        self.filled.insert(label, buffer);
    }

    fn unfilled(&mut self, link: LinkId, label: u64, buffer: Buffer) {
        self.returned(link, label, &buffer);
        self.unfilled.insert(label);
    }

    fn writable(&mut self, link: LinkId) {
        self.assert_open(link, "writable");
        self.writable.insert(link);
    }

    fn closed(&mut self, link: LinkId, error: LinkError) {
        let was_live = self.open.remove(&link) || self.dialling.remove(&link);
        assert!(was_live, "`closed` ({error}) was reported for {link:?}, which had already ended");
        self.closed.insert(link, error);
    }

    fn accept_failed(&mut self, error: LinkError) {
        panic!("accepting failed: {error}");
    }
}

pub(super) struct End<T> {
    pub transport: T,
    pub log: Log,
}

impl<T: Transport> End<T> {
    pub fn new(transport: T) -> End<T> {
        End { transport, log: Log::default() }
    }

    pub fn locator(&self) -> Vec<u8> {
        self.transport.info().nics[0].locator.clone()
    }

    pub fn dial(&mut self, from: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError> {
        let link = self.transport.dial(from, locator)?;
        assert!(self.log.seen.insert(link), "{link:?} has been used before");
        self.log.dialling.insert(link);
        Ok(link)
    }

    pub fn poll(&mut self) {
        self.transport.poll(&mut self.log);
    }

    /// Polls, and naps if there is nothing more to do.
    pub fn step(&mut self) {
        self.transport.wait(Some(Duration::from_millis(1)));
        self.poll();
    }

    pub fn until(&mut self, what: &str, done: impl Fn(&Log) -> bool) {
        let start = Instant::now();
        while !done(&self.log) {
            assert!(start.elapsed() < DEADLINE, "timed out waiting for {what}; closed: {:?}", self.log.closed);
            self.step();
        }
    }

    /// Sends and flushes a packet on a link that has nothing queued.
    pub fn say(&mut self, link: LinkId, bytes: &[u8]) {
        self.transport.send(link, &[bytes]).expect("a link with nothing queued is never full");
        self.transport.flush(link);
    }

    /// Makes ready for a bulk.
    pub fn expect(&mut self, label: u64, len: usize) {
        self.log.places.insert(label, Buffer::zeroed(len));
    }

    pub fn close(&mut self, link: LinkId) {
        self.transport.close(link);
        self.forget(link);
    }

    pub fn abort(&mut self, link: LinkId) {
        self.transport.abort(link);
        self.forget(link);
    }

    fn forget(&mut self, link: LinkId) {
        self.log.open.remove(&link);
        self.log.dialling.remove(&link);
    }
}

/// `a` dials and `b` accepts.
pub(super) struct Pair<T> {
    pub a: End<T>,
    pub b: End<T>,
}

impl<T: Transport> Pair<T> {
    pub fn new(factory: &mut dyn FnMut() -> T) -> Pair<T> {
        Pair { a: End::new(factory()), b: End::new(factory()) }
    }

    /// Two transports and a link between them, as each names it.
    pub fn linked(factory: &mut dyn FnMut() -> T) -> (Pair<T>, LinkId, LinkId) {
        let mut pair = Pair::new(factory);
        let (ab, ba) = pair.link(Some(0));
        (pair, ab, ba)
    }

    pub fn link(&mut self, from: Option<usize>) -> (LinkId, LinkId) {
        let before = self.b.log.accepted.len();
        let ab = self.a.dial(from, &self.b.locator()).expect("dialling a live transport");
        self.until("a link", |p| p.a.log.connected.contains(&ab) && p.b.log.accepted.len() > before);
        let ba = self.b.log.accepted[before];
        self.a.transport.proven(ab);
        self.b.transport.proven(ba);
        (ab, ba)
    }

    pub fn step(&mut self) {
        self.a.poll();
        self.b.step();
    }

    pub fn until(&mut self, what: &str, mut done: impl FnMut(&mut Pair<T>) -> bool) {
        let start = Instant::now();
        while !done(self) {
            let closed = (&self.a.log.closed, &self.b.log.closed);
            assert!(start.elapsed() < DEADLINE, "timed out waiting for {what}; closed: {closed:?}");
            self.step();
        }
    }

    pub fn idle(&mut self) {
        let start = Instant::now();
        self.until("a quiet spell", |_| start.elapsed() > QUIET);
    }

    /// Queues a packet at `a`, polling both ends for as long as the link is full.
    pub fn send(&mut self, link: LinkId, parts: &[&[u8]]) {
        self.retry(link, |transport| transport.send(link, parts).is_ok());
    }

    pub fn send_bulk(&mut self, link: LinkId, label: u64, payload: &Payload) {
        self.retry(link, |transport| transport.send_bulk(link, label, payload).is_ok());
    }

    pub fn flush(&mut self, link: LinkId) {
        self.retry(link, |transport| transport.flush(link));
    }

    /// Tries again only when told to, as the protocol does, so that a missing `writable` shows.
    fn retry(&mut self, link: LinkId, mut attempt: impl FnMut(&mut T) -> bool) {
        let start = Instant::now();
        while !attempt(&mut self.a.transport) {
            assert!(start.elapsed() < DEADLINE, "the link is reported writable, but stays full");
            self.a.log.writable.remove(&link);
            self.until("`writable`", |p| p.a.log.writable.contains(&link));
        }
    }
}
