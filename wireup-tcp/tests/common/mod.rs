//! What the tests share. Each test binary uses a part of this.

#![allow(dead_code)]

pub mod endpoints;
pub mod tap;

use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use wireup_core::transport::{LinkError, LinkId, Sink};
use wireup_core::{Buffer, Transport};
use wireup_tcp::TcpTransport;

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const GREETING: &[u8] = b"\x89wu\x01";

/// Repeats `step` until it says true.
#[track_caller]
pub fn until(what: &str, mut step: impl FnMut() -> bool) {
    let start = Instant::now();
    while !step() {
        assert!(start.elapsed() < PATIENCE, "timed out waiting for {what}");
        std::thread::yield_now();
    }
}

#[derive(Default)]
pub struct Log {
    pub links: Vec<LinkId>,
    pub packets: Vec<Vec<u8>>,
    pub bulks: Vec<(u64, Vec<u8>)>,
    pub unfilled: usize,
    pub closed: Vec<LinkError>,
    pub accept_failures: Vec<LinkError>,
}

impl Sink for Log {
    fn accepted(&mut self, link: LinkId, _: &dyn std::fmt::Display) {
        self.links.push(link);
    }
    fn connected(&mut self, link: LinkId) {
        self.links.push(link);
    }
    fn packet(&mut self, _: LinkId, bytes: &[u8]) {
        self.packets.push(bytes.to_vec());
    }
    fn place(&mut self, _: LinkId, _: u64, len: usize) -> Option<Buffer> {
        Some(Buffer::zeroed(len))
    }
    fn filled(&mut self, _: LinkId, label: u64, buffer: Buffer) {
        self.bulks.push((label, buffer.into()));
    }
    fn unfilled(&mut self, _: LinkId, _: u64, _: Buffer) {
        self.unfilled += 1;
    }
    fn writable(&mut self, _: LinkId) {}
    fn closed(&mut self, _: LinkId, error: LinkError) {
        self.closed.push(error);
    }
    fn accept_failed(&mut self, error: LinkError) {
        self.accept_failures.push(error);
    }
}

/// A transport on loopback, and what it has reported.
pub struct Raw {
    pub transport: TcpTransport,
    pub log: Log,
}

impl Raw {
    pub fn new() -> Raw {
        Raw { transport: TcpTransport::loopback().unwrap(), log: Log::default() }
    }

    pub fn address(&self) -> SocketAddr {
        wireup_tcp::socket_address(&self.transport.info().nics[0].locator).unwrap()
    }

    pub fn step(&mut self) {
        self.transport.wait(Some(Duration::from_millis(1)));
        self.transport.poll(&mut self.log);
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, done: impl Fn(&Log) -> bool) {
        until(what, || {
            self.step();
            done(&self.log)
        });
    }

    /// A link whose other end is a plain socket.
    pub fn plain_peer(&mut self) -> (LinkId, TcpStream) {
        let before = self.log.links.len();
        let stream = TcpStream::connect(self.address()).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        self.until("the link", |log| log.links.len() > before);
        (self.log.links[before], stream)
    }
}
