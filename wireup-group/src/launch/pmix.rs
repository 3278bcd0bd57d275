//! PMIx, whose only client is libpmix. Its calls have no deadline, so each runs on a thread that can be left behind.

mod ffi;

use std::ffi::{CStr, CString};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use self::ffi::Client;
use super::wait::{Backoff, Deadline};
use super::{Failure, at_exit};

const TURNS: &CStr = c"wireup.turns";

/// Locked for as long as a call is under way, so one that was left behind keeps all others out.
static CLIENT: Mutex<Option<Client>> = Mutex::new(None);

/// Publishes `offer`, or with `None` fetches it.
pub(super) fn exchange(
    library: Option<PathBuf>,
    group: u32,
    offer: Option<String>,
    deadline: Deadline,
) -> Result<String, Failure> {
    let waits_for_root = Arc::new(AtomicBool::new(false));
    let waiting = Arc::clone(&waits_for_root);
    let outcome = deadline.run(move || {
        with_client(library.as_deref(), |client| {
            // The server keeps what an earlier program of this rank published, so the count of exchanges is kept there.
            let turn = client.own_string(TURNS).and_then(|text| text.parse().ok()).unwrap_or(0).max(group);
            let key = CString::new(format!("wireup.root.{turn}")).unwrap_or_default();
            client.put(TURNS, &turn.saturating_add(1).to_string())?;
            if let Some(offer) = &offer {
                client.put(&key, offer)?;
            }
            client.commit()?;
            // A server fetches a rank's data from another node once, after its first commit. Whatever is committed
            // later moves only with a fence.
            if turn > 0 || client.is_shared() {
                client.fence()?;
            }
            if let Some(offer) = offer {
                return Ok(offer);
            }
            waiting.store(true, Ordering::Relaxed);
            let backoff = Backoff::until(deadline);
            loop {
                match client.string_of_rank_0(&key)? {
                    Some(offer) => return Ok(offer),
                    None if backoff.pause() => {}
                    None => return Err(Failure::NoRoot(String::new())),
                }
            }
        })
    });
    outcome.unwrap_or_else(|error| match waits_for_root.load(Ordering::Relaxed) {
        true => Err(Failure::NoRoot(", or the PMIx server has stopped answering".to_owned())),
        false => Err(unanswered(&error)),
    })
}

/// The number of ranks, for launchers that put it in no variable.
pub(super) fn job_size(library: Option<PathBuf>, deadline: Deadline) -> Result<u32, Failure> {
    deadline.run(move || with_client(library.as_deref(), Client::job_size)).map_err(|error| unanswered(&error))?
}

pub(super) fn finalize(deadline: Deadline) {
    if let Some(client) = CLIENT.try_lock().ok().and_then(|mut client| client.take()) {
        let _ = deadline.run(move || client.finalize());
    }
}

fn with_client<T>(library: Option<&Path>, call: impl FnOnce(&Client) -> Result<T, Failure>) -> Result<T, Failure> {
    let busy = |_| Failure::Launcher("an earlier PMIx call has not returned; join groups one after another".to_owned());
    match &mut *CLIENT.try_lock().map_err(busy)? {
        Some(client) => call(client),
        none => {
            let client = none.insert(Client::connect(library)?);
            at_exit::finalize_at_exit();
            call(client)
        }
    }
}

fn unanswered(error: &std::io::Error) -> Failure {
    Failure::Launcher(format!("the PMIx server {}", super::wire::describe(error)))
}
