//! What the kernel knows of the other end of a TCP connection.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

const SYN_SENT: u8 = 2;
const CLOSE: u8 = 7;
/// Linux answers a connection's window probes at most twice a second. Their intervals double, so after one that a live
/// host has ignored, the next is answered within 1.5 s of its last answer.
const IGNORED_PROBE_MS: u32 = 2000;

/// Whether the peer's kernel has answered all that this one has sent it: see `Transport::host_answers`. `None` once the
/// connection has ended, which the next poll reports.
pub fn host_answers(socket: impl AsFd) -> Option<bool> {
    // SAFETY: the fields are plain integers, for which zero is valid.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (socket, mut len) = (socket.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: `info` is valid for `len` bytes.
    if unsafe { libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len) } < 0 {
        return None;
    }
    let silence_ms = info.tcpi_last_ack_recv;
    // A flow always has data under way, but sends it within a round trip of an acknowledgement. And a host with no room
    // answers each retransmission without acknowledging it.
    let data_unanswered =
        info.tcpi_unacked > 0 && silence_ms > info.tcpi_last_data_sent.saturating_add(info.tcpi_rtt / 1000);
    // The kernel also counts as a probe each try at data that cannot leave this host.
    let probe_unanswered = info.tcpi_probes > 0 && silence_ms > IGNORED_PROBE_MS;
    match info.tcpi_state {
        SYN_SENT => Some(false),
        CLOSE => None,
        _ => Some(!data_unanswered && !probe_unanswered),
    }
}
