//! The connections that were used last, which spares a small message the search of the roster and of the peers.

use std::hash::{Hash, Hasher};

use wireup_core::{ConnectionId, Rank};

const SLOTS: usize = 8;

/// A cache, so jobs that differ only here are equal.
#[derive(Clone, Debug, Default)]
pub(super) struct Routes([Option<(u64, ConnectionId)>; SLOTS]);

impl Routes {
    #[inline(always)]
    pub fn get(&self, side: usize, rank: Rank) -> Option<ConnectionId> {
        self.0[rank.index() % SLOTS].filter(|route| route.0 == key(side, rank)).map(|route| route.1)
    }

    pub fn set(&mut self, side: usize, rank: Rank, connection: ConnectionId) {
        self.0[rank.index() % SLOTS] = Some((key(side, rank), connection));
    }
}

#[inline(always)]
fn key(side: usize, rank: Rank) -> u64 {
    u64::from(rank.0) << 1 | side as u64
}

impl PartialEq for Routes {
    fn eq(&self, _: &Routes) -> bool {
        true
    }
}

impl Eq for Routes {}

impl Hash for Routes {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}
