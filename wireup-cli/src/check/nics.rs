//! What this host says of itself: the state of its NICs, and where its routes say that they lead.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use wireup_group::{InterfaceFilter, RailInfo, RailState, TransportKind};
use wireup_os::interfaces::{self, device, is_link_local, same_subnet};
use wireup_os::wiring::{self, Route};

use super::report::{Nic, NicState};
use crate::devices;
use crate::environment::setting;

/// The most NICs that a rank reports, and addresses of each. A host of containers has hundreds of interfaces.
const MAX_NICS: usize = 64;
const MAX_SUBNETS: usize = 4;

/// The NICs that `kind` of transport could use, in whatever state.
pub fn survey(kind: TransportKind) -> Vec<Nic> {
    let mut nics = if kind == TransportKind::Tcp { network_interfaces() } else { rdma_ports() };
    nics.sort_by_key(|nic| (nic.subnets.is_empty(), !interfaces::is_physical(&nic.name), nic.state));
    nics.truncate(MAX_NICS);
    nics
}

fn network_interfaces() -> Vec<Nic> {
    let filter = setting("WIREUP_INTERFACES").and_then(|filter| filter.parse::<InterfaceFilter>().ok());
    let allows = |name: &str, ip| filter.as_ref().is_none_or(|filter| filter.allows(name, ip));
    let all = interfaces::list().unwrap_or_default();
    let nic = |port: wiring::Port| {
        let addresses = || all.iter().filter(|address| device(&address.name) == port.name);
        let telling = || addresses().filter(|address| !is_link_local(address.ip));
        let is_allowed = match telling().next() {
            Some(_) => telling().any(|address| allows(&address.name, address.ip)),
            None => allows(&port.name, Ipv4Addr::UNSPECIFIED.into()),
        };
        let state = match addresses().next() {
            _ if !is_allowed => NicState::Excluded,
            _ if !port.is_up => NicState::Down,
            _ if !port.has_carrier => NicState::NoCarrier,
            None => NicState::NoAddress,
            Some(_) => NicState::Up,
        };
        let subnets = telling().map(|address| (address.ip, address.prefix)).take(MAX_SUBNETS).collect();
        Nic { name: port.name, subnets, state }
    };
    wiring::ports().into_iter().filter(|port| !interfaces::is_local_bridge(&port.name)).map(nic).collect()
}

fn rdma_ports() -> Vec<Nic> {
    let chosen = setting("WIREUP_RDMA_DEVICES");
    let nic = |(name, is_active): (String, bool)| {
        let is_named = |entry: &str| [device(&name), &name].contains(&entry.strip_suffix(":1").unwrap_or(entry));
        let is_allowed = chosen.as_ref().is_none_or(|chosen| chosen.split(',').map(str::trim).any(is_named));
        let state = if is_active { NicState::Up } else { NicState::Down };
        Nic { name, subnets: Vec::new(), state: if is_allowed { state } else { NicState::Excluded } }
    };
    devices::rdma_port_states().into_iter().map(nic).collect()
}

/// Tells a routed rail that is dead from a guess at two NICs that were never meant to meet.
#[derive(Default)]
pub struct Routing {
    /// `None` for RDMA ports, of which the routes say nothing.
    routes: Option<Vec<Route>>,
}

impl Routing {
    pub fn new(kind: TransportKind) -> Routing {
        Routing { routes: (kind == TransportKind::Tcp).then(wiring::routes) }
    }

    /// Whether `rail`, one of a peer's `rails` and not ready, ought to be.
    pub fn should_work(&self, rail: &RailInfo, rails: &[RailInfo]) -> bool {
        let ready = || rails.iter().filter(|rail| rail.state == RailState::Ready);
        let is_spare = |guess: &RailInfo| {
            !ready().any(|ready| ready.device == guess.device || ready.peer_device == guess.peer_device)
        };
        let has_route = |guess: &RailInfo| self.leads(&rail.device, guess);
        // If any of the peer's idle NICs is this one's partner, the row that is listed stands for it.
        rail.expected || is_spare(rail) && rails.iter().filter(|guess| is_spare(guess)).any(has_route)
    }

    /// Whether `device` is set up to reach the far end of `guess`.
    fn leads(&self, device: &str, guess: &RailInfo) -> bool {
        let Some(routes) = &self.routes else { return device == guess.peer_device };
        let Some(ip) = peer_ip(guess).filter(|&ip| !is_link_local(ip)) else { return false };
        let covering = || routes.iter().filter(|route| same_subnet(route.destination, ip, route.prefix));
        // A host's one default route covers every address, also those of a peer's private networks.
        let defaults: BTreeSet<_> = covering().filter(|route| route.prefix == 0).map(|route| &route.device).collect();
        let is_meant = |route: &Route| route.prefix > 0 || defaults.len() > 1 || device == guess.peer_device;
        covering().any(|route| route.device == device && is_meant(route))
    }
}

/// The IP address in what the transport says of a rail's far end.
pub fn peer_ip(rail: &RailInfo) -> Option<IpAddr> {
    rail.peer_address.split([' ', '(', ')', ',']).find_map(|word| word.parse().ok()).map(|at: SocketAddr| at.ip())
}
