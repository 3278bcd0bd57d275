//! What all the links of one process on one transport share.

use std::collections::BTreeMap;

use crate::transport::{Capabilities, LinkId};
use crate::wire::advert::{Advert, Identity};
use crate::wire::handshake::Nonces;
use crate::{Config, ConnectionId, Time};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Local {
    pub config: Config,
    pub me: Identity,
    pub capabilities: Capabilities,
    pub now: Time,
    pub nonces: Nonces,
    /// The connection of each link that is past the lobby.
    pub owners: BTreeMap<LinkId, ConnectionId>,
    /// Links to abort when the transport can next be called.
    pub doomed: Vec<LinkId>,
    /// Where peers have seen this end, for [`Transport::seen_at`](crate::Transport::seen_at) after the poll.
    pub sightings: Vec<(Option<LinkId>, Vec<u8>)>,
}

impl Local {
    /// A proven peer sees this end of `link` at `locator`, if that is not empty.
    pub fn handle_seen(&mut self, link: LinkId, locator: Vec<u8>) {
        self.sightings.extend((!locator.is_empty()).then_some((Some(link), locator)));
    }

    /// What leads from outside to a process of this network stack is likely to lead here too.
    pub fn handle_peer_advert(&mut self, advert: &Advert) {
        let outside = advert.nics.iter().filter(|nic| nic.is_outside && advert.network == self.me.advert.network);
        self.sightings.extend(outside.map(|nic| (None, nic.locator.clone())));
    }
}

impl Local {
    /// Whether it has so few links that it can ask early why one is silent. In a large mesh, a silence is mostly load,
    /// which questions would add to.
    #[inline]
    pub fn has_few_links(&self) -> bool {
        self.owners.len() <= 24
    }

    /// The length of a padded hello: more than a jumbo frame, if the transport carries that.
    pub fn padded_bytes(&self) -> usize {
        self.capabilities.max_packet_bytes.min(12 << 10)
    }
}
