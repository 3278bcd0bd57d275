//! NCCL's comms and requests, as connections and operations of one endpoint.
//!
//! A comm is a connection over every rail. Its large messages come over the device that NCCL listened on for as long as
//! that works, and otherwise over the others. NCCL's tag is the message's, so each tag's sends meet its receives in order.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::c_int;
use std::path::Path;
use std::time::{Duration, Instant};

use wireup_core::{Address, Buffer, Completion, ConnectionId, Endpoint, Error, ErrorKind, Event, ListenerId, OpId};
use wireup_core::{Payload, Phase, Rail, RailState, RawMemory, Tag, Transport};

use crate::devices::{self, Device};
use crate::log;

/// The most parts of a grouped receive.
pub const MAX_RECEIVES: usize = 8;
/// A size has to fit an `int`.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// NCCL needs 32 for each part of a grouped receive. Beyond this it is told to try again.
const MAX_REQUESTS: usize = 32 * MAX_RECEIVES;
/// How long the last user waits for what it has sent to be acknowledged.
const LINGER: Duration = Duration::from_secs(5);

struct Comm {
    connection: ConnectionId,
    /// The device that NCCL has chosen, if it receives.
    device: Option<&'static Device>,
    rail: Option<Rail>,
    requests: BTreeMap<usize, Vec<Part>>,
}

/// What has ended, with its length, or else its operation.
type Part = Result<Result<usize, Error>, OpId>;

pub struct Net {
    pub endpoint: Endpoint<Box<dyn Transport + Send>>,
    /// NCCL keeps pointers into them.
    pub devices: &'static [Device],
    serial: usize,
    listeners: HashMap<usize, (ListenerId, &'static Device)>,
    /// Connects to one listener are alike, so they take turns with one connection.
    connecting: HashMap<Address, ConnectionId>,
    /// Those of them that have been proven. The other end may accept and abort one between two calls here.
    proven: HashSet<ConnectionId>,
    comms: HashMap<usize, Comm>,
    /// The comm of each request.
    owners: HashMap<usize, usize>,
    registrations: HashMap<usize, Payload>,
}

pub fn misuse(problem: &str) -> Error {
    Error::new(ErrorKind::Usage, Phase::Transfer, problem)
}

fn unknown() -> Error {
    misuse("a comm, a request or a registration is not one of the plugin's")
}

fn tag(tag: c_int) -> Tag {
    Tag(tag.cast_unsigned().into())
}

impl Net {
    pub fn open() -> Result<Net, Error> {
        let sysfs = Path::new("/sys");
        let endpoint = devices::settings(sysfs)?.build_endpoint()?;
        let info = endpoint.transport().info();
        let devices = devices::list(info, sysfs).leak();
        let names: Vec<_> = devices.iter().map(|it| format!("{} ({} Mbit/s)", it.name, it.speed_mbps)).collect();
        let encrypted = if info.capabilities.is_encrypted { ", encrypted" } else { "" };
        log::info(&format!(
            "version {}, over {}{encrypted}: {}",
            env!("CARGO_PKG_VERSION"),
            info.name,
            names.join(", ")
        ));
        let (serial, listeners, connecting, proven, comms, owners, registrations) = Default::default();
        Ok(Net { endpoint, devices, serial, listeners, connecting, proven, comms, owners, registrations })
    }

    fn number(&mut self) -> usize {
        self.serial += 1;
        self.serial
    }

    pub fn device(&self, index: c_int) -> Result<&'static Device, Error> {
        usize::try_from(index)
            .ok()
            .and_then(|index| self.devices.get(index))
            .ok_or_else(|| misuse("there is no such device"))
    }

    pub fn poll(&mut self) {
        self.endpoint.poll();
        while let Some(event) = self.endpoint.next_event() {
            match event {
                Event::RailDown { connection, rail, reason, .. } => {
                    let rails = self.endpoint.rails(connection);
                    let goes_on = rails.iter().any(|it| it.state == RailState::Ready);
                    for lost in rails.iter().filter(|it| it.rail == rail && goes_on) {
                        log::info(&format!(
                            "{} to {} is down, and other rails serve: {reason}",
                            lost.device, lost.peer_address
                        ));
                    }
                }
                Event::Connected { connection, listener: None, .. } => _ = self.proven.insert(connection),
                Event::Warning(text) => log::warn(&text),
                _ => {}
            }
        }
    }

    pub fn listen(&mut self, device: c_int) -> Result<(usize, Address), Error> {
        let (device, (listener, address), number) = (self.device(device)?, self.endpoint.listen()?, self.number());
        self.listeners.insert(number, (listener, device));
        Ok((number, address))
    }

    pub fn close_listener(&mut self, listener: usize) -> Result<(), Error> {
        self.listeners.remove(&listener).map(|(listener, _)| self.endpoint.close_listener(listener)).ok_or_else(unknown)
    }

    fn adopt(&mut self, connection: ConnectionId, device: Option<&'static Device>) -> usize {
        let number = self.number();
        self.comms.insert(number, Comm { connection, device, rail: None, requests: BTreeMap::new() });
        number
    }

    /// Gives 0 until the connection is proven. From then on the other end needs no further call here (I2).
    pub fn connect(&mut self, address: &Address) -> Result<usize, Error> {
        let connection = self.connecting.remove(address).map_or_else(|| self.endpoint.connect(address), Ok)?;
        self.poll();
        if self.proven.remove(&connection) || self.endpoint.is_connected(connection)? {
            return Ok(self.adopt(connection, None));
        }
        self.connecting.insert(address.clone(), connection);
        Ok(0)
    }

    pub fn accept(&mut self, listener: usize) -> Result<usize, Error> {
        let (listener, device) = *self.listeners.get(&listener).ok_or_else(unknown)?;
        self.poll();
        Ok(self.endpoint.accept(listener)?.map_or(0, |connection| self.adopt(connection, Some(device))))
    }

    pub fn register(&mut self, memory: RawMemory) -> usize {
        let (number, memory) = (self.number(), Payload::from_numbers(memory));
        self.endpoint.register(&memory);
        self.registrations.insert(number, memory);
        number
    }

    pub fn deregister(&mut self, registration: usize) -> Result<(), Error> {
        self.registrations.remove(&registration).map(|memory| self.endpoint.deregister(&memory)).ok_or_else(unknown)
    }

    fn post(
        &mut self,
        comm: usize,
        post: impl FnOnce(&mut Endpoint<Box<dyn Transport + Send>>, &mut Comm) -> Vec<OpId>,
    ) -> Result<usize, Error> {
        let (number, state) = (self.number(), self.comms.get_mut(&comm).ok_or_else(unknown)?);
        if state.requests.len() >= MAX_REQUESTS {
            return Ok(0);
        }
        let parts = post(&mut self.endpoint, state).into_iter().map(Err).collect();
        state.requests.insert(number, parts);
        self.owners.insert(number, comm);
        self.endpoint.flush();
        Ok(number)
    }

    pub fn send(&mut self, comm: usize, nccl_tag: c_int, memory: RawMemory) -> Result<usize, Error> {
        self.post(comm, |endpoint, comm| {
            vec![endpoint.post_send(comm.connection, tag(nccl_tag), Payload::from_numbers(memory))]
        })
    }

    pub fn receive(&mut self, comm: usize, parts: Vec<(c_int, RawMemory)>) -> Result<usize, Error> {
        self.post(comm, |endpoint, comm| {
            if let (None, Some(device)) = (comm.rail, comm.device) {
                let rails = endpoint.rails(comm.connection);
                comm.rail = rails.iter().find(|it| it.device == device.name && it.expected).map(|it| it.rail);
            }
            let post = |(nccl_tag, memory)| match (comm.rail, Some(Buffer::from_owner(memory))) {
                (Some(rail), buffer) => endpoint.post_recv_over(comm.connection, rail, tag(nccl_tag), buffer),
                (None, buffer) => endpoint.post_recv(comm.connection, tag(nccl_tag), buffer),
            };
            parts.into_iter().map(post).collect()
        })
    }

    /// Takes the parts of a request that have ended, and says whether all have.
    fn collect(&mut self, comm: usize, request: usize) -> bool {
        let parts = self.comms.get_mut(&comm).and_then(|comm| comm.requests.get_mut(&request));
        parts.into_iter().flatten().fold(true, |all, part| {
            match part.as_ref().err().and_then(|&op| self.endpoint.take(op)) {
                Some(Completion::Sent(payload)) => *part = Ok(Ok(payload.len())),
                Some(Completion::Received(message)) => *part = Ok(Ok(message.payload().len())),
                Some(Completion::SendFailed(error, _) | Completion::RecvFailed(error, _)) => *part = Ok(Err(error)),
                _ => {}
            }
            all && part.is_ok()
        })
    }

    /// The length of each part, once all are done. A request that has failed stays until its comm is closed.
    pub fn test(&mut self, request: usize) -> Result<Option<Vec<usize>>, Error> {
        let comm = *self.owners.get(&request).ok_or_else(unknown)?;
        if !self.collect(comm, request) {
            self.poll();
            self.collect(comm, request);
        }
        let requests = &mut self.comms.get_mut(&comm).ok_or_else(unknown)?.requests;
        let parts = requests.get(&request).ok_or_else(unknown)?;
        let lens = parts.iter().flatten().cloned().collect::<Result<Vec<_>, _>>()?;
        if lens.len() < parts.len() {
            return Ok(None);
        }
        requests.remove(&request);
        self.owners.remove(&request);
        Ok(Some(lens))
    }

    /// What has been sent is still delivered. A request that is under way ends first, since its memory is about to be freed.
    pub fn close(&mut self, comm: usize) -> Result<(), Error> {
        let Comm { connection, requests, .. } = self.comms.get(&comm).ok_or_else(unknown)?;
        let (connection, requests) = (*connection, requests.keys().copied().collect::<Vec<_>>());
        if !requests.iter().all(|&request| self.collect(comm, request)) {
            self.endpoint.abort(connection, "NCCL has closed it with requests under way");
        }
        while !requests.iter().all(|&request| self.collect(comm, request)) {
            self.endpoint.wait(Some(Duration::from_millis(1)));
        }
        requests.iter().for_each(|request| _ = self.owners.remove(request));
        self.comms.remove(&comm);
        self.endpoint.disconnect(connection);
        Ok(())
    }

    pub fn finish(mut self) {
        self.comms.keys().copied().collect::<Vec<_>>().into_iter().for_each(|comm| _ = self.close(comm));
        self.endpoint.close();
        let began = Instant::now();
        while let Some(left) = LINGER.checked_sub(began.elapsed()).filter(|_| !self.endpoint.is_closed()) {
            self.endpoint.wait(Some(left));
        }
    }
}
