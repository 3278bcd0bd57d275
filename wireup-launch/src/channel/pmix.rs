//! PMIx, whose only client is libpmix. Its calls have no deadline, so each runs on a thread that can be left behind.

mod ffi;
mod library;

use std::ffi::CString;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use self::ffi::Client;
use self::library::Wanted;
use super::at_exit;
use super::failure::Failure;
use super::wait::{Backoff, Deadline};
use crate::environment::Environment;

/// Locked for as long as a call is under way, so one that was left behind keeps all others out.
static CLIENT: Mutex<Option<Client>> = Mutex::new(None);

const MAX_TURNS: u32 = 1 << 16;

/// How to reach the PMIx server of this rank.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pmix {
    pub(crate) library: Wanted,
    /// The start of the names of the files that count this rank's exchanges.
    tally: Option<PathBuf>,
}

impl Pmix {
    pub(crate) fn new(env: &Environment) -> Pmix {
        let tally = || {
            let name = ["PMIX_NAMESPACE", "PMIX_RANK"].map(|name| env.text(name).unwrap_or_default()).join("-");
            Some(env.path("PMIX_SERVER_TMPDIR")?.join(format!("wireup-{}", name.replace('/', "_"))))
        };
        Pmix { library: Wanted::new(env), tally: tally() }
    }

    /// How many exchanges this rank has begun, also in earlier programs, whose offers the servers still hand out.
    ///
    /// A client cannot reliably read back what its predecessor committed, so the count is kept as empty files in the
    /// server's own directory, which goes with the job. `None` if there is no such directory.
    fn take_turn(&self) -> Option<u32> {
        let tally = self.tally.as_ref()?;
        tally.parent()?.metadata().ok().filter(|directory| directory.mode() & 0o002 == 0)?;
        for turn in 0..MAX_TURNS {
            match File::create_new(tally.with_added_extension(turn.to_string())) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                created => return created.ok().map(|_| turn),
            }
        }
        None
    }
}

/// Publishes `offer`, or with `None` fetches it.
pub(crate) fn exchange(pmix: &Pmix, group: u32, offer: Option<String>, deadline: Deadline) -> Result<String, Failure> {
    let (library, turn) = (pmix.library.clone(), pmix.take_turn().unwrap_or(group));
    let key = CString::new(format!("wireup.root.{turn}")).unwrap_or_default();
    let waits_for_root = Arc::new(AtomicBool::new(false));
    let waiting = Arc::clone(&waits_for_root);
    let outcome = deadline.run(move || {
        with_client(&library, |client| {
            if let Some(offer) = &offer {
                client.publish(&key, offer)?;
            }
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
pub(crate) fn job_size(pmix: Pmix, deadline: Deadline) -> Result<u32, Failure> {
    deadline.run(move || with_client(&pmix.library, Client::job_size)).map_err(|error| unanswered(&error))?
}

fn finalize(deadline: Deadline) {
    if let Some(client) = CLIENT.try_lock().ok().and_then(|mut client| client.take()) {
        let _ = deadline.run(move || client.finalize());
    }
}

fn with_client<T>(library: &Wanted, call: impl FnOnce(&Client) -> Result<T, Failure>) -> Result<T, Failure> {
    let busy = |_| Failure::Launcher("an earlier PMIx call has not returned; join groups one after another".to_owned());
    match &mut *CLIENT.try_lock().map_err(busy)? {
        Some(client) => call(client),
        none => {
            let client = none.insert(Client::connect(library)?);
            at_exit::finalize_at_exit(finalize);
            call(client)
        }
    }
}

fn unanswered(error: &std::io::Error) -> Failure {
    Failure::Launcher(format!("the PMIx server {}", super::wire::describe(error)))
}
