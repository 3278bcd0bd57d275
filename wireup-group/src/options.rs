//! What a builder gathers for the join.

use std::borrow::Cow;
use std::net::TcpListener;
use std::time::Duration;

use wireup_core::{Config, Error, FailurePolicy, Rank, Secret};
use wireup_launch::TransportKind;
use wireup_launch::internal::Settings;

use crate::job::AnyTransport;
use crate::notice::Reporter;

type OpenTransport = dyn Fn() -> Result<AnyTransport, Error> + Send + Sync;

/// The settings that the environment can give, and those that only a program can.
#[derive(Default)]
pub(crate) struct Options {
    pub(crate) settings: Settings,
    pub(crate) secret: Option<Secret>,
    pub(crate) own_transport: Option<Box<OpenTransport>>,
    pub(crate) root_listener: Option<TcpListener>,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) budget_bytes: Option<usize>,
    pub(crate) copy_budget_bytes: Option<usize>,
    pub(crate) max_message_bytes: Option<usize>,
    pub(crate) policy: FailurePolicy,
    pub(crate) quorum: Option<u32>,
    pub(crate) manual: bool,
    pub(crate) partial: bool,
    pub(crate) fanout: Option<u32>,
    pub(crate) reporter: Reporter,
    /// A setting that was malformed. It is reported by `join`, so that setters can be chained.
    pub(crate) mistake: Option<Error>,
    /// The same for the advertised addresses, so that a sound root does not make up for them.
    pub(crate) advertise_mistake: Option<Error>,
    /// And for the addresses of members.
    pub(crate) join_mistake: Option<Error>,
}

/// What a [`Builder`](crate::Builder) knows before it joins.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// The rank, unless the root is to assign it.
    pub rank: Option<Rank>,
    /// The size, if it has been given.
    pub size: Option<u32>,
    /// The job's name.
    pub job: String,
    /// The launcher that was found, for people.
    pub launcher: Option<&'static str>,
    /// The transport for messages.
    pub transport: TransportKind,
    /// Whether shared memory is to be used within a host.
    pub shared_memory: bool,
    /// Whether all that leaves the host is to be encrypted.
    pub encryption: bool,
    /// The deadline for joining.
    pub timeout: Duration,
}

impl Options {
    pub(crate) fn plan(&self) -> Plan {
        let (mut settings, defaults) = (Cow::Borrowed(&self.settings), Config::default());
        if settings.goes_by_host() {
            // The join says why, if this fails.
            _ = settings.to_mut().place_by_host();
        }
        Plan {
            rank: settings.rank.or((settings.size == Some(1)).then_some(Rank::ROOT)),
            size: settings.size,
            job: settings.job.clone().unwrap_or(defaults.job),
            launcher: settings.launcher.name(),
            transport: settings.transport.unwrap_or_default(),
            shared_memory: settings.shared_memory.unwrap_or(true),
            encryption: settings.encryption.unwrap_or(false),
            timeout: settings.timeout.unwrap_or(defaults.timeout),
        }
    }
}
