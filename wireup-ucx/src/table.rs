//! A slab whose keys are never used twice, so that a late message or callback finds nothing.

use slab::Slab;

const SLOT_BITS: u32 = 22;
/// The most entries that a table tells apart.
pub const MAX_ENTRIES: usize = 1 << SLOT_BITS;

pub struct Table<T> {
    entries: Slab<(u64, T)>,
    serial: u64,
}

impl<T> Table<T> {
    /// Keys depend on `seed`, so that those of another process are unlikely to name anything here. None is zero.
    pub fn new(seed: u32) -> Table<T> {
        Table { entries: Slab::new(), serial: u64::from(seed) }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// The key that the next `insert` will return.
    pub fn next_key(&self) -> u64 {
        (self.serial + 1) << SLOT_BITS | self.entries.vacant_key() as u64
    }

    pub fn insert(&mut self, value: T) -> u64 {
        let key = self.next_key();
        self.serial += 1;
        self.entries.insert((key, value));
        key
    }

    #[inline]
    pub fn get(&self, key: u64) -> Option<&T> {
        self.entries.get(key as usize % MAX_ENTRIES).filter(|entry| entry.0 == key).map(|entry| &entry.1)
    }

    #[inline]
    pub fn get_mut(&mut self, key: u64) -> Option<&mut T> {
        self.entries.get_mut(key as usize % MAX_ENTRIES).filter(|entry| entry.0 == key).map(|entry| &mut entry.1)
    }

    pub fn remove(&mut self, key: u64) -> Option<T> {
        self.get(key)?;
        Some(self.entries.remove(key as usize % MAX_ENTRIES).1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.entries.iter().map(|(_, (key, value))| (*key, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_key_does_not_name_the_slots_next_tenant() {
        let mut table = Table::new(0);
        let old = table.insert("old");
        assert_eq!(table.remove(old), Some("old"));
        let new = table.insert("new");
        assert_eq!((table.get(old), table.get(new), table.get(0)), (None, Some(&"new"), None));
        assert_eq!(table.remove(old), None);
    }
}
