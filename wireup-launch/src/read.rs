//! Reading the settings from an environment.

use std::ffi::OsString;

use wireup_core::Error;

use crate::address::{parse_advertised, parse_members};
use crate::detect::detect;
use crate::environment::Environment;
use crate::errors::{invalid, malformed};
use crate::hostfile::{self, read_hosts};
use crate::rdma;
use crate::registry::RuntimeDir;
use crate::settings::Settings;
use crate::spelling;
use crate::values::{self, parse_duration};

/// The longest job or attempt name that the environment may give.
const MAX_NAME_BYTES: usize = 200;

impl Settings {
    /// Reads this process's environment.
    pub fn from_env() -> Result<Settings, Error> {
        Settings::read(&Environment::of_this_process())
    }

    /// Reads the `WIREUP_` variables that make sense with no ranks.
    pub fn without_launcher() -> Result<Settings, Error> {
        Settings::read_own(&Environment::of_this_process())
    }

    /// Reads `WIREUP_ENCRYPTION` alone.
    pub fn encrypts_from_env() -> Result<bool, Error> {
        Ok(Environment::of_this_process().parse("WIREUP_ENCRYPTION", values::parse_switch)? == Some(true))
    }

    fn read_own(env: &Environment) -> Result<Settings, Error> {
        let mut settings = Settings {
            job: env.parse("WIREUP_JOB", parse_name)?,
            attempt: env.parse("WIREUP_ATTEMPT", parse_name)?,
            secret: env.bytes("WIREUP_SECRET").map(<[u8]>::to_vec),
            transport: env.parse("WIREUP_TRANSPORT", str::parse)?,
            shared_memory: env.parse("WIREUP_SHARED_MEMORY", values::parse_switch)?,
            encryption: env.parse("WIREUP_ENCRYPTION", values::parse_switch)?,
            interfaces: env.parse("WIREUP_INTERFACES", str::parse)?,
            rdma_devices: env.parse("WIREUP_RDMA_DEVICES", values::parse_rdma_devices)?,
            rdma: rdma::read(env)?,
            listen_ports: env.parse("WIREUP_LISTEN_PORTS", str::parse)?,
            advertise: env.parse("WIREUP_ADVERTISE", parse_advertised)?.unwrap_or_default(),
            join: env.parse("WIREUP_JOIN", parse_members)?.unwrap_or_default(),
            timeout: env.parse("WIREUP_TIMEOUT", parse_duration)?,
            peer_timeout: env.parse("WIREUP_PEER_TIMEOUT", parse_duration)?,
            runtime_dir: RuntimeDir::read(env)?,
            warnings: spelling::warnings(env),
            ..Settings::default()
        };
        if settings.transport.is_some() {
            settings.transport_origin = "WIREUP_TRANSPORT".to_owned();
        }
        Ok(settings)
    }

    /// Reads `variables` as if they were the whole environment.
    pub(crate) fn from_vars(
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<Settings, Error> {
        Settings::read(&Environment::new(variables))
    }

    /// Reads `env`, and the host files that it names.
    pub(crate) fn read(env: &Environment) -> Result<Settings, Error> {
        let mut settings = Settings::read_own(env)?;
        detect(env, &mut settings)?;
        if let Some(path) = env.path("WIREUP_HOSTFILE") {
            let hosts = read_hosts(path).and_then(|hosts| hostfile::fit(hosts, settings.size));
            settings.expected_hosts = hosts.map_err(|why| invalid(format!("WIREUP_HOSTFILE={path:?} {why}")))?;
        }
        settings.launcher.expect_root_on(settings.expected_hosts.first());
        Ok(settings)
    }
}

fn parse_name(text: &str) -> Result<String, Error> {
    if text.len() > MAX_NAME_BYTES {
        return Err(malformed(text, &format!("is longer than {MAX_NAME_BYTES} bytes")));
    }
    Ok(text.to_owned())
}
