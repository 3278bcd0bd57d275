//! The errors for settings that are wrong.

use wireup_core::{Error, ErrorKind, Phase};

/// An error in the settings.
pub fn invalid(message: impl AsRef<str>) -> Error {
    Error::new(ErrorKind::Settings, Phase::Setup, message)
}

/// An error that starts with the value, so that [`Environment::parse`] can put the variable's name before it.
pub(crate) fn malformed(text: &str, why: &str) -> Error {
    invalid(format!("{} {why}", quoted(text)))
}

/// `text` in quotes, cut short if it would bury the message.
pub(crate) fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(120)];
    format!("\"{shown}{}\"", if shown.len() < text.len() { "..." } else { "" })
}
