//! The settings of a group.

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use wireup_core::{Config, Error, FailurePolicy, InterfaceFilter, PortRange, Rank, Secret};

use crate::notice::Reporter;
use crate::settings::{RootAddress, Settings};
use crate::{Group, Notice, TransportKind, join, root};

const FROM_BUILDER: &str = "the builder";

/// Gathers settings, then [joins](Builder::join) a group. A process may be in several groups, each with its own root.
///
/// This root takes any free port, and the ranks of the others are assigned in order of arrival:
///
/// ```
/// use wireup_group::{Builder, Rank};
///
/// let mut root = Builder::new().size(2);
/// let address = root.bind_root("127.0.0.1:0")?;
/// let other = std::thread::spawn(move || Builder::new().size(2).root(address.to_string()).join());
/// let root = root.join()?;
/// assert_eq!((root.rank(), other.join().unwrap()?.rank()), (Rank(0), Rank(1)));
/// # Ok::<(), wireup_group::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Builder {
    pub(crate) settings: Settings,
    pub(crate) secret: Option<Secret>,
    pub(crate) root_listener: Option<TcpListener>,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) budget_bytes: Option<usize>,
    pub(crate) max_message_bytes: Option<usize>,
    pub(crate) policy: FailurePolicy,
    pub(crate) manual: bool,
    pub(crate) reporter: Reporter,
    /// A setting that was malformed. It is reported by `join`, so that setters can be chained.
    pub(crate) mistake: Option<Error>,
}

/// What a [`Builder`] knows before it joins.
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
    /// The deadline for joining.
    pub timeout: Duration,
}

impl Builder {
    /// Reads nothing from the environment. It needs at least a size and, for more than one rank, a root.
    pub fn new() -> Builder {
        Builder::default()
    }

    /// Starts from what the launcher and the `WIREUP_` variables say. Setters override them.
    pub fn from_env() -> Result<Builder, Error> {
        Ok(Builder { settings: Settings::from_env()?, ..Builder::default() })
    }

    /// This process's rank (`WIREUP_RANK`). Rank 0 is the root.
    pub fn rank(mut self, rank: Rank) -> Builder {
        (self.settings.rank, self.settings.local_rank) = (Some(rank), None);
        self
    }

    /// Lets the root assign a rank, in order of arrival. That is also what happens if none is given.
    pub fn assigned_rank(mut self) -> Builder {
        (self.settings.rank, self.settings.local_rank) = (None, None);
        self
    }

    /// How many ranks there are (`WIREUP_SIZE`).
    pub fn size(mut self, size: u32) -> Builder {
        if self.settings.size.replace(size) != Some(size) {
            (self.settings.local_rank, self.settings.expected_hosts) = (None, Vec::new());
        }
        self.settings.size_origin = FROM_BUILDER.into();
        self
    }

    /// The `host:port` at which rank 0 listens (`WIREUP_ROOT`).
    ///
    /// Given an address, rank 0 listens there; given a name, on all its addresses. With a loopback address or
    /// `localhost`, the group uses loopback alone unless [`interfaces`](Builder::interfaces) says otherwise.
    pub fn root(mut self, address: impl Into<String>) -> Builder {
        self.settings.root_fd = None;
        match address.into().parse() {
            Ok(root) => (self.settings.root, self.mistake) = (Some(root), None),
            Err(error) => self.mistake = Some(error),
        }
        self
    }

    /// Makes this process rank 0, which the others reach through `listener`.
    pub fn root_listener(mut self, listener: TcpListener) -> Builder {
        (self.root_listener, self.settings.root_fd) = (Some(listener), None);
        self.rank(Rank::ROOT)
    }

    /// Makes this process rank 0, and binds `address` now. With port 0 there is no race for a port: hand the result
    /// to the others, with this host's name in place of a wildcard.
    pub fn bind_root(&mut self, address: &str) -> Result<SocketAddr, Error> {
        let root: RootAddress = address.parse()?;
        let listener = root::bind(&root).map_err(|error| root::cannot_bind(&root, &error))?;
        let bound = listener.local_addr().map_err(|error| root::cannot_bind(&root, &error))?;
        *self = std::mem::take(self).root_listener(listener);
        self.settings.root = Some(RootAddress { port: bound.port(), ..root });
        Ok(bound)
    }

    /// Keeps jobs apart (`WIREUP_JOB`). Every rank must have the same.
    pub fn job(mut self, job: impl Into<String>) -> Builder {
        self.settings.job = Some(job.into());
        self
    }

    /// Keeps restarts of one job apart (`WIREUP_ATTEMPT`).
    pub fn attempt(mut self, attempt: impl Into<String>) -> Builder {
        self.settings.attempt = Some(attempt.into());
        self
    }

    /// Makes both ends of every link prove that they know it (`WIREUP_SECRET`). Traffic is not encrypted.
    pub fn secret(mut self, secret: Secret) -> Builder {
        self.secret = Some(secret);
        self
    }

    /// What carries messages (`WIREUP_TRANSPORT`). Anything but TCP needs its cargo feature.
    pub fn transport(mut self, transport: TransportKind) -> Builder {
        (self.settings.transport, self.settings.transport_origin) = (Some(transport), FROM_BUILDER.into());
        self
    }

    /// The network interfaces to use (`WIREUP_INTERFACES`).
    pub fn interfaces(mut self, interfaces: InterfaceFilter) -> Builder {
        self.settings.interfaces = Some(interfaces);
        self
    }

    /// The RDMA devices to use, as `name[:port],...` (`WIREUP_RDMA_DEVICES`).
    pub fn rdma_devices(mut self, devices: impl Into<String>) -> Builder {
        self.settings.rdma_devices = Some(devices.into());
        self
    }

    /// The ports that this rank may listen on (`WIREUP_LISTEN_PORTS`). The root's own port need not be among them.
    pub fn listen_ports(mut self, ports: PortRange) -> Builder {
        self.settings.listen_ports = Some(ports);
        self
    }

    /// The deadline for joining, for connecting and for closing (`WIREUP_TIMEOUT`). 10 minutes by default.
    pub fn timeout(mut self, timeout: Duration) -> Builder {
        self.settings.timeout = Some(timeout);
        self
    }

    /// A deadline for connecting to one peer that differs from the [`timeout`](Builder::timeout).
    pub fn connect_timeout(mut self, timeout: Duration) -> Builder {
        self.connect_timeout = Some(timeout);
        self
    }

    /// The silence after which a peer counts as dead (`WIREUP_PEER_TIMEOUT`). 30 s by default.
    pub fn peer_timeout(mut self, timeout: Duration) -> Builder {
        self.settings.peer_timeout = Some(timeout);
        self
    }

    /// How much may arrive before a receive takes it, from all peers together. Senders then wait. 64 MiB by default.
    pub fn budget_bytes(mut self, bytes: usize) -> Builder {
        self.budget_bytes = Some(bytes);
        self
    }

    /// The largest message that is sent, or received into new memory. 4 GiB by default.
    pub fn max_message_bytes(mut self, bytes: usize) -> Builder {
        self.max_message_bytes = Some(bytes);
        self
    }

    /// Whether one rank's failure fails the whole group, as it does by default.
    pub fn policy(mut self, policy: FailurePolicy) -> Builder {
        self.policy = policy;
        self
    }

    /// Starts no standby thread: the group then moves only inside calls, such as [`Group::progress`].
    ///
    /// Peers that dial this rank wait for its next call. It promises them no heartbeats, so its silence never
    /// condemns it. Sends are not batched.
    pub fn manual(mut self, manual: bool) -> Builder {
        self.manual = manual;
        self
    }

    /// Each rank's host, in order of rank, so that one that never comes can be named with its host.
    pub fn expected_hosts(mut self, hosts: Vec<String>) -> Builder {
        self.settings.expected_hosts = hosts;
        self
    }

    /// Takes the [`Notice`]s. Without this, warnings go to standard error. Either way they go to `tracing` too.
    ///
    /// The callback runs on whichever thread is driving the group. It should be brief, and must not wait on the group.
    pub fn on_notice(mut self, callback: impl Fn(&Notice) + Send + Sync + 'static) -> Builder {
        self.reporter = Reporter(Some(Arc::new(callback)));
        self
    }

    /// The settings so far, with their defaults.
    pub fn plan(&self) -> Plan {
        let (settings, defaults) = (&self.settings, Config::default());
        Plan {
            rank: settings.rank.or((settings.size == Some(1)).then_some(Rank::ROOT)),
            size: settings.size,
            job: settings.job.clone().unwrap_or(defaults.job),
            launcher: settings.launcher.name(),
            transport: settings.transport.unwrap_or_default(),
            timeout: settings.timeout.unwrap_or(defaults.timeout),
        }
    }

    /// Meets the other ranks at the root, in whatever order they start, and returns once all are there.
    ///
    /// At the [timeout](Builder::timeout), the error names the ranks that did not come.
    pub fn join(self) -> Result<Group, Error> {
        join::join(self, None)
    }

    /// Like [`join`](Builder::join), on a thread of its own that starts at once. Dropping the future withdraws this
    /// rank.
    #[cfg(feature = "async")]
    pub fn join_async(self) -> impl Future<Output = Result<Group, Error>> + Send + 'static {
        crate::offload::offload("wireup-join", |dropped| join::join(self, Some(dropped)))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("settings", &self.settings)
            .field("manual", &self.manual)
            .finish_non_exhaustive()
    }
}
