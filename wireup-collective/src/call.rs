//! What all ranks must agree on, and the header that carries it in every signal.
//!
//! | bytes | field, little-endian |
//! | --- | --- |
//! | 1 | The [`Kind`]. Values below 16 are left for other collectives that share the tree |
//! | 1 | The [`ElementType`] |
//! | 1 | The [`Reduction`], or 0 |
//! | 1 | The binary logarithm of the largest message, on which the schedule depends |
//! | 8 | The number of elements that all ranks know, or 0 |
//! | 4 | The root, or 0 |
//! | 8 | A digest of the uneven counts that all ranks know, or 0 |
//!
//! Zeros at its end are left out, so that a small signal fits one cache line.

use std::fmt;
use std::ops::Deref;

use smallvec::SmallVec;

use crate::element::{ElementType, Reduction};

const HEADER_BYTES: usize = 24;
/// No message is larger than 1 MiB.
pub(crate) const MAX_MESSAGE_SHIFT: u8 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Allreduce = 16,
    Reduce,
    ReduceScatter,
    Allgather,
    Broadcast,
    Gather,
    Scatter,
    Alltoall,
    GatherUneven,
    ScatterUneven,
    AlltoallUneven,
}

impl Kind {
    const ALL: [Kind; 11] = {
        use Kind::*;
        [
            Allreduce,
            Reduce,
            ReduceScatter,
            Allgather,
            Broadcast,
            Gather,
            Scatter,
            Alltoall,
            GatherUneven,
            ScatterUneven,
            AlltoallUneven,
        ]
    };

    /// Whether each count is known only to its sender and its receiver.
    #[inline]
    pub fn has_private_counts(self) -> bool {
        matches!(self, Kind::GatherUneven | Kind::ScatterUneven | Kind::AlltoallUneven)
    }
}

/// One rank's call of a collective: all that has to be the same on every rank. It displays as a phrase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    pub(crate) kind: Kind,
    pub(crate) root: u32,
    pub(crate) element: ElementType,
    pub(crate) count: u64,
    pub(crate) reduction: Option<Reduction>,
    pub(crate) message_shift: u8,
    pub(crate) digest: u64,
}

impl Call {
    /// What goes in front of each of its signals: at most 24 bytes.
    #[inline]
    pub fn header(&self) -> impl Deref<Target = [u8]> + use<> {
        let reduction = self.reduction.map_or(0, |reduction| reduction as u8);
        let first = u32::from_le_bytes([self.kind as u8, self.element as u8, reduction, self.message_shift]);
        let front = u128::from(first) | u128::from(self.count) << 32 | u128::from(self.root) << 96;
        let zeros = if self.digest == 0 { u64::BITS + front.leading_zeros() } else { self.digest.leading_zeros() };
        let mut header = [0; HEADER_BYTES];
        header[..16].copy_from_slice(&front.to_le_bytes());
        header[16..].copy_from_slice(&self.digest.to_le_bytes());
        SmallVec::from_buf_and_len(header, HEADER_BYTES - zeros as usize / 8)
    }

    /// The call that `header` is of, if this release knows it.
    pub fn of_header(header: &[u8]) -> Option<Call> {
        let mut whole = [0; HEADER_BYTES];
        whole.get_mut(..header.len())?.copy_from_slice(header);
        let call = Call {
            kind: Kind::ALL.into_iter().find(|&kind| kind as u8 == whole[0])?,
            element: *ElementType::ALL.iter().find(|&&element| element as u8 == whole[1])?,
            reduction: Reduction::ALL.iter().copied().find(|&reduction| reduction as u8 == whole[2]),
            message_shift: whole[3].min(MAX_MESSAGE_SHIFT),
            count: u64::from_le_bytes(*whole[4..].first_chunk()?),
            root: u32::from_le_bytes(*whole[12..].first_chunk()?),
            digest: u64::from_le_bytes(*whole.last_chunk()?),
        };
        (*call.header() == *header).then_some(call)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Call { kind, root, element, count, .. } = *self;
        let how = self.reduction.map_or(String::new(), |reduction| format!(" ({reduction})"));
        match kind {
            Kind::Allreduce => write!(f, "an allreduce{how} of {count} {element}"),
            Kind::Reduce => write!(f, "a reduce{how} to rank {root} of {count} {element}"),
            Kind::ReduceScatter => write!(f, "a reduce-scatter{how} of {count} {element} in all"),
            Kind::Allgather => write!(f, "an allgather of {count} {element} in all"),
            Kind::Broadcast => write!(f, "a broadcast from rank {root} of {count} {element}"),
            Kind::Gather => write!(f, "a gather to rank {root} of {count} {element} each"),
            Kind::Scatter => write!(f, "a scatter from rank {root} of {count} {element} each"),
            Kind::Alltoall => write!(f, "an alltoall of {count} {element} for each pair"),
            Kind::GatherUneven => write!(f, "an uneven gather to rank {root} of {element}"),
            Kind::ScatterUneven => write!(f, "an uneven scatter from rank {root} of {element}"),
            Kind::AlltoallUneven => write!(f, "an uneven alltoall of {element}"),
        }?;
        if self.digest != 0 {
            write!(f, " (uneven counts whose digest is {:016x})", self.digest)?;
        }
        if self.message_shift < MAX_MESSAGE_SHIFT {
            write!(f, " (in messages of at most {} bytes)", 1u32 << self.message_shift)?;
        }
        Ok(())
    }
}

/// One step of a digest: the finaliser of SplitMix64, which loses nothing of `value` for a given `state`.
pub(crate) fn mix(state: u64, value: u64) -> u64 {
    let mut x = (state ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[test]
fn the_header_is_pinned_and_every_byte_of_it_counts() {
    let (element, reduction) = (ElementType::F32, Some(Reduction::Max));
    let call = Call { kind: Kind::Reduce, root: 0x102, element, count: 0x304, reduction, message_shift: 9, digest: 5 };
    let header = [17, 3, 4, 9, 4, 3, 0, 0, 0, 0, 0, 0, 2, 1, 0, 0, 5];
    assert_eq!((&*call.header(), Call::of_header(&header)), (&header[..], Some(call)));
    let plain = Call { root: 0, digest: 0, ..call };
    assert_eq!([5, 6, 7].map(|len| Call::of_header(&header[..len]) == Some(plain)), [false, true, false]);
    for (at, bit) in (0..header.len()).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
        let mut other = header;
        other[at] ^= 1 << bit;
        assert_ne!(Call::of_header(&other).map(|other| other.to_string()), Some(call.to_string()), "byte {at}");
    }
}
