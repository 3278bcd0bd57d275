//! An operation that any number of threads and callbacks wait for.

use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use wireup_group::{Error, ErrorKind, Phase};

use crate::bell::{Bell, Item};
use crate::error::raise;
use crate::fork::Process;
use crate::outcome::Outcome;
use crate::pending::{Pending, Waited};
use crate::waiting::{self, in_slices, restated};

/// How a call ends: with a [`Request`], or with its result within a time.
#[derive(Clone, Copy)]
pub enum Mode {
    Posted,
    Blocking(Option<Duration>),
}

impl Mode {
    pub fn new(is_posted: bool, seconds: Option<f64>) -> PyResult<Mode> {
        if is_posted { Ok(Mode::Posted) } else { waiting::timeout(seconds).map(Mode::Blocking) }
    }

    /// A blocking call that raises has let go of the caller's memory.
    pub fn finish(self, py: Python<'_>, pending: Box<dyn Pending>) -> PyResult<Py<PyAny>> {
        let request = Request::new(pending);
        let Mode::Blocking(timeout) = self else { return request.into_py_any(py) };
        match request.wait_within(py, timeout) {
            Ok(Ok(result)) => Ok(result),
            Ok(Err(late)) if request.cancel(py)? => Err(raise(py, &late)),
            Ok(Err(_)) => request.wait(py, None),
            Err(exception) => request.cancel(py).and(Err(exception)),
        }
    }
}

enum State {
    Pending(Box<dyn Pending>),
    Succeeded(Py<PyAny>),
    Failed(Error),
}

impl State {
    fn cancelled() -> State {
        State::Failed(Error::new(ErrorKind::Cancelled, Phase::Transfer, "the operation was cancelled"))
    }

    fn end(&mut self, py: Python<'_>, result: Result<Outcome, Error>) -> PyResult<()> {
        // This stands if Python has no memory for the result.
        *self = State::cancelled();
        *self = match result {
            Ok(outcome) => State::Succeeded(outcome.into_object(py)?),
            Err(error) => State::Failed(error),
        };
        Ok(())
    }
}

/// Those who want to hear when the request is worth another look.
#[derive(Default)]
struct Listeners(Mutex<Vec<(Bell, Py<PyAny>)>>);

impl Wake for Listeners {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let listeners = std::mem::take(&mut *self.0.lock());
        listeners.into_iter().for_each(|(bell, item)| bell.push(Item::Object(item)));
    }
}

#[pyclass(frozen, module = "wireup_group._native")]
pub struct Request {
    /// Held through one slice of a wait.
    state: Mutex<State>,
    listeners: OnceLock<Arc<Listeners>>,
    process: Process,
}

impl Request {
    pub fn new(pending: Box<dyn Pending>) -> Request {
        Request { state: Mutex::new(State::Pending(pending)), listeners: OnceLock::new(), process: Process::this() }
    }

    /// The inner error is the wait's own timeout.
    fn wait_within(&self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<Result<Py<PyAny>, Error>> {
        let mut lateness = None;
        let result = in_slices(py, timeout, |slice| {
            self.process.check(py)?;
            let Some(mut state) = self.state.try_lock().or_else(|| py.detach(|| self.state.try_lock_for(slice))) else {
                return Ok(Err(()));
            };
            if let State::Pending(pending) = &mut *state {
                // wireup warns of a future that is pending for long, but not of a run of short waits.
                let polled = if lateness.is_some() { self.poll(pending) } else { Poll::Pending };
                match if let Poll::Ready(result) = polled {
                    Waited::Over(result)
                } else {
                    py.detach(|| pending.wait(slice))
                } {
                    Waited::Over(result) => state.end(py, result)?,
                    Waited::Late(error) => lateness = Some(error),
                }
            }
            let result = match &*state {
                State::Pending(_) => None,
                State::Succeeded(result) => Some(Ok(result.clone_ref(py))),
                State::Failed(error) => Some(Err(error.clone())),
            };
            self.release(state);
            result.map_or(Ok(Err(())), |result| result.map(Ok).map_err(|error| raise(py, &error)))
        })?;
        Ok(result.map_err(|()| {
            let queued = || Error::new(ErrorKind::TimedOut, Phase::Transfer, "timed out waiting for a request");
            restated(&lateness.unwrap_or_else(queued), timeout)
        }))
    }

    fn poll(&self, pending: &mut Box<dyn Pending>) -> Poll<Result<Outcome, Error>> {
        pending.poll(&mut Context::from_waker(&Waker::from(self.listeners.get_or_init(Arc::default).clone())))
    }

    /// The holder may have ended the operation, replaced its waker, or kept a listener out.
    fn release(&self, state: MutexGuard<'_, State>) {
        MutexGuard::unlock_fair(state);
        self.listeners.get().into_iter().for_each(Wake::wake_by_ref);
    }
}

#[pymethods]
impl Request {
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        self.wait_within(py, waiting::timeout(timeout)?)?.map_err(|late| raise(py, &late))
    }

    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        self.process.check(py)?;
        // Whoever has the lock is waiting, and so has not seen the end yet.
        let Some(mut state) = self.state.try_lock() else { return Ok(false) };
        if let State::Pending(pending) = &mut *state
            && let Some(result) = py.detach(|| pending.test())
        {
            state.end(py, result)?;
        }
        let is_done = !matches!(*state, State::Pending(_));
        self.release(state);
        Ok(is_done)
    }

    /// Says whether it has ended. If not, `bell` gets `item` once, when this should be called again.
    fn watch(&self, py: Python<'_>, bell: &Bell, item: Py<PyAny>) -> PyResult<bool> {
        self.process.check(py)?;
        let listen = || self.listeners.get_or_init(Arc::default).0.lock().push((bell.clone(), item));
        // The holder of the lock releases it with the GIL, so it cannot come between these two steps.
        let Some(mut state) = self.state.try_lock() else {
            listen();
            return Ok(false);
        };
        let State::Pending(pending) = &mut *state else { return Ok(true) };
        listen();
        let Poll::Ready(result) = self.poll(pending) else { return Ok(false) };
        self.listeners.get().and_then(|listeners| listeners.0.lock().pop());
        state.end(py, result)?;
        self.release(state);
        Ok(true)
    }

    /// Says whether this call ended it.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        self.process.check(py)?;
        let mut state = self.state.try_lock().unwrap_or_else(|| py.detach(|| self.state.lock()));
        let mut is_cancelled = false;
        match std::mem::replace(&mut *state, State::cancelled()) {
            State::Pending(pending) => match py.detach(|| pending.cancel()) {
                Some(outcome) => state.end(py, Ok(outcome))?,
                None => is_cancelled = true,
            },
            ended => *state = ended,
        }
        self.release(state);
        Ok(is_cancelled)
    }
}
