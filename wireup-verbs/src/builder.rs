//! Opening the ports and the side channel's listeners.

use std::net::IpAddr;
use std::time::Duration;

use wireup_core::transport::{LinkErrorKind, TransportInfo};
use wireup_core::{Error, ErrorKind, InterfaceFilter, Phase, PortRange};
use wireup_os::rdma::{Gid, Tuning};

use crate::choice::DeviceList;
use crate::ffi::SLOT_BYTES;
use crate::host;
use crate::link::MAX_BULK_BYTES;
use crate::ports::{Policy, Port};
use crate::rail::Rail;
use crate::side::Acceptor;
use crate::survey::{self, Found};
use crate::transport::VerbsTransport;
use crate::wire::Locator;

/// Settings for a [`VerbsTransport`]. With none, every active port is a rail.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct VerbsBuilder {
    devices: Option<String>,
    interfaces: Option<InterfaceFilter>,
    listen_ports: Option<PortRange>,
    memory_windows: Option<bool>,
    tuning: Tuning,
}

fn error(kind: ErrorKind, message: impl AsRef<str>) -> Error {
    Error::new(kind, Phase::Setup, message)
}

impl VerbsTransport {
    /// Starts with no settings.
    pub fn builder() -> VerbsBuilder {
        VerbsBuilder::default()
    }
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

    /// The traffic class of RDMA packets: the DSCP times four, plus the ECN bits.
    pub fn traffic_class(mut self, class: u8) -> VerbsBuilder {
        self.tuning.traffic_class = Some(class);
        self
    }

    /// InfiniBand's service level, up to 15, or RoCE's Ethernet priority, up to 7.
    pub fn service_level(mut self, level: u8) -> VerbsBuilder {
        self.tuning.service_level = Some(level);
        self
    }

    /// The InfiniBand partition: a P_Key such as `0x8001`, and not its index.
    pub fn partition_key(mut self, key: u16) -> VerbsBuilder {
        self.tuning.partition_key = Some(key);
        self
    }

    /// Has RoCE ports use the GID at this index.
    pub fn gid_index(mut self, index: u8) -> VerbsBuilder {
        self.tuning.gid = Some(Gid::Index(index));
        self
    }

    /// Has RoCE ports use a GID within this subnet.
    pub fn gid_subnet(mut self, address: IpAddr, prefix: u8) -> VerbsBuilder {
        self.tuning.gid = Some(Gid::Within(address, prefix));
        self
    }

    /// About how long an RDMA device resends a packet before it gives a link up.
    pub fn retry_time(mut self, time: Duration) -> VerbsBuilder {
        self.tuning.retry_time = Some(time);
        self
    }

    /// Whether an RDMA device may reorder its writes to memory, for speed.
    pub fn relaxed_ordering(mut self, enabled: bool) -> VerbsBuilder {
        self.tuning.relaxed_ordering = Some(enabled);
        self
    }

    /// All of the fabric's settings at once, with NCCL's hints. It is no part of the public API.
    #[doc(hidden)]
    pub fn tuning(mut self, tuning: Tuning) -> VerbsBuilder {
        self.tuning = tuning;
        self
    }

    fn policy<'a>(&'a self, addresses: &'a [host::Address]) -> Result<Policy<'a>, Error> {
        self.tuning.check()?;
        let (filter, devices_named) = (self.interfaces.as_ref(), self.devices.is_some());
        Ok(Policy { addresses, filter, tuning: &self.tuning, devices_named })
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
    /// If a setting is malformed, or the machine has no libibverbs or no RDMA device at all. The message says what
    /// to check.
    pub fn survey(&self) -> Result<Vec<Port>, Error> {
        let list: Option<DeviceList> = self.devices.as_deref().map(str::parse).transpose()?;
        let found = survey::find(list.as_ref(), self.policy(&host::addresses()?)?)?;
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
        let policy = self.policy(&addresses)?;
        let found = survey::find(list.as_ref(), policy)?;
        check_choice(&found, list.as_ref())?;

        let process = wireup_os::host::process();
        let token = wireup_os::random::number()?;
        let (mut rails, mut nics, mut acceptor) = (Vec::new(), Vec::new(), Acceptor::default());
        for (name, port) in found.into_iter().filter_map(|found| Some((found.port.name, found.usable?))) {
            let (gid, fabric, mut nic) = (port.entry.gid, port.entry.fabric, policy.nic(&name, &port.entry));
            let subnet = nic.subnet.unwrap_or((gid.into(), 64));
            let (network, index) = (process.network as u32, rails.len() as u8);
            let mut locator = Locator { token, network, port: index, fabric, gid, name, addresses: Vec::new() };
            self.listen(&mut locator, &addresses, &mut acceptor)?;
            nic.locator = locator.encode();
            nics.push(nic);
            let rail = Rail::open(locator.name, port, subnet, self.memory_windows, &self.tuning);
            rails.push(rail.map_err(|why| match why.kind {
                LinkErrorKind::Exhausted => error(ErrorKind::Exhausted, why.detail),
                _ => error(ErrorKind::Unavailable, why.detail),
            })?);
        }

        let mut info = TransportInfo::new("verbs", process, nics);
        info.detail = rails.iter().map(Rail::label).collect::<Vec<_>>().join(", ");
        info.capabilities.max_packet_bytes = SLOT_BYTES;
        info.capabilities.max_bulk_bytes = MAX_BULK_BYTES;
        info.capabilities.local_bypass = false;
        // A device that will not release memory is broken, and no copy would make it safe to go on with.
        info.capabilities.returns_memory = true;
        let own = addresses.iter().map(|address| address.ip).collect();
        VerbsTransport::new(info, token, rails, acceptor, own)
            .map_err(|why| error(ErrorKind::Unavailable, format!("cannot watch the RDMA devices: {why}")))
    }

    /// Gives `locator` as many addresses as it has room for. Ports share the listener of an address.
    fn listen(&self, locator: &mut Locator, all: &[host::Address], acceptor: &mut Acceptor) -> Result<(), Error> {
        let mut problem = None;
        for ip in host::side_addresses(all, locator.gid.to_canonical(), self.interfaces.as_ref()) {
            if !locator.has_room_for(ip) {
                continue;
            }
            match acceptor.listen(ip, self.listen_ports) {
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
