//! Plays arbitrary bytes against a ring and the decoder of its records. It is no part of the public API.
//!
//! The bytes are a script: write a record, scribble on the memory, read, or go to sleep. Whatever they are, nothing
//! panics, reading ends, and each lent buffer comes back once. Until the first scribble, records come out as they went in.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::atomic::Ordering;

use wireup_core::Buffer;
use wireup_core::transport::{LinkError, LinkId, Sink};

use crate::inbox::{Found, Inbox};
use crate::outbox::Outbox;
use crate::record::InRing;
use crate::ring::{Corrupt, LINE_BYTES, Memory, RECORDS, Reader, Writer};

const LINES: usize = 24;
const MAX_PACKET_BYTES: usize = 600;

impl Memory for &RefCell<Vec<u8>> {
    fn len(&self) -> usize {
        self.borrow().len()
    }

    fn load(&self, at: usize, _: Ordering) -> u64 {
        let mut word = [0; 8];
        self.read(at, &mut word);
        u64::from_le_bytes(word)
    }

    fn store(&self, at: usize, word: u64, _: Ordering) {
        self.write(at, &word.to_le_bytes());
    }

    fn read(&self, at: usize, into: &mut [u8]) {
        into.copy_from_slice(&self.borrow()[at..at + into.len()]);
    }

    fn write(&self, at: usize, bytes: &[u8]) {
        self.borrow_mut()[at..at + bytes.len()].copy_from_slice(bytes);
    }

    fn fence(&self) {}
}

/// How far a script got.
#[derive(Debug, Default)]
pub struct Tally {
    /// Packets that were reported.
    pub packets: usize,
    /// Bulks that were filled.
    pub bulks: usize,
    /// What was found to be corrupt.
    pub error: Option<&'static str>,
    lent: usize,
}

impl Sink for Tally {
    fn packet(&mut self, _: LinkId, bytes: &[u8]) {
        assert!((1..=MAX_PACKET_BYTES).contains(&bytes.len()));
        self.packets += 1;
    }

    fn place(&mut self, _: LinkId, _: u64, len: usize) -> Option<Buffer> {
        (len <= 4096).then(|| Buffer::zeroed(len)).inspect(|_| self.lent += 1)
    }

    fn filled(&mut self, _: LinkId, _: u64, _: Buffer) {
        (self.lent, self.bulks) = (self.lent - 1, self.bulks + 1);
    }

    fn unfilled(&mut self, _: LinkId, _: u64, _: Buffer) {}
    fn accepted(&mut self, _: LinkId, _: &dyn Display) {}
    fn connected(&mut self, _: LinkId) {}
    fn writable(&mut self, _: LinkId) {}
    fn closed(&mut self, _: LinkId, _: LinkError) {}
    fn accept_failed(&mut self, _: LinkError) {}
}

/// Plays `script`.
pub fn play(script: &[u8]) -> Tally {
    let (mut tally, mut inbox) = (Tally::default(), Inbox::new(LinkId(0)));
    tally.error = run(script, &mut inbox, &mut tally).err().map(|corrupt| corrupt.0);
    assert_eq!(inbox.take_places().count(), tally.lent, "a lent buffer is lost");
    tally
}

fn run(mut script: &[u8], inbox: &mut Inbox, tally: &mut Tally) -> Result<(), Corrupt> {
    let memory = &RefCell::new(vec![0; RECORDS + LINES * LINE_BYTES]);
    let (mut writer, mut reader, mut outbox) = (Writer::new(memory), Reader::new(memory), Outbox::default());
    // What has been written and not read, until there is a scribble.
    let mut unread = Some(VecDeque::new());
    while let Some(&[step, first, second]) = script.split_off(..3) {
        let bytes = script.split_off(..usize::from(second).min(script.len())).unwrap_or_default();
        match step % 4 {
            0 => {
                let (front, back) = bytes.split_at(bytes.len() / 3);
                if writer.put_whole(first, front, back) || writer.put(first, &[front, back], bytes.len())? {
                    unread.iter_mut().for_each(|unread| unread.push_back((first, bytes.to_vec())));
                } else {
                    assert!(unread.as_ref().is_none_or(|unread| !unread.is_empty()), "a drained ring is full");
                    writer.arm()?;
                }
            }
            1 => {
                let at = usize::from(first) * 8 + usize::from(step >> 2 & 7);
                memory.write(at, &bytes[..bytes.len().min(Memory::len(&memory) - at)]);
                unread = None;
            }
            2 => {
                let may_sleep = reader.arm()?;
                assert!(unread.as_ref().is_none_or(|unread| unread.is_empty() == may_sleep));
            }
            _ => {
                let mut count = 0;
                while let Some((kind, len)) = reader.peek()? {
                    count += 1;
                    assert!(count <= LINES, "a ring holds more records than lines");
                    let mut copy = vec![0; len];
                    reader.read(&mut copy);
                    assert!(unread.as_mut().is_none_or(|unread| unread.pop_front() == Some((kind, copy))));
                    match inbox.handle(kind, &InRing(&reader, len), &mut [0; MAX_PACKET_BYTES], tally)? {
                        Found::Loan(loan) => {
                            inbox.borrow(loan, tally)?;
                            if inbox.is_full_for(&loan) {
                                inbox.copy_loans(Err("no process"), &mut outbox.answer, tally);
                            }
                        }
                        Found::Answer(answer) => outbox.handle_answer(answer)?,
                        Found::Nothing | Found::Slow(_) | Found::Switch => {}
                    }
                    reader.advance(len);
                }
                if inbox.has_loans() {
                    inbox.copy_loans(Err("no process"), &mut outbox.answer, tally);
                }
                assert!(unread.as_ref().is_none_or(VecDeque::is_empty), "a record is lost");
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::record;

    fn put(kind: u8, bytes: &[u8]) -> Vec<u8> {
        [&[0, kind, bytes.len() as u8], bytes].concat()
    }

    fn numbers(kind: u8, numbers: &[u64]) -> Vec<u8> {
        put(kind, &numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>())
    }

    const READ: [u8; 3] = [3, 0, 0];

    #[test]
    fn an_old_payload_is_never_taken_for_a_header() {
        // The second line of the first record holds what a header there would in the next lap.
        let mut payload = [0; 100];
        payload[56..64]
            .copy_from_slice(&((LINES as u64 + 2) << 32 | u64::from(record::PACKET) << 24 | 1).to_le_bytes());
        let small = [put(record::PACKET, b"x"), READ.to_vec()].concat();
        let tally = play(&[put(record::PACKET, &payload), small.repeat(LINES + 1)].concat());
        assert_eq!((tally.packets, tally.error), (LINES + 2, None));
    }

    #[test]
    fn seeded_scripts_meet_every_error_and_nothing_else() {
        let (mut errors, mut packets, mut bulks) = (BTreeSet::new(), 0, 0);
        for seed in 0..20_000 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let mut step = || match (rng.u8(..40), rng.u8(1..)) {
                (0..12, _) => READ.to_vec(),
                (12..14, _) => vec![2, 0, 0],
                (14..28, len) => put(rng.u8(1..=2), &vec![len; len.into()]),
                (28..32, len) => {
                    [numbers(record::BULK, &[7, len.into()]), put(record::CHUNK, &vec![1; len.into()])].concat()
                }
                (32, len) => numbers(record::BULK, &[7, u64::from(len - 1) << rng.u8(..8)]),
                (33, len) => numbers(record::LOAN, &[7, len.into(), 0, 0, 0]),
                (34, len) => numbers(record::ANSWER, &[u64::from(len % 2), 1, u64::MAX]),
                (35, len) => put(rng.u8(..12), &vec![0; usize::from(len) >> rng.u8(..8)]),
                (_, at) => vec![1 + (rng.u8(..8) << 2), at & !7, 1, rng.u8(..)],
            };
            let tally = play(&(0..60).flat_map(|_| step()).collect::<Vec<_>>());
            errors.extend(tally.error);
            (packets, bulks) = (packets + tally.packets, bulks + tally.bulks);
        }
        assert!(errors.len() == 13 && packets > 20_000 && bulks > 10_000, "{packets}, {bulks}, {errors:#?}");
    }
}
