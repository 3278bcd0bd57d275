//! The thread that drives the engine while no caller does.

use std::time::{Duration, Instant};

use super::contract::{Deferred, Engine, Sleeper};
use super::lock::{Handover, Watcher, pace};
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};

/// How often the standby thread looks in while callers keep leaving work behind.
const FAST_TICK: Duration = Duration::from_millis(1);
/// How often it looks in otherwise.
const SLOW_TICK: Duration = Duration::from_millis(20);
/// How long it stays parked if no driver leaves.
const PARKED: Duration = Duration::from_secs(60);
/// How many fast ticks follow the last time that work was left behind.
const FAST_TICKS: u32 = 4;
/// How many ticks in a row the standby thread gives way to a caller that holds the lock.
const MAX_MISSES: u32 = 4;

impl<E: Engine, B: Sleeper> Handover<E, B> {
    /// The standby thread's whole life, until [`stop`](Handover::stop).
    pub fn stand_by(&self) {
        let Some(sleeper) = &self.standby_sleeper else { return };
        let (mut visits, mut polls, mut fast_ticks) = (self.visits.load(Relaxed), self.polls.load(Relaxed), 0);
        let mut misses = 0;
        loop {
            let slow = fast_ticks == 0 && self.pace.compare_exchange(pace::FAST, pace::SLOW, SeqCst, SeqCst).is_ok();
            match self.pace.load(SeqCst) {
                pace::NOW => {}
                asked => sleeper.nap(if slow || asked == pace::SLOW { SLOW_TICK } else { FAST_TICK }),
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
            let mut state = match self.try_lock() {
                Some(state) => state,
                // A caller is inside. Queueing behind it would cost it a system call, so that is a last resort.
                None if asked != pace::NOW && misses < MAX_MISSES => {
                    misses += 1;
                    fast_ticks += u32::from(!slow && fast_ticks == 0);
                    continue;
                }
                None => self.lock(),
            };
            misses = 0;
            // A caller has slept through a whole tick. Ticking on would load a host that has thousands of ranks.
            if state.driver.is_some() && !state.stopping {
                state.parked = true;
                drop(state);
                sleeper.nap(PARKED);
                continue;
            }
            while !state.driven && !state.stopping {
                state.engine.poll();
                let timeout = state.engine.prepare_wait();
                self.announce(&mut state);
                let deferred = state.engine.take_deferred();
                let stay = state.engine.is_awaited() || (!visited && visits == self.visits.load(Relaxed));
                if stay {
                    let until = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
                    state.standby = Some(Watcher { until });
                } else if state.engine.wants_progress() {
                    fast_ticks = FAST_TICKS;
                }
                drop(state);
                deferred.into_iter().for_each(Deferred::run);
                if stay {
                    self.let_others_in();
                    sleeper.watch(timeout);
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
        self.standby_sleeper.iter().for_each(Sleeper::ring);
    }
}
