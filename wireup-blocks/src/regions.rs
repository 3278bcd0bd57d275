//! The memory that an agent has registered, and the check that every transfer passes before it touches any (I15).

use std::collections::BTreeMap;
use std::ops::Range;

use wireup_core::{Buffer, Payload};

use crate::denial::Denial;
use crate::list::Side;
use crate::place::{Access, Direction, Key};

/// One region's bytes. Every range is within them, and loans may overlap.
pub trait Memory {
    /// How many there are.
    fn size(&self) -> usize;
    /// Lends some to be read.
    fn lend(&self, range: Range<usize>) -> Payload;
    /// Lends some to be written.
    fn lend_mut(&mut self, range: Range<usize>) -> Buffer;
    /// Takes back what was lent to be written, now that it has been.
    fn take_back(&mut self, offset: usize, buffer: Buffer);
}

/// For models, which must be able to copy their state.
impl Memory for Vec<u8> {
    fn size(&self) -> usize {
        self.len()
    }

    fn lend(&self, range: Range<usize>) -> Payload {
        Payload::copy_from_slice(&self[range])
    }

    fn lend_mut(&mut self, range: Range<usize>) -> Buffer {
        self[range].to_vec().into()
    }

    fn take_back(&mut self, offset: usize, buffer: Buffer) {
        self[offset..][..buffer.len()].copy_from_slice(&buffer);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Region<M> {
    pub memory: M,
    pub access: Access,
    /// It is only kept until what has been lent of it is back.
    pub is_revoked: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Regions<M>(pub BTreeMap<Key, Region<M>>);

impl<M: Memory> Regions<M> {
    pub fn live(&self, key: Key) -> Option<&Region<M>> {
        self.0.get(&key).filter(|region| !region.is_revoked)
    }

    /// Looks at every block. A transfer of this agent's own has no `remote` direction, and needs no rights.
    pub fn check(&self, side: &Side, remote: Option<Direction>) -> Result<(), Denial> {
        let regions: Vec<_> = side.keys.iter().map(|&key| self.live(key)).collect();
        (0..).zip(&side.extents).try_for_each(|(block, extent)| {
            let region = regions[usize::from(extent.region)].ok_or(Denial::UnknownKey(block))?;
            let len = region.memory.size() as u64;
            match extent.offset.checked_add(extent.len) {
                _ if extent.len > 0 && remote.is_some_and(|it| !region.access.allows(it)) => {
                    Err(Denial::NotAllowed(block))
                }
                Some(end) if end <= len => Ok(()),
                _ => Err(Denial::OutOfBounds(block, len)),
            }
        })
    }

    /// Of a list that has been checked, and is still under way.
    pub fn memory(&mut self, key: Key) -> &mut M {
        &mut self.0.get_mut(&key).expect("a region stays until no transfer uses it").memory
    }
}
