//! The one error type, and its stable codes.

use std::fmt;
use std::sync::Arc;

use crate::{RankSet, printable};

/// Declares an enum whose variants each have a stable number, and a stable name by which they cross the wire.
macro_rules! coded {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = ($number:literal, $code:literal),)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name { $($(#[$doc])* $variant = $number,)* }

        impl $name {
            /// A name for logs and JSON that no release will change.
            pub const fn code(self) -> &'static str {
                match self { $($name::$variant => $code,)* }
            }

            /// The value whose [`code`](Self::code) this is, if this release knows it.
            pub fn from_code(code: &str) -> Option<$name> {
                match code { $($code => Some($name::$variant),)* _ => None }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.code())
            }
        }
    };
}

coded! {
    /// What went wrong, grouped by whose fault it is: the caller's, this machine's, the job's, then a peer's.
    ErrorKind {
        /// A setting is malformed, missing or contradictory.
        Settings = (10, "settings"),
        /// A call was wrong, such as a rank out of range. Nothing was done.
        Usage = (11, "usage"),
        /// A message or header is over its limit. Nothing was sent.
        TooLarge = (12, "too-large"),
        /// The next message does not fit the buffer. It is still there for a larger one.
        BufferTooSmall = (13, "buffer-too-small"),
        /// The call's own deadline passed. Nothing is lost, and the call can be made again.
        TimedOut = (14, "timed-out"),
        /// The operation was cancelled.
        Cancelled = (15, "cancelled"),
        /// This end has been closed.
        Closed = (16, "closed"),
        /// The group has been succeeded by its next generation.
        Superseded = (17, "superseded"),
        /// Descriptors, memory, locked memory or a queue ran out on this machine.
        Exhausted = (30, "exhausted"),
        /// The transport cannot be used on this machine, or the system refused something.
        Unavailable = (31, "unavailable"),
        /// The launcher failed, or did not answer.
        Launcher = (50, "launcher"),
        /// Ranks did not join by the deadline.
        Missing = (51, "missing"),
        /// Two processes claim one rank, or ranks disagree on the size or the transport.
        Conflict = (52, "conflict"),
        /// The other end turned this process away: another job, attempt, secret or version.
        Refused = (53, "refused"),
        /// The other members have given this process up, and go on without it.
        Excluded = (54, "excluded"),
        /// Too few members can be reached to agree on anything. The others may be going on.
        NoQuorum = (55, "no-quorum"),
        /// No link to the peer could be proven.
        Unreachable = (70, "unreachable"),
        /// The peer's process has gone without closing, or has been silent for the peer timeout.
        PeerFailed = (71, "peer-failed"),
        /// The peer has closed, and this operation needed it.
        PeerLeft = (72, "peer-left"),
        /// A rank aborted the group, or this end a connection.
        Aborted = (73, "aborted"),
        /// A close ran out of time, and the peer may not have got all that was sent to it.
        Undelivered = (74, "undelivered"),
        /// The peer sent something that the protocol does not allow.
        Protocol = (75, "protocol"),
        /// An agent has turned a transfer down: a block is out of bounds, or its key is revoked or lacks the right.
        Denied = (76, "denied"),
    }
}

coded! {
    /// What was being done when an error arose.
    Phase {
        /// Reading settings, asking the launcher, opening devices.
        Setup = (10, "setup"),
        /// Meeting at the root.
        Join = (20, "join"),
        /// Proving links.
        Connect = (30, "connect"),
        /// Sending, receiving, or idle with links up.
        Transfer = (40, "transfer"),
        /// A barrier, broadcast or allgather.
        Collective = (50, "collective"),
        /// Leaving.
        Close = (60, "close"),
    }
}

/// Any failure of wireup. Cheap to clone, since one cause is often handed to many waiters.
///
/// ```
/// use wireup_core::{Error, ErrorKind, Phase, Rank};
///
/// let error = Error::new(ErrorKind::Missing, Phase::Join, "rank 3 did not join").blaming(Rank(3));
/// assert_eq!(error.kind().code(), "missing");
/// assert!(error.blamed().contains(Rank(3)));
/// assert_eq!(format!("{error:?}"), "rank 3 did not join [kind: missing, phase: join, blamed: 3]");
/// ```
#[derive(Clone, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Details {
    kind: ErrorKind,
    phase: Phase,
    blamed: RankSet,
    message: String,
    needed_bytes: Option<usize>,
}

impl Error {
    /// An error that blames no rank. The message is made [`printable`], so it may quote a peer or the environment.
    pub fn new(kind: ErrorKind, phase: Phase, message: impl AsRef<str>) -> Error {
        Error(Arc::new(Details {
            kind,
            phase,
            blamed: RankSet::new(),
            message: printable(message.as_ref()),
            needed_bytes: None,
        }))
    }

    /// The same error, blaming `ranks`.
    #[must_use]
    pub fn blaming(mut self, ranks: impl Into<RankSet>) -> Error {
        Arc::make_mut(&mut self.0).blamed = ranks.into();
        self
    }

    pub(crate) fn needing(mut self, bytes: usize) -> Error {
        Arc::make_mut(&mut self.0).needed_bytes = Some(bytes);
        self
    }

    /// The length of the message that a receive had no room for: always with [`ErrorKind::BufferTooSmall`], and with
    /// [`ErrorKind::TooLarge`] if it brought no buffer.
    pub fn needed_bytes(&self) -> Option<usize> {
        self.0.needed_bytes
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What was being done.
    pub fn phase(&self) -> Phase {
        self.0.phase
    }

    /// The ranks that are missing, dead or in conflict; never those that only waited for them.
    pub fn blamed(&self) -> &RankSet {
        &self.0.blamed
    }

    /// One line for people. Its wording may change between releases.
    pub fn message(&self) -> &str {
        &self.0.message
    }
}

/// The sentence comes first, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { kind, phase, blamed, message, .. } = &*self.0;
        write!(f, "{message} [kind: {kind}, phase: {phase}")?;
        if blamed.is_empty() { f.write_str("]") } else { write!(f, ", blamed: {blamed}]") }
    }
}
