//! The few system calls that `std`, `mio` and `socket2` do not offer.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

use socket2::Socket;

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// One address of one interface, as the kernel lists it.
pub(crate) struct Assigned {
    pub(crate) name: String,
    pub(crate) ip: IpAddr,
    pub(crate) prefix: u8,
    pub(crate) flags: c_int,
}

pub(crate) fn addresses() -> io::Result<Vec<Assigned>> {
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
    check(unsafe { libc::getifaddrs(&mut list) })?;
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
            found.push(Assigned { name, ip: address, prefix: prefix as u8, flags: entry.ifa_flags as c_int });
        }
        libc::freeifaddrs(list);
    }
    Ok(found)
}

/// Zero if there is no such interface.
pub(crate) fn interface_index(name: &str) -> u32 {
    // SAFETY: the name is a C string that outlives the call.
    std::ffi::CString::new(name).map_or(0, |name| unsafe { libc::if_nametoindex(name.as_ptr()) })
}

pub(crate) fn host_name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the length given is within the buffer, and leaves its last zero alone.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}

/// The soft and the hard limit.
pub(crate) fn descriptor_limits() -> (libc::rlim_t, libc::rlim_t) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is a valid place for the result.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
    (limit.rlim_cur, limit.rlim_max)
}

fn set_flag(socket: &Socket, level: c_int, option: c_int, on: bool) -> io::Result<()> {
    let on = c_int::from(on);
    let len = size_of_val(&on) as libc::socklen_t;
    // SAFETY: the value is valid for `len` bytes.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const on).cast(), len) })
}

/// Leaves the choice of port to `connect`, which can give one port to many destinations.
pub(crate) fn defer_port_choice(socket: &Socket) -> io::Result<()> {
    set_flag(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, true)
}

/// Makes [`arrival_interface`] work for the sockets that a listener at `address` accepts.
pub(crate) fn record_arrivals(listener: &Socket, address: SocketAddr) -> io::Result<()> {
    match address {
        SocketAddr::V4(_) => set_flag(listener, libc::IPPROTO_IP, libc::IP_PKTINFO, true),
        SocketAddr::V6(_) => set_flag(listener, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, true),
    }
}

/// The index of the interface by which a connection from `peer` came.
pub(crate) fn arrival_interface(socket: &Socket, peer: SocketAddr) -> Option<u32> {
    // The answer is one control message: an `in_pktinfo`, whose first word is the index, or an `in6_pktinfo`.
    #[repr(C)]
    struct Control(libc::cmsghdr, [u32; 6]);
    let (level, option, kind, word) = match peer {
        SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_PKTOPTIONS, libc::IP_PKTINFO, 0),
        SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_2292PKTOPTIONS, libc::IPV6_PKTINFO, 4),
    };
    // SAFETY: both fields are plain integers, for which zero is valid.
    let mut control: Control = unsafe { std::mem::zeroed() };
    let mut len = size_of::<Control>() as libc::socklen_t;
    // SAFETY: `control` is valid for `len` bytes.
    check(unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, (&raw mut control).cast(), &mut len) }).ok()?;
    (control.0.cmsg_type == kind).then_some(control.1[word])
}

/// Undoes what an accepted IPv6 socket inherits from [`record_arrivals`], which makes the kernel clone every segment.
pub(crate) fn stop_recording(socket: &Socket) -> io::Result<()> {
    set_flag(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, false)
}

/// Resets the connection now. Closing would wait for the last copy of the descriptor, which a forked child may hold.
pub(crate) fn disconnect(socket: &Socket) -> io::Result<()> {
    let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
    // SAFETY: the address is valid for the length given.
    check(unsafe { libc::connect(socket.as_raw_fd(), &nowhere, size_of_val(&nowhere) as libc::socklen_t) })
}

fn queued(socket: &Socket, request: libc::Ioctl) -> usize {
    let mut bytes: c_int = 0;
    // SAFETY: both requests used here write one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), request, &mut bytes) };
    bytes as usize
}

/// What the kernel has been given and has not sent. A FIN counts as one byte.
pub(crate) fn unsent_bytes(socket: &Socket) -> usize {
    queued(socket, libc::SIOCOUTQNSD as _)
}

/// What the kernel has been given and the peer's kernel has not acknowledged. A FIN counts as one byte.
pub(crate) fn unacknowledged_bytes(socket: &Socket) -> usize {
    queued(socket, libc::TIOCOUTQ)
}

pub(crate) fn poll_descriptor(poll: &mio::Poll) -> BorrowedFd<'_> {
    // SAFETY: `poll` owns the descriptor, and is borrowed for as long as the result.
    unsafe { BorrowedFd::borrow_raw(poll.as_raw_fd()) }
}

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells the process that made something from a forked child with a copy of it, without a system call.
#[derive(Clone, Copy)]
pub(crate) struct Owner(u32);

impl Owner {
    pub(crate) fn this_process() -> Owner {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| {
            // SAFETY: the handler only touches an atomic, which is allowed between fork and exec.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        });
        Owner(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub(crate) fn is_elsewhere(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}
