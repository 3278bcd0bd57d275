//! What a link carries once it has its keys: Noise's transport messages, made and opened in place.
//!
//! ```text
//! record   kind:u8 ciphertext tag:16
//! ```
//!
//! The kind is the associated data. The nonce counts the records of one direction, and is never sent, so a record opens
//! only on its own link and in its own turn.

use zeroize::Zeroizing;

use crate::primitives::Aead;

/// A whole packet, or the end of one.
pub(crate) const PACKET: u8 = 0x10;
/// A part of a packet, which more follows.
pub(crate) const PART: u8 = 0x11;
/// The label and the length of a bulk.
pub(crate) const BULK: u8 = 0x12;
/// The next bytes of that bulk.
pub(crate) const CHUNK: u8 = 0x13;
/// The sender has had a record that did not open, and ends the link.
pub(crate) const ALERT: u8 = 0x14;

pub(crate) const TAG_BYTES: usize = 16;
/// Noise allows 65,535 bytes with the tag.
const MAX_TEXT_BYTES: usize = 65_472;
/// A key then has sealed 64 GiB at most, which is a sixth of what TLS allows AES-GCM.
const RECORDS_PER_KEY: u64 = 1 << 20;

/// How much text one record takes, on a link whose packets are that long.
pub(crate) fn text_bytes(packet_bytes: usize) -> usize {
    (packet_bytes - 1 - TAG_BYTES).min(MAX_TEXT_BYTES)
}

/// Noise's form of a nonce for AES-GCM.
pub(crate) fn nonce(count: u64) -> [u8; 12] {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&count.to_be_bytes());
    nonce
}

/// One direction of one link.
pub(crate) struct Cipher {
    aead: Aead,
    count: u64,
}

impl Cipher {
    pub fn new(key: &[u8; 32]) -> Cipher {
        Cipher { aead: Aead::new(key), count: 0 }
    }

    /// From time to time it does Noise's `REKEY` first.
    fn next_nonce(&mut self) -> [u8; 12] {
        if self.count > 0 && self.count.is_multiple_of(RECORDS_PER_KEY) {
            let mut key = Zeroizing::new([0; 32]);
            self.aead.seal(&nonce(u64::MAX), &[], &mut *key);
            self.aead = Aead::new(&key);
        }
        self.count += 1;
        nonce(self.count - 1)
    }

    /// Makes `record` the next one, of `parts` end to end.
    pub fn seal(&mut self, kind: u8, parts: &[&[u8]], record: &mut Vec<u8>) {
        record.clear();
        record.push(kind);
        parts.iter().for_each(|part| record.extend_from_slice(part));
        let nonce = self.next_nonce();
        let tag = self.aead.seal(&nonce, &[kind], &mut record[1..]);
        record.extend_from_slice(&tag);
    }

    /// Opens the next record's text where it is, and says whether it is the one that was sent.
    pub fn open(&mut self, kind: u8, text: &mut [u8], tag: &[u8; TAG_BYTES]) -> bool {
        let nonce = self.next_nonce();
        self.aead.open(&nonce, &[kind], text, tag)
    }
}

#[test]
fn records_are_noises_transport_messages_also_after_a_change_of_key() {
    use crate::handshake::{Handshake, psk};

    let psk = psk(b"a secret");
    let (dialler, first) = Handshake::dial(&psk, [1; 32]).unwrap();
    let (keys, answer) = Handshake::accept(&psk, [2; 32], &first).unwrap();
    let (mut theirs, (mut ours, _)) = (dialler.finish_in_snow(&answer), *keys);
    let (mut record, mut text) = (Vec::new(), [0; 3]);
    for count in [0, 1, RECORDS_PER_KEY] {
        if count == RECORDS_PER_KEY {
            theirs.rekey_incoming();
        }
        ours.count = count;
        theirs.set_receiving_nonce(count);
        ours.seal(PACKET, &[b"a", b"bc"], &mut record);
        theirs.read_message_with_additional_data(&record[..1], &record[1..], &mut text).unwrap();
        assert_eq!(&text, b"abc");
    }
}
