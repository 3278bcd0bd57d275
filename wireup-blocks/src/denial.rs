//! Why one end of a transfer will not, or no longer, take part.

use std::fmt;

use wireup_core::internal::{Decoded, Malformed, Put, Reader};

/// The numbers are places in the list of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Denial {
    UnknownKey(u32),
    /// With the region's length.
    OutOfBounds(u32, u64),
    NotAllowed(u32),
    Revoked,
    Crowded,
}

impl Denial {
    pub fn encode(self) -> Vec<u8> {
        let (code, block, len) = match self {
            Denial::UnknownKey(block) => (1, block, 0),
            Denial::OutOfBounds(block, len) => (2, block, len),
            Denial::NotAllowed(block) => (3, block, 0),
            Denial::Revoked => (4, 0, 0),
            Denial::Crowded => (5, 0, 0),
        };
        let mut out = Vec::new();
        out.u8(code).u32(block).u64(len);
        out
    }

    /// An empty header denies nothing.
    pub fn decode(header: &[u8]) -> Decoded<Option<Denial>> {
        let [code, rest @ ..] = header else { return Ok(None) };
        let mut reader = Reader(rest);
        let (block, len) = (reader.u32()?, reader.u64()?);
        Ok(Some(match code {
            1 => Denial::UnknownKey(block),
            2 => Denial::OutOfBounds(block, len),
            3 => Denial::NotAllowed(block),
            4 => Denial::Revoked,
            5 => Denial::Crowded,
            _ => return Err(Malformed("it denies a transfer on unknown grounds")),
        }))
    }
}

/// It goes on from the name of the agent that denies.
impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Denial::UnknownKey(block) => {
                write!(
                    f,
                    "has no region with the key of block {block}: it has been deregistered, or is another agent's"
                )
            }
            Denial::OutOfBounds(block, len) => {
                write!(f, "finds block {block} out of bounds: its region has {len} bytes")
            }
            Denial::NotAllowed(block) => write!(f, "has not exported the region of block {block} for that direction"),
            Denial::Revoked => f.write_str("has deregistered a region during the transfer"),
            Denial::Crowded => f.write_str("holds as many notifications as it can, and has to take some first"),
        }
    }
}
