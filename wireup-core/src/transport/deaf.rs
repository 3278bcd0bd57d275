//! The sink of a transport that is being dropped, when every link is closing and has nothing to report.

use crate::Buffer;
use crate::transport::{LinkError, LinkId, Sink};

/// Ignores every report, and takes no bulk.
#[doc(hidden)]
pub struct Deaf;

impl Sink for Deaf {
    fn accepted(&mut self, _: LinkId, _: &dyn std::fmt::Display) {}
    fn connected(&mut self, _: LinkId) {}
    fn packet(&mut self, _: LinkId, _: &[u8]) {}
    fn place(&mut self, _: LinkId, _: u64, _: usize) -> Option<Buffer> {
        None
    }
    fn filled(&mut self, _: LinkId, _: u64, _: Buffer) {}
    fn unfilled(&mut self, _: LinkId, _: u64, _: Buffer) {}
    fn writable(&mut self, _: LinkId) {}
    fn closed(&mut self, _: LinkId, _: LinkError) {}
    fn accept_failed(&mut self, _: LinkError) {}
}
