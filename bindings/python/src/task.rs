//! Joining and closing, which block, on threads of their own.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use wireup_group::{Error, ErrorKind, Phase};

use crate::outcome::Outcome;
use crate::pending::{Pending, Waited};
use crate::waiting::unparker;

struct Task {
    future: Pin<Box<dyn Future<Output = Result<Outcome, Error>> + Send>>,
    phase: Phase,
}

pub fn of(phase: Phase, future: impl Future<Output = Result<Outcome, Error>> + Send + 'static) -> Box<dyn Pending> {
    Box::new(Task { future: Box::pin(future), phase })
}

pub fn spawn(phase: Phase, work: impl FnOnce() -> Result<Outcome, Error> + Send + 'static) -> Box<dyn Pending> {
    let slot = Arc::new(Mutex::new((None, Waker::noop().clone())));
    let filled = slot.clone();
    let started = thread::Builder::new().name(format!("wireup-{phase}")).spawn(move || {
        let result = work();
        let mut slot = filled.lock();
        slot.0 = Some(result);
        slot.1.wake_by_ref();
    });
    if let Err(error) = started {
        slot.lock().0 = Some(Err(Error::new(ErrorKind::Exhausted, phase, format!("cannot start a thread: {error}"))));
    }
    let poll = move |context: &mut Context<'_>| {
        let mut slot = slot.lock();
        slot.1.clone_from(context.waker());
        slot.0.take().map_or(Poll::Pending, Poll::Ready)
    };
    of(phase, poll_fn(poll))
}

impl Pending for Task {
    fn wait(&mut self, timeout: Duration) -> Waited {
        let waker = unparker();
        let mut context = Context::from_waker(&waker);
        let mut polled = self.poll(&mut context);
        if polled.is_pending() && !timeout.is_zero() {
            thread::park_timeout(timeout);
            polled = self.poll(&mut context);
        }
        match polled {
            Poll::Ready(result) => Waited::Over(result),
            Poll::Pending => {
                let message = format!("timed out waiting for the {} to end", self.phase);
                Waited::Late(Error::new(ErrorKind::TimedOut, self.phase, message))
            }
        }
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Outcome, Error>> {
        self.future.as_mut().poll(context)
    }
}
