//! Virtual network, model checking and the Transport conformance suite for wireup.

pub mod conformance;
