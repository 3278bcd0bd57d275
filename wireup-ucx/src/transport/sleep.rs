//! Sleeping on the worker's descriptor, and not spinning when UCX will not allow that.
//!
//! Under back-pressure UCX has no event for "there is room again": shared memory refuses to arm, and `tcp` leaves the
//! descriptor readable. Then the caller is told to nap, for longer each time that nothing has moved. The same
//! goes for a transport that has no events at all.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::UcxTransport;

/// Refusals to arm that are taken at their word, as a message that has just arrived.
const TRUSTED_REFUSALS: u32 = 2;
const FIRST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);

impl UcxTransport {
    pub(super) fn arm(&mut self) -> Option<Duration> {
        // UCX may only be armed after a round that did nothing.
        if self.worker.progress() || self.worker.has_events() {
            self.restless = 0;
            return Some(Duration::ZERO);
        }
        if !self.unfilled.is_empty() || self.can_accept() {
            return Some(Duration::ZERO);
        }
        let timer = self.timers.first().map(|(due, _)| due.saturating_duration_since(Instant::now()));
        let timer = timer.into_iter().chain(self.listeners.due_in().filter(|_| self.has_room())).min();
        if self.worker.arm() && !self.is_polled && !self.is_stirring() {
            self.restless = 0;
            return timer;
        }
        self.restless = self.restless.saturating_add(1);
        let nap = match self.restless.checked_sub(TRUSTED_REFUSALS + 1) {
            Some(naps) => (FIRST_NAP * (1 << naps.min(10))).min(LONGEST_NAP),
            None => Duration::ZERO,
        };
        Some(timer.map_or(nap, |timer| timer.min(nap)))
    }

    /// Whether the worker's descriptor is readable already. The poller reports only its edges, so it would sleep through
    /// that. It is also what lets a nap be a nap.
    fn is_stirring(&self) -> bool {
        is_readable(self.worker.descriptor(), Some(Duration::ZERO))
    }

    pub(super) fn sleep(&mut self, timeout: Option<Duration>) {
        let timeout = [self.arm(), timeout].into_iter().flatten().min();
        if timeout != Some(Duration::ZERO) {
            is_readable(self.poller.registry().as_fd(), timeout);
        }
    }
}

/// Waits for a descriptor. A signal counts as readable, which only costs the caller a look.
fn is_readable(descriptor: BorrowedFd<'_>, timeout: Option<Duration>) -> bool {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    rustix::event::poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], timeout.as_ref()) != Ok(0)
}

#[cfg(test)]
mod tests {
    use wireup_core::internal::Deaf;
    use wireup_core::{InterfaceFilter, Transport};

    use super::*;

    #[test]
    fn a_transport_without_events_is_never_slept_through() {
        let builder = UcxTransport::builder().interfaces(InterfaceFilter::loopback()).option("TLS", "tcp");
        let mut transport = builder.build().unwrap();
        let longest_sleep = |transport: &mut UcxTransport| {
            let sleeps = (0..100).map(|_| {
                transport.poll(&mut Deaf);
                transport.prepare_wait().unwrap_or(Duration::MAX)
            });
            sleeps.max()
        };
        assert_eq!(longest_sleep(&mut transport), Some(Duration::MAX));
        transport.is_polled = true;
        assert_eq!(longest_sleep(&mut transport), Some(LONGEST_NAP));
    }
}
