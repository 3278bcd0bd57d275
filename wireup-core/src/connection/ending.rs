//! Why a connection has ended, and what people are told about it (I9). What that means is for its owner to say.

use std::time::Duration;

use crate::transport::LinkError;
use crate::wire::advert::Identity;
use crate::wire::codec::Malformed;
use crate::{Error, ErrorKind, Phase};

/// Every way in which a connection can end.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    /// This end closed it, and lost nothing.
    Closed {
        /// Whether the peer is known to have heard of that.
        acknowledged: bool,
    },
    /// The peer said goodbye in the stream, after all that it had sent.
    Goodbye,
    /// The peer turned a link away because it is leaving.
    Leaving,
    /// The peer has given this end up, for this reason.
    Condemned(String),
    /// The peer does not want it, for this reason.
    Unwanted(String),
    /// No link was ever proven, and every address answered that the peer is not there.
    Absent {
        /// Whether a process of another job, attempt, secret or version was.
        strangers: bool,
    },
    /// No link was proven within this time.
    NeverProven(Duration),
    /// Its links ended, and nothing listens where it did.
    Gone,
    /// This host has seen its process exit. Unlike every other cause, this proves that it is dead.
    Exited,
    /// The peer, or its host, has been silent for this long.
    Silent(Duration),
    /// The peer is there, but has not been heard for this long, over a path that drops full-sized frames.
    Swallowed(Duration),
    /// Its one link was lost, for this reason.
    CutOff(String),
    /// This end closed it, and the peer had not taken everything by the deadline.
    Undelivered,
    /// This process lacks what it takes to dial.
    Exhausted(LinkError),
    /// The peer broke the protocol.
    Broke(Malformed),
    /// The owner ended it.
    Killed(Error),
}

/// A connection's end.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ending {
    /// Why.
    pub cause: Cause,
    /// Who was at the other end, as far as is known.
    pub peer: Identity,
    /// Whether a link had been proven.
    pub was_open: bool,
    /// For each lane, whether a message that was sent, and not cancelled, is unacknowledged.
    pub unacknowledged: [bool; 2],
    /// What was wrong with the rails.
    pub rails: String,
}

impl Ending {
    /// The end as an error that blames nobody, in which the peer is called `who`.
    pub fn error(&self, who: &str) -> Error {
        self.cause.error(who, &self.rails)
    }
}

impl Cause {
    /// Whether one end or the other has closed in good order.
    pub fn is_orderly(&self) -> bool {
        matches!(self, Cause::Closed { .. } | Cause::Goodbye | Cause::Leaving)
    }

    /// It as an error that blames nobody, in which the peer is called `who`, with what was wrong with the `rails`.
    pub fn error(&self, who: &str, rails: &str) -> Error {
        use {ErrorKind::*, Phase::*};
        let aside = if rails.is_empty() { String::new() } else { format!(" ({rails})") };
        let (kind, phase, what) = match self {
            Cause::Closed { .. } => return Error::new(Closed, Close, "this end has closed the connection"),
            Cause::Exhausted(error) => return Error::new(Exhausted, Connect, format!("cannot dial {who}: {error}")),
            Cause::Killed(error) => return error.clone(),
            Cause::Goodbye | Cause::Leaving => (PeerLeft, Transfer, "has closed and left".into()),
            Cause::Condemned(reason) => (PeerFailed, Transfer, format!("has given this process up: {reason}")),
            Cause::Unwanted(reason) => (Refused, Connect, format!("refused: {reason}")),
            Cause::Absent { strangers: true } => (Refused, Connect, format!("refused: {rails}")),
            Cause::Absent { strangers: false } => (Unreachable, Connect, format!("cannot be reached: {rails}")),
            Cause::NeverProven(span) => {
                (Unreachable, Connect, format!("could not be reached within {span:?}: {rails}"))
            }
            Cause::Gone | Cause::Exited => {
                (PeerFailed, Transfer, format!("has died, or exited without closing{aside}"))
            }
            Cause::Silent(span) => {
                let guess = "its host or every path to it is down, or it is stopped";
                (PeerFailed, Transfer, format!("has been silent for {:.1}s: {guess}{aside}", span.as_secs_f64()))
            }
            Cause::Swallowed(span) => (
                PeerFailed,
                Transfer,
                format!("is running, but has been cut off for {:.1}s: {rails}", span.as_secs_f64()),
            ),
            Cause::CutOff(problem) => (PeerFailed, Transfer, format!("was cut off: {problem}")),
            Cause::Undelivered => {
                (Undelivered, Close, format!("had not taken all that was sent to it by the deadline{aside}"))
            }
            Cause::Broke(malformed) => (Protocol, Transfer, format!("broke the protocol: {malformed}")),
        };
        Error::new(kind, phase, format!("{who} {what}"))
    }
}
