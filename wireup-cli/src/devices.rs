//! `wireup devices`.

use std::net::IpAddr;
use std::path::Path;

use serde::Serialize;
use wireup_group::{Builder, Error, InterfaceFilter, TransportKind};

use crate::environment::setting;
use crate::exit::Exit;
use crate::screen::{GOOD, PLAIN, Screen};

const RDMA_CLASS: &str = "/sys/class/infiniband";

#[derive(Serialize)]
struct Devices {
    transport: String,
    shared_memory: Device,
    interfaces: Vec<Device>,
    rdma: Vec<Device>,
    ucx: Vec<Device>,
    /// Why the list is empty or incomplete.
    #[serde(skip_serializing_if = "Option::is_none")]
    rdma_note: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ucx_note: Option<String>,
}

/// Shared memory, an interface's address, an RDMA port, or a UCX transport on one device.
#[derive(Debug, Default, Serialize)]
struct Device {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    address: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prefix: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    device: Option<String>,
    /// For an RDMA port: its link layer, and what else is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
    /// Whether its own transport would use it.
    used: bool,
    reason: String,
}

pub fn main(json: bool) -> Result<Exit, Error> {
    // This also refuses malformed settings, as a job would.
    let plan = Builder::from_env()?.plan();
    let (transport, shared_memory) = (plan.transport, shared_memory(plan.shared_memory));
    let filter = match setting("WIREUP_INTERFACES") {
        Some(filter) => Some(filter.parse()?),
        None => setting("WIREUP_ROOT").filter(|root| is_loopback(root)).map(|_| InterfaceFilter::loopback()),
    };
    let interface = |found: wireup_tcp::Interface| Device {
        name: found.name,
        address: Some(found.address),
        prefix: Some(found.prefix),
        used: found.used,
        reason: found.reason,
        ..Device::default()
    };
    let tcp = filter.iter().cloned().fold(wireup_tcp::TcpTransport::builder(), |tcp, filter| tcp.interfaces(filter));
    let interfaces = tcp.survey()?.into_iter().map(interface).collect();
    let (rdma, rdma_note) = match rdma_ports(filter.as_ref()) {
        Ok(ports) => (ports, None),
        Err(why) => (sysfs_ports(Path::new(RDMA_CLASS)).into_iter().map(|(port, _)| port).collect(), Some(why)),
    };
    let (ucx, ucx_note) = ucx_resources(filter).map_or_else(|why| (Vec::new(), Some(why)), |found| (found, None));
    let devices =
        Devices { transport: transport.to_string(), shared_memory, interfaces, rdma, ucx, rdma_note, ucx_note };

    let mut screen = Screen::for_stdout();
    if json {
        screen.line(serde_json::to_string(&devices).expect("every key is a string"));
    } else {
        let title = |text: &str, kind: TransportKind| {
            if kind == transport { text.to_owned() } else { format!("{text}, with WIREUP_TRANSPORT={kind}") }
        };
        draw(&mut screen, "Shared memory", std::slice::from_ref(&devices.shared_memory), None);
        draw(&mut screen, "Interfaces", &devices.interfaces, None);
        draw(&mut screen, &title("RDMA ports", TransportKind::Verbs), &devices.rdma, devices.rdma_note.as_deref());
        draw(&mut screen, &title("UCX transports", TransportKind::Ucx), &devices.ucx, devices.ucx_note.as_deref());
    }
    Ok(Exit::printing(&screen.finish()))
}

fn shared_memory(is_wanted: bool) -> Device {
    let (used, reason) = match is_wanted.then(wireup_shm::ShmTransport::open) {
        None => (false, "WIREUP_SHARED_MEMORY is off".to_owned()),
        Some(Err(error)) => (false, error.to_string()),
        Some(Ok(_)) => (true, "for ranks of this host and network namespace".to_owned()),
    };
    Device { name: "shm".into(), used, reason, ..Device::default() }
}

/// Whether a well-formed root is written as loopback, which confines a job to loopback.
fn is_loopback(root: &str) -> bool {
    let root = root.split_once("://").map_or(root, |(_, rest)| rest);
    let host = root.rsplit_once(':').map_or(root, |(host, _)| host).trim_matches([' ', '[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
}

fn draw(screen: &mut Screen, title: &str, devices: &[Device], note: Option<&str>) {
    screen.title(title);
    let place = |found: &Device| match (found.address, found.prefix) {
        (Some(address), Some(prefix)) => format!("{address}/{prefix}"),
        (Some(address), None) => address.to_string(),
        (None, _) => found.device.clone().unwrap_or_default(),
    };
    let name_width = devices.iter().map(|found| found.name.len()).max().unwrap_or(0);
    // One long IPv6 address should not push every reason to the right.
    let place_width = devices.iter().map(|found| place(found).len()).filter(|&len| len <= 18).max().unwrap_or(0);
    for found in devices {
        let (style, mark) = if found.used { (GOOD, "used") } else { (PLAIN, "-") };
        let label = format!("  {mark:4}  {:name_width$}  {:place_width$}  ", found.name, place(found));
        let detail = found.detail.as_ref().map(|detail| format!("{detail}: ")).unwrap_or_default();
        screen.item(style, &label, &(detail + &found.reason));
    }
    if let Some(note) = note.or(devices.is_empty().then_some("none")) {
        screen.item(PLAIN, "  ", note);
    }
}

#[cfg(feature = "verbs")]
fn rdma_ports(filter: Option<&InterfaceFilter>) -> Result<Vec<Device>, String> {
    let tuning = wireup_group::internal::rdma_tuning().map_err(|error| error.to_string())?;
    let mut builder = wireup_verbs::VerbsTransport::builder().tuning(tuning);
    if let Some(filter) = filter {
        builder = builder.interfaces(filter.clone());
    }
    if let Some(devices) = setting("WIREUP_RDMA_DEVICES") {
        builder = builder.devices(&devices);
    }
    let ports = builder.survey().map_err(|error| error.to_string())?;
    let device = |port: wireup_verbs::Port| {
        let gid = port.gid_index.map(|index| format!(", GID {index}")).unwrap_or_default();
        Device {
            port: Some(port.name.split_once(':').and_then(|(_, number)| number.parse().ok()).unwrap_or(1)),
            name: port.name,
            address: port.gid,
            detail: (port.mtu_bytes > 0).then(|| format!("{}{gid}, MTU {}", port.link_layer, port.mtu_bytes)),
            used: port.used,
            reason: port.reason,
            ..Device::default()
        }
    };
    Ok(ports.into_iter().map(device).collect())
}

#[cfg(not(feature = "verbs"))]
fn rdma_ports(_: Option<&InterfaceFilter>) -> Result<Vec<Device>, String> {
    let none = if sysfs_ports(Path::new(RDMA_CLASS)).is_empty() { "the kernel lists none, and " } else { "" };
    Err(format!("{none}this build lacks verbs: add --features verbs"))
}

#[cfg(any(feature = "ucx", feature = "ucx-system"))]
fn ucx_resources(filter: Option<InterfaceFilter>) -> Result<Vec<Device>, String> {
    let mut builder = wireup_ucx::UcxTransport::builder();
    if let Some(filter) = filter {
        builder = builder.interfaces(filter);
    }
    if let Some(devices) = setting("WIREUP_RDMA_DEVICES") {
        builder = builder.devices(&devices);
    }
    let device = |found: wireup_ucx::Resource| Device {
        name: found.transport,
        device: Some(found.device),
        used: found.used,
        reason: found.reason,
        ..Device::default()
    };
    Ok(builder.survey().map_err(|error| error.to_string())?.into_iter().map(device).collect())
}

#[cfg(not(any(feature = "ucx", feature = "ucx-system")))]
fn ucx_resources(_: Option<InterfaceFilter>) -> Result<Vec<Device>, String> {
    Err("this build lacks UCX: add --features ucx-system".into())
}

/// The names of the RDMA ports that are up, found with no RDMA library.
pub fn active_rdma_ports() -> Vec<String> {
    rdma_port_states().into_iter().filter_map(|(name, is_active)| is_active.then_some(name)).collect()
}

/// The name of each RDMA port, and whether it is up.
pub fn rdma_port_states() -> Vec<(String, bool)> {
    sysfs_ports(Path::new(RDMA_CLASS)).into_iter().map(|(port, is_active)| (port.name, is_active)).collect()
}

/// The ports that the kernel lists, and whether each is active.
fn sysfs_ports(class: &Path) -> Vec<(Device, bool)> {
    let entries = |folder: &Path| std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut ports = Vec::new();
    for device in entries(class) {
        for port in entries(&device.path().join("ports")) {
            let Ok(number) = port.file_name().to_string_lossy().parse() else { continue };
            let read = |file| std::fs::read_to_string(port.path().join(file)).unwrap_or_default().trim().to_owned();
            let state = read("state").rsplit(' ').next().unwrap_or_default().to_lowercase();
            let suffix = if number == 1 { String::new() } else { format!(":{number}") };
            let found = Device {
                name: format!("{}{suffix}", device.file_name().to_string_lossy()),
                port: Some(number),
                detail: Some(format!("{}, {}", read("link_layer"), read("rate"))),
                reason: format!("the port is {state}"),
                ..Device::default()
            };
            ports.push((found, state == "active"));
        }
    }
    ports.sort_by(|a, b| a.0.name.cmp(&b.0.name));
    ports
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_read_from_a_sysfs_tree() {
        let class = tempfile::tempdir().unwrap();
        for (port, state) in [("mlx4_0/ports/2", "1: DOWN\n"), ("mlx4_0/ports/1", "4: ACTIVE\n")] {
            let folder = class.path().join(port);
            std::fs::create_dir_all(&folder).unwrap();
            for (file, text) in [("state", state), ("link_layer", "InfiniBand\n"), ("rate", "56 Gb/sec (4X FDR)\n")] {
                std::fs::write(folder.join(file), text).unwrap();
            }
        }
        let ports = sysfs_ports(class.path());
        let found: Vec<_> = ports.iter().map(|(port, is_active)| (&*port.name, &*port.reason, *is_active)).collect();
        assert_eq!(found, [("mlx4_0", "the port is active", true), ("mlx4_0:2", "the port is down", false)]);
        assert_eq!(ports[0].0.detail.as_deref(), Some("InfiniBand, 56 Gb/sec (4X FDR)"));
    }

    #[test]
    fn loopback_roots_are_known_by_how_they_are_written() {
        assert!(["127.0.0.1:1", "tcp://localhost:1", "[::1]:1"].into_iter().all(is_loopback));
        assert!(!["10.0.0.1:1", "node:1", "[fd00::1]:1"].into_iter().any(is_loopback));
    }
}
