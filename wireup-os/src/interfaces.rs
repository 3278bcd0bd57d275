//! This machine's interfaces and addresses, as facts. Which of them to use is each transport's choice.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use wireup_core::Error;

use crate::errors::setup_error;

/// One address of one interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// Such as `eth0`, or an alias such as `eth0:1`.
    pub name: String,
    pub ip: IpAddr,
    /// The length of its subnet's prefix.
    pub prefix: u8,
    /// The interface's `IFF_*`.
    pub flags: c_int,
}

impl Address {
    /// Whether the interface is switched on, whatever its cable says.
    pub fn is_up(&self) -> bool {
        self.flags & libc::IFF_UP != 0
    }

    /// Whether it has a carrier at this moment.
    pub fn has_carrier(&self) -> bool {
        self.flags & libc::IFF_LOWER_UP != 0
    }

    /// Whether the kernel calls it operational, which can lag the carrier by a second.
    pub fn is_running(&self) -> bool {
        self.flags & libc::IFF_RUNNING != 0
    }
}

/// Every address at this moment, in the kernel's order.
pub fn list() -> Result<Vec<Address>, Error> {
    /// # Safety
    /// `address` is null, or points to a socket address that is as long as its family says.
    unsafe fn ip(address: *const libc::sockaddr) -> Option<IpAddr> {
        // SAFETY: the caller's promise; the family decides which type is read.
        unsafe {
            match c_int::from(address.as_ref()?.sa_family) {
                libc::AF_INET => {
                    Some(address.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr.to_ne_bytes().into())
                }
                libc::AF_INET6 => Some(address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into()),
                _ => None,
            }
        }
    }

    let mut list = std::ptr::null_mut();
    // SAFETY: `list` is a valid place for the result.
    if unsafe { libc::getifaddrs(&mut list) } < 0 {
        return Err(setup_error("list the network interfaces", &io::Error::last_os_error()));
    }
    let mut found = Vec::new();
    let mut next = list;
    // SAFETY: the entries, their names and their addresses are valid until the list is freed, which is done last.
    unsafe {
        while let Some(entry) = next.as_ref() {
            next = entry.ifa_next;
            let Some(address) = ip(entry.ifa_addr) else { continue };
            let prefix = match ip(entry.ifa_netmask) {
                Some(IpAddr::V4(mask)) => mask.to_bits().count_ones(),
                Some(IpAddr::V6(mask)) => mask.to_bits().count_ones(),
                None if address.is_ipv4() => 32,
                None => 128,
            };
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned();
            found.push(Address { name, ip: address, prefix: prefix as u8, flags: entry.ifa_flags as c_int });
        }
        libc::freeifaddrs(list);
    }
    Ok(found)
}

/// The names of all interfaces, with an address or without.
pub fn names() -> Vec<String> {
    let mut names = Vec::new();
    // SAFETY: the list ends with an entry that has no name, and is valid until it is freed, which is done last.
    unsafe {
        let list = libc::if_nameindex();
        if !list.is_null() {
            while let Some(name) = std::ptr::NonNull::new((*list.add(names.len())).if_name) {
                names.push(CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned());
            }
            libc::if_freenameindex(list);
        }
    }
    names
}

/// The device behind a name, which may be an alias such as `eth0:1`.
pub fn device(name: &str) -> &str {
    name.split_once(':').map_or(name, |(device, _)| device)
}

/// The kernel's number for an interface, or zero if there is no such interface.
pub fn index(name: &str) -> u32 {
    // SAFETY: the name is a C string that outlives the call.
    CString::new(name).map_or(0, |name| unsafe { libc::if_nametoindex(name.as_ptr()) })
}

fn in_sysfs(device: impl AsRef<Path>) -> PathBuf {
    Path::new("/sys/class/net").join(device)
}

/// The speed that a device reports, if it reports one.
pub fn speed_mbps(device: &str) -> Option<u32> {
    fs::read_to_string(in_sysfs(device).join("speed")).ok()?.trim().parse().ok()
}

/// Whether there is hardware behind it, as there is not behind a container bridge.
pub fn is_physical(device: &str) -> bool {
    in_sysfs(device).join("device").exists()
}

/// Whether it is a bridge with nothing behind it but this host's own containers or guests, as `docker0` is.
pub fn is_local_bridge(device: &str) -> bool {
    let Ok(ports) = fs::read_dir(in_sysfs(device).join("brif")) else { return false };
    // A card has a device; a bond or VLAN has something below it.
    let leads_out = |port: fs::DirEntry| {
        let entries = fs::read_dir(in_sysfs(port.file_name())).into_iter().flatten().flatten();
        entries
            .map(|entry| entry.file_name())
            .any(|name| name == "device" || name.as_encoded_bytes().starts_with(b"lower_"))
    };
    !ports.flatten().any(leads_out)
}

/// Whether two addresses are of one family, and agree in their first `prefix` bits.
pub fn same_subnet(a: IpAddr, b: IpAddr, prefix: u8) -> bool {
    let common = match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return false,
    };
    common >= prefix.into()
}

/// Whether it is in `169.254.0.0/16` or `fe80::/10`.
pub fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

#[test]
fn loopback_is_listed_with_its_subnet_and_state() {
    let all = list().unwrap();
    let lo = all.iter().find(|address| address.ip == IpAddr::from([127, 0, 0, 1])).unwrap();
    assert_eq!((&*lo.name, lo.prefix, index(&lo.name)), ("lo", 8, 1));
    assert!(lo.is_up() && lo.has_carrier() && lo.is_running() && !is_physical("lo"));
}
