//! Turns the bytes of one link into packets and bulks.

use wireup_core::Buffer;
use wireup_core::transport::{LinkId, Sink};

use crate::frame::{self, BULK_HEADER_BYTES, Frame, GREETING, Garbage, PACKET_HEADER_BYTES};
use crate::pool::Pool;

/// Another bulk is expected until packets have brought this much. Those that announce one and ask for it are far smaller.
const BETWEEN_BULKS_BYTES: usize = 4 << 10;

#[derive(Default)]
pub(crate) struct Inbox {
    /// How much of the greeting has come.
    greeted: usize,
    /// The start of a frame whose end has not come.
    partial: Vec<u8>,
    bulk: Option<Bulk>,
    /// How much packets have brought since the last bulk, if there has been one.
    since_bulk_bytes: Option<usize>,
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

    /// Whether the last frame was a bulk.
    pub(crate) fn is_in_bulks(&self) -> bool {
        self.since_bulk_bytes == Some(0)
    }

    pub(crate) fn expects_bulk(&self) -> bool {
        let is_recent = |bytes: usize| bytes.saturating_add(self.partial.len()) < BETWEEN_BULKS_BYTES;
        self.bulk.is_none() && self.since_bulk_bytes.is_some_and(is_recent)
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
                self.since_bulk_bytes = self.since_bulk_bytes.map(|bytes| bytes.saturating_add(packet.len()));
                sink.packet(link, packet);
                Some(PACKET_HEADER_BYTES + packet.len())
            }
            Frame::Bulk { label, len } => {
                let mut buffer = sink.place(link, label, len);
                if let Some(misfit) = buffer.take_if(|buffer| buffer.len() != len) {
                    sink.unfilled(link, label, misfit);
                }
                self.since_bulk_bytes = Some(0);
                self.bulk = Some(Bulk { label, buffer, len, arrived: 0 });
                Some(BULK_HEADER_BYTES)
            }
        }
    }
}

#[test]
fn a_bulk_is_expected_after_a_few_small_packets_but_not_within_a_large_one_or_after_many() {
    let packet = |len| [&frame::packet_header(len)[..], &vec![0; len]].concat();
    let bulk = [&frame::bulk_header(0, 1)[..], &[0]].concat();
    let (mut inbox, mut pool, large) = (Inbox::default(), Pool::default(), packet(3 * BETWEEN_BULKS_BYTES));
    let (front, back) = large.split_at(2 * BETWEEN_BULKS_BYTES);
    let (small, many) = (packet(60), packet(60).repeat(100));
    for (bytes, expects) in [
        (&GREETING[..], false),
        (&bulk, true),
        (&small, true),
        (front, false),
        (back, false),
        (&bulk, true),
        (&many, false),
    ] {
        inbox.feed(bytes, LinkId(1), &mut pool, &mut wireup_core::internal::Deaf).unwrap();
        assert_eq!(inbox.expects_bulk(), expects, "after {} bytes", bytes.len());
    }
}
