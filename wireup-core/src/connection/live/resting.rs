//! Small messages on a connection that [is at rest](Live::is_at_rest), for which most of what a packet can mean is
//! ruled out. They leave the same state as the general forms do, in a fraction of the instructions.

use super::Live;
use crate::Transport;
use crate::connection::shared::Shared;
use crate::transport::LinkId;
use crate::wire::frame::{Frame, STREAM_PREFIX_BYTES};

impl Live {
    /// [`transmit`](Live::transmit), when nothing but messages has been added. Says whether it is at rest again.
    #[inline(always)]
    pub(crate) fn transmit_at_rest(&mut self, shared: &mut Shared, transport: &mut dyn Transport) -> bool {
        let (link, stream) = (&mut self.rails.links[0], &mut self.outbox.stream);
        let len = STREAM_PREFIX_BYTES + stream.unsent().len();
        if stream.unsent().is_empty() || len > shared.local.capabilities.max_packet_bytes {
            self.transmit(0, shared, transport);
            return self.is_at_rest();
        }
        let prefix = Frame::stream_prefix(self.inbox.stream.received(), stream.sent());
        let Ok(is_flushed) = transport.send_flushed(link.id, &prefix, stream.unsent()) else { return false };
        let path = &mut self.rails.paths[link.rail.index()];
        path.count_sent(len, shared.tally.of(path.ends.local));
        stream.advance(len - STREAM_PREFIX_BYTES);
        self.inbox.stream.note_acked();
        link.expecting_since.get_or_insert(shared.local.now);
        link.unflushed = !is_flushed;
        is_flushed
    }

    /// [`handle_packet`](Live::handle_packet), if the packet has only messages for the tray. After false it has to be
    /// handled in full, which skips what has been taken here.
    #[inline(always)]
    pub(crate) fn handle_packet_at_rest(&mut self, id: LinkId, packet: &[u8], shared: &mut Shared) -> bool {
        let Some((acked, offset, records)) = Frame::lone_stream(packet) else { return false };
        let is_taken = (self.primary == Some(id) && self.inbox.stream.is_at(offset))
            && self.outbox.stream.handle_ack(acked).and(self.outbox.check_backlog()).is_ok()
            && self.inbox.fill_tray(records, &mut shared.store);
        if is_taken {
            self.handle_heard(0, packet.len(), shared);
        }
        is_taken
    }
}
