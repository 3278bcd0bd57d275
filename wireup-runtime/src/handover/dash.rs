//! A short spin for one thing that is about to happen, with none of a wait's bookkeeping.

use std::time::{Duration, Instant};

use super::contract::{Engine, Sleeper};
use super::lock::Handover;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::yield_now;

/// How long a dash lasts if it keeps its core. After so long, what a wait costs no longer counts.
const DASH: Duration = Duration::from_micros(20);
/// Every so many turns it reads the clock, or polls all links if it reads that anyway.
const TURNS_PER_LOOK: u32 = 32;
/// Every so many dashes, all links are polled.
const DASHES_PER_POLL: u32 = 64;

/// What one turn of a dash has found.
pub enum Turn {
    Done,
    /// Nothing yet, and the next turn should poll.
    Again,
    GiveUp,
}

impl<E: Engine, B: Sleeper> Handover<E, B> {
    /// Takes turns until one is done: for a short time, only while no other thread wants the engine, and only once unless
    /// it `may_spin`. If none is, it calls `give_up` before it lets go of the lock, and the caller must
    /// [`wait`](Handover::wait).
    #[inline]
    pub fn dash<S, R>(
        &self,
        (subject, may_spin): (&mut S, bool),
        mut turn: impl FnMut(&mut E, &mut S) -> Turn,
        give_up: impl FnOnce(&mut E, &mut S) -> R,
    ) -> Result<(), R> {
        let (mut state, mut until, mut turns) = (self.lock(), None, 0);
        let is_done = loop {
            match turn(&mut state.engine, subject) {
                Turn::Done => break true,
                Turn::Again if may_spin => {}
                Turn::Again | Turn::GiveUp => break false,
            }
            if state.driven || state.queued > 0 || !state.spin.is_due() || self.contenders.load(Relaxed) > 0 {
                break false;
            }
            turns += 1;
            let (yields, looks) = (state.spin.yields && turns > 1, turns % TURNS_PER_LOOK == 0);
            if yields {
                yield_now();
            }
            if looks || (yields && turns > 2) {
                let now = Instant::now();
                if now >= *until.get_or_insert(now + if yields { state.spin.length } else { DASH }) {
                    break false;
                }
            }
            if looks && yields {
                self.poll(&mut state);
            }
        };
        let result = if is_done { Ok(()) } else { Err(give_up(&mut state.engine, subject)) };
        state.spin.dashes = (state.spin.dashes + 1) % DASHES_PER_POLL;
        if state.spin.dashes == 0 {
            self.poll(&mut state)
        } else {
            state.engine.flush()
        }
        self.leave_or_pause(state, !is_done);
        result
    }
}
