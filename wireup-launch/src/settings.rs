//! What the environment says about this rank: the `WIREUP_` variables, over what the launcher has set.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use wireup_core::{InterfaceFilter, PortRange, Rank};
use wireup_os::rdma::Tuning;

use crate::address::{Advertised, RootAddress};
use crate::channel::exchange::Channel;
use crate::launcher::{Launcher, Way};
use crate::registry::RuntimeDir;
use crate::transport_kind::TransportKind;

/// Each setting, or `None` where the default holds.
#[derive(Clone, Default)]
pub struct Settings {
    /// This process's rank. Without one, the root assigns it.
    pub rank: Option<Rank>,
    /// How many ranks there are.
    pub size: Option<u32>,
    /// The variable that gave the size, for when ranks disagree on it.
    pub size_origin: String,
    /// Where rank 0 listens, unless the launcher is to tell.
    pub root: Option<RootAddress>,
    /// An inherited listener that is already bound to the root's address.
    pub root_fd: Option<i32>,
    /// The job's name.
    pub job: Option<String>,
    /// Keeps restarts of one job apart.
    pub attempt: Option<String>,
    /// What both ends of a link must know.
    pub secret: Option<Vec<u8>>,
    /// What carries messages.
    pub transport: Option<TransportKind>,
    /// What gave the transport, for when ranks disagree on it.
    pub transport_origin: String,
    /// Whether ranks of one host talk through shared memory.
    pub shared_memory: Option<bool>,
    /// Whether all that leaves the host is encrypted.
    pub encryption: Option<bool>,
    /// The network interfaces to use.
    pub interfaces: Option<InterfaceFilter>,
    /// The RDMA devices to use, as `name[:port],...`.
    pub rdma_devices: Option<String>,
    /// How to use an RDMA fabric.
    pub rdma: Tuning,
    /// The ports that this rank may listen on.
    pub listen_ports: Option<PortRange>,
    /// Where others reach this rank, if that is on no interface.
    pub advertise: Vec<Advertised>,
    /// Where members of a running group listen.
    pub join: Vec<RootAddress>,
    /// The deadline for joining, for connecting and for closing.
    pub timeout: Option<Duration>,
    /// The silence after which a peer counts as dead.
    pub peer_timeout: Option<Duration>,
    /// Where each rank should be, or empty.
    pub expected_hosts: Vec<String>,
    /// This rank's place on its host, if the launcher says.
    pub local_rank: Option<u32>,
    /// It counts only beside `local_rank`.
    pub local_size: Option<u32>,
    /// Where this rank lists itself.
    pub runtime_dir: RuntimeDir,
    /// What started this process.
    pub launcher: Launcher,
    /// What looks like a mistake but need not stop the job.
    pub warnings: Vec<String>,
}

impl Settings {
    /// Puts rank 0's `addresses` in the place of every other way to meet.
    pub fn meet_at(&mut self, addresses: Vec<SocketAddr>) {
        (self.root, self.root_fd) = (None, None);
        (self.launcher.way, self.launcher.fallback) = (Way::Channel(Channel::Given(addresses)), None);
        self.warnings.retain(|warning| Some(warning) != self.launcher.hint.as_ref());
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .field("root", &self.root)
            .field("job", &self.job)
            .field("attempt", &self.attempt)
            .field("has_secret", &self.secret.is_some())
            .field("transport", &self.transport)
            .field("launcher", &self.launcher.name())
            .finish_non_exhaustive()
    }
}
