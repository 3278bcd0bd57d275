//! What the hand-over needs of an engine, and of the system.

use std::time::Duration;

/// Work that runs the caller's code, and is therefore done without the lock.
pub trait Deferred {
    /// It may use the engine, and wait on it. It must not panic.
    fn run(self);
}

/// What is driven. No method blocks.
pub trait Engine {
    /// What it leaves to be done without the lock.
    type Deferred: Deferred;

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
    /// Whether that is a transfer or a handshake, whose next step is never far off.
    fn is_transferring(&self) -> bool {
        self.wants_progress()
    }
    /// Whether a wait is for many such steps in a row, each of which earns another spin.
    fn is_in_steps(&self) -> bool {
        false
    }
    /// Whether someone waits who cannot drive, such as a future.
    fn is_awaited(&self) -> bool;
    /// Arms the descriptors, and says how long one may sleep on them.
    fn prepare_wait(&mut self) -> Option<Duration>;
    /// What has to be done once the lock has been let go.
    fn take_deferred(&mut self) -> Option<Self::Deferred>;
    /// False only if that would give nothing.
    fn may_have_deferred(&self) -> bool {
        true
    }
}

/// Where one thread sleeps. A ring ends the current sleep, or else the next one.
pub trait Sleeper {
    /// Sleeps until a ring, the timeout, or a readable descriptor of the engine.
    fn watch(&self, timeout: Option<Duration>);
    /// Sleeps until a ring or the timeout.
    fn nap(&self, timeout: Duration);
    /// Wakes the sleeper.
    fn ring(&self);
}

/// The shorter of two timeouts, of which `None` is the longest.
pub fn earlier<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    a.into_iter().chain(b).min()
}
