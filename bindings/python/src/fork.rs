//! Keeping a forked child, such as a data loader's worker, away from what belongs to its parent.

#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use pyo3::prelude::*;

use crate::error::{raise, usage};

static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
}

/// The process that something was made in.
#[derive(Clone, Copy)]
pub struct Process(u32);

impl Process {
    pub fn this() -> Process {
        static REGISTER: Once = Once::new();
        // SAFETY: the handler only touches an atomic.
        REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Process(FORKS.load(Relaxed))
    }

    pub fn is_this(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    pub fn check(self, py: Python<'_>) -> PyResult<()> {
        if self.is_this() {
            Ok(())
        } else {
            Err(raise(py, &usage("a forked child cannot use its parent's group or agent")))
        }
    }
}
