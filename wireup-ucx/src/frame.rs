//! The head of every active message.

/// Kind, link, and eight bytes that depend on the kind.
pub const HEAD_BYTES: usize = 17;

/// A place in the packets of one direction of a link. It counts [`weight`], and wraps.
pub type Position = u32;

/// What a packet adds to the position: its bytes, and an allowance for the headers under them.
#[inline]
pub fn weight(len: usize) -> Position {
    len as Position + 64
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// The first message each way. It names the sender's end of the link, and a proof from the locator follows.
    Open { sender: u64 },
    /// A packet follows, or nothing if the sender has closed the link. `seen` is how far the sender has received.
    Packet { position: Position, seen: Position },
    /// A bulk follows.
    Bulk { label: u64 },
    /// Says nothing. That UCX has taken it shows that the messages before it have left.
    Trailer,
}

impl Head {
    /// `link` is the receiver's name for the link.
    #[inline]
    pub fn encode(self, link: u64) -> [u8; HEAD_BYTES] {
        let (kind, word) = match self {
            Head::Open { sender } => (1, sender),
            Head::Packet { position, seen } => (2, u64::from(position) | u64::from(seen) << 32),
            Head::Bulk { label } => (3, label),
            Head::Trailer => (4, 0),
        };
        let mut bytes = [kind; HEAD_BYTES];
        bytes[1..9].copy_from_slice(&link.to_le_bytes());
        bytes[9..].copy_from_slice(&word.to_le_bytes());
        bytes
    }

    /// The head, the link, and what follows.
    #[inline]
    pub fn decode(bytes: &[u8]) -> Option<(Head, u64, &[u8])> {
        let (kind, rest) = bytes.split_first()?;
        let (link, rest) = rest.split_first_chunk()?;
        let (word, rest) = rest.split_first_chunk()?;
        let word = u64::from_le_bytes(*word);
        let head = match kind {
            1 => Head::Open { sender: word },
            2 => Head::Packet { position: word as Position, seen: (word >> 32) as Position },
            3 => Head::Bulk { label: word },
            4 => Head::Trailer,
            _ => return None,
        };
        Some((head, u64::from_le_bytes(*link), rest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_bytes() {
        let heads = [
            (Head::Open { sender: 0x0102 }, [1, 7, 0, 0, 0, 0, 0, 0, 0, 2, 1, 0, 0, 0, 0, 0, 0]),
            (Head::Packet { position: 5, seen: 6 }, [2, 7, 0, 0, 0, 0, 0, 0, 0, 5, 0, 0, 0, 6, 0, 0, 0]),
            (Head::Bulk { label: 9 }, [3, 7, 0, 0, 0, 0, 0, 0, 0, 9, 0, 0, 0, 0, 0, 0, 0]),
            (Head::Trailer, [4, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
        ];
        for (head, bytes) in heads {
            assert_eq!(head.encode(7), bytes);
            assert_eq!(Head::decode(&bytes), Some((head, 7, &[][..])));
            assert_eq!(Head::decode(&bytes[..HEAD_BYTES - 1]), None);
        }
        assert_eq!(Head::decode(&[9; HEAD_BYTES]), None);
    }
}
