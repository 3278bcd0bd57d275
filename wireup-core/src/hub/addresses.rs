//! Following this process's addresses, and those of its peers.

use super::Hub;
use super::gate::Gate;
use crate::transport::Nic;
use crate::wire::advert::Advert;
use crate::{ConnectionId, Transport};

impl<G: Gate> Hub<G> {
    /// Tells the transport where peers have seen this end, and asks it whether its addresses have changed.
    #[inline]
    pub(super) fn follow_addresses(&mut self, transport: &mut dyn Transport) {
        while let Some((link, locator)) = self.shared.local.sightings.pop() {
            transport.seen_at(link, &locator);
        }
        if let Some(nics) = transport.poll_nics() {
            self.handle_own_moved(nics);
        }
    }

    #[cold]
    fn handle_own_moved(&mut self, nics: Vec<Nic>) {
        let Some(advert) = self.me().advert.revised(nics) else { return };
        let before = std::mem::replace(&mut self.shared.local.me.advert, advert);
        for id in self.connections().map(|live| live.id()).collect::<Vec<_>>() {
            self.with(id, |live, shared| live.handle_own_moved(&before, shared));
        }
    }

    /// Gives a connection its peer's addresses, as others have told them. Earlier ones than it has are ignored.
    pub fn readdress(&mut self, id: ConnectionId, advert: Advert) {
        self.with(id, |live, shared| live.handle_peer_moved(advert, shared));
    }
}
