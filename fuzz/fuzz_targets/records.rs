//! The first packet and the records of an encrypted link.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    wireup_secure::fuzz::probe(input);
});
