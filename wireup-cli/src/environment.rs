//! The command's own variables.

/// A variable as the library reads it: without blanks or quotes, and unset if empty.
pub fn setting(name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&wireup_group::internal::variable(name)?).into_owned())
}
