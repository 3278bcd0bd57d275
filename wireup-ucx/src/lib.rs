//! UCX transport for wireup.
