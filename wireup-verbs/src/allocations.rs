//! The registered memory that the application has, found again by address.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use wireup_core::{Buffer, Error, Payload};

use crate::ffi::{Allocation, Device};
use crate::locked::{Charge, Use};
use crate::rail::Rail;

/// Smaller buffers only ever hold messages that are copied, so registering them would gain nothing.
const MIN_REGISTERED_BYTES: usize = 32 << 10;

#[derive(Default)]
pub(crate) struct Allocations {
    by_start: BTreeMap<usize, Allocation>,
    /// How many there were after the last sweep.
    swept_len: usize,
}

fn charges(rails: &[Rail], len: usize) -> Option<Vec<(&Arc<Device>, Charge)>> {
    rails.iter().map(|rail| Some((&rail.device, rail.allowance.charge(len, Use::Lasting)?))).collect()
}

impl Allocations {
    /// Memory that is registered with every rail if the allowance has room for that, and ordinary memory otherwise.
    pub(crate) fn allocate(&mut self, rails: &[Rail], len: usize) -> Result<Buffer, Error> {
        if len < MIN_REGISTERED_BYTES {
            return Buffer::try_zeroed(len);
        }
        // Sweeping whenever the number has doubled keeps the cost of each call constant.
        if self.by_start.len() >= 2 * self.swept_len {
            self.sweep();
        }
        let register = || Allocation::new(charges(rails, len)?, len).ok();
        let registered = register().or_else(|| {
            self.sweep();
            register()
        });
        let Some((allocation, buffer)) = registered else { return Buffer::try_zeroed(len) };
        self.by_start.insert(allocation.start(), allocation);
        Ok(buffer)
    }

    /// Registers the caller's memory with every rail, if the allowance has room for that.
    pub(crate) fn register(&mut self, rails: &[Rail], memory: &Payload) {
        if !memory.is_empty() && self.containing(memory).is_none() {
            // An owner is never unique, so no sweep takes it for unused.
            let register = |charges| Allocation::of(charges, memory, Bytes::from_owner(memory.clone())).ok();
            self.by_start.extend(charges(rails, memory.len()).and_then(register).map(|it| (it.start(), it)));
        }
    }

    pub(crate) fn deregister(&mut self, memory: &[u8]) {
        self.by_start.remove(&memory.as_ptr().addr());
    }

    pub(crate) fn containing(&self, bytes: &[u8]) -> Option<&Allocation> {
        let (_, allocation) = self.by_start.range(..=bytes.as_ptr().addr()).next_back()?;
        allocation.contains(bytes).then_some(allocation)
    }

    /// Deregisters and frees what the application has dropped.
    pub(crate) fn sweep(&mut self) {
        self.by_start.retain(|_, allocation| !allocation.is_unused());
        self.swept_len = self.by_start.len();
    }
}
