//! One stretch of writable memory, which can be cut into pieces and joined again without a copy.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};

use bytes::BytesMut;
use wireup_memory::Span;

pub(crate) enum Room {
    Own(BytesMut),
    Lent(Span),
}

impl Room {
    /// Takes the first `len` bytes off.
    pub fn split_to(&mut self, len: usize) -> Room {
        match self {
            Room::Own(bytes) => Room::Own(bytes.split_to(len)),
            Room::Lent(span) => Room::Lent(span.split_to(len)),
        }
    }

    /// Appends `next`, with a copy unless that is the following piece of the same memory.
    pub fn unsplit(self, next: Room) -> Room {
        match (self, next) {
            (Room::Own(mut bytes), Room::Own(next)) => {
                bytes.unsplit(next);
                Room::Own(bytes)
            }
            (Room::Lent(mut span), Room::Lent(next)) => match span.unsplit(next) {
                Ok(()) => Room::Lent(span),
                Err(next) => Room::copy_of(&[&span, &next]),
            },
            (first, next) => Room::copy_of(&[&first, &next]),
        }
    }

    pub fn copy_of(parts: &[&[u8]]) -> Room {
        Room::Own(bytes::Bytes::from(parts.concat()).into())
    }
}

impl Default for Room {
    fn default() -> Room {
        Room::Own(BytesMut::new())
    }
}

impl Deref for Room {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Room::Own(bytes) => bytes,
            Room::Lent(span) => span,
        }
    }
}

impl DerefMut for Room {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Room::Own(bytes) => bytes,
            Room::Lent(span) => span,
        }
    }
}

impl Clone for Room {
    fn clone(&self) -> Room {
        Room::Own(self[..].into())
    }
}

impl PartialEq for Room {
    fn eq(&self, other: &Room) -> bool {
        **self == **other
    }
}

impl Eq for Room {}

impl Hash for Room {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl fmt::Debug for Room {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Room({} bytes)", self.len())
    }
}
