//! Futures for the two steps that have to block on things other than the engine: joining and closing.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::thread;

use wireup_core::Error;
use wireup_os::errors::exhausted;
use wireup_os::threads;

struct Slot<T> {
    result: Option<thread::Result<Result<T, Error>>>,
    waker: Option<Waker>,
}

struct RaiseOnDrop(Arc<AtomicBool>);

impl Drop for RaiseOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Starts `work` on a new thread. Its argument becomes true when the future is dropped.
pub(crate) fn offload<T: Send + 'static>(
    name: &'static str,
    work: impl FnOnce(&AtomicBool) -> Result<T, Error> + Send + 'static,
) -> impl Future<Output = Result<T, Error>> + Send + 'static {
    let slot = Arc::new(Mutex::new(Slot { result: None, waker: None }));
    let dropped = RaiseOnDrop(Arc::default());
    let (filled, flag) = (slot.clone(), dropped.0.clone());
    let started = threads::spawn(name, move || {
        let result = catch_unwind(AssertUnwindSafe(|| work(&flag)));
        let mut slot = filled.lock().unwrap_or_else(PoisonError::into_inner);
        slot.result = Some(result);
        let waker = slot.waker.take();
        drop(slot);
        waker.into_iter().for_each(Waker::wake);
    });
    async move {
        let _dropped = dropped;
        started.map_err(|error| exhausted("start a thread", &error))?;
        poll_fn(|context| {
            // A waker is the caller's code, so it is cloned and dropped without the lock.
            let mut waker = Some(context.waker().clone());
            let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
            std::mem::swap(&mut slot.waker, &mut waker);
            slot.result.take().map_or(Poll::Pending, Poll::Ready)
        })
        .await
        .unwrap_or_else(|panic| resume_unwind(panic))
    }
}
