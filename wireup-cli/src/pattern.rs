//! The bytes of verified messages.

use wireup_group::{Buffer, Payload};

/// How many different messages there are. It is prime, so that no stride of keys falls into a short cycle.
const VARIANTS: usize = 8191;

/// Bytes that every rank can make alike. Each message is a window onto them, so sending one costs no memory.
pub struct Pattern(Payload);

impl Pattern {
    /// The size of buffer that messages of up to `bytes` need.
    pub fn room_for(bytes: usize) -> usize {
        bytes.saturating_add(VARIANTS)
    }

    pub fn new(mut buffer: Buffer) -> Pattern {
        // SplitMix64, which does not repeat: a piece that lands at the wrong offset never matches.
        let mut state = 0u64;
        for chunk in buffer.chunks_mut(8) {
            state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
            let word = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            chunk.copy_from_slice(&(word ^ (word >> 31)).to_le_bytes()[..chunk.len()]);
        }
        Pattern(buffer.into())
    }

    pub fn message(&self, key: u64, bytes: usize) -> Payload {
        let start = (key % VARIANTS as u64) as usize;
        self.0.slice(start..start + bytes)
    }

    /// Says how `got` differs from the message for `key`, if it does.
    pub fn verify(&self, key: u64, bytes: usize, got: &[u8]) -> Result<(), String> {
        let wanted = self.message(key, bytes);
        if *wanted == *got {
            return Ok(());
        }
        Err(match wanted.iter().zip(got).position(|(wanted, got)| wanted != got) {
            Some(at) => format!("byte {at} of {bytes} is {:#04x}, not {:#04x}", got[at], wanted[at]),
            None => format!("it has {} bytes, not {bytes}", got.len()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_very_message_passes() {
        let pattern = || Pattern::new(Buffer::zeroed(Pattern::room_for(1001)));
        let mut got = pattern().message(u64::MAX, 1001).to_vec();
        assert_eq!(pattern().verify(u64::MAX, 1001, &got), Ok(()));
        assert!(pattern().verify(u64::MAX - 1, 1001, &got).is_err());
        assert_eq!(pattern().verify(u64::MAX, 1001, &got[..1000]).unwrap_err(), "it has 1000 bytes, not 1001");
        got[1000] ^= 1;
        assert!(pattern().verify(u64::MAX, 1001, &got).unwrap_err().starts_with("byte 1000 of 1001"));
    }
}
