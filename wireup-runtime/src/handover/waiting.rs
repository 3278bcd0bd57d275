//! Callers that wait. One drives the engine, and the others queue behind it.

use std::time::{Duration, Instant};

use super::contract::{Engine, Sleeper, earlier};
use super::lock::{Guard, Handover, State, Watcher, bump};
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::yield_now;

/// Every so many spins, all links are polled and the clock is read.
const SPINS_PER_POLL: u32 = 16;
/// A spin is this much longer while a transfer is under way, since waking a sleeper for every segment slows the sender.
const BUSY_SPINS: u32 = 4;
/// A large collective is a run of short waits. After each of its steps the spin begins anew, and is this much longer.
const STEP_SPINS: u32 = 2;

/// Whether a waiter has taken on the driving. If it panics, that is passed on, or the others would queue for ever.
struct Turn<'a, E: Engine, B: Sleeper> {
    handover: &'a Handover<E, B>,
    is_driving: bool,
}

impl<'a, E: Engine, B: Sleeper> Turn<'a, E, B> {
    fn pass_on(&mut self, state: &mut State<E>) {
        if std::mem::take(&mut self.is_driving) {
            state.driven = false;
            if state.queued > 0 {
                self.handover.turn.notify_all();
            }
        }
    }

    /// The work may wait on the engine itself, or take long, so it is done as by a thread that has left.
    fn step_out(&mut self, mut state: Guard<'a, E>, work: E::Deferred) -> Guard<'a, E> {
        self.pass_on(&mut state);
        self.handover.leave_with(state, Some(work));
        self.handover.lock()
    }
}

impl<E: Engine, B: Sleeper> Drop for Turn<'_, E, B> {
    fn drop(&mut self) {
        if self.is_driving {
            let mut state = self.handover.lock();
            self.pass_on(&mut state);
            self.handover.leave_with(state, None);
        }
    }
}

impl<E: Engine, B: Sleeper> Handover<E, B> {
    /// Drives the engine until `ready` yields, or until the deadline, after which it has still been polled once.
    ///
    /// `deadline` is asked only if there is any waiting to do. `ready` must stay false until the engine's changes grow.
    #[inline]
    pub fn wait<R>(
        &self,
        deadline: impl FnOnce(Instant) -> Option<Instant>,
        mut ready: impl FnMut(&mut E) -> Option<R>,
    ) -> Option<R> {
        let mut state = self.lock();
        let mut result = ready(&mut state.engine);
        state.engine.flush();
        if result.is_none() {
            let now = Instant::now();
            let (deadline, mut turn) = (deadline(now), Turn { handover: self, is_driving: false });
            state = self.drive(state, &mut turn, now, deadline, &mut |engine| {
                result = ready(engine);
                result.is_some()
            });
            state.engine.flush();
        }
        self.leave(state);
        result
    }

    fn drive<'a>(
        &'a self,
        mut state: Guard<'a, E>,
        turn: &mut Turn<'a, E, B>,
        mut now: Instant,
        deadline: Option<Instant>,
        ready: &mut dyn FnMut(&mut E) -> bool,
    ) -> Guard<'a, E> {
        let mut spin_until = now + state.spin.allowance() * if state.engine.is_transferring() { BUSY_SPINS } else { 1 };
        let (mut changes, mut spun) = (state.engine.changes(), false);
        while !ready(&mut state.engine) {
            if std::mem::replace(&mut changes, state.engine.changes()) != changes && state.engine.is_in_steps() {
                spin_until = now + state.spin.length * STEP_SPINS;
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(now));
            if left == Some(Duration::ZERO) {
                self.poll(&mut state);
                ready(&mut state.engine);
                break;
            }
            if let Some(deferred) = state.engine.take_deferred() {
                state = turn.step_out(state, deferred);
                now = Instant::now();
                continue;
            }
            if !turn.is_driving && state.driven {
                state.engine.flush();
                if ready(&mut state.engine) {
                    break;
                }
                state = self.queue(state, left);
                now = Instant::now();
                continue;
            }
            (turn.is_driving, state.driven) = (true, true);
            if self.contenders.load(Relaxed) > 0 {
                self.settle(&mut state);
                drop(state);
                self.let_others_in();
                state = self.lock();
            }
            if now < spin_until && state.spin.yields {
                if std::mem::replace(&mut spun, true) {
                    yield_now();
                }
                self.poll(&mut state);
                self.announce(&mut state);
                now = Instant::now();
                continue;
            }
            if now < spin_until {
                (spun, state.spin.turns) = (true, (state.spin.turns + 1) % SPINS_PER_POLL);
                if state.spin.turns == 0 {
                    self.poll(&mut state);
                    now = Instant::now();
                } else {
                    state.engine.poll_hot();
                }
                self.announce(&mut state);
                continue;
            }
            // Arming may flush, and the lock may have been let go: either could have made this waiter ready.
            let timeout = earlier(state.engine.prepare_wait(), left);
            let armed_at = state.engine.changes();
            if ready(&mut state.engine) {
                break;
            }
            if let Some(deferred) = state.engine.take_deferred() {
                state = turn.step_out(state, deferred);
            } else if timeout != Some(Duration::ZERO) && state.engine.changes() == armed_at {
                self.settle(&mut state);
                state.announced = armed_at;
                state.driver = Some(Watcher { until: timeout.and_then(|timeout| now.checked_add(timeout)) });
                drop(state);
                self.driver_sleeper.watch(timeout);
                state = self.lock();
                state.driver = None;
            }
            self.poll(&mut state);
            self.announce(&mut state);
            now = Instant::now();
        }
        if spun {
            state.spin.note(now < spin_until);
        }
        turn.pass_on(&mut state);
        state
    }

    /// Waits for the driver to find something, or to leave.
    fn queue<'a>(&'a self, mut state: Guard<'a, E>, timeout: Option<Duration>) -> Guard<'a, E> {
        self.settle(&mut state);
        state.announced = state.engine.changes();
        state.queued += 1;
        state = match timeout {
            Some(timeout) => self.turn.wait_timeout(state, timeout).unwrap_or_else(|poison| poison.into_inner()).0,
            None => self.turn.wait(state).unwrap_or_else(|poison| poison.into_inner()),
        };
        state.queued -= 1;
        state
    }

    pub(super) fn poll(&self, state: &mut State<E>) {
        state.engine.poll();
        bump(&self.polls);
    }
}
