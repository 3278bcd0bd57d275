//! The one budget for data that no receive has taken, shared out to senders as credit.
//!
//! Every connection owns a small floor, which no other can use up. Credit on speculation is given only while half the
//! budget is free, so idle senders cannot hoard it all; the rest goes to senders that say what they have queued.

use crate::ConnectionId;
use crate::wire::codec::{Decoded, Malformed};

/// The credit that a connection starts with on each lane, and always gets back.
pub const FLOOR_BYTES: u64 = 8 << 10;
/// The most unused credit that one sender holds.
const MAX_WINDOW_BYTES: u64 = 1 << 20;
/// What it costs to keep a message, apart from its bytes.
const OVERHEAD_BYTES: u64 = 192;

/// The credit that a message uses. An announced one has no `eager_len`.
#[inline]
pub(crate) fn cost(header: &[u8], eager_len: usize) -> u64 {
    OVERHEAD_BYTES + (header.len() + eager_len) as u64
}

/// One lane's share of the budget.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pool {
    size: u64,
    /// Credit not yet used, and messages not yet taken.
    committed: u64,
    held: u64,
    starved: Vec<ConnectionId>,
}

impl Pool {
    /// The pools of the two lanes. An eighth of the budget is kept back for the floors of later connections.
    pub fn pair(budget_bytes: usize) -> [Pool; 2] {
        [6, 1].map(|eighths| Pool {
            size: budget_bytes as u64 / 8 * eighths,
            committed: 0,
            held: 0,
            starved: Vec::new(),
        })
    }

    pub fn held(&self) -> u64 {
        self.held
    }

    fn room(&self) -> u64 {
        self.size.saturating_sub(self.committed)
    }

    /// Frees what a message held, after its connection has gone.
    pub fn release_orphan(&mut self, cost: u64) {
        self.committed -= cost;
        self.held -= cost;
    }

    #[inline]
    pub fn has_starved(&self) -> bool {
        !self.starved.is_empty()
    }

    /// The connections that were denied credit, once there is enough to be worth asking again.
    pub fn take_starved(&mut self) -> Vec<ConnectionId> {
        if self.room() >= FLOOR_BYTES.max(self.size / 64) { std::mem::take(&mut self.starved) } else { Vec::new() }
    }
}

/// The receiver's account of one sender on one lane. Totals count from the start of the connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ledger {
    granted: u64,
    used: u64,
    wanted: u64,
    held: u64,
    window: u64,
    starved: bool,
}

impl Ledger {
    pub fn open(pool: &mut Pool) -> Ledger {
        pool.committed += FLOOR_BYTES;
        Ledger { granted: FLOOR_BYTES, used: 0, wanted: 0, held: 0, window: FLOOR_BYTES, starved: false }
    }

    /// Gives back all but what its untaken messages hold.
    pub fn close(&self, pool: &mut Pool) {
        pool.committed -= self.commitment() - self.held;
    }

    #[inline]
    fn commitment(&self) -> u64 {
        (self.granted - self.used + self.held).max(FLOOR_BYTES)
    }

    #[inline(always)]
    fn change(&mut self, pool: &mut Pool, change: impl FnOnce(&mut Ledger)) {
        pool.committed -= self.commitment();
        pool.held -= self.held;
        change(self);
        pool.committed += self.commitment();
        pool.held += self.held;
    }

    /// Charges for a message that has arrived, and is `kept` if no receive took it.
    #[inline]
    pub fn charge(&mut self, pool: &mut Pool, cost: u64, kept: bool) {
        self.change(pool, |ledger| {
            ledger.used += cost;
            ledger.held += if kept { cost } else { 0 };
        });
    }

    #[inline]
    pub fn check(&self, cost: u64) -> Decoded<()> {
        if cost > self.unused() { Err(Malformed("it sent more than its credit")) } else { Ok(()) }
    }

    #[inline]
    pub fn unused(&self) -> u64 {
        self.granted - self.used
    }

    #[inline]
    pub fn release(&mut self, pool: &mut Pool, cost: u64) {
        self.change(pool, |ledger| ledger.held -= cost);
    }

    pub fn handle_blocked(&mut self, wanted: u64) {
        (self.wanted, self.starved) = (wanted, false);
        self.window = (self.window * 8).min(MAX_WINDOW_BYTES);
    }

    /// Whether the sender waits for credit that the budget cannot give.
    pub fn is_starved(&self) -> bool {
        self.starved
    }

    /// Whether the sender has all the credit that it needs for now.
    #[inline]
    pub fn is_ample(&self) -> bool {
        self.wanted <= self.granted && self.granted - self.used > self.window / 2
    }

    /// The limit to tell the sender and whether the budget is spent, if that is worth a record. A receiver that
    /// `discards` needs no budget.
    #[inline]
    pub fn poll_grant(&mut self, pool: &mut Pool, id: ConnectionId, discards: bool) -> Option<(u64, bool)> {
        if self.is_ample() {
            return None;
        }
        let unused = self.granted - self.used;
        let own = FLOOR_BYTES.saturating_sub(unused + self.held);
        let speculative = (pool.size / 2).saturating_sub(pool.committed).min(self.window.saturating_sub(unused));
        let room = if discards { MAX_WINDOW_BYTES } else { own + pool.room() };
        let demanded = self.wanted.saturating_sub(self.granted).min(MAX_WINDOW_BYTES.saturating_sub(unused));
        let extra = own.max(speculative).max(demanded.min(room));

        let enough = extra >= FLOOR_BYTES / 2 || (demanded > 0 && extra >= demanded);
        let was_starved = std::mem::replace(&mut self.starved, !enough && demanded > 0);
        if self.starved && !pool.starved.contains(&id) {
            pool.starved.push(id);
        }
        if enough {
            self.change(pool, |ledger| ledger.granted += extra);
            // A sender that keeps using its credit gets more at a time, since each grant can cost a packet.
            self.window = (self.window + self.window / 4).min(MAX_WINDOW_BYTES);
            // The sender asks again if this is too little.
            self.wanted = 0;
        }
        (enough || (self.starved && !was_starved)).then_some((self.granted, self.starved))
    }
}
