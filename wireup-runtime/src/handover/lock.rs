//! The lock round the engine, and whom a thread must wake when it lets go of it.

use std::sync::TryLockError;
use std::time::{Duration, Instant};

use super::contract::{Deferred, Engine, Sleeper};
use super::spin::Spin;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicU8, AtomicU32};
use crate::sync::{Condvar, Mutex, MutexGuard, yield_now};

/// A sleeper is not woken merely to bring its timeout forward by less than this.
const TIMER_SLACK: Duration = Duration::from_millis(1);

/// What callers ask of the standby thread. Callers only raise it, and only the thread lowers it.
pub(super) mod pace {
    /// It ticks slowly, and must be rung to hurry.
    pub const SLOW: u8 = 0;
    /// It ticks fast.
    pub const FAST: u8 = 1;
    /// Work has been left behind since its last tick.
    pub const SOON: u8 = 2;
    /// It must take the lock without waiting for a tick.
    pub const NOW: u8 = 3;
}

/// A thread that is asleep on the descriptors and has not been rung.
#[derive(Clone, Copy)]
pub(super) struct Watcher {
    pub until: Option<Instant>,
}

pub(super) struct State<E> {
    pub engine: E,
    /// Whether a waiting caller has taken on the driving.
    pub driven: bool,
    pub driver: Option<Watcher>,
    pub standby: Option<Watcher>,
    /// The standby thread has stopped ticking, until the driver leaves.
    pub parked: bool,
    pub queued: u32,
    /// The engine's changes, when waiters were last told or the last of them went to sleep.
    pub announced: u64,
    pub spin: Spin,
    pub stopping: bool,
}

/// An engine that any number of threads share.
pub struct Handover<E, B> {
    state: Mutex<State<E>>,
    pub(super) turn: Condvar,
    pub(super) driver_sleeper: B,
    /// Manual mode has none.
    pub(super) standby_sleeper: Option<B>,
    /// Threads that are blocked on the lock.
    pub(super) contenders: AtomicU32,
    // The standby thread's ticks read these and not the state, so that they never make a busy caller's unlock slow.
    pub(super) visits: AtomicU32,
    pub(super) polls: AtomicU32,
    pub(super) pace: AtomicU8,
}

pub(super) type Guard<'a, E> = MutexGuard<'a, State<E>>;

/// The lock is held, so this needs no atomic addition.
pub(super) fn bump(counter: &AtomicU32) {
    counter.store(counter.load(Relaxed).wrapping_add(1), Relaxed);
}

impl<E: Engine, B: Sleeper> Handover<E, B> {
    /// With a `standby_sleeper`, a thread should call [`stand_by`](Handover::stand_by).
    pub fn new(engine: E, driver_sleeper: B, standby_sleeper: Option<B>) -> Handover<E, B> {
        let (announced, spin) = (engine.changes(), Spin::yielding());
        let state = State {
            engine,
            driven: false,
            driver: None,
            standby: None,
            parked: false,
            queued: 0,
            announced,
            spin,
            stopping: false,
        };
        Handover {
            state: Mutex::new(state),
            turn: Condvar::new(),
            driver_sleeper,
            standby_sleeper,
            contenders: AtomicU32::new(0),
            visits: AtomicU32::new(0),
            polls: AtomicU32::new(0),
            pace: AtomicU8::new(pace::SLOW),
        }
    }

    /// Has a waiter keep its core, and spin for `length` before it sleeps. Until then it yields between polls.
    pub fn set_spin(&self, length: Duration) {
        let spin = &mut self.lock().spin;
        (spin.length, spin.yields) = (length, false);
    }

    /// Has a waiter that yields between polls do so for `length` before it sleeps.
    pub fn set_yielding(&self, length: Duration) {
        self.lock().spin.length = length;
    }

    /// Looks at the engine without disturbing whoever drives it.
    pub fn read<R>(&self, look: impl FnOnce(&E) -> R) -> R {
        look(&self.lock().engine)
    }

    /// Acts on the engine without waiting.
    #[inline(always)]
    pub fn with<R>(&self, act: impl FnOnce(&mut E) -> R) -> R {
        let mut state = self.lock();
        let result = act(&mut state.engine);
        self.leave(state);
        result
    }

    /// A panic under the lock is a bug of the engine. Carrying on lets the others close, and report it.
    #[inline]
    pub(super) fn try_lock(&self) -> Option<Guard<'_, E>> {
        match self.state.try_lock() {
            Ok(state) => Some(state),
            Err(TryLockError::Poisoned(poison)) => Some(poison.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_, E> {
        if let Some(state) = self.try_lock() {
            return state;
        }
        self.queue_for_lock()
    }

    #[cold]
    fn queue_for_lock(&self) -> Guard<'_, E> {
        self.contenders.fetch_add(1, Relaxed);
        let state = self.state.lock().unwrap_or_else(|poison| poison.into_inner());
        self.contenders.fetch_sub(1, Relaxed);
        state
    }

    /// The lock is not fair: a driver that let go and took it again at once would keep it for a whole transfer.
    pub(super) fn let_others_in(&self) {
        for _ in 0..64 {
            if self.contenders.load(Relaxed) == 0 {
                break;
            }
            yield_now();
        }
    }

    /// Wakes the waiters if any of them might be ready.
    #[inline]
    pub(super) fn announce(&self, state: &mut State<E>) {
        let asleep = state.queued > 0 || state.driver.is_some();
        if asleep && std::mem::replace(&mut state.announced, state.engine.changes()) != state.announced {
            if state.queued > 0 {
                self.turn.notify_all();
            }
            if state.driver.take().is_some() {
                self.driver_sleeper.ring();
            }
        }
    }

    /// What a caller owes the sleepers before it lets go of the lock.
    #[inline]
    pub(super) fn settle(&self, state: &mut State<E>) {
        bump(&self.visits);
        if state.queued > 0 || state.driver.is_some() || state.standby.is_some() {
            self.review_sleepers(state);
        }
    }

    #[cold]
    fn review_sleepers(&self, state: &mut State<E>) {
        if let Some(watcher) = state.driver
            && !may_sleep_on(&mut state.engine, watcher)
        {
            state.driver = None;
            self.driver_sleeper.ring();
        }
        if let (Some(watcher), Some(sleeper)) = (state.standby, &self.standby_sleeper)
            && (state.driven || !state.engine.is_awaited() || !may_sleep_on(&mut state.engine, watcher))
        {
            state.standby = None;
            sleeper.ring();
        }
        self.announce(state);
    }

    /// Lets go of the lock, and does what the engine has deferred.
    #[inline(always)]
    pub(super) fn leave(&self, state: Guard<'_, E>) {
        self.leave_or_pause(state, false);
    }

    /// The same. A caller that `comes_back` at once to wait leaves no work for the standby thread.
    #[inline(always)]
    pub(super) fn leave_or_pause(&self, state: Guard<'_, E>, comes_back: bool) {
        let is_alone = state.queued == 0 && state.driver.is_none() && state.standby.is_none() && !state.parked;
        if (is_alone && !state.engine.may_have_deferred() && !state.engine.is_awaited())
            && (comes_back || self.pace.load(Relaxed) >= pace::SOON || !state.engine.wants_progress())
        {
            return bump(&self.visits);
        }
        self.leave_fully(state);
    }

    #[inline(never)]
    fn leave_fully(&self, mut state: Guard<'_, E>) {
        let deferred = state.engine.take_deferred();
        self.leave_with(state, deferred);
    }

    pub(super) fn leave_with(&self, mut state: Guard<'_, E>, deferred: Option<E::Deferred>) {
        let has_sleepers = state.driver.is_some() || state.standby.is_some();
        self.settle(&mut state);
        // A queued waiter may time out and never drive, so only one that is driving counts. Each leaves through here.
        if let (Some(sleeper), false, None) = (&self.standby_sleeper, state.driven, state.standby) {
            if std::mem::take(&mut state.parked) {
                sleeper.ring();
            }
            if state.engine.is_awaited() {
                if self.pace.swap(pace::NOW, SeqCst) != pace::NOW {
                    sleeper.ring();
                }
            } else if self.pace.load(Relaxed) < pace::SOON
                && state.engine.wants_progress()
                && self.pace.fetch_max(pace::SOON, SeqCst) == pace::SLOW
            {
                sleeper.ring();
            }
        }
        // Arming the descriptors for a sleeper may have flushed, and so deferred more.
        let more = if has_sleepers { state.engine.take_deferred() } else { None };
        drop(state);
        if let Some(deferred) = deferred {
            deferred.run();
        }
        if let Some(more) = more {
            more.run();
        }
    }
}

/// Arms the descriptors again on behalf of a sleeper, and says whether it will still wake in time.
fn may_sleep_on(engine: &mut impl Engine, watcher: Watcher) -> bool {
    match (engine.prepare_wait(), watcher.until) {
        (None, _) => true,
        (Some(Duration::ZERO), _) | (Some(_), None) => false,
        (Some(timeout), Some(until)) => until.saturating_duration_since(Instant::now() + TIMER_SLACK) <= timeout,
    }
}
