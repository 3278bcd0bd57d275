//! Groups over loopback TCP. Ranks are threads, or processes where the test is about a process.

mod collectives;
mod faults;
mod joining;
mod messages;
mod processes;
mod progress;
mod support;
