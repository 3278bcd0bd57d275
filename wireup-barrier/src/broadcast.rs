//! One rank's bytes reach all the others.

use bytes::Bytes;

use crate::topology::{Neighbours, check, edge, edges, lowest, take_highest};
use crate::{Error, Outgoing};

/// One rank's part in one broadcast. Keeping the messages of different collectives apart is up to the caller.
///
/// ```
/// use wireup_barrier::Broadcast;
///
/// let mut root = Broadcast::new(1, 2, 1, "id")?;
/// let mut other = Broadcast::new(0, 2, 1, "")?;
/// other.handle_message(1, root.poll_message().unwrap().bytes)?;
/// assert_eq!(other.output().unwrap(), "id");
/// # Ok::<(), wireup_barrier::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Broadcast {
    rank: u32,
    /// The edge that the bytes will arrive on. Zero once they are here.
    awaited: u32,
    untold: u32,
    bytes: Bytes,
}

/// The bit that takes `rank` one step nearer to `root`.
///
/// Surplus bits are cleared before missing ones are set. So every rank on the way is below one of the two ends, and
/// exists whatever the size is.
fn towards(rank: u32, root: u32) -> u32 {
    lowest(if rank & !root != 0 { rank & !root } else { root & !rank })
}

impl Broadcast {
    /// The part of `rank` in a group of `size`. Only the `bytes` of `root` matter.
    pub fn new(rank: u32, size: u32, root: u32, bytes: impl Into<Bytes>) -> Result<Broadcast, Error> {
        check(rank, size)?;
        check(root, size)?;
        let untold = edges(rank, size).filter(|&bit| towards(rank ^ bit, root) == bit).sum();
        let bytes = if rank == root { bytes.into() } else { Bytes::new() };
        Ok(Broadcast { rank, awaited: towards(rank, root), untold, bytes })
    }

    /// Takes in a message from another rank.
    pub fn handle_message(&mut self, from: u32, bytes: Bytes) -> Result<(), Error> {
        self.awaited ^= edge(self.rank, from, self.awaited)?;
        self.bytes = bytes;
        Ok(())
    }

    /// The next message to deliver.
    pub fn poll_message(&mut self) -> Option<Outgoing> {
        if self.awaited != 0 {
            return None;
        }
        take_highest(&mut self.untold).map(|bit| Outgoing { to: self.rank ^ bit, bytes: self.bytes.clone() })
    }

    /// The ranks from which a message is still needed.
    pub fn awaited(&self) -> Neighbours {
        Neighbours::new(self.rank, self.awaited)
    }

    /// The root's bytes, once they are here and every message has been yielded.
    pub fn output(&self) -> Option<&Bytes> {
        (self.awaited | self.untold == 0).then_some(&self.bytes)
    }
}
