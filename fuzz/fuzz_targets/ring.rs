//! A ring in shared memory and the decoder of its records, against a peer that writes anything anywhere.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| _ = wireup_shm::fuzz::play(input));
