//! What a hub has carried, for people.

use std::hash::{Hash, Hasher};

use crate::Traffic;

/// No decision depends on it, so states that differ only here are equal.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    pub messages: Traffic,
    /// By local NIC.
    pub bytes: Vec<Traffic>,
}

impl Tally {
    #[inline(always)]
    pub fn of(&mut self, nic: u8) -> &mut Traffic {
        if self.bytes.len() <= usize::from(nic) {
            self.grow(nic);
        }
        &mut self.bytes[usize::from(nic)]
    }

    #[cold]
    fn grow(&mut self, nic: u8) {
        self.bytes.resize(usize::from(nic) + 1, Traffic::default());
    }
}

impl PartialEq for Tally {
    fn eq(&self, _: &Tally) -> bool {
        true
    }
}

impl Eq for Tally {}

impl Hash for Tally {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}
