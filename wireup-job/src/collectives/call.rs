//! What ranks must agree on in a collective, and the header that carries it in each of its messages (I13).
//!
//! A barrier's header is empty, and that of a collective on vectors is `wireup-collective`'s, which has no role. Any other
//! has these fields, in little-endian order:
//!
//! | bytes | field |
//! | --- | --- |
//! | 1 | The operation: 1 for a broadcast, 2 for an allgather, 3 for a split |
//! | 4 | The root, or 0 |
//! | 1 | The type of the elements. It is 0, for plain bytes |
//! | 8 | A length that must agree. It is 0, as these operations have none |
//! | 1 | The [`Role`] of this message: 0 for a signal, 1 for data, 2 for an early word |
//! | 4 | How many more messages belong to this signal |

use std::fmt;

use wireup_core::Rank;

const CALL_BYTES: usize = 14;
const HEADER_BYTES: usize = CALL_BYTES + 5;

/// Which collective was called, with every argument that must be the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Call {
    Barrier,
    Broadcast {
        root: Rank,
    },
    Allgather,
    /// An allgather of colours and keys.
    Split,
    Vector(wireup_collective::Call),
}

/// What a message does in its collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// A step up or down the barrier's tree. An allgather's carries a piece of a table, and `more` pieces follow.
    Signal { more: u32 },
    /// A broadcast's bytes.
    Data,
    /// Only the call, for a parent whose signal is still to come.
    EarlyWord,
}

/// `wireup-collective` leaves the first bytes below 16 to us.
fn is_of_vector(header: &[u8]) -> bool {
    header.first() >= Some(&16)
}

impl Call {
    fn encode(self) -> [u8; CALL_BYTES] {
        let (operation, root) = match self {
            Call::Barrier | Call::Vector(_) => (0, 0),
            Call::Broadcast { root } => (1, root.0),
            Call::Allgather => (2, 0),
            Call::Split => (3, 0),
        };
        let mut bytes = [0; CALL_BYTES];
        bytes[0] = operation;
        bytes[1..5].copy_from_slice(&root.to_le_bytes());
        bytes
    }

    /// The call that a header is of, if this release knows it.
    pub fn of_header(header: &[u8]) -> Option<Call> {
        if header.is_empty() {
            return Some(Call::Barrier);
        }
        if is_of_vector(header) {
            return wireup_collective::Call::of_header(header).map(Call::Vector);
        }
        let bytes = header.get(..CALL_BYTES)?;
        let root = Rank(u32::from_le_bytes(bytes[1..5].try_into().ok()?));
        [Call::Broadcast { root }, Call::Allgather, Call::Split].into_iter().find(|call| call.encode() == bytes)
    }

    /// The same, for people.
    pub fn describe(header: &[u8]) -> String {
        Call::of_header(header).map_or("an unknown call".into(), |call| call.to_string())
    }

    #[inline]
    pub fn with_header<R>(self, role: Role, then: impl FnOnce(&[u8]) -> R) -> R {
        match self {
            Call::Barrier => return then(&[]),
            Call::Vector(call) => return then(&call.header()),
            _ => {}
        }
        let (role, more) = match role {
            Role::Signal { more } => (0, more),
            Role::Data => (1, 0),
            Role::EarlyWord => (2, 0),
        };
        let mut header = [0; HEADER_BYTES];
        header[..CALL_BYTES].copy_from_slice(&self.encode());
        header[CALL_BYTES] = role;
        header[CALL_BYTES + 1..].copy_from_slice(&more.to_le_bytes());
        then(&header)
    }
}

impl Role {
    pub fn of_header(header: &[u8]) -> Option<Role> {
        if header.is_empty() || is_of_vector(header) {
            return Some(Role::Signal { more: 0 });
        }
        let (role, more) = header.get(CALL_BYTES..)?.split_first()?;
        match (role, u32::from_le_bytes(more.try_into().ok()?)) {
            (0, more) => Some(Role::Signal { more }),
            (1, 0) => Some(Role::Data),
            (2, 0) => Some(Role::EarlyWord),
            _ => None,
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Call::Barrier => f.write_str("a barrier"),
            Call::Broadcast { root } => write!(f, "a broadcast from rank {root}"),
            Call::Allgather => f.write_str("an allgather"),
            Call::Split => f.write_str("a split"),
            Call::Vector(call) => call.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_are_pinned_and_a_barrier_has_none() {
        let broadcast = Call::Broadcast { root: Rank(0x0102) };
        let golden: [(Call, Role, &[u8]); 4] = [
            (Call::Barrier, Role::Signal { more: 0 }, &[]),
            (broadcast, Role::Data, &[1, 2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0]),
            (broadcast, Role::EarlyWord, &[1, 2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0]),
            (Call::Allgather, Role::Signal { more: 7 }, &[2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7, 0, 0, 0]),
        ];
        for (call, role, bytes) in golden {
            assert_eq!(call.with_header(role, <[u8]>::to_vec), bytes);
            assert_eq!((Call::of_header(bytes), Role::of_header(bytes)), (Some(call), Some(role)));
        }
    }

    #[test]
    fn a_call_that_differs_in_any_field_is_another_call() {
        for call in [Call::Broadcast { root: Rank(3) }, Call::Allgather, Call::Split] {
            let header = call.with_header(Role::Data, <[u8]>::to_vec);
            for at in 0..CALL_BYTES {
                let mut other = header.clone();
                other[at] ^= 1;
                assert_ne!(Call::of_header(&other), Some(call), "byte {at}");
            }
            assert!((1..HEADER_BYTES).all(|len| Role::of_header(&header[..len]).is_none()));
        }
    }
}
