//! Publishing or fetching rank 0's address, through whichever channel the launcher has.

use std::net::SocketAddr;
use std::time::Duration;

use wireup_core::{Error, ErrorKind, Phase, Rank, printable};

use super::failure::Failure;
use super::offer::RootOffer;
use super::wait::Deadline;
use super::{beacon, pmi, pmix, store};
use crate::address::RootAddress;
use crate::errors::invalid;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Channel {
    Pmi {
        fd: i32,
        has_name_service: bool,
    },
    Pmix(pmix::Pmix),
    Store {
        address: RootAddress,
        run: String,
        restarts: u32,
    },
    Beacon(beacon::Beacon),
    /// The program has passed rank 0's addresses round by itself.
    Given(Vec<SocketAddr>),
}

/// One use of a launcher's channel.
#[derive(Debug)]
pub struct Exchange {
    pub(crate) launcher: &'static str,
    pub(crate) channel: Channel,
    pub(crate) fallback: Option<beacon::Beacon>,
    pub(crate) root_host: Option<String>,
    pub(crate) size: u32,
    /// How many exchanges this process has begun before.
    pub(crate) group: u32,
}

impl Exchange {
    /// On rank 0: makes `addresses` known. Keep the result until the join has ended.
    pub fn publish(self, addresses: Vec<SocketAddr>, timeout: Duration) -> Result<RootOffer, Error> {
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
            Channel::Given(_) => Ok(None),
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
    pub fn fetch(self, timeout: Duration) -> Result<RootOffer, Error> {
        let deadline = Deadline::after(timeout);
        let text = match &self.channel {
            Channel::Pmi { fd, has_name_service } => {
                pmi::exchange(*fd, self.pmi_mode(*has_name_service), self.group, None, deadline)
            }
            Channel::Pmix(server) => pmix::exchange(server, self.group, None, deadline),
            Channel::Store { address, run, .. } => store::fetch(address, &self.store_prefix(run), deadline),
            Channel::Beacon(beacon) => beacon.fetch(self.group, deadline),
            Channel::Given(addresses) if addresses.is_empty() => {
                return Err(invalid("every rank but rank 0 needs at least one address in `root_addresses`"));
            }
            Channel::Given(addresses) => Ok(RootOffer::new(addresses.clone()).encode()),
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
