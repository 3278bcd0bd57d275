//! What a change in either end's addresses does to the rails, and when outside addresses are tried.

use std::time::Duration;

use super::{FOLLOWER_DELAY, RailEvent, Rails};
use crate::Time;
use crate::link::local::Local;
use crate::link::matching::Candidate;
use crate::link::outside::is_outside;
use crate::link::path::{Path, Problem};
use crate::transport::Nic;
use crate::wire::advert::Advert;

/// How long the interfaces' own addresses have before the outside ones are tried.
const OUTSIDE_DELAY: Duration = Duration::from_millis(250);

/// Whether entry `index` held an address, and now holds another or none.
fn has_moved(before: &Advert, after: &Advert, index: u8) -> bool {
    let locator = |advert| Advert::locator(advert, index);
    !locator(before).is_empty() && locator(before) != locator(after)
}

impl Rails {
    /// Notes the peer's addresses, for [`RailEvent::Advertised`].
    pub fn handle_advertised(&mut self, advert: Advert) {
        self.events.push_back(RailEvent::Advertised(Box::new(advert)));
    }

    /// Takes the peer's addresses, all at once (I3), unless later ones are known.
    pub fn handle_peer_moved(&mut self, advert: Advert, local: &mut Local) {
        // The one link of a joiner went to a bare locator, which is an entry of no advert.
        if advert.revision <= self.peer.advert.revision || (self.layout.single && self.layout.connector) {
            return;
        }
        let before = std::mem::replace(&mut self.peer.advert, advert);
        let after = self.peer.advert.clone();
        self.replan(|ends| has_moved(&before, &after, ends.remote), local);
    }

    /// This end's addresses have changed from `before`.
    pub fn handle_own_moved(&mut self, before: &Advert, local: &mut Local) {
        let after = local.me.advert.clone();
        if let Some(pinned) = &mut self.layout.pinned
            && let Some(device) = pinned.nics.iter().find(|nic| !nic.name.is_empty())
        {
            *pinned = after.pinned(&device.name);
        }
        self.replan(|ends| has_moved(before, &after, ends.local), local);
    }

    /// Ends the links of the rails that `has_moved`, and gives every rail that the change concerns a fresh start.
    fn replan(&mut self, has_moved: impl Fn(Candidate) -> bool, local: &mut Local) {
        if self.layout.single {
            return;
        }
        while let Some(at) = self.links.iter().position(|link| has_moved(self.path_of(link).ends)) {
            if self.links[at].carries() {
                local.doomed.push(self.links[at].id);
                self.handle_link_lost(at, Problem::Withdrawn, local);
            } else {
                let id = self.links[at].id;
                self.drop_links(|link| link.id == id, local);
            }
        }
        // With no link, the peer cannot have heard of the change, so its dials are not waited for.
        let from = if self.leads || !self.has_link() { local.now } else { local.now + FOLLOWER_DELAY };
        let tiers: Vec<_> = self.paths.iter().map(|path| path.ends.tier).collect();
        self.plan(from, local);
        for (rail, tier) in tiers.into_iter().enumerate() {
            let ends = self.paths[rail].ends;
            let is_withdrawn = self.local_advert(local).lacks(ends.local) || self.peer.advert.lacks(ends.remote);
            let path = &mut self.paths[rail];
            let was_withdrawn = std::mem::replace(&mut path.is_withdrawn, is_withdrawn);
            if is_withdrawn {
                path.problem = Some(Problem::Withdrawn);
            } else if was_withdrawn || has_moved(ends) || ends.tier < tier {
                (path.dial_at, path.tries) = (Path::new(ends, from).dial_at, 0);
                path.problem.take_if(|_| was_withdrawn);
            }
        }
        self.plan_outside(from, local);
    }

    /// Whether a connection with no candidate may yet get one: one end has lost an address, or this one has none yet.
    pub fn awaits_address(&self, local: &Local) -> bool {
        let has_lost = |advert: &Advert| advert.revision > 0 && advert.nics.iter().any(|nic| nic.locator.is_empty());
        let is_early = local.capabilities.follows_addresses && local.me.advert.routable().next().is_none();
        is_early || has_lost(&local.me.advert) || has_lost(&self.peer.advert)
    }

    /// Brings the first dials of outside addresses forward: to `from`, if there is nothing else to try.
    pub(super) fn plan_outside(&mut self, from: Time, local: &Local) {
        let own = self.layout.pinned.as_ref().unwrap_or(&local.me.advert);
        let outside = |path: &Path| is_outside(path.ends, own, &self.peer.advert);
        // A peer with this end's own address can dial the outside one. A dial the other way would come back here.
        let ip = |nic: &Nic| nic.subnet.map(|(ip, _)| ip).filter(|_| !nic.is_outside);
        for path in self.paths.iter_mut().filter(|path| outside(path)) {
            let theirs = self.peer.advert.nics.get(usize::from(path.ends.remote)).and_then(ip);
            path.is_withdrawn |= theirs.is_some() && local.me.advert.nics.iter().any(|nic| ip(nic) == theirs);
        }
        let has_choice = self.paths.iter().any(|path| !outside(path) && !path.is_withdrawn);
        let at = if has_choice { from + OUTSIDE_DELAY } else { from };
        for path in self.paths.iter_mut().filter(|path| outside(path) && path.tries == 0) {
            path.dial_at = path.dial_at.min(at);
        }
    }
}
