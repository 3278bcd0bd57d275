//! The channels by which launchers pass rank 0's address round.
//!
//! A channel carries only one small [`offer::RootOffer`]. Wherever it can be done, no rank waits for any other than
//! rank 0 to get it, so that the ranks that are there can meet and name those that are not.

mod at_exit;
pub(crate) mod beacon;
pub(crate) mod exchange;
pub(crate) mod failure;
pub(crate) mod offer;
pub(crate) mod pmi;
pub(crate) mod pmix;
mod store;
pub(crate) mod wait;
pub(crate) mod wire;
