//! Asking a rank how its job is doing, from outside the job.

use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use wireup_core::{Config, Error, ErrorKind, InterfaceFilter, Phase, Secret, Status};
use wireup_job::StatusQuery;
use wireup_launch::internal::{RootAddress, Settings};
use wireup_tcp::TcpTransport;

use crate::root::{self, Resolver};
use crate::transports;

/// Asks the rank that listens at `address`, which is `host:port`, who is present, missing or failed, and who waits for whom.
///
/// It works during start-up and on a running or stuck job, and needs the job's secret if there is one. The address is
/// the root's, or one of [`Group::addresses`](crate::Group::addresses).
///
/// ```
/// # wireup_group::doctest_ranks(1, |group| {
/// let status = wireup_group::status(&group.addresses()[0].to_string(), None, std::time::Duration::from_secs(60))?;
/// assert_eq!((status.size, status.missing.len()), (1, 0));
/// # Ok(()) });
/// ```
pub fn status(address: &str, secret: Option<Secret>, timeout: Duration) -> Result<Status, Error> {
    ask(address, secret, false, timeout)
}

/// Like [`status`], which encrypts only if the job does, but never in the clear.
pub fn status_encrypted(address: &str, secret: Option<Secret>, timeout: Duration) -> Result<Status, Error> {
    ask(address, secret, true, timeout)
}

fn ask(address: &str, secret: Option<Secret>, encrypts: bool, timeout: Duration) -> Result<Status, Error> {
    let (started, address) = (Instant::now(), address.parse::<RootAddress>()?);
    let addresses = resolve(&address, timeout)?;
    let mut transport = TcpTransport::builder();
    if addresses.iter().all(|address| address.ip().is_loopback()) {
        transport = transport.interfaces(InterfaceFilter::loopback());
    }
    let settings = Settings { shared_memory: Some(false), encryption: Some(encrypts), ..Settings::default() };
    let transport = transports::compose_control(transport.build()?, &settings, secret.as_ref())?;
    let mut config = Config::default();
    config.secret = secret;
    config.timeout = timeout.saturating_sub(started.elapsed()).max(Duration::from_millis(1));
    StatusQuery::new(transport, config, addresses.into_iter().map(wireup_tcp::locator).collect())?.run()
}

fn resolve(address: &RootAddress, timeout: Duration) -> Result<Vec<SocketAddr>, Error> {
    if let Some(literal) = root::literal(address) {
        return Ok(vec![root::dialable(literal)]);
    }
    let (report, answers) = mpsc::channel();
    let _resolver = Resolver::start(address.clone(), move |answer| _ = report.send(answer))?;
    let silent = |_| Err(format!("looking up \"{}\" took more than {timeout:?}", address.host));
    let answer = answers.recv_timeout(timeout).unwrap_or_else(silent);
    answer.map_err(|problem| Error::new(ErrorKind::Unreachable, Phase::Setup, problem))
}
