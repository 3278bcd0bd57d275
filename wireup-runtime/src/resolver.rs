//! Looking names up, within a deadline.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc;
use std::time::Duration;

use wireup_core::Error;
use wireup_launch::internal::RootAddress;
use wireup_os::errors::exhausted;
use wireup_os::threads;

/// The most addresses of one name that are dialled.
const MAX_ADDRESSES: usize = 16;
/// A name may not exist yet, or may still point at the last attempt's host, so it is looked up again and again.
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(5);

/// The addresses of a host that may be a name, within `timeout`.
pub fn find(host: &str, timeout: Duration) -> Result<Vec<IpAddr>, String> {
    if let Ok(ip) = host.parse() {
        return Ok(vec![ip]);
    }
    let (answers, answered) = mpsc::channel();
    let name = RootAddress { host: host.to_owned(), port: 0 };
    let _resolver =
        Resolver::start(name, move |answer| drop(answers.send(answer))).map_err(|error| error.to_string())?;
    let answer = answered.recv_timeout(timeout).map_err(|_| format!("the lookup of \"{host}\" has not answered"))?;
    Ok(answer?.iter().map(SocketAddr::ip).collect())
}

fn look_up(root: &RootAddress) -> Result<Vec<SocketAddr>, String> {
    let found = (root.host.as_str(), root.port).to_socket_addrs();
    let mut addresses = Vec::new();
    for address in found.map_err(|error| format!("cannot resolve \"{}\": {error}", root.host))? {
        if addresses.len() < MAX_ADDRESSES && !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(addresses)
}

/// Looks a name up on a thread of its own, since the system's resolver has no deadline. Dropping it ends the retries.
pub struct Resolver {
    _stop: mpsc::Sender<()>,
}

impl Resolver {
    /// `report` is called with every answer that differs from the one before.
    pub fn start(
        root: RootAddress,
        mut report: impl FnMut(Result<Vec<SocketAddr>, String>) + Send + 'static,
    ) -> Result<Resolver, Error> {
        let (stop, stopped) = mpsc::channel();
        let work = move || {
            let (mut last, mut pause) = (None, FIRST_RETRY);
            loop {
                let answer = look_up(&root);
                pause = if answer.is_ok() { LAST_RETRY } else { LAST_RETRY.min(pause * 2) };
                if last.replace(answer.clone()).as_ref() != Some(&answer) {
                    report(answer);
                }
                if stopped.recv_timeout(pause) != Err(mpsc::RecvTimeoutError::Timeout) {
                    return;
                }
            }
        };
        threads::spawn("wireup-resolve", work).map_err(|error| exhausted("start a thread", &error))?;
        Ok(Resolver { _stop: stop })
    }
}
