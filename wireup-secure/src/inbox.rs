//! Turns the records of one link into packets and bulks. Nothing is reported before its last record has opened.

use wireup_core::Buffer;
use wireup_core::internal::Reader;
use wireup_core::transport::{Capabilities, LinkId, Sink};

use crate::record::{ALERT, BULK, CHUNK, Cipher, PACKET, PART};

/// Why a link that had its keys ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Breach {
    /// A record did not open.
    Here,
    /// The other end says that one did not.
    There,
    /// A record opened, and broke the rules.
    Rules,
}

struct Bulk {
    label: u64,
    /// `None` if nobody asked for it.
    buffer: Option<Buffer>,
    len: usize,
    arrived: usize,
}

#[derive(Default)]
pub(crate) struct Inbox {
    /// The parts of a packet whose end has not come.
    parts: Vec<u8>,
    bulk: Option<Bulk>,
}

impl Inbox {
    /// Takes back the lent buffer of a link that is ending.
    pub fn take_lent(&mut self) -> Option<(u64, Buffer)> {
        let bulk = self.bulk.take()?;
        Some((bulk.label, bulk.buffer?))
    }

    pub fn handle_record(
        &mut self,
        (link, record): (LinkId, &[u8]),
        cipher: &mut Cipher,
        scratch: &mut Vec<u8>,
        limits: &Capabilities,
        sink: &mut dyn Sink,
    ) -> Result<(), Breach> {
        let (&kind, rest) = record.split_first().ok_or(Breach::Here)?;
        let (sealed, tag) = rest.split_last_chunk().ok_or(Breach::Here)?;
        // A device may be watching a lent buffer, so nothing goes there before it has opened.
        scratch.clear();
        scratch.extend_from_slice(sealed);
        if !cipher.open(kind, scratch, tag) {
            return Err(Breach::Here);
        }
        match (kind, &mut self.bulk) {
            (ALERT, _) => return Err(Breach::There),
            (PACKET | PART, _) if !(1..=limits.max_packet_bytes).contains(&(self.parts.len() + sealed.len())) => {
                return Err(Breach::Rules);
            }
            (PACKET, _) if self.parts.is_empty() => sink.packet(link, scratch),
            (PACKET, _) => {
                self.parts.extend_from_slice(scratch);
                sink.packet(link, &std::mem::take(&mut self.parts));
            }
            (PART, _) => self.parts.extend_from_slice(scratch),
            (BULK, None) => {
                let mut reader = Reader(scratch);
                let head = reader.u64().and_then(|label| Ok((label, reader.u32()? as usize))).ok();
                let (label, len) =
                    head.filter(|head| (1..=limits.max_bulk_bytes).contains(&head.1)).ok_or(Breach::Rules)?;
                let mut buffer = sink.place(link, label, len);
                if let Some(misfit) = buffer.take_if(|buffer| buffer.len() != len) {
                    sink.unfilled(link, label, misfit);
                }
                self.bulk = Some(Bulk { label, buffer, len, arrived: 0 });
            }
            (CHUNK, Some(bulk)) if sealed.len() <= bulk.len - bulk.arrived => {
                bulk.buffer
                    .iter_mut()
                    .for_each(|buffer| buffer[bulk.arrived..][..sealed.len()].copy_from_slice(scratch));
                bulk.arrived += sealed.len();
                if let Some(Bulk { label, buffer: Some(buffer), .. }) =
                    self.bulk.take_if(|bulk| bulk.arrived == bulk.len)
                {
                    sink.filled(link, label, buffer);
                }
            }
            _ => return Err(Breach::Rules),
        }
        Ok(())
    }
}
