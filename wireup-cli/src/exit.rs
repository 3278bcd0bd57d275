//! How the command ends.

use wireup_group::{Error, ErrorKind};

use crate::output;

/// An exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit(pub u8);

impl Exit {
    pub const OK: Exit = Exit(0);
    /// The job failed.
    pub const FAILED: Exit = Exit(1);
    /// Wrong usage or settings.
    pub const USAGE: Exit = Exit(2);

    pub fn of(error: &Error) -> Exit {
        match error.kind() {
            ErrorKind::Settings | ErrorKind::Usage | ErrorKind::TooLarge => Exit::USAGE,
            _ => Exit::FAILED,
        }
    }

    /// Says what went wrong.
    pub fn after(error: Error) -> Exit {
        output::error(&error);
        Exit::of(&error)
    }

    /// Prints a command's result.
    pub fn printing(text: &str) -> Exit {
        if output::out(text) { Exit::OK } else { Exit::FAILED }
    }
}
