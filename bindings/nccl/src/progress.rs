//! The one [`Net`] of the process, and the thread that answers handshakes and heartbeats while NCCL makes no call.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use wireup_core::{Error, ErrorKind, Phase};

use crate::net::{Net, misuse};

/// How often the thread looks in while NCCL is making calls, and the longest that it sleeps otherwise.
const TICK: Duration = Duration::from_millis(10);

struct Running {
    net: Net,
    /// Each communicator of NCCL's is one.
    users: usize,
    thread: JoinHandle<()>,
    stopped: Arc<AtomicBool>,
}

static RUNNING: Mutex<Option<Running>> = Mutex::new(None);
static WAS_CALLED: AtomicBool = AtomicBool::new(false);

fn lock() -> MutexGuard<'static, Option<Running>> {
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn with<R>(work: impl FnOnce(&mut Net) -> Result<R, Error>) -> Result<R, Error> {
    WAS_CALLED.store(true, Relaxed);
    work(&mut lock().as_mut().ok_or_else(|| misuse("the plugin has not been initialised"))?.net)
}

pub fn start() -> Result<(), Error> {
    let mut running = lock();
    if let Some(running) = &mut *running {
        running.users += 1;
        return Ok(());
    }
    let (net, stopped) = (Net::open()?, Arc::new(AtomicBool::new(false)));
    let short =
        |error| Error::new(ErrorKind::Exhausted, Phase::Setup, format!("cannot start the progress thread: {error}"));
    let descriptor = net.endpoint.descriptor().map(|fd| fd.try_clone_to_owned()).transpose().map_err(short)?;
    let theirs = stopped.clone();
    let thread = thread::Builder::new().name("wireup-nccl".into()).spawn(move || stand_by(descriptor, &theirs));
    *running = Some(Running { net, users: 1, thread: thread.map_err(short)?, stopped });
    Ok(())
}

pub fn stop() -> Result<(), Error> {
    let last = lock().take_if(|running| {
        running.users -= 1;
        running.users == 0
    });
    if let Some(Running { net, thread, stopped, .. }) = last {
        stopped.store(true, Relaxed);
        net.finish();
        _ = thread.join();
    }
    Ok(())
}

fn stand_by(descriptor: Option<OwnedFd>, stopped: &AtomicBool) {
    while !stopped.load(Relaxed) {
        let is_idle = !WAS_CALLED.swap(false, Relaxed);
        // Even a caller that is busy may make only calls that do not poll.
        let allowed = lock().as_mut().and_then(|Running { net, .. }| {
            net.poll();
            is_idle.then(|| net.endpoint.prepare_wait()).flatten()
        });
        let mut watched: Vec<_> =
            descriptor.iter().filter(|_| is_idle).map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        _ = poll(&mut watched, Timespec::try_from(allowed.unwrap_or(TICK).min(TICK)).ok().as_ref());
    }
}
