//! Finding this machine's RDMA ports.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use wireup_core::{Error, ErrorKind, Phase};

use crate::choice::{DeviceList, GidEntry};
use crate::ffi::{self, Device};
use crate::ports::{Listed, Policy, Port, Tables, UNCONNECTED};
use crate::service;

pub(crate) struct Found {
    pub(crate) port: Port,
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

fn no_library(why: &str) -> Error {
    let remedy = "install libibverbs 32 or later and its providers (ibverbs-providers), or name its folder in \
                  LD_LIBRARY_PATH; or set WIREUP_TRANSPORT=tcp";
    Error::new(ErrorKind::Unavailable, Phase::Setup, format!("there is no RDMA here, since {why}: {remedy}"))
}

/// Every port, those that are named in the list's order.
pub(crate) fn find(list: Option<&DeviceList>, policy: Policy) -> Result<Vec<Found>, Error> {
    const UNNAMED: &str = "not named by WIREUP_RDMA_DEVICES";
    ffi::load().map_err(no_library)?;
    let position = |name: &str, port| list.map_or(Some(0), |list| list.position(name, port));
    let relaxed = service::relaxes_ordering(policy.tuning);
    let mut devices = match Device::list(|name| position(name, None).is_some(), relaxed) {
        Ok(devices) if devices.is_empty() => return Err(no_rdma("libibverbs finds no device")),
        Ok(devices) => devices,
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Err(no_rdma("the kernel offers no verbs")),
        Err(error) => return Err(no_rdma(&error.to_string())),
    };
    devices.sort_by(|a, b| a.0.cmp(&b.0));
    let (mut listed, mut opened) = (Vec::new(), BTreeMap::new());
    for (name, device) in devices {
        let device = match device.map_or(Err(UNNAMED.into()), |device| device.map_err(|error| cannot_open(&error))) {
            Ok(device) => device,
            Err(why) => {
                listed.push(Listed { position: position(&name, None), name, tables: Err(why) });
                continue;
            }
        };
        for number in 1..=device.ports {
            let position = position(&name, Some(number));
            let tables = position.map_or(Err(UNNAMED.into()), |_| tables(&device, number));
            let name = if number == 1 { name.clone() } else { format!("{name}:{number}") };
            opened.insert(name.clone(), (device.clone(), number));
            listed.push(Listed { name, position, tables });
        }
    }
    let found = |(port, entry): (Port, Option<GidEntry>)| {
        let usable =
            entry.zip(opened.remove(&port.name)).map(|(entry, (device, number))| Usable { device, number, entry });
        Found { port, usable }
    };
    Ok(policy.judge(listed).into_iter().map(found).collect())
}

fn cannot_open(error: &io::Error) -> String {
    if crate::locked::is_shortage(error) {
        return format!("cannot be opened: {error}; check its permissions, and the locked-memory limit (ulimit -l)");
    }
    format!("cannot be opened: {error}; check /dev/infiniband and its permissions")
}

fn tables(device: &Device, number: u8) -> Result<Tables, String> {
    if !device.has_connected_queue_pairs {
        return Err(UNCONNECTED.into());
    }
    let facts = device.port(number).map_err(|error| format!("cannot be queried: {error}"))?;
    let keys = if facts.ethernet { Vec::new() } else { device.partition_keys(number) };
    Ok(Tables { facts, gids: device.gids(number), keys })
}
