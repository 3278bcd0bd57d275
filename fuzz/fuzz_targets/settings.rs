//! Every parser of settings, launchers and the list of local jobs.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| wireup_group::fuzz::parse_everything(input));
