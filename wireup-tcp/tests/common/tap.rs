//! The real transport, with a hook on the packets that it is asked to send.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use wireup_core::transport::{Full, LinkError, LinkId, Sink, TransportInfo};
use wireup_core::{Error, Payload, Time, Transport};
use wireup_tcp::TcpTransport;

/// Like UCX, it moves nothing until it is next polled. The last field holds the links that wait for that.
pub struct Tap<F>(TcpTransport, F, Vec<LinkId>);

impl<F: FnMut(&mut Vec<u8>)> Tap<F> {
    pub fn new(hook: F) -> Tap<F> {
        Tap(TcpTransport::loopback().unwrap(), hook, Vec::new())
    }
}

impl<F: FnMut(&mut Vec<u8>)> Transport for Tap<F> {
    fn send(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Full> {
        let mut packet = parts.concat();
        (self.1)(&mut packet);
        self.2.push(link);
        self.0.send(link, &[&packet])
    }
    fn info(&self) -> &TransportInfo {
        self.0.info()
    }
    fn now(&self) -> Time {
        self.0.now()
    }
    fn entropy(&mut self) -> Result<[u8; 32], Error> {
        self.0.entropy()
    }
    fn dial(&mut self, from: Option<usize>, locator: &[u8]) -> Result<LinkId, LinkError> {
        self.0.dial(from, locator)
    }
    fn send_bulk(&mut self, link: LinkId, label: u64, payload: &Payload) -> Result<(), Full> {
        self.0.send_bulk(link, label, payload)
    }
    fn flush(&mut self, link: LinkId) -> bool {
        !self.2.contains(&link) && self.0.flush(link)
    }
    fn close(&mut self, link: LinkId) {
        self.0.close(link);
    }
    fn abort(&mut self, link: LinkId) {
        self.0.abort(link);
    }
    fn poll(&mut self, sink: &mut dyn Sink) {
        for link in self.2.drain(..) {
            self.0.flush(link);
            sink.writable(link);
        }
        self.0.poll(sink);
    }
    fn prepare_wait(&mut self) -> Option<Duration> {
        self.0.prepare_wait()
    }
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.descriptor()
    }
    fn wait(&mut self, timeout: Option<Duration>) {
        self.0.wait(timeout);
    }
    fn describe(&self, locator: &[u8]) -> String {
        self.0.describe(locator)
    }
}
