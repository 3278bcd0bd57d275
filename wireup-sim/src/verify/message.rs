//! The messages of the models. Every header and every payload differs, and no piece of a payload is like another.

use crate::oracle::invariant::Breach;
use crate::oracle::invariant::Invariant::{I5, I6, I11};

pub const SMALL: usize = 8;
/// More than a new connection has credit for, so it waits for some.
pub const MEDIUM: usize = 9 << 10;
/// More than goes into the stream, so it is announced, and pulled in two pieces.
pub const PULLED: usize = wireup_core::EAGER_BYTES + 1024;
const MARK: &[u8; 4] = b"mark";

pub fn header(from: u8, number: u8, len: usize) -> Vec<u8> {
    [&MARK[..], &[from, number], &(len as u16).to_le_bytes()].concat()
}

pub fn payload(from: u8, number: u8, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).take(len).map(|at| at ^ (from << 4 | number)).collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

/// The sender and the number of each message whose header is in `packet`.
pub fn headers_in(packet: &[u8]) -> impl Iterator<Item = (u8, u8)> {
    packet.windows(MARK.len() + 2).filter(|window| window.starts_with(MARK)).map(|window| (window[4], window[5]))
}

/// Demands that a header and a payload are message `number` of `from`.
pub fn check(got_header: &[u8], got: &[u8], from: u8, number: u8) -> Result<(), Breach> {
    let (len, named) = (got.len(), headers_in(got_header).next().map_or(0, |header| header.1));
    if got != payload(from, number, len) {
        let invariant = if named > number { I11 } else { I6 };
        return Err(invariant.broken(format!(
            "message {number} is due, and a receive gets the header of message {named} and another payload"
        )));
    }
    I5.require(got_header == header(from, number, len), || {
        format!("message {number} arrives with {len} bytes, and the header of message {named}: {:?}", got_header)
    })
}
