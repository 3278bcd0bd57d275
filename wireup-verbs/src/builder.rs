//! Opening the ports and the side channel's listeners.

use wireup_core::transport::{LinkErrorKind, Nic, TransportInfo};
use wireup_core::{Error, ErrorKind, InterfaceFilter, Phase, PortRange};

use crate::choice::DeviceList;
use crate::ffi::SLOT_BYTES;
use crate::link::MAX_BULK_BYTES;
use crate::rail::Rail;
use crate::side::{self, Door};
use crate::survey::{self, Found, Port};
use crate::wire::Locator;
use crate::{VerbsTransport, host};

/// Settings for a [`VerbsTransport`]. With none, every active port is a rail.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct VerbsBuilder {
    devices: Option<String>,
    interfaces: Option<InterfaceFilter>,
    listen_ports: Option<PortRange>,
    memory_windows: Option<bool>,
}

fn error(kind: ErrorKind, message: impl AsRef<str>) -> Error {
    Error::new(kind, Phase::Setup, message)
}

impl VerbsBuilder {
    /// Uses only these devices, written `name[:port],...`, best first. Names are exact.
    pub fn devices(mut self, devices: &str) -> VerbsBuilder {
        self.devices = Some(devices.to_owned());
        self
    }

    /// Limits where the TCP side channel listens. Where a RoCE port has several routable GIDs, it also chooses among them.
    pub fn interfaces(mut self, filter: InterfaceFilter) -> VerbsBuilder {
        self.interfaces = Some(filter);
        self
    }

    /// Limits the TCP ports of the side channel. It needs one on each address that it uses.
    pub fn listen_ports(mut self, range: PortRange) -> VerbsBuilder {
        self.listen_ports = Some(range);
        self
    }

    /// Whether memory from `allocate` is opened to a peer through a memory window, where the device has them, or
    /// through a registration for each transfer. The default is windows, except on Soft-RoCE, which lets a peer write
    /// past a window's end into the rest of the allocation, and can stall on a window after a lost packet.
    pub fn memory_windows(mut self, enabled: bool) -> VerbsBuilder {
        self.memory_windows = Some(enabled);
        self
    }

    /// Lists the RDMA ports, and which of them these settings would use.
    ///
    /// ```
    /// match wireup_verbs::VerbsTransport::builder().survey() {
    ///     Ok(ports) => ports.iter().for_each(|port| println!("{}: {}", port.name, port.reason)),
    ///     Err(error) => assert!(error.message().contains("no RDMA")),
    /// }
    /// ```
    ///
    /// # Errors
    /// If the devices are malformed, or the machine has no RDMA device at all. The message says what to check.
    pub fn survey(&self) -> Result<Vec<Port>, Error> {
        let list: Option<DeviceList> = self.devices.as_deref().map(str::parse).transpose()?;
        let found = survey::find(list.as_ref(), self.interfaces.as_ref(), &host::addresses()?)?;
        Ok(found.into_iter().map(|found| found.port).collect())
    }

    /// Opens the ports and starts to listen.
    ///
    /// # Errors
    /// [`ErrorKind::Unavailable`] if no port can be used, [`ErrorKind::Settings`] if a setting is malformed or names
    /// something that is not there, and [`ErrorKind::Exhausted`] if too little memory may be locked.
    pub fn build(self) -> Result<VerbsTransport, Error> {
        let list: Option<DeviceList> = self.devices.as_deref().map(str::parse).transpose()?;
        let addresses = host::addresses()?;
        let found = survey::find(list.as_ref(), self.interfaces.as_ref(), &addresses)?;
        check_choice(&found, list.as_ref())?;

        let process = host::process();
        let token = getrandom::u64().map_err(|why| error(ErrorKind::Unavailable, format!("no randomness: {why}")))?;
        let (mut rails, mut nics, mut door) = (Vec::new(), Vec::new(), Door::default());
        for (name, port) in found.into_iter().filter_map(|found| Some((found.port.name, found.usable?))) {
            let (gid, fabric, ip) = (port.entry.gid, port.entry.fabric, port.entry.gid.to_canonical());
            let known = addresses.iter().find(|address| address.ip == ip).map(|address| address.prefix);
            let subnet = (ip, known.unwrap_or(if ip.is_ipv4() { 24 } else { 64 }));
            let (network, index) = (process.network as u32, rails.len() as u8);
            let mut locator = Locator { token, network, port: index, fabric, gid, name, addresses: Vec::new() };
            self.listen(&mut locator, &addresses, &mut door)?;
            nics.push(Nic::new(&locator.name, Some(subnet), locator.encode()));
            rails.push(Rail::open(locator.name, port, subnet, self.memory_windows).map_err(|why| match why.kind {
                LinkErrorKind::Exhausted => error(ErrorKind::Exhausted, why.detail),
                _ => error(ErrorKind::Unavailable, why.detail),
            })?);
        }

        let mut info = TransportInfo::new("verbs", process, nics);
        info.detail = rails.iter().map(Rail::label).collect::<Vec<_>>().join(", ");
        info.capabilities.max_packet_bytes = SLOT_BYTES;
        info.capabilities.max_bulk_bytes = MAX_BULK_BYTES;
        info.capabilities.local_bypass = false;
        let own = addresses.iter().map(|address| address.ip).collect();
        VerbsTransport::new(info, token, rails, door, own)
            .map_err(|why| error(ErrorKind::Unavailable, format!("cannot watch the RDMA devices: {why}")))
    }

    /// Gives `locator` as many addresses as it has room for. Ports share the listener of an address.
    fn listen(&self, locator: &mut Locator, all: &[host::Address], door: &mut Door) -> Result<(), Error> {
        let mut problem = None;
        for ip in host::side_addresses(all, locator.gid.to_canonical(), self.interfaces.as_ref()) {
            if !locator.has_room_for(ip) {
                continue;
            }
            let existing = door.listeners.iter().flat_map(|listener| listener.local_addr()).find(|at| at.ip() == ip);
            let listening = existing.map(Ok).unwrap_or_else(|| {
                let listener = side::listen(ip, self.listen_ports)?;
                listener.local_addr().inspect(|_| door.listeners.push(listener))
            });
            match listening {
                Ok(address) => locator.addresses.push(address),
                Err(why) => problem = problem.or(Some((ip, why))),
            }
        }
        let what = format!("the side channel of {}", locator.name);
        Err(match (problem, &self.interfaces) {
            _ if !locator.addresses.is_empty() => return Ok(()),
            (Some((ip, why)), _) => {
                let range =
                    self.listen_ports.map_or(String::new(), |range| format!(" within WIREUP_LISTEN_PORTS={range}"));
                error(ErrorKind::Unavailable, format!("{what} cannot listen on {ip}{range}: {why}"))
            }
            (None, Some(filter)) => {
                error(ErrorKind::Settings, format!("WIREUP_INTERFACES=\"{filter}\" leaves no IP address for {what}"))
            }
            (None, None) => error(ErrorKind::Unavailable, format!("this machine has no IP address for {what}")),
        })
    }
}

/// A misspelt name is an error, where a port that is down only costs a rail.
fn check_choice(found: &[Found], list: Option<&DeviceList>) -> Result<(), Error> {
    let ports = |show: fn(&Found) -> String| found.iter().map(show).collect::<Vec<_>>().join(", ");
    for (device, port) in list.iter().flat_map(|list| &list.0) {
        let name = port.filter(|&port| port > 1).map_or(device.clone(), |port| format!("{device}:{port}"));
        if !found.iter().any(|found| found.port.name == name) {
            let present = ports(|found| found.port.name.clone());
            let message = format!("WIREUP_RDMA_DEVICES names {name}, but this machine's RDMA ports are {present}");
            return Err(error(ErrorKind::Settings, message));
        }
    }
    if !found.iter().any(|found| found.port.used) {
        let reasons = ports(|found| format!("{} ({})", found.port.name, found.port.reason));
        return Err(error(ErrorKind::Unavailable, format!("no RDMA port can be used: {reasons}")));
    }
    Ok(())
}
