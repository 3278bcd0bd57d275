//! One engine, one driver at a time.
//!
//! A caller that waits drives the engine itself. It spins briefly, then sleeps on the engine's descriptors without the
//! lock; other waiters queue behind it on a condition variable. While no caller drives, the standby thread does.
//!
//! This file knows nothing of the protocol, so that `tests/handover.rs` can run it under a model checker.

use std::time::{Duration, Instant};

use super::sync::atomic::Ordering::{Relaxed, SeqCst};
use super::sync::atomic::{AtomicU8, AtomicU32};
use super::sync::{Condvar, Mutex, MutexGuard, yield_now};

/// How often the standby thread looks in while callers keep leaving work behind.
pub const FAST_TICK: Duration = Duration::from_millis(1);
/// How often it looks in otherwise.
const SLOW_TICK: Duration = Duration::from_millis(20);
/// How long it stays parked if no driver leaves.
const PARKED: Duration = Duration::from_secs(60);
/// How many fast ticks follow the last time that work was left behind.
const FAST_TICKS: u32 = 4;
/// How many ticks in a row the standby thread gives way to a caller that holds the lock.
const MAX_MISSES: u32 = 4;
/// Every so many spins, all links are polled and the clock is read.
const SPINS_PER_POLL: u32 = 16;
/// A spin is this much longer while a transfer is under way, since waking a sleeper for every segment slows the sender.
const BUSY_SPINS: u32 = 4;
/// Each spin in a row that finds nothing doubles the number of waits that do not spin, up to 128.
const MAX_VAIN_SPINS: u32 = 9;
/// A sleeper is not woken merely to bring its timeout forward by less than this.
const TIMER_SLACK: Duration = Duration::from_millis(1);

/// Runs other people's code, so it is done without the lock.
pub type Errand = Box<dyn FnOnce()>;

/// What is driven. No method blocks.
pub trait Engine {
    /// Flushes, and handles all that has arrived or fallen due.
    fn poll(&mut self);
    /// A cheaper poll that may neglect some links.
    fn poll_hot(&mut self);
    /// Starts what has been queued.
    fn flush(&mut self);
    /// Grows whenever a waiter might have become ready.
    fn changes(&self) -> u64;
    /// Whether something would be held up if nobody polled soon.
    fn wants_progress(&self) -> bool;
    /// Whether someone waits who cannot drive, such as a future.
    fn is_awaited(&self) -> bool;
    /// Arms the descriptors, and says how long one may sleep on them.
    fn prepare_wait(&mut self) -> Option<Duration>;
    /// What has to be done once the lock has been let go.
    fn take_errand(&mut self) -> Option<Errand>;
}

/// Where one thread sleeps. A ring ends the current sleep, or else the next one.
pub trait Bed {
    /// Sleeps until a ring, the timeout, or a readable descriptor of the engine.
    fn watch(&self, timeout: Option<Duration>);
    /// Sleeps until a ring or the timeout.
    fn nap(&self, timeout: Duration);
    /// Wakes the sleeper.
    fn ring(&self);
}

/// What callers ask of the standby thread. Callers only raise it, and only the thread lowers it.
mod pace {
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
struct Watcher {
    until: Option<Instant>,
}

/// Spinning is in vain if the peer is busy, and harmful if it is waiting for this very core. So it backs off.
#[derive(Default)]
struct Spin {
    length: Duration,
    vain_in_a_row: u32,
    waits_to_skip: u32,
    /// Counted across waits, so that a run of short ones still polls all links now and then.
    turns: u32,
}

impl Spin {
    fn allowance(&mut self) -> Duration {
        let skips = self.waits_to_skip > 0;
        self.waits_to_skip -= u32::from(skips);
        if skips { Duration::ZERO } else { self.length }
    }

    fn note(&mut self, paid_off: bool) {
        self.vain_in_a_row = if paid_off { 0 } else { MAX_VAIN_SPINS.min(self.vain_in_a_row + 1) };
        self.waits_to_skip = (1 << self.vain_in_a_row) / 4;
    }
}

struct State<E> {
    engine: E,
    /// Whether a waiting caller has taken on the driving.
    driven: bool,
    driver: Option<Watcher>,
    standby: Option<Watcher>,
    /// The standby thread has stopped ticking, until the driver leaves.
    parked: bool,
    queued: u32,
    /// The engine's changes, when waiters were last told or the last of them went to sleep.
    announced: u64,
    spin: Spin,
    stopping: bool,
}

/// An engine that any number of threads share.
pub struct Handover<E, B> {
    state: Mutex<State<E>>,
    turn: Condvar,
    driver_bed: B,
    /// Manual mode has none.
    standby_bed: Option<B>,
    /// Threads that are blocked on the lock.
    contenders: AtomicU32,
    // The standby thread's ticks read these and not the state, so that they never make a busy caller's unlock slow.
    visits: AtomicU32,
    polls: AtomicU32,
    pace: AtomicU8,
}

type Guard<'a, E> = MutexGuard<'a, State<E>>;

/// The lock is held, so this needs no atomic addition.
fn bump(counter: &AtomicU32) {
    counter.store(counter.load(Relaxed).wrapping_add(1), Relaxed);
}

impl<E: Engine, B: Bed> Handover<E, B> {
    /// With a `standby_bed`, a thread should call [`stand_by`](Handover::stand_by).
    pub fn new(engine: E, driver_bed: B, standby_bed: Option<B>) -> Handover<E, B> {
        let (announced, spin) = (engine.changes(), Spin::default());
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
            driver_bed,
            standby_bed,
            contenders: AtomicU32::new(0),
            visits: AtomicU32::new(0),
            polls: AtomicU32::new(0),
            pace: AtomicU8::new(pace::SLOW),
        }
    }

    /// Sets how long a waiter spins before it sleeps.
    pub fn set_spin(&self, spin: Duration) {
        self.lock().spin.length = spin;
    }

    /// Looks at the engine without disturbing whoever drives it.
    pub fn read<R>(&self, look: impl FnOnce(&E) -> R) -> R {
        look(&self.lock().engine)
    }

    /// Acts on the engine without waiting.
    #[inline]
    pub fn with<R>(&self, act: impl FnOnce(&mut E) -> R) -> R {
        let mut state = self.lock();
        let result = act(&mut state.engine);
        self.leave(state);
        result
    }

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
            state = self.drive(state, now, deadline(now), &mut |engine| {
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
        mut now: Instant,
        deadline: Option<Instant>,
        ready: &mut dyn FnMut(&mut E) -> bool,
    ) -> Guard<'a, E> {
        let spin_until = now + state.spin.allowance() * if state.engine.wants_progress() { BUSY_SPINS } else { 1 };
        let (mut driving, mut spun) = (false, false);
        while !ready(&mut state.engine) {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(now));
            if left == Some(Duration::ZERO) {
                self.poll(&mut state);
                ready(&mut state.engine);
                break;
            }
            if let Some(errand) = state.engine.take_errand() {
                state = self.unlocked(state, errand);
                now = Instant::now();
                continue;
            }
            if !driving && state.driven {
                state.engine.flush();
                if ready(&mut state.engine) {
                    break;
                }
                state = self.queue(state, left);
                now = Instant::now();
                continue;
            }
            (driving, state.driven) = (true, true);
            if self.contenders.load(Relaxed) > 0 {
                state = self.unlocked(state, || self.let_others_in());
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
            if let Some(errand) = state.engine.take_errand() {
                state = self.unlocked(state, errand);
            } else if timeout != Some(Duration::ZERO) && state.engine.changes() == armed_at {
                self.settle(&mut state);
                state.announced = armed_at;
                state.driver = Some(Watcher { until: timeout.and_then(|timeout| now.checked_add(timeout)) });
                drop(state);
                self.driver_bed.watch(timeout);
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
        if driving {
            state.driven = false;
            if state.queued > 0 {
                self.turn.notify_all();
            }
        }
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

    /// The standby thread's whole life, until [`stop`](Handover::stop).
    pub fn stand_by(&self) {
        let Some(bed) = &self.standby_bed else { return };
        let (mut visits, mut polls, mut fast_ticks) = (self.visits.load(Relaxed), self.polls.load(Relaxed), 0);
        let mut misses = 0;
        loop {
            let slow = fast_ticks == 0 && self.pace.compare_exchange(pace::FAST, pace::SLOW, SeqCst, SeqCst).is_ok();
            match self.pace.load(SeqCst) {
                pace::NOW => {}
                asked => bed.nap(if slow || asked == pace::SLOW { SLOW_TICK } else { FAST_TICK }),
            }
            let asked = self.pace.swap(pace::FAST, SeqCst);
            fast_ticks = if asked >= pace::SOON { FAST_TICKS } else { fast_ticks.saturating_sub(1) };
            let visited = std::mem::replace(&mut visits, self.visits.load(Relaxed)) != visits;
            let polled = std::mem::replace(&mut polls, self.polls.load(Relaxed)) != polls;
            // The first burst after a calm has only just begun: cutting it short would gain nothing.
            if asked != pace::NOW && (polled || (asked == pace::SOON && visited && slow)) {
                misses = if polled { 0 } else { misses };
                continue;
            }
            // Callers that only post never poll, so this is needed even if there have been visits.
            let mut state = match self.state.try_lock() {
                Ok(state) => state,
                // A caller is inside. Queueing behind it would cost it a system call, so that is a last resort.
                Err(_) if asked != pace::NOW && misses < MAX_MISSES => {
                    misses += 1;
                    fast_ticks += u32::from(!slow && fast_ticks == 0);
                    continue;
                }
                Err(_) => self.lock(),
            };
            misses = 0;
            // A caller has slept through a whole tick. Ticking on would load a host that has thousands of ranks.
            if state.driver.is_some() && !state.stopping {
                state.parked = true;
                drop(state);
                bed.nap(PARKED);
                continue;
            }
            while !state.driven && !state.stopping {
                state.engine.poll();
                let timeout = state.engine.prepare_wait();
                self.announce(&mut state);
                let errand = state.engine.take_errand();
                let stay = state.engine.is_awaited() || (!visited && visits == self.visits.load(Relaxed));
                if stay {
                    let until = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
                    state.standby = Some(Watcher { until });
                } else if state.engine.wants_progress() {
                    fast_ticks = FAST_TICKS;
                }
                drop(state);
                errand.into_iter().for_each(|errand| errand());
                if stay {
                    self.let_others_in();
                    bed.watch(timeout);
                }
                state = self.lock();
                state.standby = None;
                if !stay || (visits != self.visits.load(Relaxed) && !state.engine.is_awaited()) {
                    break;
                }
            }
            if state.stopping {
                return;
            }
        }
    }

    /// Makes [`stand_by`](Handover::stand_by) return.
    pub fn stop(&self) {
        self.lock().stopping = true;
        self.pace.store(pace::NOW, SeqCst);
        self.standby_bed.iter().for_each(Bed::ring);
    }

    /// A panic under the lock is a bug of the engine. Carrying on lets the others close, and report it.
    #[inline]
    fn lock(&self) -> Guard<'_, E> {
        if let Ok(state) = self.state.try_lock() {
            return state;
        }
        self.contenders.fetch_add(1, Relaxed);
        let state = self.state.lock().unwrap_or_else(|poison| poison.into_inner());
        self.contenders.fetch_sub(1, Relaxed);
        state
    }

    /// The lock is not fair: a driver that let go and took it again at once would keep it for a whole transfer.
    fn let_others_in(&self) {
        for _ in 0..64 {
            if self.contenders.load(Relaxed) == 0 {
                break;
            }
            yield_now();
        }
    }

    fn unlocked<'a>(&'a self, mut state: Guard<'a, E>, work: impl FnOnce()) -> Guard<'a, E> {
        self.settle(&mut state);
        drop(state);
        work();
        self.lock()
    }

    fn poll(&self, state: &mut State<E>) {
        state.engine.poll();
        bump(&self.polls);
    }

    /// Wakes the waiters if any of them might be ready.
    #[inline]
    fn announce(&self, state: &mut State<E>) {
        let asleep = state.queued > 0 || state.driver.is_some();
        if asleep && std::mem::replace(&mut state.announced, state.engine.changes()) != state.announced {
            if state.queued > 0 {
                self.turn.notify_all();
            }
            if state.driver.take().is_some() {
                self.driver_bed.ring();
            }
        }
    }

    /// What a caller owes the sleepers before it lets go of the lock.
    #[inline]
    fn settle(&self, state: &mut State<E>) {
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
            self.driver_bed.ring();
        }
        if let (Some(watcher), Some(bed)) = (state.standby, &self.standby_bed)
            && (state.driven || !state.engine.is_awaited() || !may_sleep_on(&mut state.engine, watcher))
        {
            state.standby = None;
            bed.ring();
        }
        self.announce(state);
    }

    #[inline]
    fn leave(&self, mut state: Guard<'_, E>) {
        self.settle(&mut state);
        // A queued waiter may time out and never drive, so only one that is driving counts. Each leaves through here.
        if let (Some(bed), false, None) = (&self.standby_bed, state.driven, state.standby) {
            if std::mem::take(&mut state.parked) {
                bed.ring();
            }
            if state.engine.is_awaited() {
                if self.pace.swap(pace::NOW, SeqCst) != pace::NOW {
                    bed.ring();
                }
            } else if self.pace.load(Relaxed) < pace::SOON
                && state.engine.wants_progress()
                && self.pace.fetch_max(pace::SOON, SeqCst) == pace::SLOW
            {
                bed.ring();
            }
        }
        let errand = state.engine.take_errand();
        drop(state);
        if let Some(errand) = errand {
            errand();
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

/// The shorter of two timeouts, of which `None` is the longest.
pub fn earlier<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    a.into_iter().chain(b).min()
}
