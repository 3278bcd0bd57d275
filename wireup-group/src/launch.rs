//! Launchers: which one started this process, and how rank 0's address gets round under it.
//!
//! A launcher carries only that one small [`RootOffer`]. Wherever it can be done, no rank waits for any other than
//! rank 0 to get it, so that the ranks that are there can meet and name those that are not.

mod at_exit;
mod beacon;
mod detect;
#[doc(hidden)]
pub mod fuzz;
mod nesting;
mod nodelist;
mod offer;
mod pmi;
mod pmix;
mod slurm;
mod store;
#[cfg(test)]
mod tests;
mod wait;
mod wire;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use wireup_core::{Error, ErrorKind, Phase, Rank, printable};

pub(crate) use self::detect::detect;
pub(crate) use self::nodelist::{HostList, expand_list, split_list};
pub(crate) use self::offer::RootOffer;
use self::wait::Deadline;
use crate::settings::{RootAddress, invalid};

/// The innermost launcher of this process, if there is one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Launcher {
    name: Option<&'static str>,
    way: Way,
    /// For when `srun` offers PMI or PMIx, and this process cannot use it.
    fallback: Option<beacon::Beacon>,
    root_host: Option<String>,
}

/// How a launcher lets the ranks find rank 0.
#[derive(Clone, Debug, Default, PartialEq)]
enum Way {
    #[default]
    None,
    Address(RootAddress),
    Channel(Channel),
}

#[derive(Clone, Debug, PartialEq)]
enum Channel {
    Pmi { fd: i32, has_name_service: bool },
    Pmix(pmix::Pmix),
    Store { address: RootAddress, run: String, restarts: u32 },
    Beacon(beacon::Beacon),
}

/// Where one group meets.
#[derive(Debug)]
pub(crate) enum Rendezvous {
    /// There is nobody to meet.
    Alone,
    /// Rank 0 binds this address, and the others dial it.
    At(RootAddress),
    /// Rank 0 binds any port and publishes it.
    Exchange(Exchange),
}

impl Launcher {
    pub(crate) fn name(&self) -> Option<&'static str> {
        self.name
    }

    /// Says where rank 0 should be, for the error if it never comes.
    pub(crate) fn expect_root_on(&mut self, host: Option<&String>) {
        self.root_host = host.cloned();
    }

    /// Where the next group of this process meets, if no root is set.
    ///
    /// Groups are told apart by their order, so every rank has to make them in the same one.
    pub(crate) fn rendezvous(&self, size: u32) -> Result<Rendezvous, Error> {
        static GROUPS: AtomicU32 = AtomicU32::new(0);
        match &self.way {
            _ if size == 1 => Ok(Rendezvous::Alone),
            Way::Address(root) => Ok(Rendezvous::At(root.clone())),
            Way::Channel(channel) => Ok(Rendezvous::Exchange(Exchange {
                launcher: self.name.unwrap_or("the launcher"),
                channel: channel.clone(),
                fallback: self.fallback.clone(),
                root_host: self.root_host.clone(),
                size,
                group: GROUPS.fetch_add(1, Ordering::Relaxed),
            })),
            Way::None => Err(invalid(format!(
                "this is one of {size} ranks{}, but they have no way to meet: set WIREUP_ROOT (or, with RANK and \
                 WORLD_SIZE, MASTER_ADDR and MASTER_PORT) to a host:port of rank 0",
                self.name.map(|name| format!(" (according to {name})")).unwrap_or_default(),
            ))),
        }
    }
}

/// One use of a launcher's channel.
#[derive(Debug)]
pub(crate) struct Exchange {
    launcher: &'static str,
    channel: Channel,
    fallback: Option<beacon::Beacon>,
    root_host: Option<String>,
    size: u32,
    /// How many exchanges this process has begun before.
    group: u32,
}

/// Why an exchange failed.
#[derive(Clone, Debug, PartialEq)]
enum Failure {
    /// The deadline passed with no word from rank 0. The text, if any, says what was tried.
    NoRoot(String),
    /// This process cannot use the channel at all, most likely for a reason that all ranks share.
    NoChannel(String),
    /// The launcher is at fault, or there is no telling. The text is a whole clause.
    Launcher(String),
}

impl Exchange {
    /// On rank 0: makes `addresses` known. Keep the result until the join has ended.
    pub(crate) fn publish(self, addresses: Vec<SocketAddr>, timeout: Duration) -> Result<RootOffer, Error> {
        let deadline = Deadline::after(timeout);
        let mut offer = RootOffer::new(addresses);
        let published = match &self.channel {
            Channel::Pmi { fd, has_name_service } => offer.generate_secret().and_then(|()| {
                pmi::exchange(*fd, self.pmi_mode(*has_name_service), self.group, Some(&offer.encode()), deadline)
                    .map(|_| None)
            }),
            Channel::Pmix(server) => offer
                .generate_secret()
                .and_then(|()| pmix::exchange(server, self.group, Some(offer.encode()), deadline).map(|_| None)),
            Channel::Store { address, run, restarts } => offer
                .generate_attempt(*restarts)
                .and_then(|()| store::publish(address, &self.store_prefix(run), offer.encode(), deadline).map(Some)),
            Channel::Beacon(beacon) => beacon.publish(self.group, &offer).map(Some),
        };
        let published = self.or_beacon(published, |beacon, why| {
            offer.secret = None;
            offer.warning = Some(printable(&format!("meeting as under plain srun, with no generated secret: {why}")));
            beacon.publish(self.group, &offer).map(Some)
        });
        offer.keep_serving(published.map_err(|failure| self.error(failure, timeout))?);
        tracing::debug!(launcher = self.launcher, addresses = ?offer.addresses, "published the root's address");
        Ok(offer)
    }

    /// On the other ranks: waits for what rank 0 publishes.
    pub(crate) fn fetch(self, timeout: Duration) -> Result<RootOffer, Error> {
        let deadline = Deadline::after(timeout);
        let text = match &self.channel {
            Channel::Pmi { fd, has_name_service } => {
                pmi::exchange(*fd, self.pmi_mode(*has_name_service), self.group, None, deadline)
            }
            Channel::Pmix(server) => pmix::exchange(server, self.group, None, deadline),
            Channel::Store { address, run, .. } => store::fetch(address, &self.store_prefix(run), deadline),
            Channel::Beacon(beacon) => beacon.fetch(self.group, deadline),
        };
        let text = self.or_beacon(text, |beacon, _| beacon.fetch(self.group, deadline));
        let offer = text.and_then(|text| RootOffer::decode(&text)).map_err(|failure| self.error(failure, timeout))?;
        tracing::debug!(launcher = self.launcher, addresses = ?offer.addresses, "fetched the root's address");
        Ok(offer)
    }

    fn or_beacon<T>(
        &self,
        outcome: Result<T, Failure>,
        instead: impl FnOnce(&beacon::Beacon, &str) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (Err(Failure::NoChannel(why)), Some(beacon)) = (&outcome, &self.fallback) else { return outcome };
        instead(beacon, why).map_err(|failure| match failure {
            Failure::NoRoot(tried) => Failure::NoRoot(format!("{tried}, tried because {why}")),
            failure => failure,
        })
    }

    fn pmi_mode(&self, has_name_service: bool) -> pmi::Mode {
        if has_name_service && self.size <= pmi::MAX_POLLING_RANKS { pmi::Mode::Names } else { pmi::Mode::Barrier }
    }

    fn store_prefix(&self, run: &str) -> String {
        format!("/wireup/{run}/{}", self.group)
    }

    fn error(&self, failure: Failure, timeout: Duration) -> Error {
        let launcher = self.launcher;
        match failure {
            Failure::NoRoot(tried) => {
                let host = self.root_host.as_ref().map(|host| format!(" (host {host})")).unwrap_or_default();
                // The caller passes what is left of its deadline, a little under what the user wrote.
                let waited = Duration::from_millis((timeout.as_secs_f64() * 10.0).round() as u64).saturating_mul(100);
                let message =
                    format!("rank 0{host} did not join within {waited:?}: no address from it under {launcher}{tried}");
                Error::new(ErrorKind::Missing, Phase::Join, message).blaming(Rank::ROOT)
            }
            Failure::Launcher(why) | Failure::NoChannel(why) => Error::new(
                ErrorKind::Launcher,
                Phase::Setup,
                format!("under {launcher}, {why}. With WIREUP_ROOT set, the launcher is not asked"),
            ),
        }
    }
}
