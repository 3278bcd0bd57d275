//! Finding this machine's RDMA ports.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use wireup_core::transport::MAX_NICS;
use wireup_core::{Error, ErrorKind, InterfaceFilter, Phase};

use crate::choice::{DeviceList, Fabric, GidEntry, choose_gid};
use crate::ffi::Device;
use crate::host::Address;

/// One port of an RDMA device, and whether a transport would use it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Port {
    /// The device's name, followed by the port's number unless that is 1: `mlx5_0`, `mlx4_0:2`.
    pub name: String,
    /// `InfiniBand`, `RoCE v2` or `RoCE v1`; `Ethernet` if it has no GID, and `unknown` if it was not opened.
    pub link_layer: &'static str,
    /// The GID that would be used, as an IPv4 address if it stands for one.
    pub gid: Option<IpAddr>,
    /// That GID's place in the port's table.
    pub gid_index: Option<u32>,
    /// The port's active MTU, or 0 if it is not known.
    pub mtu_bytes: u32,
    /// Whether it would be a rail.
    pub used: bool,
    /// Why, or why not.
    pub reason: String,
}

pub(crate) struct Found {
    pub(crate) port: Port,
    /// Which item of the device list names it.
    pub(crate) position: Option<usize>,
    pub(crate) usable: Option<Usable>,
}

pub(crate) struct Usable {
    pub(crate) device: Arc<Device>,
    pub(crate) number: u8,
    pub(crate) entry: GidEntry,
}

fn no_rdma(cause: &str) -> Error {
    let remedy = "check that `ibv_devices` lists a device, that its driver and ib_uverbs are loaded, that its provider \
                  is installed (ibverbs-providers), and in a container that /dev/infiniband is passed in; or set \
                  WIREUP_TRANSPORT=tcp";
    Error::new(
        ErrorKind::Unavailable,
        Phase::Setup,
        format!("verbs was asked for, but there is no RDMA here ({cause}): {remedy}"),
    )
}

/// Every port, those that are named in the list's order.
pub(crate) fn find(
    list: Option<&DeviceList>,
    filter: Option<&InterfaceFilter>,
    addresses: &[Address],
) -> Result<Vec<Found>, Error> {
    const UNNAMED: &str = "not named by WIREUP_RDMA_DEVICES";
    let position = |name: &str, port| list.map_or(Some(0), |list| list.position(name, port));
    let mut devices = match Device::list(|name| position(name, None).is_some()) {
        Ok(devices) if devices.is_empty() => return Err(no_rdma("libibverbs finds no device")),
        Ok(devices) => devices,
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Err(no_rdma("the kernel offers no verbs")),
        Err(error) => return Err(no_rdma(&error.to_string())),
    };
    devices.sort_by(|a, b| a.0.cmp(&b.0));
    let preferred = |entry: &GidEntry| {
        let interface = addresses.iter().find(|address| address.interface_index == entry.interface_index);
        let name = interface.map_or("", |address| &address.interface);
        filter.is_some_and(|filter| filter.allows(name, entry.gid.to_canonical()))
    };
    let mut all = Vec::new();
    for (name, device) in devices {
        let unused = |name: String, position, reason: String| {
            let port =
                Port { name, link_layer: "unknown", gid: None, gid_index: None, mtu_bytes: 0, used: false, reason };
            Found { port, position, usable: None }
        };
        match device {
            None => all.push(unused(name, None, UNNAMED.into())),
            Some(Err(error)) => all.push(unused(name.clone(), position(&name, None), cannot_open(&error))),
            Some(Ok(device)) => all.extend((1..=device.ports).map(|number| {
                let label = if number == 1 { name.clone() } else { format!("{name}:{number}") };
                let mut found = unused(label, position(&name, Some(number)), UNNAMED.into());
                if found.position.is_some() {
                    match examine(&device, number, &mut found.port, preferred) {
                        Ok(entry) => found.usable = Some(Usable { device: device.clone(), number, entry }),
                        Err(reason) => found.port.reason = reason,
                    }
                }
                found
            })),
        }
    }
    all.sort_by_key(|found| found.position.unwrap_or(usize::MAX));
    for found in all.iter_mut().filter(|found| found.port.used).skip(MAX_NICS) {
        (found.usable, found.port.used) = (None, false);
        found.port.reason = format!("only the first {MAX_NICS} ports are used");
    }
    Ok(all)
}

fn cannot_open(error: &io::Error) -> String {
    if crate::locked::is_shortage(error) {
        return format!("cannot be opened: {error}; check its permissions, and the locked-memory limit (ulimit -l)");
    }
    format!("cannot be opened: {error}; check /dev/infiniband and its permissions")
}

/// Fills in what is known of a port. The error is why it is not used.
fn examine(
    device: &Device,
    number: u8,
    port: &mut Port,
    preferred: impl Fn(&GidEntry) -> bool,
) -> Result<GidEntry, String> {
    if !device.has_connected_queue_pairs {
        return Err("neither InfiniBand nor RoCE".into());
    }
    let facts = device.port(number).map_err(|error| format!("cannot be queried: {error}"))?;
    let entry = choose_gid(&device.gids(number), preferred);
    let bare = if facts.ethernet { "Ethernet" } else { Fabric::InfiniBand.name() };
    port.link_layer = entry.map_or(bare, |entry| entry.fabric.name());
    (port.gid, port.gid_index) = entry.map(|entry| (entry.gid.to_canonical(), entry.index)).unzip();
    port.mtu_bytes = facts.mtu_bytes;
    match entry {
        _ if facts.initializing => Err("not active: is a subnet manager running?".into()),
        _ if !facts.active => Err("down".into()),
        None => Err("has no GID: give its interface an IP address".into()),
        Some(entry) => {
            (port.used, port.reason) = (true, "active".into());
            Ok(entry)
        }
    }
}
