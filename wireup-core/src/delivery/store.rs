//! What all the connections of one hub deliver into, and draw on.

use super::budget::Pool;
use super::mailbox::Mailbox;
use super::returns::Returns;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Store {
    pub mailbox: Mailbox,
    pub pools: [Pool; 2],
    pub returns: Returns,
    /// The size of the copies of borrowed sends.
    pub copied_bytes: usize,
    /// Counts whatever, other than a completion, could end someone's wait.
    pub changes: u64,
}

impl Store {
    pub fn release_copy(&mut self, len: usize) {
        self.copied_bytes -= len;
        self.changes += 1;
    }
}
