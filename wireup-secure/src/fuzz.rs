//! Every decoder of this crate behind one function, for the fuzzer and the property test. No part of the public API.

use std::fmt::Display;

use wireup_core::Buffer;
use wireup_core::transport::{Capabilities, LinkError, LinkId, Sink};

use crate::handshake::{Handshake, psk};
use crate::inbox::{Breach, Inbox};
use crate::link::{Link, Terms};
use crate::record::{Cipher, PACKET};

/// Counts what is delivered, and the buffers that are out.
#[derive(Default)]
struct Counter {
    delivered: usize,
    lent: usize,
}

impl Sink for Counter {
    fn accepted(&mut self, _: LinkId, _: &dyn Display) {}
    fn connected(&mut self, _: LinkId) {}
    fn packet(&mut self, _: LinkId, bytes: &[u8]) {
        assert!((1..=limits().max_packet_bytes).contains(&bytes.len()));
        self.delivered += 1;
    }
    fn place(&mut self, _: LinkId, label: u64, len: usize) -> Option<Buffer> {
        self.lent += usize::from(!label.is_multiple_of(3));
        (!label.is_multiple_of(3)).then(|| Buffer::zeroed(len + usize::from(label % 3 == 2)))
    }
    fn filled(&mut self, _: LinkId, _: u64, _: Buffer) {
        (self.lent, self.delivered) = (self.lent - 1, self.delivered + 1);
    }
    fn unfilled(&mut self, _: LinkId, _: u64, _: Buffer) {
        self.lent -= 1;
    }
    fn writable(&mut self, _: LinkId) {}
    fn closed(&mut self, _: LinkId, _: LinkError) {}
    fn accept_failed(&mut self, _: LinkError) {}
}

fn limits() -> Capabilities {
    let mut limits = Capabilities::default();
    (limits.max_packet_bytes, limits.max_bulk_bytes) = (64, 256);
    limits
}

/// Takes `input` for a first packet, and then for a list of records: each a kind, a length, a place to damage and a text.
/// They are sealed with the right key, so that they get past the cipher. Gives how many packets and bulks were delivered.
///
/// # Panics
/// If a decoder does, if a damaged record is taken, or if a buffer is lost.
pub fn probe(input: &[u8]) -> usize {
    let (terms, mut sink, mut scratch) =
        (Terms { psk: psk(b""), insists: true, limits: limits() }, Counter::default(), Vec::new());
    Link::new(Some(String::new())).handle_packet((LinkId(0), input), &terms, &mut scratch, &mut sink);
    assert!(Handshake::accept(&terms.psk, [1; 32], input).is_none() && sink.delivered == 0);

    let (mut out, mut back, mut inbox, mut rest) =
        (Cipher::new(&[1; 32]), Cipher::new(&[1; 32]), Inbox::default(), input);
    let mut record = Vec::new();
    while let [kind, len, damage, after @ ..] = rest {
        let text;
        (text, rest) = after.split_at(after.len().min(usize::from(*len)));
        out.seal(PACKET + kind % 6, &[text], &mut record);
        let is_damaged =
            record.get_mut(usize::from(!damage)).filter(|_| *damage > 200).map(|byte| *byte ^= 1).is_some();
        let delivered = sink.delivered;
        let outcome = inbox.handle_record((LinkId(0), &record), &mut back, &mut scratch, &terms.limits, &mut sink);
        assert_eq!(outcome == Err(Breach::Here), is_damaged);
        if outcome.is_err() {
            assert_eq!(sink.delivered, delivered);
            break;
        }
    }
    assert_eq!(sink.lent, inbox.take_lent().into_iter().count());
    sink.delivered
}

#[test]
fn no_mutation_of_a_sound_sequence_panics_or_passes_damage() {
    let sample = b"\x01\x02\0ab\x00\x01\0c\x02\x0c\0\x01\0\0\0\0\0\0\0\x03\0\0\0\x03\x01\0x\x00\x01\0d\x03\x02\0yz";
    assert_eq!(probe(sample), 3);
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let mut input = sample.repeat(2);
        (0..rng.u8(1..4)).for_each(|_| input[rng.usize(..sample.len())] = [0, 1, 255, rng.u8(..)][rng.usize(..4)]);
        probe(&input);
        probe(&[&wireup_core::internal::sealed_opening(), &input[..rng.usize(46..50)]].concat());
    }
}
