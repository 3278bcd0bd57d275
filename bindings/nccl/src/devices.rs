//! Which NICs the plugin uses, and what NCCL is told of each.

use std::ffi::{CString, c_int};
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use wireup_agent::Builder;
use wireup_core::transport::TransportInfo;
use wireup_core::{Error, ErrorKind, Phase};

/// What NCCL's own sockets assume of a device that does not say.
const UNKNOWN_SPEED_MBPS: c_int = 10_000;

#[derive(Debug, PartialEq)]
pub struct Device {
    /// As its rails have it.
    pub name: String,
    pub label: CString,
    /// A virtual device has none.
    pub pci_path: Option<CString>,
    pub speed_mbps: c_int,
    pub port: c_int,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The settings of the `WIREUP_` variables, with NCCL's in the place of those that are unset.
pub fn settings(sysfs: &Path) -> Result<Builder, Error> {
    // Within a host NCCL has paths of its own, and comes here only if it is told to use the network.
    let mut builder = Builder::from_env()?.shared_memory(false).on_warning(crate::log::warn);
    let invalid = |problem: String| Error::new(ErrorKind::Settings, Phase::Setup, problem);
    if let (None, Some(names)) = (variable("WIREUP_INTERFACES"), variable("NCCL_SOCKET_IFNAME")) {
        builder = builder.interfaces(names.parse().map_err(|error| invalid(format!("NCCL_SOCKET_IFNAME: {error}")))?);
    }
    let is_verbs = variable("WIREUP_TRANSPORT").is_some_and(|transport| transport.eq_ignore_ascii_case("verbs"));
    if let (true, None, Some(list)) = (is_verbs, variable("WIREUP_RDMA_DEVICES"), variable("NCCL_IB_HCA")) {
        let active = active_ports(sysfs);
        let chosen: Vec<_> =
            active.iter().filter(|port| is_chosen(&list, port)).map(|it| format!("{}:{}", it.0, it.1)).collect();
        if chosen.is_empty() {
            return Err(invalid(format!("NCCL_IB_HCA={list} leaves none of the active RDMA ports: {active:?}")));
        }
        builder = builder.rdma_devices(chosen.join(","));
    }
    Ok(builder)
}

fn active_ports(sysfs: &Path) -> Vec<(String, String)> {
    let names = |folder: &Path| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect::<Vec<_>>()
    };
    let mut ports = Vec::new();
    for device in names(&sysfs.join("class/infiniband")) {
        let folder = sysfs.join("class/infiniband").join(&device).join("ports");
        let is_active =
            |port: &String| fs::read_to_string(folder.join(port).join("state")).is_ok_and(|it| it.contains("ACTIVE"));
        ports.extend(names(&folder).into_iter().filter(is_active).map(|port| (device.clone(), port)));
    }
    ports.sort();
    ports
}

/// The list has prefixes of names, each with a port or not. A leading `^` excludes them, and then `=` makes them exact.
fn is_chosen(list: &str, (device, port): &(String, String)) -> bool {
    let (excludes, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    let (is_exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    let names = |entry: &str| {
        let mut fields = entry.trim().split(':');
        let is_device = fields
            .next()
            .is_some_and(|name| name == device || (!is_exact && !name.is_empty() && device.starts_with(name)));
        is_device && fields.next().is_none_or(|number| number.is_empty() || number == port)
    };
    list.split(',').any(names) != excludes
}

/// One for each device, in order of name. Loopback counts only if there is nothing else.
pub fn list(info: &TransportInfo, sysfs: &Path) -> Vec<Device> {
    let is_far = |nic: &&wireup_core::transport::Nic| !nic.subnet.is_some_and(|(ip, _)| ip.is_loopback());
    let has_far = info.nics.iter().any(|nic| is_far(&nic));
    let mut names: Vec<_> = info.nics.iter().filter(|nic| !has_far || is_far(nic)).map(|nic| &*nic.name).collect();
    names.sort_unstable();
    names.dedup();
    names.into_iter().map(|name| describe(name, info.name == "verbs", sysfs)).collect()
}

fn describe(name: &str, is_rdma: bool, sysfs: &Path) -> Device {
    let (device, port) = name.split_once(':').unwrap_or((name, "1"));
    let folder = sysfs.join(if is_rdma { "class/infiniband" } else { "class/net" }).join(device);
    // A port's rate reads "400 Gb/sec (4X NDR)", and an interface's speed is in Mbit/s, or -1.
    let (file, unit) = if is_rdma { (format!("ports/{port}/rate"), 1000.0) } else { ("speed".into(), 1.0) };
    let number =
        fs::read_to_string(folder.join(file)).ok().and_then(|text| text.split_whitespace().next()?.parse::<f64>().ok());
    Device {
        name: name.into(),
        label: CString::new(name).unwrap_or_default(),
        pci_path: folder
            .join("device")
            .canonicalize()
            .ok()
            .and_then(|path| CString::new(path.into_os_string().into_vec()).ok()),
        speed_mbps: number.filter(|&speed| speed > 0.0).map_or(UNKNOWN_SPEED_MBPS, |speed| (speed * unit) as c_int),
        port: if is_rdma { port.parse().unwrap_or(1) } else { 0 },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nccls_list_of_adapters_means_what_it_does_to_nccl() {
        let ports = [("mlx5_1", "1"), ("mlx5_1", "2"), ("mlx5_10", "1")].map(|(a, b)| (a.to_owned(), b.to_owned()));
        for (list, expected) in [
            ("mlx5", [true, true, true]),
            ("mlx5_1", [true, true, true]),
            ("=mlx5_1", [true, true, false]),
            ("=mlx5_1:2, mlx5_10:1:0:0,", [false, true, true]),
            ("^=mlx5_1:1", [false, true, true]),
            ("^mlx5_1:", [false, false, false]),
        ] {
            assert_eq!(ports.each_ref().map(|port| is_chosen(list, port)), expected, "{list}");
        }
    }

    #[test]
    fn the_speed_and_the_pci_path_come_from_sysfs() {
        let folder = tempfile::tempdir().unwrap();
        let sysfs = folder.path().canonicalize().unwrap();
        let pci = sysfs.join("devices/pci0000:00/0000:00:01.0");
        for (path, text) in [
            ("class/infiniband/mlx5_0/ports/2/rate", "2.5 Gb/sec (1X SDR)\n"),
            ("class/infiniband/mlx5_0/ports/2/state", "4: ACTIVE\n"),
            ("class/infiniband/mlx5_0/ports/1/state", "1: DOWN\n"),
            ("class/net/eth0/speed", "25000\n"),
            ("class/net/veth0/speed", "-1\n"),
            ("devices/pci0000:00/0000:00:01.0/vendor", ""),
        ] {
            fs::create_dir_all(sysfs.join(path).parent().unwrap()).unwrap();
            fs::write(sysfs.join(path), text).unwrap();
        }
        for device in ["class/infiniband/mlx5_0/device", "class/net/eth0/device"] {
            std::os::unix::fs::symlink(&pci, sysfs.join(device)).unwrap();
        }
        let facts = |name, is_rdma| {
            let Device { pci_path, speed_mbps, port, .. } = describe(name, is_rdma, &sysfs);
            (pci_path.map(|path| Path::new(path.to_str().unwrap()) == pci), speed_mbps, port)
        };
        assert_eq!(facts("mlx5_0:2", true), (Some(true), 2500, 2));
        assert_eq!([facts("eth0", false), facts("veth0", false)], [(Some(true), 25_000, 0), (None, 10_000, 0)]);
        assert_eq!(active_ports(&sysfs), [("mlx5_0".to_owned(), "2".to_owned())]);
    }
}
