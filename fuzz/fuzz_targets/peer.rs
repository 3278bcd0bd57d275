//! A rank with operations under way, and a peer that sends anything at all.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| wireup_sim::simulate::hostile_peer(input));
