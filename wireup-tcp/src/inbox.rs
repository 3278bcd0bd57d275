//! Turns the bytes of one link into packets and bulks.

use wireup_core::Buffer;
use wireup_core::transport::{LinkId, Sink};

use crate::frame::{self, BULK_HEADER_BYTES, Frame, GREETING, Garbage, PACKET_HEADER_BYTES};
use crate::pool::Pool;

#[derive(Default)]
pub(crate) struct Inbox {
    /// How much of the greeting has come.
    greeted: usize,
    /// The start of a frame whose end has not come.
    partial: Vec<u8>,
    bulk: Option<Bulk>,
    /// Whether the last frame was a bulk, in which case the next probably is.
    after_bulk: bool,
}

struct Bulk {
    label: u64,
    /// `None` if nobody asked for it, and it is being skipped.
    buffer: Option<Buffer>,
    len: usize,
    arrived: usize,
}

impl Inbox {
    /// Where the next bytes belong, if that is a lent buffer. Report what is put there with [`Inbox::advance`].
    pub(crate) fn place(&mut self) -> Option<&mut [u8]> {
        let bulk = self.bulk.as_mut()?;
        bulk.buffer.as_mut()?.get_mut(bulk.arrived..)
    }

    pub(crate) fn is_in_bulks(&self) -> bool {
        self.after_bulk
    }

    pub(crate) fn expects_bulk(&self) -> bool {
        self.after_bulk && self.bulk.is_none()
    }

    /// Counts `len` more bytes of the current bulk.
    pub(crate) fn advance(&mut self, len: usize, link: LinkId, sink: &mut dyn Sink) {
        let whole = self.bulk.take_if(|bulk| {
            bulk.arrived += len;
            bulk.arrived == bulk.len
        });
        if let Some(Bulk { label, buffer: Some(buffer), .. }) = whole {
            sink.filled(link, label, buffer);
        }
    }

    /// Takes back the lent buffer of a link that is ending.
    pub(crate) fn take_lent(&mut self) -> Option<(u64, Buffer)> {
        let bulk = self.bulk.take()?;
        Some((bulk.label, bulk.buffer?))
    }

    pub(crate) fn feed(
        &mut self,
        mut bytes: &[u8],
        link: LinkId,
        pool: &mut Pool,
        sink: &mut dyn Sink,
    ) -> Result<(), Garbage> {
        while let Some(&first) = bytes.first() {
            let used = if self.greeted < GREETING.len() {
                frame::check_greeting(self.greeted, first)?;
                self.greeted += 1;
                1
            } else if let Some(bulk) = &self.bulk {
                let len = bytes.len().min(bulk.len - bulk.arrived);
                if let Some(place) = self.place() {
                    place[..len].copy_from_slice(&bytes[..len]);
                }
                self.advance(len, link, sink);
                len
            } else if self.partial.is_empty()
                && let Some(used) = self.deliver(frame::parse(bytes)?, link, sink)
            {
                used
            } else {
                self.gather(bytes, link, pool, sink)?
            };
            bytes = &bytes[used..];
        }
        Ok(())
    }

    /// Adds to a frame that straddles reads, and says how many of `bytes` it took.
    fn gather(&mut self, bytes: &[u8], link: LinkId, pool: &mut Pool, sink: &mut dyn Sink) -> Result<usize, Garbage> {
        let mut partial = std::mem::take(&mut self.partial);
        let mut used = 0;
        if let Frame::Needs(total) = frame::parse(&partial)? {
            used = bytes.len().min(total - partial.len());
            pool.make_room(&mut partial, used);
            partial.extend_from_slice(&bytes[..used]);
        }
        if self.deliver(frame::parse(&partial)?, link, sink).is_some() {
            pool.clear(&mut partial);
        }
        self.partial = partial;
        Ok(used)
    }

    /// Reports a frame if it is whole, and says how long it was.
    #[inline]
    fn deliver(&mut self, frame: Frame<'_>, link: LinkId, sink: &mut dyn Sink) -> Option<usize> {
        match frame {
            Frame::Needs(_) => None,
            Frame::Packet(packet) => {
                self.after_bulk = false;
                sink.packet(link, packet);
                Some(PACKET_HEADER_BYTES + packet.len())
            }
            Frame::Bulk { label, len } => {
                let mut buffer = sink.place(link, label, len);
                if let Some(misfit) = buffer.take_if(|buffer| buffer.len() != len) {
                    sink.unfilled(link, label, misfit);
                }
                self.after_bulk = true;
                self.bulk = Some(Bulk { label, buffer, len, arrived: 0 });
                Some(BULK_HEADER_BYTES)
            }
        }
    }
}
