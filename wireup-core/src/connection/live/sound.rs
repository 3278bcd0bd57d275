//! Runs a [`Sounding`] for as long as the peer is silent. Its link is none of the rails'.

use super::{Live, Stage};
use crate::connection::shared::{Notice, Shared};
use crate::connection::sounding::{Sounding, pause};
use crate::link::rails::probing::Host;
use crate::link::state::LinkState;
use crate::transport::LinkId;
use crate::wire::handshake::{Purpose, Welcome};
use crate::{Time, Transport};

impl Live {
    #[inline]
    pub(super) fn sounding_deadline(&self) -> Time {
        self.sounding.as_ref().map_or(Time::NEVER, |sounding| sounding.next_deadline())
    }

    /// Whether the peer is there, and the path to it drops full-sized frames.
    pub fn is_swallowed(&self) -> bool {
        self.sounding.as_ref().is_some_and(|sounding| sounding.is_swallowed())
    }

    fn sounded_link(&mut self, id: LinkId) -> Option<(&mut Sounding, LinkState)> {
        let sounding = self.sounding.as_deref_mut()?;
        let state = sounding.link.clone().filter(|link| link.0 == id)?.1;
        Some((sounding, state))
    }

    /// The rails that have worked are tried in turn.
    fn sounded_rail(&self) -> Option<usize> {
        let worked = (0..self.rails.paths.len()).filter(|&rail| self.rails.paths[rail].has_worked());
        worked.cycle().nth(self.sounding.as_ref()?.tries.into())
    }

    pub(crate) fn handle_connected(&mut self, id: LinkId) {
        match self.sounded_link(id) {
            Some((sounding, LinkState::Dialling)) => sounding.link = Some((id, LinkState::Connected)),
            _ => self.rails.handle_connected(id),
        }
    }

    #[cold]
    pub(super) fn handle_sounding_packet(&mut self, id: LinkId, packet: &[u8], shared: &mut Shared) {
        let peer = self.peer().incarnation;
        let Some((sounding, state)) = self.sounded_link(id) else { return };
        let is_welcome = matches!(state, LinkState::Greeted(hello)
            if Welcome::check(packet, &shared.local.config, &hello).is_ok_and(|it| it.0.from.incarnation == peer));
        abort(sounding.handle_answer(is_welcome, shared.local.now), shared);
    }

    pub(super) fn handle_sounding_closed(&mut self, id: LinkId, shared: &mut Shared) {
        if let Some((sounding, _)) = self.sounded_link(id) {
            abort(sounding.handle_lost(shared.local.now), shared);
        }
    }

    pub(super) fn handle_sounding_timeout(&mut self, shared: &mut Shared, transport: &dyn Transport) {
        let (now, was_swallowed) = (shared.local.now, self.is_swallowed());
        let Stage::Open { liveness, .. } = &mut self.stage else { return };
        // A joiner's parent may be busy with thousands, and a peer that promised no heartbeats may well be computing.
        let is_prompt = liveness.heartbeats && shared.local.has_few_links();
        let is_odd = || !self.purpose.is_brief() && (is_prompt || self.rails.host(transport) != Host::Answers);
        // Whoever has dialled in to join or to ask is never dialled.
        let may_dial = self.purpose != Purpose::Status && (self.name.connector || !self.purpose.is_brief());
        if liveness.take_sounding(now, is_odd) && may_dial && !self.rails.is_in_memory(&shared.local) {
            self.end_sounding(shared);
            self.sounding = Some(Box::new(Sounding::new(now, pause(shared.local.config.peer_timeout))));
        }
        abort(self.sounding.as_mut().and_then(|sounding| sounding.handle_timeout(now)), shared);
        if self.is_swallowed() && !was_swallowed {
            self.notify(Notice::Swallowed(self.explain(shared, transport)), shared);
        }
    }

    /// Dials and greets as the sounding asks, or ends it if the peer has been heard.
    #[cold]
    pub(super) fn sound(&mut self, shared: &mut Shared, transport: &mut dyn Transport) {
        let is_silent = self.liveness().is_some_and(|liveness| liveness.is_sounded());
        let Some(rail) = self.sounded_rail().filter(|_| is_silent) else { return self.end_sounding(shared) };
        let Some(mut sounding) = self.sounding.take() else { return };
        match sounding.link.clone() {
            None if sounding.wants_dial() => match self.rails.start_dial(rail, &mut shared.local, transport) {
                Ok(id) => sounding.handle_dialled(id, shared.local.now),
                Err(_) => abort(sounding.handle_lost(shared.local.now), shared),
            },
            Some((id, LinkState::Connected)) => {
                let (packet, proof) = self.hello(rail, sounding.is_padded(), shared).encode(&shared.local.config);
                if transport.send(id, &[&packet]).is_ok() {
                    sounding.link = Some((id, LinkState::Greeted(proof)));
                    sounding.handle_greeted(shared.local.now);
                    transport.flush(id);
                }
            }
            Some((id, LinkState::Greeted(_))) => _ = transport.flush(id),
            _ => {}
        }
        self.sounding = Some(sounding);
    }

    pub(super) fn end_sounding(&mut self, shared: &mut Shared) {
        abort(self.sounding.take().and_then(|sounding| Some(sounding.link?.0)), shared);
    }

    /// What is wrong with the rails.
    pub(crate) fn explain(&self, shared: &Shared, transport: &dyn Transport) -> String {
        let Some(rail) = self.sounded_rail().filter(|_| self.is_swallowed()) else {
            return self.rails.explain(&shared.local, transport);
        };
        let info = self.rails.info(&shared.local, transport).into_iter().find(|info| info.rail.index() == rail);
        format!(
            "{}it connects, but a packet of {} KiB does not pass; compare the MTUs on the path",
            info.map_or(String::new(), |info| format!("{}: ", info.ends())),
            shared.local.padded_bytes() >> 10
        )
    }
}

fn abort(link: Option<LinkId>, shared: &mut Shared) {
    if let Some(link) = link {
        shared.local.owners.remove(&link);
        shared.local.doomed.push(link);
    }
}
