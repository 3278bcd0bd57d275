//! The settings of a group.

use std::fmt;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use wireup_core::{Error, FailurePolicy, InterfaceFilter, PortRange, Rank, Secret, Transport};
use wireup_launch::internal::{RootAddress, Settings, parse_advertised};
use wireup_os::rdma::Gid;

use crate::notice::Reporter;
use crate::options::{Options, Plan};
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
    options: Options,
}

impl Group {
    /// Joins the job that the launcher or the `WIREUP_` variables describe, and waits until every rank has.
    pub fn from_env() -> Result<Group, Error> {
        Builder::from_env()?.join()
    }

    /// A builder that has read nothing from the environment.
    pub fn builder() -> Builder {
        Builder::new()
    }
}

impl Builder {
    /// Reads nothing from the environment. It needs at least a size and, for more than one rank, a root.
    pub fn new() -> Builder {
        Builder::default()
    }

    /// Starts from what the launcher and the `WIREUP_` variables say. Setters override them.
    pub fn from_env() -> Result<Builder, Error> {
        Ok(Builder { options: Options { settings: Settings::from_env()?, ..Options::default() } })
    }

    /// This process's rank (`WIREUP_RANK`). Rank 0 is the root.
    pub fn rank(mut self, rank: Rank) -> Builder {
        (self.options.settings.rank, self.options.settings.local_rank) = (Some(rank), None);
        self
    }

    /// Lets the root assign a rank, in order of arrival. That is also what happens if none is given.
    pub fn assigned_rank(mut self) -> Builder {
        (self.options.settings.rank, self.options.settings.local_rank) = (None, None);
        self
    }

    /// How many ranks there are (`WIREUP_SIZE`).
    pub fn size(mut self, size: u32) -> Builder {
        if self.options.settings.size.replace(size) != Some(size) {
            (self.options.settings.local_rank, self.options.settings.expected_hosts) = (None, Vec::new());
        }
        self.options.settings.size_origin = FROM_BUILDER.into();
        self
    }

    /// The `host:port` at which rank 0 listens (`WIREUP_ROOT`).
    ///
    /// Given an address, rank 0 listens there; given a name, on all its addresses. With a loopback address or
    /// `localhost`, the group uses loopback alone unless [`interfaces`](Builder::interfaces) says otherwise.
    pub fn root(mut self, address: impl Into<String>) -> Builder {
        self.options.settings.root_fd = None;
        match address.into().parse() {
            Ok(root) => (self.options.settings.root, self.options.mistake) = (Some(root), None),
            Err(error) => self.options.mistake = Some(error),
        }
        self
    }

    /// For a program that has a way of its own to pass addresses round, in place of a [`root`](Builder::root).
    ///
    /// Rank 0 gives none, and hands on those of its [`Notice::Listening`]. The others give these, and try them all, so
    /// nobody has to know which of rank 0's networks the others can reach.
    pub fn root_addresses(mut self, addresses: impl IntoIterator<Item = SocketAddr>) -> Builder {
        self.options.settings.meet_at(addresses.into_iter().collect());
        (self.options.root_listener, self.options.mistake) = (None, None);
        self
    }

    /// Makes this process rank 0, which the others reach through `listener`.
    pub fn root_listener(mut self, listener: TcpListener) -> Builder {
        (self.options.root_listener, self.options.settings.root_fd) = (Some(listener), None);
        self.rank(Rank::ROOT)
    }

    /// Makes this process rank 0, and binds `address` now. With port 0 there is no race for a port: hand the result
    /// to the others, with this host's name in place of a wildcard.
    pub fn bind_root(&mut self, address: &str) -> Result<SocketAddr, Error> {
        let root: RootAddress = address.parse()?;
        let listener = root::bind(&root).map_err(|error| root::cannot_bind(&root, &error))?;
        let bound = listener.local_addr().map_err(|error| root::cannot_bind(&root, &error))?;
        *self = std::mem::take(self).root_listener(listener);
        self.options.settings.root = Some(RootAddress { port: bound.port(), ..root });
        Ok(bound)
    }

    /// Keeps jobs apart (`WIREUP_JOB`). Every rank must have the same.
    pub fn job(mut self, job: impl Into<String>) -> Builder {
        self.options.settings.job = Some(job.into());
        self
    }

    /// Keeps restarts of one job apart (`WIREUP_ATTEMPT`).
    pub fn attempt(mut self, attempt: impl Into<String>) -> Builder {
        self.options.settings.attempt = Some(attempt.into());
        self
    }

    /// Makes both ends of every link prove that they know it (`WIREUP_SECRET`). That alone encrypts nothing.
    pub fn secret(mut self, secret: Secret) -> Builder {
        self.options.secret = Some(secret);
        self
    }

    /// Whether all that leaves this host is encrypted and authenticated (`WIREUP_ENCRYPTION`). It needs a
    /// [`secret`](Builder::secret) of at least 16 bytes, and the same on every rank. It is off by default.
    pub fn encryption(mut self, enabled: bool) -> Builder {
        self.options.settings.encryption = Some(enabled);
        self
    }

    /// What carries messages (`WIREUP_TRANSPORT`). Anything but TCP needs its cargo feature.
    pub fn transport(mut self, transport: TransportKind) -> Builder {
        (self.options.settings.transport, self.options.settings.transport_origin) =
            (Some(transport), FROM_BUILDER.into());
        self.options.own_transport = None;
        self
    }

    /// Has a transport of your own carry the messages, in place of any [`transport`](Builder::transport). `open` is called
    /// during the join, perhaps more than once. Every rank needs one of the same name. The control links stay on TCP, and
    /// ranks of one host use [shared memory](Builder::shared_memory) unless that is off.
    ///
    /// ```
    /// use wireup_group::Builder;
    /// use wireup_tcp::TcpTransport as MyTransport;
    ///
    /// let group = Builder::new().size(1).transport_with(MyTransport::loopback).join()?;
    /// assert_eq!(group.transport_name(), "tcp");
    /// # Ok::<(), wireup_group::Error>(())
    /// ```
    pub fn transport_with<T: Transport + Send + 'static>(
        mut self,
        open: impl Fn() -> Result<T, Error> + Send + Sync + 'static,
    ) -> Builder {
        self.options.own_transport = Some(Box::new(move || Ok(Box::new(open()?))));
        self.options.settings.transport_origin = FROM_BUILDER.into();
        self
    }

    /// Whether this rank talks to others of its host through shared memory (`WIREUP_SHARED_MEMORY`). It does by
    /// default, wherever both ends can. Otherwise the [`transport`](Builder::transport) serves there too.
    pub fn shared_memory(mut self, enabled: bool) -> Builder {
        self.options.settings.shared_memory = Some(enabled);
        self
    }

    /// The network interfaces to use (`WIREUP_INTERFACES`).
    pub fn interfaces(mut self, interfaces: InterfaceFilter) -> Builder {
        self.options.settings.interfaces = Some(interfaces);
        self
    }

    /// The RDMA devices to use, as `name[:port],...` (`WIREUP_RDMA_DEVICES`).
    pub fn rdma_devices(mut self, devices: impl Into<String>) -> Builder {
        self.options.settings.rdma_devices = Some(devices.into());
        self
    }

    /// The traffic class of RDMA packets (`WIREUP_RDMA_TRAFFIC_CLASS`): the DSCP times four, plus the ECN bits.
    pub fn rdma_traffic_class(mut self, class: u8) -> Builder {
        self.options.settings.rdma.traffic_class = Some(class);
        self
    }

    /// InfiniBand's service level, up to 15, or RoCE's Ethernet priority, up to 7 (`WIREUP_RDMA_SERVICE_LEVEL`).
    pub fn rdma_service_level(mut self, level: u8) -> Builder {
        self.options.settings.rdma.service_level = Some(level);
        self
    }

    /// The InfiniBand partition (`WIREUP_RDMA_PKEY`): a P_Key such as `0x8001`, and not its index.
    pub fn rdma_partition_key(mut self, key: u16) -> Builder {
        self.options.settings.rdma.partition_key = Some(key);
        self
    }

    /// Has RoCE ports use the GID at this index (`WIREUP_RDMA_GID`).
    pub fn rdma_gid_index(mut self, index: u8) -> Builder {
        self.options.settings.rdma.gid = Some(Gid::Index(index));
        self
    }

    /// Has RoCE ports use a GID within this subnet (`WIREUP_RDMA_GID`).
    pub fn rdma_gid_subnet(mut self, address: IpAddr, prefix: u8) -> Builder {
        self.options.settings.rdma.gid = Some(Gid::Within(address, prefix));
        self
    }

    /// About how long an RDMA device resends a packet before it gives a link up (`WIREUP_RDMA_RETRY_TIME`).
    pub fn rdma_retry_time(mut self, time: Duration) -> Builder {
        self.options.settings.rdma.retry_time = Some(time);
        self
    }

    /// Whether an RDMA device may reorder its writes to memory, for speed (`WIREUP_RDMA_RELAXED_ORDERING`).
    pub fn rdma_relaxed_ordering(mut self, enabled: bool) -> Builder {
        self.options.settings.rdma.relaxed_ordering = Some(enabled);
        self
    }

    /// The ports that this rank may listen on (`WIREUP_LISTEN_PORTS`). The root's own port need not be among them.
    pub fn listen_ports(mut self, ports: PortRange) -> Builder {
        self.options.settings.listen_ports = Some(ports);
        self
    }

    /// Where others reach this process, if that is on none of its interfaces (`WIREUP_ADVERTISE`): a comma-separated
    /// list of `host`, `host:port` or `host:first-last`. The ports lead, in order, to the
    /// [`listen_ports`](Builder::listen_ports). By default, the address at which peers see it is tried.
    pub fn advertise(mut self, addresses: impl Into<String>) -> Builder {
        match parse_advertised(&addresses.into()) {
            Ok(addresses) => (self.options.settings.advertise, self.options.advertise_mistake) = (addresses, None),
            Err(error) => self.options.advertise_mistake = Some(error),
        }
        self
    }

    /// Where members of a running group listen (`WIREUP_JOIN`), as a comma-separated list of `host:port`: see
    /// [`Group::addresses`]. A process needs it to join while no member has the root's address.
    pub fn join_at(mut self, members: &str) -> Builder {
        match wireup_launch::internal::parse_members(members) {
            Ok(members) => (self.options.settings.join, self.options.join_mistake) = (members, None),
            Err(error) => self.options.join_mistake = Some(error),
        }
        self
    }

    /// Lets this many members form the next [generation](Group::shrink), whatever has become of the others. With half
    /// or fewer, both sides of a partition may go on, so it is for callers that fence the others off themselves.
    /// Every rank must be given the same.
    pub fn quorum(mut self, members: u32) -> Builder {
        self.options.quorum = Some(members);
        self
    }

    /// The deadline for joining, for connecting and for closing (`WIREUP_TIMEOUT`). 10 minutes by default.
    pub fn timeout(mut self, timeout: Duration) -> Builder {
        self.options.settings.timeout = Some(timeout);
        self
    }

    /// A deadline for connecting to one peer that differs from the [`timeout`](Builder::timeout).
    pub fn connect_timeout(mut self, timeout: Duration) -> Builder {
        self.options.connect_timeout = Some(timeout);
        self
    }

    /// The silence after which a peer counts as dead (`WIREUP_PEER_TIMEOUT`). 30 s by default.
    pub fn peer_timeout(mut self, timeout: Duration) -> Builder {
        self.options.settings.peer_timeout = Some(timeout);
        self
    }

    /// How much may arrive before a receive takes it, from all peers together. Senders then wait. 64 MiB by default.
    pub fn budget_bytes(mut self, bytes: usize) -> Builder {
        self.options.budget_bytes = Some(bytes);
        self
    }

    /// How much of [`send`](Group::send)'s copies is kept for receivers that have not taken them, all together.
    /// Beyond it each peer may have one copy, and `send` waits. 256 MiB by default.
    pub fn copy_budget_bytes(mut self, bytes: usize) -> Builder {
        self.options.copy_budget_bytes = Some(bytes);
        self
    }

    /// The largest message that is sent, or received into new memory. 4 GiB by default.
    pub fn max_message_bytes(mut self, bytes: usize) -> Builder {
        self.options.max_message_bytes = Some(bytes);
        self
    }

    /// Whether one rank's failure fails the whole group, as it does by default.
    pub fn policy(mut self, policy: FailurePolicy) -> Builder {
        self.options.policy = policy;
        self
    }

    /// Starts no standby thread: the group then moves only inside calls, such as [`Group::progress`].
    ///
    /// Peers that dial this rank wait for its next call. It promises them no heartbeats, so its silence never
    /// condemns it. Sends are not batched.
    pub fn manual(mut self, manual: bool) -> Builder {
        self.options.manual = manual;
        self
    }

    /// For `wireup check`, and no part of the public API: at the deadline, the group forms without the missing ranks.
    /// The [`peer_error`](Group::peer_error) of each is what the join would have failed with. No collective works.
    #[doc(hidden)]
    pub fn accept_partial_roster(mut self) -> Builder {
        self.options.partial = true;
        self
    }

    /// For `wireup check` too: the most children of a rank during start-up. Only the root's value counts.
    #[doc(hidden)]
    pub fn start_up_fanout(mut self, children: u32) -> Builder {
        self.options.fanout = Some(children);
        self
    }

    /// Each rank's host, in order of rank, so that one that never comes can be named with its host.
    pub fn expected_hosts(mut self, hosts: Vec<String>) -> Builder {
        self.options.settings.expected_hosts = hosts;
        self
    }

    /// Takes the [`Notice`]s. Without this, warnings go to standard error. Either way they go to `tracing` too.
    ///
    /// The callback runs on whichever thread is driving the group. It should be brief, and must not wait on the group.
    pub fn on_notice(mut self, callback: impl Fn(&Notice) + Send + Sync + 'static) -> Builder {
        self.options.reporter = Reporter(Some(Arc::new(callback)));
        self
    }

    /// The settings so far, with their defaults.
    pub fn plan(&self) -> Plan {
        self.options.plan()
    }

    /// Meets the other ranks at the root, in whatever order they start, and returns once all are there.
    ///
    /// At the [timeout](Builder::timeout), the error names the ranks that did not come.
    pub fn join(self) -> Result<Group, Error> {
        join::join(self.options, None)
    }

    /// Like [`join`](Builder::join), on a thread of its own that starts at once. Dropping the future withdraws this
    /// rank.
    #[cfg(feature = "async")]
    pub fn join_async(self) -> impl Future<Output = Result<Group, Error>> + Send + 'static {
        crate::offload::offload("wireup-join", |dropped| join::join(self.options, Some(dropped)))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("settings", &self.options.settings)
            .field("manual", &self.options.manual)
            .finish_non_exhaustive()
    }
}
