//! Groups on one host. Ranks are threads, or processes where the test is about a process.

mod collectives;
mod event_loops;
mod faults;
mod generations;
mod hangs;
mod joining;
mod messages;
mod mismatches;
mod owners;
mod processes;
mod progress;
mod slices;
mod subgroups;
mod support;
mod vectors;
