//! Whom a hub lets in.

use bytes::Bytes;

use crate::ConnectionId;
use crate::link::lobby::Admission;
use crate::wire::handshake::{Grounds, Hello, Purpose};

/// The owner's part in admitting a connection that a peer begins.
pub trait Gate {
    /// Judges the dialler of a connection that the hub does not have. It is asked again before anything is admitted.
    fn vet(&self, hello: &Hello) -> Admission;

    /// A connection has been admitted.
    fn handle_admitted(&mut self, purpose: Purpose, connection: ConnectionId) {
        let _ = (purpose, connection);
    }

    /// The control message for a dialler that is turned away because this end is leaving.
    fn last_words(&self) -> Bytes {
        Bytes::new()
    }
}

/// Lets nobody in.
impl Gate for () {
    fn vet(&self, _: &Hello) -> Admission {
        Admission::refuse(Grounds::Unwanted, "this process takes no connections")
    }
}
