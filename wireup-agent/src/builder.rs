//! The settings of an agent.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use wireup_core::{Config, Endpoint, Error, InterfaceFilter, PortRange, Secret, Transport};
use wireup_launch::TransportKind;
use wireup_launch::internal::{Settings, parse_advertised};
use wireup_os::descriptors;
use wireup_runtime::transports::{self, AnyTransport};

use crate::agent::Agent;
use crate::engine::{Reporter, Service};

/// Gathers settings, then [builds](Builder::build) an agent. Agents that talk must have the same job, secret,
/// transport and encryption.
///
/// ```
/// use wireup_agent::{Builder, InterfaceFilter, Secret};
///
/// let builder = Builder::new().name("prefill-3").secret(Secret::new("from the scheduler"));
/// assert_eq!(builder.interfaces(InterfaceFilter::loopback()).build()?.name(), "prefill-3");
/// # Ok::<(), wireup_agent::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Builder {
    settings: Settings,
    name: Option<String>,
    secret: Option<Secret>,
    manual: bool,
    reporter: Reporter,
    /// A malformed setting is reported by `build`, so that setters can be chained.
    mistake: Option<Error>,
}

impl Agent {
    /// An agent with the settings of the `WIREUP_` variables.
    pub fn from_env() -> Result<Agent, Error> {
        Builder::from_env()?.build()
    }

    /// A builder that has read nothing from the environment.
    pub fn builder() -> Builder {
        Builder::new()
    }
}

impl Builder {
    /// Reads nothing from the environment.
    pub fn new() -> Builder {
        Builder::default()
    }

    /// Starts from the `WIREUP_` variables. It asks no launcher, as agents of different launches have to meet.
    pub fn from_env() -> Result<Builder, Error> {
        Ok(Builder { settings: Settings::without_launcher()?, ..Builder::default() })
    }

    /// What others call it, in notifications and errors: at most 200 bytes. By default, its host and process id.
    pub fn name(mut self, name: impl Into<String>) -> Builder {
        self.name = Some(name.into());
        self
    }

    /// Keeps deployments apart (`WIREUP_JOB`).
    pub fn job(mut self, job: impl Into<String>) -> Builder {
        self.settings.job = Some(job.into());
        self
    }

    /// Makes both ends of every link prove that they know it (`WIREUP_SECRET`).
    pub fn secret(mut self, secret: Secret) -> Builder {
        self.secret = Some(secret);
        self
    }

    /// Whether all that leaves this host is encrypted and authenticated (`WIREUP_ENCRYPTION`). It needs a
    /// [`secret`](Builder::secret) of at least 16 bytes, and the same at the other end. It is off by default.
    pub fn encryption(mut self, enabled: bool) -> Builder {
        self.settings.encryption = Some(enabled);
        self
    }

    /// What carries transfers (`WIREUP_TRANSPORT`). Anything but TCP needs its cargo feature.
    pub fn transport(mut self, transport: TransportKind) -> Builder {
        (self.settings.transport, self.settings.transport_origin) = (Some(transport), "the builder".into());
        self
    }

    /// Whether agents of one host talk through shared memory (`WIREUP_SHARED_MEMORY`). They do by default.
    pub fn shared_memory(mut self, enabled: bool) -> Builder {
        self.settings.shared_memory = Some(enabled);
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

    /// The ports that it may listen on (`WIREUP_LISTEN_PORTS`).
    pub fn listen_ports(mut self, ports: PortRange) -> Builder {
        self.settings.listen_ports = Some(ports);
        self
    }

    /// Where others reach it over TCP, if that is on none of its interfaces (`WIREUP_ADVERTISE`).
    pub fn advertise(mut self, addresses: &str) -> Builder {
        match parse_advertised(addresses) {
            Ok(addresses) => (self.settings.advertise, self.mistake) = (addresses, None),
            Err(error) => self.mistake = Some(error),
        }
        self
    }

    /// The deadline for connecting and for closing (`WIREUP_TIMEOUT`). 10 minutes by default.
    pub fn timeout(mut self, timeout: Duration) -> Builder {
        self.settings.timeout = Some(timeout);
        self
    }

    /// The silence after which a peer counts as dead (`WIREUP_PEER_TIMEOUT`). 30 s by default.
    pub fn peer_timeout(mut self, timeout: Duration) -> Builder {
        self.settings.peer_timeout = Some(timeout);
        self
    }

    /// Starts no thread: the agent then moves, and serves others, only inside waits and [`Agent::progress`]. It promises
    /// no heartbeats, so its silence never condemns it.
    pub fn manual(mut self, manual: bool) -> Builder {
        self.manual = manual;
        self
    }

    /// Takes the warnings, which otherwise go to standard error. It runs on whichever thread is driving the agent, and
    /// should be brief.
    pub fn on_warning(mut self, callback: impl Fn(&str) + Send + Sync + 'static) -> Builder {
        self.reporter = Reporter(Some(Arc::new(callback)));
        self
    }

    /// Opens the transport, and listens.
    pub fn build(self) -> Result<Agent, Error> {
        let (transport, config) = self.open()?;
        let process = &transport.info().process;
        let name = self.name.unwrap_or_else(|| format!("{:.150}/{}", process.host, process.pid));
        Agent::start(Service::new(transport, config, &name)?, name, self.reporter, !self.manual)
    }

    /// A bare [`Endpoint`] with these settings, for messages on connections. It has no thread, so unless it is
    /// [`manual`](Builder::manual), its owner promises to poll it well within every peer timeout.
    pub fn build_endpoint(self) -> Result<Endpoint<Box<dyn Transport + Send>>, Error> {
        let (transport, config) = self.open()?;
        Endpoint::new(transport, config)
    }

    fn open(&self) -> Result<(AnyTransport, Config), Error> {
        let settings = &self.settings;
        self.mistake.clone().map_or(Ok(()), Err)?;
        settings.warnings.iter().for_each(|warning| self.reporter.warn(warning));
        let mut config = Config::default();
        config.job = settings.job.clone().unwrap_or(config.job);
        config.secret = self.secret.clone().or(settings.secret.as_ref().map(Secret::new));
        config.timeout = settings.timeout.unwrap_or(config.timeout);
        config.peer_timeout = settings.peer_timeout.unwrap_or(config.peer_timeout);
        (config.heartbeats, config.descriptor_limit) = (!self.manual, descriptors::limit());
        let network = match transports::data(settings)? {
            Some(network) => network,
            None => Box::new(transports::control(settings, None, config.timeout)?),
        };
        Ok((transports::compose(network, settings, config.secret.as_ref())?, config))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("name", &self.name).field("settings", &self.settings).finish_non_exhaustive()
    }
}
