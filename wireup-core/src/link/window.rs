//! How much to ask of one link at a time.
//!
//! The window is steered so that a piece arrives a fixed time after it was asked for. Each rail therefore holds what it
//! delivers in that time: striping is in proportion to rate, all rails finish together, and a heartbeat or a small
//! message never waits long behind bulk data.

use std::time::Duration;

const FIRST_BYTES: usize = 256 << 10;
const MIN_BYTES: usize = 32 << 10;
const MAX_BYTES: usize = 16 << 20;
/// The most pieces asked for on one link. A peer that asks for more breaks the protocol.
pub const MAX_PIECES: usize = 512;
/// Small pieces keep the rails level at the end of a message.
const MAX_STRIPED_PIECE_BYTES: usize = 64 << 10;
const STRIPED_QUEUE: Duration = Duration::from_millis(6);
const LONE_QUEUE: Duration = Duration::from_millis(60);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    bytes: usize,
    asked_bytes: usize,
    asked_pieces: usize,
    quickest: Option<Duration>,
    /// How long the last piece took.
    pub delay: Duration,
}

impl Window {
    pub fn new() -> Window {
        Window { bytes: FIRST_BYTES, asked_bytes: 0, asked_pieces: 0, quickest: None, delay: Duration::ZERO }
    }

    pub fn has_room(&self) -> bool {
        self.asked_bytes < self.bytes && self.asked_pieces < MAX_PIECES
    }

    pub fn is_busy(&self) -> bool {
        self.asked_pieces > 0
    }

    pub fn asked_bytes(&self) -> usize {
        self.asked_bytes
    }

    /// How full it is, in thousandths.
    pub fn load(&self) -> u64 {
        self.asked_bytes as u64 * 1000 / self.bytes as u64
    }

    pub fn piece_bytes(&self, striping: bool) -> usize {
        if striping { (self.bytes / 4).min(MAX_STRIPED_PIECE_BYTES) } else { self.bytes / 2 }
    }

    pub fn handle_asked(&mut self, len: usize) {
        self.asked_bytes += len;
        self.asked_pieces += 1;
    }

    pub fn handle_arrived(&mut self, len: usize, delay: Duration, striping: bool) {
        let quickest = *self.quickest.insert(self.quickest.map_or(delay, |quickest| quickest.min(delay)));
        if delay > quickest * 2 + if striping { STRIPED_QUEUE } else { LONE_QUEUE } {
            self.bytes = self.bytes.saturating_sub(len / 2).max(MIN_BYTES);
        } else if self.asked_bytes * 2 >= self.bytes {
            // Doubling while it is young, then gently, so that the queue does not swing.
            let step = if delay < quickest + STRIPED_QUEUE / 2 || !striping { len } else { len / 8 };
            self.bytes = (self.bytes + step).min(MAX_BYTES);
        }
        self.delay = delay;
        self.asked_bytes -= len;
        self.asked_pieces -= 1;
    }
}
