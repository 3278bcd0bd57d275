//! Registered memory, of which any number of transfers may have overlapping parts.

#![allow(unsafe_code)]

use std::ops::Range;

use wireup_blocks::internal::Memory;
use wireup_core::{Buffer, Payload};
use wireup_memory::Span;

/// It and all its loans stay inside one engine.
pub(crate) struct Lent(pub Span);

impl Memory for Lent {
    fn size(&self) -> usize {
        self.0.size()
    }

    fn lend(&self, range: Range<usize>) -> Payload {
        // SAFETY: this process reads or writes a loan only under the engine's lock, and copies to or from one at a time.
        // The span itself is not used until every loan is back.
        Payload::lent(unsafe { self.0.alias(range) }.into_view())
    }

    fn lend_mut(&mut self, range: Range<usize>) -> Buffer {
        // SAFETY: as above.
        Buffer::lent(unsafe { self.0.alias(range) })
    }

    fn take_back(&mut self, _: usize, _: Buffer) {}
}
