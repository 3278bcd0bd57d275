//! A panic under the hand-over's lock is a bug, but it must leave the other threads able to go on and close.

#[path = "group/support.rs"]
mod support;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use support::*;
use wireup_runtime::handover::{Deferred, Engine, Handover, Sleeper};

/// Counts its polls.
struct Polls(u64);

struct Nothing;

impl Deferred for Nothing {
    fn run(self) {}
}

impl Engine for Polls {
    type Deferred = Nothing;

    fn poll(&mut self) {
        self.0 += 1;
    }
    fn poll_hot(&mut self) {}
    fn flush(&mut self) {}
    fn changes(&self) -> u64 {
        self.0
    }
    fn wants_progress(&self) -> bool {
        false
    }
    fn is_awaited(&self) -> bool {
        false
    }
    fn prepare_wait(&mut self) -> Option<Duration> {
        None
    }
    fn take_deferred(&mut self) -> Option<Nothing> {
        None
    }
}

/// Never sleeps, as every caller allows for.
struct Restless;

impl Sleeper for Restless {
    fn watch(&self, _: Option<Duration>) {
        std::thread::yield_now();
    }
    fn nap(&self, _: Duration) {
        std::thread::yield_now();
    }
    fn ring(&self) {}
}

fn panic_after(handover: &Handover<Polls, Restless>, polls: u64) {
    let ready = |engine: &mut Polls| (engine.0 >= polls).then(|| resume_unwind(Box::new(())));
    assert!(catch_unwind(AssertUnwindSafe(|| handover.wait(|_| None, ready))).is_err());
}

#[test]
fn the_standby_thread_goes_on_after_a_panic_under_the_lock() {
    ends(|| {
        let handover = Handover::new(Polls(0), Restless, Some(Restless));
        panic_after(&handover, 0);
        std::thread::scope(|scope| {
            scope.spawn(|| handover.stand_by());
            eventually(|| handover.read(|engine| engine.0) > 1000);
            handover.stop();
        });
    });
}

#[test]
fn a_driver_that_panics_passes_the_driving_on() {
    ends(|| {
        let handover = Handover::new(Polls(0), Restless, None);
        panic_after(&handover, 3);
        handover.wait(|_| None, |engine| (engine.0 >= 10).then_some(()));
    });
}
