//! The table of links, and the list of those that each poll serves.

use slab::Slab;
use wireup_core::transport::LinkId;

use crate::link::Link;

/// An id is a slot in its low bits and a serial number above, so it is found at once and never reused.
const SLOT_BITS: u32 = 24;
/// It is set in every id, which tells them from those of a network transport.
const MARK: u64 = 1 << 63;

#[inline]
pub(crate) fn is_ours(id: LinkId) -> bool {
    id.0 & MARK != 0
}

#[inline]
fn slot(id: LinkId) -> usize {
    (id.0 & ((1 << SLOT_BITS) - 1)) as usize
}

#[derive(Default)]
pub(crate) struct Links {
    slots: Slab<Link>,
    serial: u64,
    /// Those that have work, or a ring that was lately written to. Some have ended already.
    pub active: Vec<LinkId>,
}

impl Links {
    /// The id of the link that is inserted next.
    pub fn next_id(&mut self) -> LinkId {
        self.serial += 1;
        LinkId(MARK | self.serial << SLOT_BITS | self.slots.vacant_key() as u64)
    }

    pub fn insert(&mut self, mut link: Link) -> &mut Link {
        link.is_active = true;
        self.active.push(link.id);
        self.slots.vacant_entry().insert(link)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn peek(&self, id: LinkId) -> Option<&Link> {
        self.slots.get(slot(id)).filter(|link| link.id == id)
    }

    #[inline]
    pub fn get(&mut self, id: LinkId) -> Option<&mut Link> {
        self.slots.get_mut(slot(id)).filter(|link| link.id == id)
    }

    /// Changes a link, and lists it if that leaves it with work, or with a ring that is not armed.
    #[inline]
    pub fn with<R>(&mut self, id: LinkId, change: impl FnOnce(&mut Link) -> R) -> Option<R> {
        let link = self.slots.get_mut(slot(id)).filter(|link| link.id == id)?;
        let result = change(link);
        if !link.is_active && link.needs_polling() {
            link.is_active = true;
            self.active.push(id);
        }
        Some(result)
    }

    pub fn remove(&mut self, id: LinkId) -> Option<Link> {
        self.get(id)?;
        self.slots.try_remove(slot(id))
    }

    pub fn ids(&self) -> Vec<LinkId> {
        self.slots.iter().map(|(_, link)| link.id).collect()
    }
}
