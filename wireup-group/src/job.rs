//! The job of a group, whose transports are chosen at run time.

pub(crate) use wireup_runtime::transports::AnyTransport;

pub(crate) type Job = wireup_job::Job<AnyTransport>;
