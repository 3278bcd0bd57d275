//! What an endpoint reports without being asked.

use crate::{ConnectionId, Error, ListenerId, Rail};

/// Something that has happened to an [`Endpoint`](crate::Endpoint)'s connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Event {
    /// A connection has been proven.
    #[non_exhaustive]
    Connected {
        /// The connection.
        connection: ConnectionId,
        /// Where it waits to be [accepted](crate::Endpoint::accept), unless this end made it.
        listener: Option<ListenerId>,
    },
    /// The peer has closed a connection. What it had sent can still be received.
    #[non_exhaustive]
    Left {
        /// The connection.
        connection: ConnectionId,
    },
    /// A connection has failed. No other is affected.
    #[non_exhaustive]
    Failed {
        /// The connection.
        connection: ConnectionId,
        /// Why.
        error: Error,
    },
    /// This end has closed a connection, and all that was sent has been delivered.
    #[non_exhaustive]
    Closed {
        /// The connection.
        connection: ConnectionId,
    },
    /// A rail has been proven, for the first time or again.
    #[non_exhaustive]
    RailUp {
        /// Its connection.
        connection: ConnectionId,
        /// The rail.
        rail: Rail,
    },
    /// A rail has failed. Traffic goes on over the others while it is tried again.
    #[non_exhaustive]
    RailDown {
        /// Its connection.
        connection: ConnectionId,
        /// The rail.
        rail: Rail,
        /// Why, for people.
        reason: String,
    },
    /// Something that an operator should know, such as a stranger being refused.
    Warning(String),
}
