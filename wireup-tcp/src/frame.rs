//! The framing. Each direction of a link is a greeting and then frames; integers are little-endian.
//!
//! ```text
//! greeting   89 'w' 'u' version
//! packet     01 length:u24 bytes
//! bulk       02 length:u24 label:u64 bytes
//! ```

/// Its first byte starts no text protocol and no TLS record, so most strangers are known by that byte.
pub(crate) const GREETING: [u8; 4] = [0x89, b'w', b'u', 1];
pub(crate) const PACKET_HEADER_BYTES: usize = 4;
pub(crate) const BULK_HEADER_BYTES: usize = 12;
pub(crate) const MAX_PACKET_BYTES: usize = 64 << 10;
pub(crate) const MAX_BULK_BYTES: usize = 1 << 20;

const PACKET: u8 = 1;
const BULK: u8 = 2;

pub(crate) fn packet_header(len: usize) -> [u8; PACKET_HEADER_BYTES] {
    ((len as u32) << 8 | u32::from(PACKET)).to_le_bytes()
}

pub(crate) fn bulk_header(label: u64, len: usize) -> [u8; BULK_HEADER_BYTES] {
    let mut header = [0; BULK_HEADER_BYTES];
    header[..4].copy_from_slice(&((len as u32) << 8 | u32::from(BULK)).to_le_bytes());
    header[4..].copy_from_slice(&label.to_le_bytes());
    header
}

/// What a run of bytes starts with.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    /// Nothing yet: it takes this many bytes in all to say more.
    Needs(usize),
    Packet(&'a [u8]),
    /// The header of a bulk, whose bytes follow.
    Bulk {
        label: u64,
        len: usize,
    },
}

/// Why a stream is not ours.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Garbage {
    #[error("the other end does not speak wireup's protocol")]
    Foreign,
    #[error("the other end speaks version {0} of wireup's TCP framing, and this end version {ours}", ours = GREETING[3])]
    Version(u8),
    #[error("the other end sent a frame of unknown kind {0}")]
    Kind(u8),
    #[error("the other end sent a frame of {len} bytes; the limits are 1 and {limit}")]
    Length { len: usize, limit: usize },
}

/// Checks byte number `position` of the greeting.
pub(crate) fn check_greeting(position: usize, byte: u8) -> Result<(), Garbage> {
    match position {
        _ if byte == GREETING[position] => Ok(()),
        3 => Err(Garbage::Version(byte)),
        _ => Err(Garbage::Foreign),
    }
}

#[inline]
pub(crate) fn parse(bytes: &[u8]) -> Result<Frame<'_>, Garbage> {
    let Some((header, rest)) = bytes.split_first_chunk() else { return Ok(Frame::Needs(PACKET_HEADER_BYTES)) };
    let len = (u32::from_le_bytes(*header) >> 8) as usize;
    let within = |limit| if (1..=limit).contains(&len) { Ok(()) } else { Err(Garbage::Length { len, limit }) };
    match header[0] {
        PACKET => {
            within(MAX_PACKET_BYTES)?;
            Ok(rest.get(..len).map_or(Frame::Needs(PACKET_HEADER_BYTES + len), Frame::Packet))
        }
        BULK => {
            within(MAX_BULK_BYTES)?;
            let bulk = |label: &[u8; 8]| Frame::Bulk { label: u64::from_le_bytes(*label), len };
            Ok(rest.first_chunk().map_or(Frame::Needs(BULK_HEADER_BYTES), bulk))
        }
        kind => Err(Garbage::Kind(kind)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        assert_eq!(packet_header(0x0102), [1, 2, 1, 0]);
        assert_eq!(bulk_header(7, 0x010203), [2, 3, 2, 1, 7, 0, 0, 0, 0, 0, 0, 0]);
    }

    #[test]
    fn a_bad_length_is_refused_from_its_first_four_bytes() {
        assert_eq!(parse(&packet_header(MAX_PACKET_BYTES)), Ok(Frame::Needs(4 + MAX_PACKET_BYTES)));
        assert!(parse(&packet_header(MAX_PACKET_BYTES + 1)).is_err());
        assert!(parse(&packet_header(0)).is_err());
        assert!(parse(&bulk_header(0, MAX_BULK_BYTES + 1)[..4]).is_err());
    }
}
