//! Memory that has been registered with an agent.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use wireup_blocks::internal::{Key, Memory, place};
use wireup_blocks::{Access, Place};
use wireup_core::{Buffer, Error, ErrorKind, Phase};
use wireup_memory::Span;

use crate::engine::Shared;
use crate::lent::Lent;

/// The most that is copied under the agent's lock at a time.
const COPY_BYTES: usize = 256 << 10;

/// Registered memory. Dropping it deregisters it.
///
/// Transfers that overlap, and of which one writes, leave those bytes unspecified: order them with waits or notifications.
///
/// ```
/// # use wireup_agent::*;
/// # let agent = Agent::builder().interfaces(InterfaceFilter::loopback()).build()?;
/// let region = agent.register(vec![0f32; 2], Access::ReadWrite)?;
/// region.write(4, &1.5f32.to_ne_bytes())?;
/// assert_eq!(region.deregister().into_owner::<Vec<f32>>().unwrap(), [0.0, 1.5]);
/// # Ok::<(), Error>(())
/// ```
pub struct Region {
    shared: Arc<Shared>,
    key: Key,
    size: usize,
    is_registered: bool,
}

impl Region {
    pub(crate) fn new(shared: Arc<Shared>, span: Span, access: Access) -> Result<Region, Error> {
        let (key, size) = (shared.with(|service| service.mint())??, span.size());
        shared.with(|service| service.register(key, Lent(span), access))?;
        Ok(Region { shared, key, size, is_registered: true })
    }

    pub(crate) fn key(&self) -> Key {
        self.key
    }

    /// How many bytes it has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The byte at `offset`, for a [`Block`](crate::Block). The bounds are checked for each transfer.
    pub fn at(&self, offset: usize) -> Place {
        place(self.key, offset)
    }

    /// Copies the bytes from `offset` on into `out`.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        self.copy(offset, out.len(), |memory, there, here| out[here].copy_from_slice(&memory.lend(there)))
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.copy(offset, bytes.len(), |memory, there, here| memory.lend_mut(there).copy_from_slice(&bytes[here]))
    }

    fn copy(
        &self,
        offset: usize,
        len: usize,
        mut copy: impl FnMut(&mut Lent, Range<usize>, Range<usize>),
    ) -> Result<(), Error> {
        if offset.checked_add(len).is_none_or(|end| end > self.size) {
            let problem = format!("{len} bytes at {offset} are out of bounds: the region has {}", self.size);
            return Err(Error::new(ErrorKind::Usage, Phase::Transfer, problem));
        }
        (0..len).step_by(COPY_BYTES).try_for_each(|start| {
            let end = len.min(start + COPY_BYTES);
            let there = offset + start..offset + end;
            self.shared.with(|service| service.memory(self.key).map_or((), |memory| copy(memory, there, start..end)))
        })
    }

    /// Revokes its key, and gives the memory back: see [`Buffer::into_owner`]. Nothing lands there afterwards.
    ///
    /// Transfers that use it fail. If their peer has stood still for a second with bytes on their way, the connection
    /// is ended, and its other transfers fail too. In a forked child the result is empty.
    pub fn deregister(mut self) -> Buffer {
        self.take_back()
    }

    fn take_back(&mut self) -> Buffer {
        if !std::mem::take(&mut self.is_registered) || self.shared.with(|service| service.revoke(self.key)).is_err() {
            return Buffer::default();
        }
        let taken = self.shared.wait(None, |service| service.take_revoked(self.key));
        taken.ok().flatten().map(|Lent(span)| Buffer::lent(span)).unwrap_or_default()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.take_back();
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes)", self.size)
    }
}
