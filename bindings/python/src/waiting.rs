//! Waits that let Python's signal handlers run.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use wireup_group::{Error, ErrorKind};

use crate::error::raise;

/// The longest that Ctrl-C has to wait.
pub const SLICE: Duration = Duration::from_millis(40);

/// Reads seconds. What is too long to count is no limit.
pub fn timeout(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds.is_nan() || seconds < 0.0 => {
            Err(PyValueError::new_err(format!("a timeout is a number of seconds from 0 up, not {seconds}")))
        }
        _ => Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())),
    }
}

/// Calls `attempt` with one slice of time after another until it gives a result. The inner error is that of its last
/// attempt, and the outer one an exception, such as a signal handler's.
#[inline]
pub fn in_slices<R, L>(
    py: Python<'_>,
    timeout: Option<Duration>,
    mut attempt: impl FnMut(Duration) -> PyResult<Result<R, L>>,
) -> PyResult<Result<R, L>> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut left = timeout;
    loop {
        let result = attempt(left.map_or(SLICE, |left| left.min(SLICE)))?;
        if result.is_ok() {
            return Ok(result);
        }
        py.check_signals()?;
        left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            return Ok(result);
        }
    }
}

/// For a blocking call of wireup's that goes on where it was if it is made again after a timeout.
pub fn resuming<R>(
    py: Python<'_>,
    timeout: Option<Duration>,
    mut call: impl FnMut(Duration) -> PyResult<Result<R, Error>>,
) -> PyResult<R> {
    let result = in_slices(py, timeout, |slice| match call(slice)? {
        Err(error) if error.kind() != ErrorKind::TimedOut => Err(raise(py, &error)),
        result => Ok(result),
    })?;
    result.map_err(|late| raise(py, &restated(&late, timeout)))
}

/// The timeout of the last slice, as that of the whole wait.
pub fn restated(late: &Error, timeout: Option<Duration>) -> Error {
    let (Some((_, what)), Some(timeout)) = (late.message().split_once(" waiting for "), timeout) else {
        return late.clone();
    };
    Error::new(late.kind(), late.phase(), format!("timed out after {timeout:.1?} waiting for {what}"))
        .blaming(late.blamed().clone())
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Unparks this thread.
pub fn unparker() -> Waker {
    Waker::from(Arc::new(Unpark(thread::current())))
}
