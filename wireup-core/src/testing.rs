//! Surroundings for the tests of single machines.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::link::local::Local;
use crate::transport::{Capabilities, Full, LinkError, LinkId, Nic, Process, Sink, TransportInfo};
use crate::types::ids::Incarnation;
use crate::wire::advert::{Advert, Identity};
use crate::wire::handshake::Nonces;
use crate::{Config, Error, Payload, Secret, Time, Transport};

/// The process on host `number`, with an address in each of two subnets.
pub(crate) fn identity(number: u8) -> Identity {
    let nic = |rail: u8| Nic::new(format!("eth{rail}"), Some(([10, 0, rail, number].into(), 24)), vec![number, rail]);
    let advert = Advert { network: number.into(), revision: 0, nics: vec![nic(0), nic(1)] };
    Identity { incarnation: Incarnation(number.into()), host: format!("host{number}"), pid: 1, advert }
}

/// The process on host 1, at time zero.
pub(crate) fn local() -> Local {
    Local {
        config: Config { secret: Some(Secret::new("sesame")), ..Config::default() },
        me: identity(1),
        capabilities: Capabilities::default(),
        now: Time::ZERO,
        nonces: Nonces::new([1; 32]),
        owners: BTreeMap::new(),
        doomed: Vec::new(),
        sightings: Vec::new(),
    }
}

/// A transport on host 1 that records what it is asked, and reports nothing.
pub(crate) struct Recorder {
    info: TransportInfo,
    dials: u64,
    pub dial_error: Option<LinkError>,
    pub answers: BTreeMap<LinkId, Option<bool>>,
    pub packets: Vec<(LinkId, Vec<u8>)>,
    pub accepting: bool,
    /// Whether what is sent leaves without a further poll.
    pub flushes: bool,
}

impl Recorder {
    pub fn new() -> Recorder {
        let info = TransportInfo::new("recorder", Process::new("host1", 1, b"1"), identity(1).advert.nics);
        Recorder {
            info,
            dials: 0,
            dial_error: None,
            answers: BTreeMap::new(),
            packets: Vec::new(),
            accepting: true,
            flushes: true,
        }
    }
}

impl Transport for Recorder {
    fn info(&self) -> &TransportInfo {
        &self.info
    }
    fn now(&self) -> Time {
        Time::ZERO
    }
    fn entropy(&mut self) -> Result<[u8; 32], Error> {
        Ok([1; 32])
    }
    fn dial(&mut self, _: Option<usize>, _: &[u8]) -> Result<LinkId, LinkError> {
        self.dials += 1;
        self.dial_error.clone().map_or(Ok(LinkId(self.dials)), Err)
    }
    fn send(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Full> {
        self.packets.push((link, parts.concat()));
        Ok(())
    }
    fn send_bulk(&mut self, _: LinkId, _: u64, _: &Payload) -> Result<(), Full> {
        Ok(())
    }
    fn flush(&mut self, _: LinkId) -> bool {
        self.flushes
    }
    fn close(&mut self, _: LinkId) {}
    fn abort(&mut self, _: LinkId) {}
    fn poll(&mut self, _: &mut dyn Sink) {}
    fn prepare_wait(&mut self) -> Option<Duration> {
        None
    }
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
    fn wait(&mut self, _: Option<Duration>) {}
    fn set_accepting(&mut self, accepting: bool) {
        self.accepting = accepting;
    }
    fn describe(&self, locator: &[u8]) -> String {
        format!("{locator:?}")
    }
    fn host_answers(&self, link: LinkId) -> Option<bool> {
        *self.answers.get(&link)?
    }
}
