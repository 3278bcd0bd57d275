//! The TCP side channel of a transport whose own links cannot be dialled by address, or do not show a peer's death.
//!
//! The ends exchange what they need to connect, and then leave the socket open and silent, with no keep-alive: a cut
//! cable cannot make it fail, but a peer that dies closes it. What they say is each transport's business. Nothing here
//! blocks, and every socket is watched for edges by the caller's poller.

mod channel;
mod dials;
mod listeners;

use mio::Interest;

pub use self::channel::Channel;
pub use self::dials::Dials;
pub use self::listeners::Listeners;

const BOTH_WAYS: Interest = Interest::READABLE.add(Interest::WRITABLE);
