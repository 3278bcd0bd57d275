//! Settings, and opening UCX under them.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use std::{env, io};

use wireup_core::transport::{Nic, TransportInfo};
use wireup_core::{Error, ErrorKind, InterfaceFilter, Phase, PortRange};
use wireup_os::errors::link_error;
use wireup_os::random;
use wireup_os::rdma::{Gid, Tuning};
use wireup_os::side::Listeners;

use crate::fabric;
use crate::ffi::{self, Context, InitError, Status, Worker};
use crate::host::Host;
use crate::library::{self, version};
use crate::locator::{Addressing, Locator, Proofs};
use crate::resources::{self, Policy, Resource};
use crate::side::{self, WorkerAddress};
use crate::transport::UcxTransport;

/// How often the system is asked for a port, in search of one that is free on every address.
const ANY_PORT_TRIES: u32 = 16;

/// Settings for a [`UcxTransport`]. UCX's own `UCX_*` variables apply as well, and the environment is never changed.
///
/// ```
/// use wireup_ucx::{Addressing, UcxTransport};
///
/// let builder = UcxTransport::builder().interfaces("lo".parse()?).option("TLS", "tcp");
/// assert!(builder.survey()?.iter().all(|resource| resource.used == (resource.device == "lo")));
/// let transport = builder.addressing(Addressing::HostAndPort).build()?;
/// # Ok::<(), wireup_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct UcxBuilder {
    interfaces: Option<InterfaceFilter>,
    listen_ports: Option<PortRange>,
    devices: Option<String>,
    addressing: Addressing,
    options: Vec<(String, String)>,
    tuning: Tuning,
    expected_peers: Option<u32>,
}

impl UcxTransport {
    /// Starts from the default settings.
    pub fn builder() -> UcxBuilder {
        UcxBuilder::default()
    }
}

impl UcxBuilder {
    /// The interfaces that the side channel and UCX's `tcp` may use. By default, all that are up and lead somewhere.
    pub fn interfaces(mut self, filter: InterfaceFilter) -> UcxBuilder {
        self.interfaces = Some(filter);
        self
    }

    /// The ports to listen on. A transport takes one for itself, and UCX's `tcp` one more on each interface.
    pub fn listen_ports(mut self, ports: PortRange) -> UcxBuilder {
        self.listen_ports = Some(ports);
        self
    }

    /// The RDMA devices that UCX may use, as `name[:port],...`. By default all, unless only loopback is in use.
    pub fn devices(mut self, devices: &str) -> UcxBuilder {
        self.devices = Some(devices.to_owned()).filter(|devices| !devices.trim().is_empty());
        self
    }

    /// How peers make their endpoints to this transport.
    pub fn addressing(mut self, addressing: Addressing) -> UcxBuilder {
        self.addressing = addressing;
        self
    }

    /// About how many peers there will be. Above 256, UCX prefers transports that need no connection for each.
    pub fn expected_peers(mut self, peers: u32) -> UcxBuilder {
        self.expected_peers = Some(peers);
        self
    }

    /// The traffic class of RDMA packets: the DSCP times four, plus the ECN bits.
    pub fn traffic_class(mut self, class: u8) -> UcxBuilder {
        self.tuning.traffic_class = Some(class);
        self
    }

    /// InfiniBand's service level, up to 15, or RoCE's Ethernet priority, up to 7.
    pub fn service_level(mut self, level: u8) -> UcxBuilder {
        self.tuning.service_level = Some(level);
        self
    }

    /// The InfiniBand partition: a P_Key such as `0x8001`, and not its index.
    pub fn partition_key(mut self, key: u16) -> UcxBuilder {
        self.tuning.partition_key = Some(key);
        self
    }

    /// Has RoCE ports use the GID at this index.
    pub fn gid_index(mut self, index: u8) -> UcxBuilder {
        self.tuning.gid = Some(Gid::Index(index));
        self
    }

    /// Has RoCE ports use a GID within this subnet. UCX before 1.18 cannot.
    pub fn gid_subnet(mut self, address: IpAddr, prefix: u8) -> UcxBuilder {
        self.tuning.gid = Some(Gid::Within(address, prefix));
        self
    }

    /// About how long an RDMA device resends a packet before it gives a link up.
    pub fn retry_time(mut self, time: Duration) -> UcxBuilder {
        self.tuning.retry_time = Some(time);
        self
    }

    /// Whether an RDMA device may reorder its writes to memory, for speed.
    pub fn relaxed_ordering(mut self, enabled: bool) -> UcxBuilder {
        self.tuning.relaxed_ordering = Some(enabled);
        self
    }

    /// All of the fabric's settings at once, with NCCL's hints. It is no part of the public API.
    #[doc(hidden)]
    pub fn tuning(mut self, tuning: Tuning) -> UcxBuilder {
        self.tuning = tuning;
        self
    }

    /// One of UCX's settings, as `ucp_config_modify` names it: `TLS` stands for `UCX_TLS`, and overrides it.
    pub fn option(mut self, name: &str, value: &str) -> UcxBuilder {
        self.options.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Lists what UCX offers under its own settings, and what these settings leave of it. Nothing listens meanwhile.
    pub fn survey(&self) -> Result<Vec<Resource>, Error> {
        self.judge(&Host::discover(self.interfaces.as_ref())?)
    }

    /// Opens UCX and starts to listen.
    ///
    /// # Errors
    /// [`ErrorKind::Unavailable`], quoting the settings, if they leave UCX no transport or nowhere to listen; also
    /// if the library cannot be loaded.
    /// [`ErrorKind::Settings`] if UCX does not accept one of them.
    pub fn build(self) -> Result<UcxTransport, Error> {
        self.tuning.check()?;
        let host = Host::discover(self.interfaces.as_ref())?;
        let resources = self.judge(&host)?;
        if !resources.iter().any(Resource::carries_messages) {
            let found =
                resources.iter().map(|found| format!("{}/{} ({})", found.transport, found.device, found.reason));
            return Err(self.unavailable(&format!("has no usable transport among {}", join(found, ", "))));
        }
        let listening = host.listening();
        if listening.is_empty() {
            return Err(self.unavailable("has no usable interface to listen on"));
        }
        let addresses: Vec<IpAddr> = listening.iter().map(|interface| interface.ip).collect();

        let mut options = self.options_for(&resources);
        options.extend(self.fabric_options(&resources)?);
        let context = self.open(&options)?;
        let failed = |status| self.unavailable(&format!("cannot create a worker: {status}"));
        let mut worker = Worker::new(context).map_err(failed)?;
        worker.closes_late = self.closes_late(&resources);
        let address = WorkerAddress {
            local: worker.address(false).map_err(failed)?,
            remote: worker.address(true).map_err(failed)?,
        };
        if address.local.len() > u16::MAX.into() {
            return Err(self.unavailable("has a worker address of over 64 KiB; name fewer devices"));
        }
        let (listeners, port) = self.listen(&mut worker, &addresses)?;

        let process = wireup_os::host::process();
        let proofs = Proofs { dialler: random::number()?, listener: random::number()? };
        let locator = Locator { addressing: self.addressing, port, network: process.network as u32, proofs, addresses };
        // UCX spreads a link over its devices by itself, so to the protocol they are all one.
        let used = || resources.iter().filter(|resource| resource.used);
        let mut devices = network_devices(&resources);
        devices.retain(|device| *device != "lo" || host.is_loopback_only());
        let name = if devices.is_empty() { "memory".to_owned() } else { devices.join("+") };
        let mut info = TransportInfo::new("ucx", process, vec![Nic::new(name, None, locator.encode())]);
        let names = used().map(|resource| format!("{}/{}", resource.transport, resource.device));
        info.detail = format!("UCX {} ({})", version(), join(names, ", "));
        let mut transport =
            UcxTransport::new(worker, address, listeners, locator, host, info, random::number()? as u32)
                .map_err(|error| self.unavailable(&format!("cannot be polled: {}", link_error(&error))))?;
        transport.has_cma = used().any(|resource| resource.transport == "cma");
        transport.is_polled = resources.iter().any(Resource::needs_polling);
        Ok(transport)
    }

    fn judge(&self, host: &Host) -> Result<Vec<Resource>, Error> {
        let is_off = |value: String| matches!(&*value.to_lowercase(), "n" | "no" | "0" | "off");
        let policy = Policy {
            host,
            rdma_devices: self.devices.as_ref().map(|list| list.split(',').map(str::trim).collect()),
            devices_named: self.users_value("NET_DEVICES").is_some_and(|value| value != "all"),
            shared_memory_barred: self.users_value("MM_ERROR_HANDLING").is_some_and(is_off),
        };
        Ok(resources::judge(&self.open(&self.options)?.describe(), &policy))
    }

    /// What the user has told UCX about `name`, if anything.
    fn users_value(&self, name: &str) -> Option<String> {
        let option = self.options.iter().rfind(|(option, _)| option == name);
        option.map(|(_, value)| value.clone()).or_else(|| env::var(format!("UCX_{name}")).ok())
    }

    fn fabric_options(&self, resources: &[Resource]) -> Result<Vec<(String, String)>, Error> {
        let variables = env::vars_os().filter_map(|(name, _)| Some(name.to_str()?.strip_prefix("UCX_")?.to_owned()));
        let users: Vec<String> = variables.chain(self.options.iter().map(|(name, _)| name.clone())).collect();
        fabric::options(&self.tuning, resources, ffi::version(), &users)
            .map_err(|why| Error::new(ErrorKind::Settings, Phase::Setup, self.explain(why)))
    }

    /// See [`Worker::closes_late`]. At a listener, closing is what cancels a dial, so it cannot be put off.
    fn closes_late(&self, resources: &[Resource]) -> bool {
        let rdma = resources.iter().any(|resource| resource.used && resource.is_rdma());
        rdma && self.addressing == Addressing::WorkerAddress && ffi::version() < (1, 14, 0)
    }

    /// The user's options and ours. UCX warns of any that no open transport takes, so only those that apply are set.
    fn options_for(&self, resources: &[Resource]) -> Vec<(String, String)> {
        let mut options = self.options.clone();
        // This can only narrow the user's list, from which the resources came.
        options.push(("NET_DEVICES".to_owned(), network_devices(resources).join(",")));
        let mut unless_set = |prefix: &str, name: &str, value: String| {
            let full = format!("{prefix}{name}");
            if self.users_value(&full).is_none() && self.users_value(name).is_none() {
                // A transport's own settings go without its prefix until 1.17.
                options.push((if ffi::version() < (1, 17, 0) { name.to_owned() } else { full }, value));
            }
        };
        if let Some(peers) = self.expected_peers {
            // UCX keeps the number in an `int`.
            unless_set("", "NUM_EPS", peers.clamp(1, i32::MAX as u32).to_string());
        }
        if resources.iter().any(|resource| resource.used && resource.is_shared_memory()) {
            // Otherwise UCX leaves shared memory out of endpoints that survive their peer.
            unless_set("", "MM_ERROR_HANDLING", "y".to_owned());
        }
        let has = |transport: &str| resources.iter().any(|resource| resource.used && resource.transport == transport);
        // Such endpoints also go without `cma`, the single copy between processes, since a reader cannot be shut out of a
        // payload whose send was cancelled. With a side channel the reader finds that out: see `on_fetched`. A late
        // write costs the receiver its buffer, so this is not for those who may have asked that the sender write.
        let reader_checks = self.addressing == Addressing::WorkerAddress && self.users_value("RNDV_SCHEME").is_none();
        if has("cma") && reader_checks && ffi::version() >= (1, 13, 0) {
            unless_set("CMA_", "MEMORY_INVALIDATE", "y".to_owned());
        }
        if has("tcp") {
            // Otherwise making an endpoint blocks in `connect`.
            unless_set("TCP_", "CONN_NB", "y".to_owned());
            // An endpoint that survives its peer sends bulks in fragments of this size. A sender assumes that the
            // receiver has the same, so the value is part of the wire format.
            unless_set("TCP_", "RX_SEG_SIZE", "256k".to_owned());
            if let Some(ports) = self.listen_ports {
                unless_set("TCP_", "PORT_RANGE", ports.to_string());
            }
        }
        if self.closes_late(resources) && (has("ud_verbs") || has("ud_mlx5")) {
            // UCX would abort in the same way on giving up by itself. The protocol has deadlines of its own.
            unless_set("", "UD_TIMEOUT", "525600m".to_owned());
        }
        if ffi::version() >= (1, 13, 0) && self.users_value("RESOLVE_REMOTE_EP_ID").is_none() {
            // Otherwise UCX queues a wire-up message on every new endpoint: see `UcxTransport::wire`.
            options.push(("RESOLVE_REMOTE_EP_ID".to_owned(), "off".to_owned()));
        }
        // The registration cache only pays where memory is really registered. It also delays the cancelling of a
        // rendezvous, for good if the peer's shared-memory queue is full, and UCX then warns of leaks. Earlier
        // versions crash in that same place without the cache.
        let is_plain = |resource: &Resource| matches!(&*resource.transport, "tcp" | "posix" | "sysv" | "cma");
        let registers = resources.iter().any(|resource| resource.used && !is_plain(resource));
        if !registers && ffi::version() >= (1, 22, 0) && self.users_value("RCACHE_ENABLE").is_none() {
            options.push(("RCACHE_ENABLE".to_owned(), "n".to_owned()));
        }
        options
    }

    fn open(&self, options: &[(String, String)]) -> Result<Context, Error> {
        library::load()?;
        let refused = |what: String| Error::new(ErrorKind::Settings, Phase::Setup, self.explain(&what));
        Context::new(options).map_err(|error| match error {
            InitError::Environment(status) => refused(format!("cannot read its settings: {status}")),
            InitError::Option(index, status) => {
                refused(format!("does not accept {}=\"{}\": {status}", options[index].0, options[index].1))
            }
            InitError::Init(Status::NO_DEVICE) => self.unavailable("has no usable transport"),
            InitError::Init(status) => self.unavailable(&format!("cannot start: {status}")),
        })
    }

    fn listen(&self, worker: &mut Worker, addresses: &[IpAddr]) -> Result<(Listeners, u16), Error> {
        let ports: Vec<u16> = match self.listen_ports {
            // From the top, because UCX's `tcp` fills the range from the bottom.
            Some(range) => range.ports().rev().collect(),
            None => vec![0; ANY_PORT_TRIES as usize],
        };
        for port in ports {
            let (listeners, port) = match side::listen(addresses, port) {
                Ok(bound) => bound,
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => continue,
                Err(error) => return Err(self.unavailable(&format!("cannot listen: {}", link_error(&error)))),
            };
            if self.addressing == Addressing::WorkerAddress {
                return Ok((listeners, port));
            }
            // That was only to find the port, as UCX logs an error for each one that is taken.
            drop(listeners);
            match addresses.iter().try_for_each(|&ip| worker.listen(SocketAddr::new(ip, port))) {
                Ok(()) => return Ok((Listeners::default(), port)),
                Err(Status::BUSY) => worker.stop_listening(),
                Err(status) => return Err(self.unavailable(&format!("cannot listen: {status}"))),
            }
        }
        Err(self.unavailable("has no free port to listen on"))
    }

    fn unavailable(&self, what: &str) -> Error {
        Error::new(ErrorKind::Unavailable, Phase::Setup, self.explain(what))
    }

    fn explain(&self, what: &str) -> String {
        let mut settings: Vec<String> = env::vars_os()
            .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"UCX_"))
            .map(|(name, value)| format!("{}=\"{}\"", name.display(), value.display()))
            .collect();
        settings.sort();
        settings.extend(self.options.iter().map(|(name, value)| format!("option {name}=\"{value}\"")));
        settings
            .push(self.interfaces.as_ref().map_or("automatic interfaces".into(), |it| format!("interfaces \"{it}\"")));
        settings.extend(self.devices.iter().map(|devices| format!("RDMA devices \"{devices}\"")));
        settings.extend(self.listen_ports.map(|ports| format!("listen ports {ports}")));
        format!("UCX {} {what}; the settings are {}", version(), settings.join(", "))
    }
}

fn network_devices(resources: &[Resource]) -> Vec<&str> {
    let network = resources.iter().filter(|resource| resource.used && resource.is_network());
    let mut devices: Vec<&str> = network.map(|resource| &*resource.device).collect();
    devices.sort_unstable();
    devices.dedup();
    devices
}

fn join(items: impl Iterator<Item = String>, separator: &str) -> String {
    items.collect::<Vec<_>>().join(separator)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ucx_is_told_the_number_of_peers_unless_the_user_has() {
        let told = |builder: UcxBuilder| {
            let builder = builder.interfaces(InterfaceFilter::loopback()).option("TLS", "tcp");
            let options = builder.options_for(&builder.survey().unwrap());
            builder.open(&options).unwrap();
            options.into_iter().filter(|(name, _)| name == "NUM_EPS").map(|(_, value)| value).collect::<Vec<_>>()
        };
        assert_eq!(told(UcxTransport::builder().expected_peers(4096)), ["4096"]);
        assert_eq!(told(UcxTransport::builder().expected_peers(4096).option("NUM_EPS", "8")), ["8"]);
    }
}
