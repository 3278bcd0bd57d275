//! How a channel fails, before that is put into words for the user.

/// Why an exchange failed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Failure {
    /// The deadline passed with no word from rank 0. The text, if any, says what was tried.
    NoRoot(String),
    /// This process cannot use the channel at all, most likely for a reason that all ranks share.
    NoChannel(String),
    /// The launcher is at fault, or there is no telling. The text is a whole clause.
    Launcher(String),
}
