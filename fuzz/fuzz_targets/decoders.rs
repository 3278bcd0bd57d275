//! Every decoder and parser of core.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    wireup_core::internal::probe_decoder(input);
});
