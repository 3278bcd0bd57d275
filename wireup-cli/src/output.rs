//! Writing to streams that many ranks share.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::AsFd;

use crate::sys;

/// Writes `text` to standard output in one piece. False, after saying why, if it was lost.
pub fn out(text: &str) -> bool {
    let stdout = io::stdout();
    match sys::exclusively(stdout.as_fd(), || stdout.lock().write_all(text.as_bytes())) {
        // A reader such as `head` has had all that it wants.
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            error(format_args!("cannot write the result: {cause}"));
            false
        }
        _ => true,
    }
}

/// Writes `text` to standard error in one piece.
pub fn err(text: &str) {
    let stderr = io::stderr();
    let _ = sys::exclusively(stderr.as_fd(), || stderr.lock().write_all(text.as_bytes()));
}

/// Writes one line to standard error, in place of any progress line.
pub fn error(message: impl Display) {
    let erase = if redraws() { "\r\x1b[K" } else { "" };
    err(&format!("{erase}wireup: {message}\n"));
}

/// Whether standard error is a terminal on which a line can be redrawn.
pub fn redraws() -> bool {
    io::IsTerminal::is_terminal(&io::stderr()) && std::env::var_os("TERM").is_some_and(|term| term != "dumb")
}
