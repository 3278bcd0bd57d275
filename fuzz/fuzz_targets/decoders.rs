//! Every decoder and parser of core, the job and the agent.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    wireup_core::internal::probe_decoder(input);
    wireup_blocks::internal::probe_decoder(input);
    wireup_job::probe_decoder(input);
});
