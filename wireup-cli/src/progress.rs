//! What rank 0 is waiting for: one live line on a terminal, and ever rarer plain lines in a log.

use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::{output, sys};

const REDRAW: Duration = Duration::from_millis(200);
const FIRST_LOG: Duration = Duration::from_secs(1);
const RAREST_LOG: Duration = Duration::from_secs(60);

/// A handle on the line. The default shows nothing.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<Shared>>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    ended: Condvar,
}

#[derive(Default)]
struct State {
    text: String,
    drawn: bool,
    ended: bool,
}

impl Progress {
    /// Shows nothing at first, so a job that is quick prints only its result.
    pub fn start() -> Progress {
        let shared = Arc::new(Shared::default());
        let theirs = shared.clone();
        let thread = std::thread::Builder::new().name("wireup-progress".into()).spawn(move || theirs.show());
        Progress(thread.ok().map(|_| shared))
    }

    pub fn set(&self, text: impl FnOnce() -> String) {
        if let Some(shared) = &self.0 {
            shared.lock().text = text();
        }
    }

    /// Erases the line. Nothing is written once this has returned.
    pub fn end(&self) {
        let Some(shared) = &self.0 else { return };
        let mut state = shared.lock();
        state.ended = true;
        if std::mem::take(&mut state.drawn) {
            output::err("\r\x1b[K");
        }
        shared.ended.notify_one();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn show(&self) {
        let (start, redraws) = (Instant::now(), output::redraws());
        let mut pause = if redraws { REDRAW } else { FIRST_LOG };
        let mut state = self.lock();
        loop {
            let waited = self.ended.wait_timeout_while(state, pause, |state| !state.ended);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            if state.ended {
                return;
            }
            if state.text.is_empty() {
                continue;
            }
            let line = format!("[{}s] {}", start.elapsed().as_secs(), state.text);
            if redraws {
                // A line that wraps cannot be redrawn.
                let room = sys::columns(std::io::stderr().as_fd()).unwrap_or(80) - 1;
                output::err(&format!("\r{}\x1b[K", line.chars().take(room).collect::<String>()));
                state.drawn = true;
            } else {
                output::error(line);
                pause = RAREST_LOG.min(pause * 2);
            }
        }
    }
}
