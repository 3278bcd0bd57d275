//! The addresses that this process offers, and their listeners, as the machine's addresses come and go.
//!
//! An entry keeps its index for good. An address is offered for as long as the machine has it, whatever its carrier
//! does and whatever better one appears, so no link is broken that could have worked.

use std::cell::LazyCell;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use wireup_core::transport::{MAX_NICS, Nic};
use wireup_core::{InterfaceFilter, PortRange, printable};
use wireup_os::interfaces::{device, index, is_link_local};

use crate::interfaces::Interface;
use crate::listener::Listener;
use crate::locator::locator;
use crate::route::Routes;
use crate::sys;

/// The most addresses that are offered because peers saw them. A pool of translated addresses would give no end.
const MAX_SEEN: usize = 4;

/// Where to listen, and what to offer besides.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wishes {
    pub(crate) interfaces: Option<InterfaceFilter>,
    pub(crate) ports: Option<PortRange>,
    pub(crate) avoided_ports: Vec<u16>,
    pub(crate) advertised: Vec<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Entry {
    /// An interface's address, with the index of its listener.
    Own { listener: usize, is_present: bool },
    /// An address that the user has given. Its port, unless 0, leads to the first of the range that is listened on.
    Advertised(SocketAddr),
    /// An address at which a peer saw entry `of`. Its port, if 0, is that entry's.
    Seen { at: SocketAddr, of: usize },
}

pub(crate) struct Offer {
    pub(crate) wishes: Wishes,
    /// Its NICs are in the order of the entries. An outside address has the interface that it leads to.
    pub(crate) routes: Routes,
    /// A listener's token is its index.
    pub(crate) listeners: Vec<Listener>,
    entries: Vec<Entry>,
}

impl Offer {
    pub(crate) fn new(wishes: Wishes, routes: Routes) -> Offer {
        Offer { wishes, routes, listeners: Vec::new(), entries: Vec::new() }
    }

    /// The entries that are on an interface now, each with its index.
    fn present(&self) -> impl Iterator<Item = (usize, &Interface)> {
        let is_present = |&(at, _): &(usize, _)| matches!(self.entries[at], Entry::Own { is_present: true, .. });
        self.routes.nics.iter().enumerate().filter(is_present)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.present().next().is_none()
    }

    /// Whether `ip` is offered, as an interface's address.
    pub(crate) fn has(&self, ip: IpAddr) -> bool {
        self.present().any(|(_, nic)| nic.address == ip)
    }

    /// Takes the machine's addresses as they are now. Gives those that it could not listen on, if any.
    pub(crate) fn update(&mut self, all: Vec<Interface>, registry: &Registry) -> Vec<(Interface, io::Error)> {
        let is_first = self.is_empty();
        for (entry, nic) in self.entries.iter_mut().zip(&mut self.routes.nics) {
            if let Entry::Own { is_present, .. } = entry {
                let same = || all.iter().filter(|found| found.address == nic.address && !found.is_tentative());
                // A listener follows its address to another interface, unless that is link-local.
                let found = same()
                    .find(|found| found.name == nic.name)
                    .or(same().find(|found| found.used && !is_link_local(found.address)));
                *is_present = found.map(|found| *nic = found.clone()).is_some();
            }
        }
        let mut failures = Vec::new();
        for interface in all.iter().filter(|interface| interface.used) {
            let is_known =
                self.present().any(|(_, nic)| (nic.address, &nic.name) == (interface.address, &interface.name));
            // A host with containers gains such addresses all the time, and none is worth telling every peer of.
            let is_idle = !is_first
                && !interface.is_ordinary()
                && !interface.address.is_loopback()
                && self.present().any(|(_, nic)| nic.is_ordinary());
            if !is_known && !is_idle {
                match self.listen(interface, registry) {
                    // It has just gone, or is still under duplicate detection. The kernel will say when that changes.
                    Err(error) if error.kind() != io::ErrorKind::AddrNotAvailable => {
                        failures.push((interface.clone(), error))
                    }
                    _ => {}
                }
            }
        }
        self.routes.all = all;
        self.place_advertised();
        self.tie_listeners(registry);
        failures
    }

    /// Gives each listener a tied socket, where the routes would answer by another NIC. Without one it still works, for
    /// diallers that hear the answer there.
    fn tie_listeners(&mut self, registry: &Registry) {
        let table: LazyCell<_> = LazyCell::new(wireup_os::wiring::routes);
        for (entry, nic) in self.entries.iter().zip(&self.routes.nics) {
            let &Entry::Own { listener: token, is_present: true } = entry else { continue };
            let (listener, name) = (&mut self.listeners[token], device(&nic.name));
            listener.tied.take_if(|(tied_to, _)| *tied_to != index(name));
            if listener.tied.is_none()
                && self.routes.answers_would_stray(nic, &table)
                && let Ok(socket) = listener.open_tied(name)
                && registry.register(&mut SourceFd(&socket.as_raw_fd()), Token(token), Interest::READABLE).is_ok()
            {
                listener.tied = Some((index(name), socket));
            }
        }
    }

    /// The index for a new address: that of the one it replaces, so that the rail stays the same; a new one; or any.
    fn vacancy(&self, interface: &Interface) -> Option<usize> {
        let vacant =
            || (0..self.entries.len()).filter(|&at| matches!(self.entries[at], Entry::Own { is_present: false, .. }));
        let is_replaced = |&at: &usize| {
            let old = &self.routes.nics[at];
            device(&old.name) == device(&interface.name)
                && old.address.is_ipv4() == interface.address.is_ipv4()
                && old.is_ordinary() == interface.is_ordinary()
        };
        let unplaced =
            self.wishes.advertised.iter().filter(|&&at| !self.entries.contains(&Entry::Advertised(at))).count();
        let new = Some(self.entries.len()).filter(|count| count + unplaced < MAX_NICS);
        vacant().find(is_replaced).or(new).or(vacant().next())
    }

    fn listen(&mut self, interface: &Interface, registry: &Registry) -> io::Result<()> {
        let Some(at) = self.vacancy(interface) else { return Ok(()) };
        let mut listener = Listener::bind(interface, self.wishes.ports, &self.wishes.avoided_ports)?;
        if !interface.address.is_loopback() && sys::record_arrivals(&listener.socket, listener.address).is_ok() {
            listener.steered = Some(at);
        }
        let token = match self.entries.get(at) {
            Some(&Entry::Own { listener, .. }) => listener,
            _ => self.listeners.len(),
        };
        self.watch(token, listener, registry)?;
        self.set(at, Entry::Own { listener: token, is_present: true }, interface.clone());
        Ok(())
    }

    fn watch(&mut self, token: usize, listener: Listener, registry: &Registry) -> io::Result<()> {
        registry.register(&mut SourceFd(&listener.socket.as_raw_fd()), Token(token), Interest::READABLE)?;
        put(&mut self.listeners, token, listener);
        Ok(())
    }

    fn set(&mut self, at: usize, entry: Entry, interface: Interface) {
        put(&mut self.entries, at, entry);
        put(&mut self.routes.nics, at, interface);
    }

    /// Accepts links from a listener that is not offered.
    pub(crate) fn adopt(&mut self, listener: Listener, registry: &Registry) -> io::Result<()> {
        self.watch(self.listeners.len(), listener, registry)
    }

    /// The entry that an outside address most likely leads to.
    fn best_for(&self, ip: IpAddr) -> Option<usize> {
        let is_near = |nic: &Interface| nic.address.is_loopback() || is_link_local(nic.address);
        let doubts = |nic: &Interface| (is_near(nic), nic.address.is_ipv4() != ip.is_ipv4(), !nic.is_ordinary());
        self.present().min_by_key(|(_, nic)| doubts(nic)).map(|(at, _)| at)
    }

    /// The entry that entry `at` is, or leads to.
    fn inner(&self, at: usize) -> Option<usize> {
        match self.entries[at] {
            Entry::Own { .. } => Some(at),
            Entry::Advertised(address) => self.best_for(address.ip()),
            Entry::Seen { of, .. } => Some(of),
        }
    }

    fn place_advertised(&mut self) {
        for address in self.wishes.advertised.clone() {
            if let Some(of) = self.best_for(address.ip())
                && !self.entries.contains(&Entry::Advertised(address))
                && self.entries.len() < MAX_NICS
            {
                self.set(self.entries.len(), Entry::Advertised(address), self.routes.nics[of].clone());
            }
        }
        for at in 0..self.entries.len() {
            if let Some(of) = self.inner(at) {
                self.routes.nics[at] = self.routes.nics[of].clone();
            }
        }
    }

    /// Whether an address that a peer has seen would be offered. What the user has given is not second-guessed.
    pub(crate) fn would_take(&self, ip: IpAddr) -> bool {
        let seen = self.entries.iter().filter(|entry| matches!(entry, Entry::Seen { .. })).count();
        let has_room = seen < MAX_SEEN && self.entries.len() < MAX_NICS && self.wishes.advertised.is_empty();
        has_room && !self.routes.is_local(ip) && !is_link_local(ip) && !ip.is_unspecified() && !ip.is_multicast()
    }

    /// Whether a peer has seen this process at `ip` before.
    pub(crate) fn was_seen_at(&self, ip: IpAddr) -> bool {
        self.entries.iter().any(|entry| matches!(entry, Entry::Seen { at, .. } if at.ip() == ip))
    }

    /// Offers an address at which a peer has seen the socket that is bound to `local`, if that is known.
    pub(crate) fn add_seen(&mut self, mut at: SocketAddr, local: Option<SocketAddr>) {
        // Only the port at which the root was dialled is known to lead here. Any other is a dial's source.
        let is_adopted = |port| self.listeners.iter().any(|it| it.is_adopted && it.address.port() == port);
        if !local.is_some_and(|local| is_adopted(local.port())) {
            at.set_port(0);
        }
        let ip = local.map(|local| local.ip().to_canonical()).filter(|ip| !ip.is_loopback());
        let of = self.present().find(|(_, nic)| Some(nic.address) == ip).map(|(of, _)| of).or(self.best_for(at.ip()));
        if let Some(of) = of.filter(|&of| !self.routes.nics[of].address.is_loopback()) {
            self.set(self.entries.len(), Entry::Seen { at, of }, self.routes.nics[of].clone());
        }
    }

    /// What peers are told.
    pub(crate) fn nics(&self) -> Vec<Nic> {
        let nic = |(at, interface): (usize, &Interface)| {
            let mut nic = Nic::new(printable(device(&interface.name)), None, Vec::new());
            let Some(Entry::Own { listener, is_present: true }) = self.inner(at).map(|of| self.entries[of]) else {
                return nic;
            };
            let own_port = self.listeners[listener].address.port();
            let (ip, port) = match self.entries[at] {
                Entry::Own { .. } => (interface.address, own_port),
                Entry::Advertised(at) | Entry::Seen { at, .. } if at.port() == 0 => (at.ip(), own_port),
                Entry::Seen { at, .. } => (at.ip(), at.port()),
                Entry::Advertised(at) => {
                    let offset = self.wishes.ports.map_or(0, |range| own_port - range.ports().start());
                    (at.ip(), at.port().saturating_add(offset))
                }
            };
            nic.is_outside = !matches!(self.entries[at], Entry::Own { .. });
            let whole = if ip.is_ipv4() { 32 } else { 128 };
            nic.subnet = Some((ip, if nic.is_outside { whole } else { interface.prefix }));
            nic.locator = locator(SocketAddr::new(ip, port));
            nic
        };
        self.routes.nics.iter().enumerate().map(nic).collect()
    }
}

/// Replaces item `at`, or appends it.
fn put<T>(items: &mut Vec<T>, at: usize, item: T) {
    match items.get_mut(at) {
        Some(old) => *old = item,
        None => items.push(item),
    }
}
