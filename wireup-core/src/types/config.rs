//! What an endpoint is told about its job and its limits.

use std::fmt;
use std::time::Duration;

use crate::types::text::MAX_NAME_BYTES;
use crate::{Error, ErrorKind, Phase};

/// The settings of an [`Endpoint`](crate::Endpoint). Start from the default, and set what differs.
///
/// ```
/// let mut config = wireup_core::Config::default();
/// config.job = "training-42".into();
/// config.secret = Some(wireup_core::Secret::new("from the scheduler"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Config {
    /// Keeps jobs apart: both ends must have the same. At most 255 bytes. `wireup` by default.
    pub job: String,
    /// Keeps restarts of one job apart, in the same way. Empty by default.
    pub attempt: String,
    /// If set, both ends of every link prove that they know it. That alone encrypts nothing: see `wireup-secure`.
    pub secret: Option<Secret>,
    /// The deadline for connecting and for closing. 10 minutes by default.
    pub timeout: Duration,
    /// The silence after which a peer counts as dead: that of its process if it promised heartbeats, and otherwise that
    /// of its host. 30 s by default.
    pub peer_timeout: Duration,
    /// Promises peers that this end is polled often enough to answer heartbeats. False by default, and then its
    /// silence only draws a warning, as long as its host answers.
    pub heartbeats: bool,
    /// How much may arrive before a receive takes it, from all peers together. 64 MiB by default. Each connection can
    /// always send 8 KiB, so the budget should be well over that times the number of connections.
    pub budget_bytes: usize,
    /// How much is kept of the copies that a group's borrowed sends make, for all peers together. Beyond it, such a send
    /// waits unless nothing is kept for its peer. 256 MiB by default.
    pub copy_budget_bytes: usize,
    /// The largest message sent, or received without a buffer of the caller's. 4 GiB by default.
    pub max_message_bytes: usize,
    /// How many descriptors the process may open. Links not yet proven are held to under half. 1,024 by default.
    pub descriptor_limit: usize,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            job: "wireup".into(),
            attempt: String::new(),
            secret: None,
            timeout: Duration::from_secs(600),
            peer_timeout: Duration::from_secs(30),
            heartbeats: false,
            budget_bytes: 64 << 20,
            copy_budget_bytes: 256 << 20,
            max_message_bytes: usize::try_from(4u64 << 30).unwrap_or(usize::MAX / 2),
            descriptor_limit: 1024,
        }
    }
}

impl Config {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let problem = if self.job.len().max(self.attempt.len()) > MAX_NAME_BYTES {
            format!("the names of the job and the attempt may have at most {MAX_NAME_BYTES} bytes each")
        } else if self.timeout.is_zero() || self.peer_timeout.is_zero() {
            "the timeout and the peer timeout must be longer than zero".into()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Settings, Phase::Setup, problem))
    }
}

/// A job's shared secret. It is never sent, and `Debug` does not show it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Secret(pub(crate) Vec<u8>);

impl Secret {
    /// A secret of any length. Make it random: whoever sees a handshake can try guesses against it.
    pub fn new(secret: impl AsRef<[u8]>) -> Secret {
        Secret(secret.as_ref().to_vec())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
