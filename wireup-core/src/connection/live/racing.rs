//! Sends the stream on the other links too while a race is on, and moves it to the winner.

use super::Live;
use crate::Transport;
use crate::connection::shared::Shared;
use crate::link::state::Link;
use crate::wire::frame::{Frame, STREAM_PREFIX_BYTES};

impl Live {
    /// Follows the holder's own transmission, which keeps its head start so.
    #[cold]
    pub(super) fn run_race(&mut self, shared: &mut Shared, transport: &mut dyn Transport) {
        let (now, links) = (shared.local.now, &self.rails.links);
        let is_fit = |link: &&Link| link.carries() && link.confirm.is_none() && Some(link.id) != self.primary;
        let mut challengers = links.iter().filter(is_fit).map(|link| link.id).peekable();
        if let Some(holder) = self.primary.filter(|_| self.race.is_due(now) && challengers.peek().is_some()) {
            self.race.start(holder, challengers, self.outbox.stream.acked(), self.outbox.stream.sent());
        }
        let winner = self.race.judge(|id| links.iter().any(|link| link.id == id && link.carries()), now);
        if let Some((winner, at)) = winner.and_then(|winner| self.rails.position(winner.link).map(|at| (winner, at))) {
            (self.primary, self.rails.favourite) = (Some(winner.link), Some(self.rails.links[at].rail));
            self.outbox.stream.resume_at(winner.sent);
            self.inbox.stream.handle_link_changed();
            return self.transmit(at, shared, transport);
        }
        self.feed_challengers(shared, transport);
        while let Some(link) = self.race.poll_ping(self.outbox.stream.sent(), now) {
            if let Some(at) = self.rails.position(link) {
                self.rails.links[at].ping = true;
                self.transmit(at, shared, transport);
            }
        }
    }

    fn feed_challengers(&mut self, shared: &mut Shared, transport: &mut dyn Transport) {
        let (stream, acked) = (&self.outbox.stream, self.inbox.stream.received());
        let room = shared.local.capabilities.max_packet_bytes - STREAM_PREFIX_BYTES;
        for runner in self.race.challengers() {
            runner.sent = runner.sent.max(stream.acked());
            let Some(at) = self.rails.position(runner.link).filter(|_| runner.sent < stream.end()) else { continue };
            let link = &mut self.rails.links[at];
            for bytes in stream.since(runner.sent).chunks(room) {
                shared.scratch.clear();
                Frame::Stream { acked, offset: runner.sent, bytes: &[] }.encode(&mut shared.scratch);
                // What is queued on a slow link holds up its pieces and pings, long after it has lost.
                if link.unflushed || transport.send(link.id, &[&shared.scratch, bytes]).is_err() {
                    break;
                }
                runner.sent += bytes.len() as u64;
                let path = &mut self.rails.paths[link.rail.index()];
                path.count_sent(STREAM_PREFIX_BYTES + bytes.len(), shared.tally.of(path.ends.local));
                link.unflushed = !transport.flush(link.id);
            }
        }
    }
}
