//! What a link has taken and not yet written, and the payloads that it has lent.

use std::collections::VecDeque;

use wireup_core::Payload;
use wireup_core::transport::LinkError;

use crate::loan::Pledge;
use crate::pipe::Pipe;
use crate::record;
use crate::ring::Corrupt;

/// The most bulks that one link holds, waiting or lent.
const MAX_BULKS: usize = 1024;
/// The reader copies one chunk out while the writer copies the next in.
const MAX_CHUNK_BYTES: usize = 64 << 10;
/// What one turn writes of bulks, so that other links get theirs.
const TURN_BYTES: usize = 1 << 20;

/// What the peer has yet to be told of its loans.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Answer {
    pub taken: u64,
    pub refuses: bool,
    /// How many more it would like, since the ring is slower.
    pub wanted: u64,
}

struct Bulk {
    label: u64,
    payload: Payload,
    /// How much has been written, once its label has.
    written: Option<usize>,
}

#[derive(Default)]
pub(crate) struct Outbox {
    /// It comes first, so that it is dropped before the payloads.
    pledge: Option<Pledge>,
    lent: VecDeque<Bulk>,
    bulks: VecDeque<Bulk>,
    /// The one packet that did not fit, and how much of it has been written.
    packet: Option<(Vec<u8>, usize)>,
    pub answer: Answer,
    /// The peer cannot read this process's memory.
    pub is_refused: bool,
    /// How many more bulks the peer would rather borrow than have copied.
    loans_wanted: u64,
}

impl Outbox {
    /// Whether anything waits to be written.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.is_held_up() || !self.bulks.is_empty()
    }

    /// Whether a new packet would have to wait behind something.
    #[inline]
    pub fn is_held_up(&self) -> bool {
        self.has_packet() || self.answer != Answer::default()
    }

    #[inline]
    pub fn has_packet(&self) -> bool {
        self.packet.is_some()
    }

    pub fn takes_bulk(&self) -> bool {
        self.bulks.len() + self.lent.len() < MAX_BULKS
    }

    pub fn push_packet(&mut self, parts: &[&[u8]]) {
        self.packet = Some((parts.concat(), 0));
    }

    pub fn push_bulk(&mut self, label: u64, payload: Payload) {
        self.bulks.push_back(Bulk { label, payload, written: None });
    }

    /// Takes every loan back, and lets go of every payload.
    pub fn drop_bulks(&mut self) {
        self.pledge = None;
        (self.lent, self.bulks) = Default::default();
    }

    pub fn handle_answer(&mut self, Answer { taken, refuses, wanted }: Answer) -> Result<(), Corrupt> {
        if taken > self.lent.len() as u64 {
            return Err(Corrupt("more loans are answered than were made"));
        }
        self.lent.drain(..taken as usize);
        self.loans_wanted = self.loans_wanted.max(wanted);
        if refuses {
            self.is_refused = true;
            self.bulks.append(&mut self.lent);
        }
        Ok(())
    }

    /// Writes what it can. Bulks of at least `lend_from` bytes may be lent, and are if this end `is_busy`. Says
    /// whether it stopped for want of room.
    pub fn write(&mut self, pipe: &mut Pipe, lend_from: usize, is_busy: bool) -> Result<bool, LinkError> {
        Ok(!(pipe.switch()?
            && self.write_answer(pipe)?
            && self.write_packet(pipe)?
            && self.write_bulks(pipe, lend_from, is_busy)?))
    }

    /// It goes ahead of packets, so that the lender has let go of a payload before it hears that the message is taken.
    fn write_answer(&mut self, pipe: &mut Pipe) -> Result<bool, LinkError> {
        let Answer { taken, refuses, wanted } = self.answer;
        if self.answer != Answer::default() && pipe.put_numbers(record::ANSWER, [taken, refuses.into(), wanted])? {
            self.answer = Answer::default();
        }
        Ok(self.answer == Answer::default())
    }

    fn write_packet(&mut self, pipe: &mut Pipe) -> Result<bool, LinkError> {
        let Some((bytes, written)) = &mut self.packet else { return Ok(true) };
        for part in bytes[*written..].chunks(pipe.max_record_bytes()) {
            let kind = if *written + part.len() == bytes.len() { record::PACKET } else { record::PART };
            if !pipe.put(kind, &[part], part.len())? {
                return Ok(false);
            }
            *written += part.len();
        }
        self.packet = None;
        Ok(true)
    }

    fn write_bulks(&mut self, pipe: &mut Pipe, lend_from: usize, is_busy: bool) -> Result<bool, LinkError> {
        let mut turn_bytes = 0;
        while let Some(Bulk { label, payload, written }) = self.bulks.front_mut().filter(|_| turn_bytes < TURN_BYTES) {
            let may_lend = written.is_none() && payload.len() >= lend_from && !self.is_refused;
            let lends = may_lend && (is_busy || self.loans_wanted > 0 || !pipe.is_pipelined());
            if lends && self.pledge.is_none() {
                self.pledge = Pledge::new();
            }
            match (self.pledge.as_ref().filter(|_| lends), *written) {
                (Some(pledge), _) => {
                    if !pipe.put_numbers(record::LOAN, pledge.lend(*label, payload).numbers())? {
                        return Ok(false);
                    }
                    self.lent.extend(self.bulks.pop_front());
                    self.loans_wanted = self.loans_wanted.saturating_sub(1);
                }
                (None, None) => {
                    if !pipe.put_numbers(record::BULK, [*label, payload.len() as u64])? {
                        return Ok(false);
                    }
                    *written = Some(0);
                }
                (None, Some(at)) => {
                    let len = (payload.len() - at).min(pipe.max_record_bytes()).min(MAX_CHUNK_BYTES);
                    if !pipe.put(record::CHUNK, &[&payload[at..at + len]], len)? {
                        return Ok(false);
                    }
                    // A reader that sleeps can begin while the rest is written.
                    if turn_bytes == 0 {
                        pipe.wake_reader();
                    }
                    (*written, turn_bytes) = (Some(at + len), turn_bytes + len);
                    if at + len == payload.len() {
                        self.bulks.pop_front();
                    }
                }
            }
        }
        Ok(true)
    }
}
