//! Waiting with a deadline, also on calls that have none of their own.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use wireup_os::fork::Origin;
use wireup_os::{random, threads};

use super::failure::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Deadline(Instant);

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Deadline {
        Deadline(Instant::now() + timeout.min(Duration::from_secs(u32::MAX.into())))
    }

    pub(crate) fn left(self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }

    /// For a question asked just before the deadline, whose answer decides who is to blame.
    pub(crate) fn with_grace(self) -> Deadline {
        self.max(Deadline::after(Duration::from_millis(500)))
    }

    /// Waits until one of `fds` is ready. Signals do not end the wait.
    pub(crate) fn poll(self, fds: &mut [PollFd<'_>]) -> io::Result<()> {
        loop {
            match poll(fds, Some(&Timespec::try_from(self.left()).map_err(io::Error::other)?)) {
                Ok(0) => return Err(io::ErrorKind::TimedOut.into()),
                Ok(_) => return Ok(()),
                Err(rustix::io::Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Runs `call` on a thread of its own. At the deadline that thread is left behind.
    pub(crate) fn run<T: Send + 'static>(self, call: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
        let (sender, receiver) = mpsc::sync_channel(1);
        threads::spawn("wireup-launcher", move || _ = sender.send(call()))?;
        receiver.recv_timeout(self.left()).map_err(|_| io::ErrorKind::TimedOut.into())
    }
}

/// Pauses between tries: a quarter of the time waited so far, so that the delay added stays in proportion.
pub(crate) struct Backoff {
    started: Instant,
    deadline: Deadline,
}

impl Backoff {
    pub(crate) fn until(deadline: Deadline) -> Backoff {
        Backoff { started: Instant::now(), deadline }
    }

    /// Sleeps, and says whether there is time for another try.
    pub(crate) fn pause(&self) -> bool {
        let pause = (self.started.elapsed() / 4).clamp(Duration::from_millis(4), Duration::from_secs(1));
        let jitter = 0.5 + f64::from(random::bytes().map_or(0, u32::from_ne_bytes)) / f64::from(u32::MAX) / 2.0;
        thread::sleep(pause.mul_f64(jitter).min(self.deadline.left()));
        !self.deadline.left().is_zero()
    }
}

/// A thread of rank 0 that answers the other ranks. Dropping it ends the thread.
pub(crate) struct Server {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

/// Becomes readable when the [`Server`] is dropped.
pub(crate) struct Stop(UnixStream);

impl Stop {
    pub(crate) fn poll_fd(&self) -> PollFd<'_> {
        PollFd::from_borrowed_fd(self.0.as_fd(), PollFlags::IN)
    }

    /// Sleeps for `pause`, and says whether to go on.
    pub(crate) fn pause(&self, pause: Duration) -> bool {
        Deadline::after(pause).poll(&mut [self.poll_fd()]).is_err_and(|error| error.kind() == io::ErrorKind::TimedOut)
    }
}

impl Server {
    pub(crate) fn spawn(serve: impl FnOnce(Stop) + Send + 'static) -> Result<Server, Failure> {
        let spawned = UnixStream::pair().and_then(|(stop, watched)| {
            let thread = threads::spawn("wireup-launcher", || serve(Stop(watched)))?;
            Ok(Server { stop, thread: Some(thread), origin: Origin::here() })
        });
        spawned
            .map_err(|error| Failure::Launcher(format!("rank 0 cannot start a thread to answer the others: {error}")))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.origin.is_another_process() {
            // A forked child has no such thread, and shares the socket with its parent.
            std::mem::forget(thread);
        } else if self.stop.shutdown(std::net::Shutdown::Both).is_ok() {
            let _ = thread.map(JoinHandle::join);
        }
    }
}
