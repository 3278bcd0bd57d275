//! What the environment says about this rank: the `WIREUP_` variables, over what the launcher has set.

mod address;
mod environment;
mod hostfile;
mod inherited;
mod spelling;
#[cfg(test)]
pub(crate) mod tests;
mod values;

use std::ffi::OsString;
use std::fmt;
use std::time::Duration;

use wireup_core::{Error, ErrorKind, InterfaceFilter, Phase, PortRange, Rank};

pub(crate) use self::address::RootAddress;
pub(crate) use self::environment::Environment;
pub use self::environment::variable;
pub(crate) use self::hostfile::{parse_hosts, read_hosts};
pub(crate) use self::inherited::{duplicate_socket, take_root_listener};
pub use self::values::{TransportKind, parse_duration};
pub(crate) use self::values::{parse_number, parse_size};
use crate::launch::{self, Launcher};
use crate::registry::RuntimeDir;

/// The longest job or attempt name that the environment may give.
const MAX_NAME_BYTES: usize = 200;

/// Each setting, or `None` where the default holds.
#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub(crate) rank: Option<Rank>,
    pub(crate) size: Option<u32>,
    /// The variable that gave the size, for when ranks disagree on it.
    pub(crate) size_origin: String,
    pub(crate) root: Option<RootAddress>,
    /// An inherited listener that is already bound to the root's address.
    pub(crate) root_fd: Option<i32>,
    pub(crate) job: Option<String>,
    pub(crate) attempt: Option<String>,
    pub(crate) secret: Option<Vec<u8>>,
    pub(crate) transport: Option<TransportKind>,
    pub(crate) transport_origin: String,
    pub(crate) interfaces: Option<InterfaceFilter>,
    pub(crate) rdma_devices: Option<String>,
    pub(crate) listen_ports: Option<PortRange>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) peer_timeout: Option<Duration>,
    /// Where each rank should be, or empty.
    pub(crate) expected_hosts: Vec<String>,
    pub(crate) local_rank: Option<u32>,
    /// It counts only beside `local_rank`.
    pub(crate) local_size: Option<u32>,
    pub(crate) runtime_dir: RuntimeDir,
    pub(crate) launcher: Launcher,
    /// What looks like a mistake but need not stop the job.
    pub(crate) warnings: Vec<String>,
}

impl Settings {
    /// Reads this process's environment.
    pub(crate) fn from_env() -> Result<Settings, Error> {
        Settings::read(&Environment::of_this_process())
    }

    /// Reads `variables` as if they were the whole environment.
    pub(crate) fn from_vars(
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<Settings, Error> {
        Settings::read(&Environment::new(variables))
    }

    /// Reads `env`, and the host files that it names.
    pub(crate) fn read(env: &Environment) -> Result<Settings, Error> {
        let mut settings = Settings {
            job: env.parse("WIREUP_JOB", parse_name)?,
            attempt: env.parse("WIREUP_ATTEMPT", parse_name)?,
            secret: env.bytes("WIREUP_SECRET").map(<[u8]>::to_vec),
            transport: env.parse("WIREUP_TRANSPORT", str::parse)?,
            interfaces: env.parse("WIREUP_INTERFACES", str::parse)?,
            rdma_devices: env.parse("WIREUP_RDMA_DEVICES", values::parse_rdma_devices)?,
            listen_ports: env.parse("WIREUP_LISTEN_PORTS", str::parse)?,
            timeout: env.parse("WIREUP_TIMEOUT", parse_duration)?,
            peer_timeout: env.parse("WIREUP_PEER_TIMEOUT", parse_duration)?,
            runtime_dir: RuntimeDir::read(env)?,
            warnings: spelling::warnings(env),
            ..Settings::default()
        };
        if settings.transport.is_some() {
            settings.transport_origin = "WIREUP_TRANSPORT".to_owned();
        }
        launch::detect(env, &mut settings)?;
        if let Some(path) = env.path("WIREUP_HOSTFILE") {
            let hosts = read_hosts(path).and_then(|hosts| hostfile::fit(hosts, settings.size));
            settings.expected_hosts = hosts.map_err(|why| invalid(format!("WIREUP_HOSTFILE={path:?} {why}")))?;
        }
        settings.launcher.expect_root_on(settings.expected_hosts.first());
        Ok(settings)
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

fn parse_name(text: &str) -> Result<String, Error> {
    if text.len() > MAX_NAME_BYTES {
        return Err(malformed(text, &format!("is longer than {MAX_NAME_BYTES} bytes")));
    }
    Ok(text.to_owned())
}

/// An error in the settings.
pub(crate) fn invalid(message: impl AsRef<str>) -> Error {
    Error::new(ErrorKind::Settings, Phase::Setup, message)
}

/// An error that starts with the value, so that [`Environment::parse`] can put the variable's name before it.
pub(crate) fn malformed(text: &str, why: &str) -> Error {
    invalid(format!("{} {why}", quoted(text)))
}

/// `text` in quotes, cut short if it would bury the message.
pub(crate) fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(120)];
    format!("\"{shown}{}\"", if shown.len() < text.len() { "..." } else { "" })
}
