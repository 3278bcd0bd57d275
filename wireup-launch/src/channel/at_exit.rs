//! Taking leave of the launcher when the process exits.
//!
//! Launchers fail a job whose rank exits without finalising, and accept nothing from it afterwards. Finalising at exit
//! keeps the channel open for later groups.

#![allow(unsafe_code)]

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use wireup_os::fork::Origin;

use super::wait::Deadline;

/// How long a dead or stopped launcher may hold up the exit.
const PATIENCE: Duration = Duration::from_secs(3);

/// The process that registered the handler.
static REGISTERED: OnceLock<Origin> = OnceLock::new();
/// One for each session that was opened, and a process opens at most one of each protocol.
static FINALIZERS: Mutex<Vec<fn(Deadline)>> = Mutex::new(Vec::new());

/// Calls `finalizer` when this process exits. All finalizers share one deadline.
pub(super) fn finalize_at_exit(finalizer: fn(Deadline)) {
    FINALIZERS.lock().unwrap_or_else(PoisonError::into_inner).push(finalizer);
    REGISTERED.get_or_init(|| {
        // SAFETY: `finalize` takes no arguments and does not unwind. It can leave a thread behind, so a shared library
        // that holds this code and may be unloaded has to be linked with `-z nodelete`: see docs/launchers.md.
        unsafe { libc::atexit(finalize) };
        Origin::here()
    });
}

extern "C" fn finalize() {
    // A forked child inherits the handler, but the session is its parent's.
    if REGISTERED.get().is_some_and(|origin| !origin.is_another_process()) {
        let _ = std::panic::catch_unwind(|| {
            let deadline = Deadline::after(PATIENCE);
            let finalizers = std::mem::take(&mut *FINALIZERS.lock().unwrap_or_else(PoisonError::into_inner));
            finalizers.into_iter().for_each(|finalizer| finalizer(deadline));
        });
    }
}
