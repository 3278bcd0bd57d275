//! What only the kernel's routing socket tells: when addresses change, and which of them will last.

#![allow(unsafe_code)]

use std::io::{self, Read};
use std::net::IpAddr;
use std::os::fd::{AsRawFd, RawFd};

use socket2::{Domain, Socket, Type};

use crate::unshared::Unshared;

const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();
/// An `ifinfomsg`, the longest header of a body. All zero, it asks for everything of any kind.
pub(crate) const LINK_HEADER_BYTES: usize = 16;
/// A router's table is cut short here.
const MAX_DUMPED: usize = 1 << 16;
/// The kernel fills no datagram of a dump beyond this.
const DATAGRAM_BYTES: usize = 32 << 10;
/// The most notifications that one call discards.
const NOTIFICATIONS_PER_DRAIN: usize = 1024;

/// How far an address can be relied on, best first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    #[default]
    Stable,
    /// One of IPv6's privacy addresses, which are replaced every few hours.
    Temporary,
    /// Its preferred lifetime is over.
    Deprecated,
    /// Duplicate address detection has not ended, so it cannot be bound yet.
    Tentative,
    /// Another host has it.
    Duplicate,
}

fn open() -> io::Result<Socket> {
    Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW.nonblocking(), Some(libc::NETLINK_ROUTE.into()))
}

/// Becomes readable when an address or an interface changes.
pub struct Watch(Unshared<Socket>);

impl Watch {
    pub fn open() -> io::Result<Watch> {
        let socket = Unshared::open(open)?;
        // SAFETY: the structure is plain integers, for which zero is valid.
        let mut address: libc::sockaddr_nl = unsafe { std::mem::zeroed() };
        address.nl_family = libc::AF_NETLINK as libc::sa_family_t;
        address.nl_groups = (libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR) as u32;
        let len = size_of_val(&address) as libc::socklen_t;
        // SAFETY: `address` is valid for `len` bytes.
        match unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) } {
            0 => Ok(Watch(socket)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Discards the notifications unread: the caller lists the addresses afresh, so one that was lost does no harm.
    /// Says whether none is left.
    pub fn drain(&self) -> bool {
        let is_empty = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        (0..NOTIFICATIONS_PER_DRAIN).any(|_| (&*self.0).read(&mut [0; 64]).is_err_and(is_empty))
    }
}

impl AsRawFd for Watch {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// The addresses that are not stable, each with the index of its interface.
pub fn unstable_addresses() -> io::Result<Vec<(u32, IpAddr, Standing)>> {
    dump(libc::RTM_GETADDR, |body| read_address(body).filter(|address| address.2 != Standing::Stable))
}

/// Asks for all of something, and gives what `read` makes of each answer's body.
pub(crate) fn dump<T>(kind: u16, mut read: impl FnMut(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
    let mut request = [0; HEADER_BYTES + LINK_HEADER_BYTES];
    request[..4].copy_from_slice(&((HEADER_BYTES + LINK_HEADER_BYTES) as u32).to_ne_bytes());
    request[4..6].copy_from_slice(&kind.to_ne_bytes());
    request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    let mut socket = open()?;
    socket.send(&request)?;
    let (mut found, mut datagram) = (Vec::new(), vec![0; DATAGRAM_BYTES]);
    // The kernel writes each part of a dump within the call that reads the one before, so no read has to wait.
    while found.len() < MAX_DUMPED {
        let len = socket.read(&mut datagram)?;
        let length = |rest: &[u8]| Some(u32::from_ne_bytes(*rest.first_chunk()?) as usize);
        for message in split(&datagram[..len], HEADER_BYTES, length) {
            if i32::from(u16::from_ne_bytes([message[4], message[5]])) < libc::NLMSG_MIN_TYPE {
                return Ok(found);
            }
            found.extend(read(&message[HEADER_BYTES..]));
        }
    }
    Ok(found)
}

/// The attributes of a message, or the next hops of a route, with their four bytes of header.
pub(crate) fn records(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    split(bytes, 4, |rest| Some(u16::from_ne_bytes(*rest.first_chunk()?).into()))
}

pub(crate) fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    Some(&records(attributes).find(|found| found[2..4] == kind.to_ne_bytes())?[4..])
}

/// The messages of a datagram, or the attributes of a message: each begins with its length, and is aligned to 4 bytes.
fn split(mut rest: &[u8], least: usize, length: fn(&[u8]) -> Option<usize>) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let item = rest.get(..length(rest).filter(|&len| len >= least)?)?;
        rest = rest.get(item.len().next_multiple_of(4)..).unwrap_or_default();
        Some(item)
    })
}

fn read_address(body: &[u8]) -> Option<(u32, IpAddr, Standing)> {
    let (&[_family, _prefix, flags, _scope, a, b, c, d], attributes) = body.split_first_chunk()?;
    let value = |kind| attribute(attributes, kind);
    // On a point-to-point link the second is the other end's.
    let bytes = value(libc::IFA_LOCAL).or(value(libc::IFA_ADDRESS))?;
    let ip = <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?;
    let has = |flag: u32| u32::from(flags) & flag != 0;
    let standing = match () {
        _ if has(libc::IFA_F_DADFAILED) => Standing::Duplicate,
        _ if has(libc::IFA_F_TENTATIVE) && !has(libc::IFA_F_OPTIMISTIC) => Standing::Tentative,
        _ if has(libc::IFA_F_DEPRECATED) => Standing::Deprecated,
        // In IPv4 that bit marks a secondary address.
        _ if has(libc::IFA_F_TEMPORARY) && ip.is_ipv6() => Standing::Temporary,
        _ => Standing::Stable,
    };
    Some((u32::from_ne_bytes([a, b, c, d]), ip, standing))
}
