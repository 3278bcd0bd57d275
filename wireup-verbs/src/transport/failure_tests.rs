//! A device that fails and comes back. Soft-RoCE never reports that, so the test does.

use std::time::{Duration, Instant};

use wireup_core::transport::{LinkError, LinkId, Sink};
use wireup_core::{Buffer, InterfaceFilter, Transport};

use super::VerbsTransport;

#[derive(Default)]
struct Log {
    connected: bool,
    closed: Vec<LinkError>,
    place: Option<Buffer>,
    filled: Option<Buffer>,
}

impl Sink for Log {
    fn accepted(&mut self, _: LinkId, _: &dyn std::fmt::Display) {}
    fn connected(&mut self, _: LinkId) {
        self.connected = true;
    }
    fn packet(&mut self, _: LinkId, _: &[u8]) {}
    fn place(&mut self, _: LinkId, _: u64, _: usize) -> Option<Buffer> {
        self.place.take()
    }
    fn filled(&mut self, _: LinkId, _: u64, buffer: Buffer) {
        self.filled = Some(buffer);
    }
    fn unfilled(&mut self, _: LinkId, _: u64, _: Buffer) {}
    fn writable(&mut self, _: LinkId) {}
    fn closed(&mut self, _: LinkId, error: LinkError) {
        self.closed.push(error);
    }
    fn accept_failed(&mut self, _: LinkError) {}
}

fn until(transport: &mut VerbsTransport, log: &mut Log, done: fn(&Log) -> bool) {
    let start = Instant::now();
    while !done(log) {
        transport.wait(Some(Duration::from_secs(60)));
        transport.poll(log);
        assert!(start.elapsed() < Duration::from_secs(60), "{:?}", log.closed);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_failed_device_is_opened_again_and_carries_memory_from_before() {
    const LEN: usize = 100_000;
    let builder = VerbsTransport::builder().interfaces(InterfaceFilter::loopback()).memory_windows(true);
    let builder = std::env::var("WIREUP_RDMA_DEVICES").iter().fold(builder, |builder, list| builder.devices(list));
    let (transport, log) = (&mut builder.build().unwrap(), &mut Log::default());
    let (locator, old) = (transport.info.nics[0].locator.clone(), transport.rails[0].device.clone());
    let mut source = transport.allocate(LEN).unwrap();
    source.fill(7);
    log.place = Some(transport.allocate(LEN).unwrap());
    transport.dial(Some(0), &locator).unwrap();
    until(transport, log, |log| log.connected);

    transport.break_rails(|rail, _| rail == 0, "the device failed");
    until(transport, log, |log| log.closed.len() == 2);
    log.connected = false;
    let link = transport.dial(Some(0), &locator).unwrap();
    until(transport, log, |log| log.connected);
    assert!(!std::sync::Arc::ptr_eq(&old, &transport.rails[0].device));
    transport.send_bulk(link, 0, &source.into()).unwrap();
    until(transport, log, |log| log.filled.is_some() || log.closed.len() > 2);
    assert!(log.filled.as_deref() == Some(&[7; LEN]), "{:?}", log.closed);
}
