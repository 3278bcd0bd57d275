//! Taking leave of the launcher when the process exits.
//!
//! Launchers fail a job whose rank exits without finalising, and accept nothing from it afterwards. Finalising at exit
//! keeps the channel open for later groups.

#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use super::wait::Deadline;

/// How long a dead or stopped launcher may hold up the exit.
const PATIENCE: Duration = Duration::from_secs(3);

static PID: AtomicU32 = AtomicU32::new(0);

pub(super) fn finalize_at_exit() {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        PID.store(std::process::id(), Ordering::Relaxed);
        // SAFETY: `finalize` takes no arguments and does not unwind. It can leave a thread behind, so a shared library
        // that holds this code and may be unloaded has to be linked with `-z nodelete`: see docs/launchers.md.
        unsafe { libc::atexit(finalize) };
    });
}

extern "C" fn finalize() {
    // A forked child inherits the handler, but the session is its parent's.
    if PID.load(Ordering::Relaxed) == std::process::id() {
        let _ = std::panic::catch_unwind(|| {
            let deadline = Deadline::after(PATIENCE);
            super::pmi::finalize(deadline);
            super::pmix::finalize(deadline);
        });
    }
}
