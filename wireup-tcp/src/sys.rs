//! The few system calls that `std`, `mio` and `socket2` do not offer.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};

use socket2::Socket;

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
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
