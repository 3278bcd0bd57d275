//! Receiving a small message with no operation, for a caller that spins until it comes.

use super::Hub;
use super::gate::Gate;
use crate::delivery::mailbox::flows::Flow;
use crate::delivery::mailbox::tray::Taking;
use crate::types::ids::Topic;
use crate::{ConnectionId, Transport};

impl<G: Gate> Hub<G> {
    /// Shows the header and payload of the next message of one connection and topic to `accept`, which says whether it
    /// takes it. Hot polls look at that connection from now on. It is [declined](Taking::Declined) unless that has one link.
    #[inline(always)]
    pub fn take_now(&mut self, id: ConnectionId, topic: Topic, accept: impl FnOnce(&[u8], &[u8]) -> bool) -> Taking {
        let Some(slot) = self.slots.get_mut(id.0).filter(|slot| slot.id == id) else { return Taking::Declined };
        let Some(live) = slot.connection.live_mut().filter(|live| live.link_count() == 1) else {
            return Taking::Declined;
        };
        let (store, flow) = (&mut self.shared.store, Flow { topic, source: live.inbox.source });
        store.mailbox.set_tray(id, flow);
        let (taking, cost) = store.mailbox.take_now(flow, accept);
        match taking {
            Taking::Taken => {
                self.shared.tally.messages.received += 1;
                live.inbox.release(topic.lane, cost, store);
                if !(slot.resting || live.inbox.is_at_rest()) || store.pools[topic.lane as usize].has_starved() {
                    self.touch(id);
                }
            }
            Taking::Nothing => self.hot = Some((live.rails.links[0].id, id)),
            Taking::Declined => {}
        }
        taking
    }

    /// The cheapest poll, of the link of one connection.
    #[inline(always)]
    pub fn poll_connection(&mut self, id: ConnectionId, transport: &mut dyn Transport) {
        if let Some(link) = self.get(id).and_then(|live| live.rails.links.first()) {
            self.poll_link(link.id, transport);
        }
    }
}
