//! The kinds of record that a link carries, on its socket or in its ring.

use wireup_core::transport::{LinkError, LinkErrorKind};

use crate::ring::{Corrupt, Memory, Reader};

/// A packet, or the end of one.
pub(crate) const PACKET: u8 = 1;
/// Some of a packet that is too long for one record.
pub(crate) const PART: u8 = 2;
/// A bulk's label and length. Its bytes follow in chunks.
pub(crate) const BULK: u8 = 3;
pub(crate) const CHUNK: u8 = 4;
/// A bulk that the reader is to copy out of the writer's memory.
pub(crate) const LOAN: u8 = 5;
/// How many more loans have been copied, whether all later ones are refused, and how many are asked for.
pub(crate) const ANSWER: u8 = 6;
/// The next record is in the ring that was last offered.
pub(crate) const SWITCH: u8 = 7;
/// The rest travel on the socket alone. This wakes the other end.
pub(crate) const BELL: u8 = 8;
/// It comes with a segment, in which its sender would like to be written to.
pub(crate) const OFFER: u8 = 9;
/// The link ends on purpose.
pub(crate) const BYE: u8 = 10;
/// The last offer is not taken up.
pub(crate) const DECLINE: u8 = 11;

/// The bytes of a record, which have to be copied out before anything is made of them.
pub(crate) trait Body {
    fn len(&self) -> usize;
    /// `into` has the record's length.
    fn copy_to(&self, into: &mut [u8]);

    /// The record as `N` numbers.
    fn numbers<const N: usize>(&self) -> Result<[u64; N], Corrupt> {
        if self.len() != 8 * N {
            return Err(Corrupt("a record has the wrong length for its kind"));
        }
        let mut bytes = [[0; 8]; N];
        self.copy_to(bytes.as_flattened_mut());
        Ok(bytes.map(u64::from_le_bytes))
    }
}

impl Body for [u8] {
    fn len(&self) -> usize {
        <[u8]>::len(self)
    }

    fn copy_to(&self, into: &mut [u8]) {
        into.copy_from_slice(self);
    }
}

/// The next record of a ring, and its length.
pub(crate) struct InRing<'a, M>(pub &'a Reader<M>, pub usize);

impl<M: Memory> Body for InRing<'_, M> {
    #[inline]
    fn len(&self) -> usize {
        self.1
    }

    #[inline]
    fn copy_to(&self, into: &mut [u8]) {
        self.0.read(into);
    }
}

impl From<Corrupt> for LinkError {
    #[cold]
    fn from(Corrupt(what): Corrupt) -> LinkError {
        LinkError::new(LinkErrorKind::Malformed, format!("the shared-memory link is corrupt: {what}"))
    }
}
