//! The message with which a transfer begins.
//!
//! ```text
//! header    direction:u8 notifies:u8 notification_bytes:u16 name
//! payload   notification list
//! ```

use wireup_core::internal::{Decoded, Malformed, Put, Reader};
use wireup_core::{Payload, printable};

use crate::list::{MAX_ENCODED_BYTES, Plan, Side};
use crate::place::Direction;

/// The longest notification.
pub const MAX_NOTIFICATION_BYTES: usize = 4096;
/// An agent's name has to fit a header.
pub(crate) const MAX_AGENT_NAME_BYTES: usize = 200;
pub(crate) const MAX_REQUEST_BYTES: usize = MAX_NOTIFICATION_BYTES + MAX_ENCODED_BYTES;

/// Word from another agent, which arrives once its transfer has landed, or has left this agent's memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Notification {
    /// The name that the sender gives itself.
    pub from: String,
    /// What it says.
    pub bytes: Vec<u8>,
}

pub(crate) struct Request {
    pub direction: Direction,
    pub side: Side,
    pub notification: Option<Notification>,
}

/// The header and the payload.
pub(crate) fn encode(plan: &Plan, name: &str, notification: Option<&[u8]>) -> (Vec<u8>, Payload) {
    let mut header = Vec::new();
    header.flag(plan.direction == Direction::Write).flag(notification.is_some());
    header.u16(notification.map_or(0, <[u8]>::len) as u16);
    let Some(bytes) = notification else { return (header, plan.remote.clone()) };
    header.raw(name.as_bytes());
    (header, Payload::vectored([Payload::copy_from_slice(bytes), plan.remote.clone()]))
}

impl Request {
    pub fn decode(header: &[u8], payload: &[u8]) -> Decoded<Request> {
        let (mut header, mut payload) = (Reader(header), Reader(payload));
        let direction = if header.flag()? { Direction::Write } else { Direction::Read };
        let (notifies, len) = (header.flag()?, usize::from(header.u16()?));
        if len > MAX_NOTIFICATION_BYTES {
            return Err(Malformed("a notification is over its limit"));
        }
        let bytes = payload.take(len)?.to_vec();
        let notification =
            notifies.then(|| Notification { from: printable(&String::from_utf8_lossy(header.rest())), bytes });
        Ok(Request { direction, side: Side::decode(&mut payload)?, notification })
    }
}
