//! The registered memory that has been handed to the application, found again by address.

use std::collections::BTreeMap;

use wireup_core::{Buffer, Error};

use crate::ffi::Allocation;
use crate::locked::Use;
use crate::rail::Rail;

/// Smaller buffers only ever hold messages that are copied, so registering them would gain nothing.
const MIN_REGISTERED_BYTES: usize = 32 << 10;

#[derive(Default)]
pub(crate) struct Allocations {
    by_start: BTreeMap<usize, Allocation>,
    /// How many there were after the last sweep.
    swept_len: usize,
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
        let register = || {
            let charges = rails.iter().map(|rail| Some((&rail.device, rail.allowance.charge(len, Use::Lasting)?)));
            Allocation::new(charges.collect::<Option<_>>()?, len).ok()
        };
        let registered = register().or_else(|| {
            self.sweep();
            register()
        });
        let Some((allocation, buffer)) = registered else { return Buffer::try_zeroed(len) };
        self.by_start.insert(allocation.start(), allocation);
        Ok(buffer)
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
