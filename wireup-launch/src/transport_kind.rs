//! The transports that a setting can name.

use std::fmt;
use std::str::FromStr;

use wireup_core::Error;

use crate::errors::malformed;

/// What carries a group's messages.
///
/// ```
/// # use wireup_launch::TransportKind;
/// assert_eq!("UCX".parse(), Ok(TransportKind::Ucx));
/// assert_eq!(TransportKind::default().to_string(), "tcp");
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TransportKind {
    /// Sockets, over every usable interface.
    #[default]
    Tcp,
    /// RDMA through libibverbs. Needs the feature `verbs`.
    Verbs,
    /// UCX. Needs the feature `ucx`.
    Ucx,
}

impl TransportKind {
    /// The spelling that `WIREUP_TRANSPORT` takes.
    pub const fn name(self) -> &'static str {
        match self {
            TransportKind::Tcp => "tcp",
            TransportKind::Verbs => "verbs",
            TransportKind::Ucx => "ucx",
        }
    }
}

impl FromStr for TransportKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<TransportKind, Error> {
        [TransportKind::Tcp, TransportKind::Verbs, TransportKind::Ucx]
            .into_iter()
            .find(|kind| text.trim().eq_ignore_ascii_case(kind.name()))
            .ok_or_else(|| malformed(text, "is not a transport; write tcp, verbs (InfiniBand and RoCE) or ucx"))
    }
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
