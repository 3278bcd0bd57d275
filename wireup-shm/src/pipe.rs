//! Where a link's records go: to its socket at first, and then to the ring that the peer has offered.

use rustix::io::Errno;
use wireup_core::transport::LinkError;

use crate::record;
use crate::ring::Writer;
use crate::segment::Segment;
use crate::socket::{self, Socket, link_error};

/// In a ring of this size the writer and the reader of a bulk seldom wait for each other.
pub(crate) const WIDE_BYTES: usize = 256 << 10;

pub(crate) struct Pipe {
    pub socket: Socket,
    pub ring: Option<Writer<Segment>>,
    /// A ring that has been offered, and is taken up as soon as the peer can be told.
    pub next: Option<Segment>,
}

impl Pipe {
    #[inline]
    pub fn max_record_bytes(&self) -> usize {
        self.ring.as_ref().map_or(socket::MAX_RECORD_BYTES, Writer::max_record_bytes)
    }

    /// Whether two processors would copy a bulk side by side, which can be faster than the kernel's one copy.
    pub fn is_pipelined(&self) -> bool {
        self.ring.as_ref().is_some_and(|ring| ring.len() >= WIDE_BYTES && ring.is_watched())
    }

    /// Writes a record of `len` bytes in all, if there is room.
    #[inline]
    pub fn put(&mut self, kind: u8, parts: &[&[u8]], len: usize) -> Result<bool, LinkError> {
        match &mut self.ring {
            Some(ring) => Ok(ring.put(kind, parts, len)?),
            None => self.put_on_socket(kind, parts),
        }
    }

    fn put_on_socket(&self, kind: u8, parts: &[&[u8]]) -> Result<bool, LinkError> {
        match self.socket.send(kind, parts) {
            Err(Errno::AGAIN) => Ok(false),
            // The peer has gone. Reading shows how, after all that it had sent.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(true),
            Err(errno) => Err(link_error(errno)),
        }
    }

    pub fn put_numbers<const N: usize>(&mut self, kind: u8, numbers: [u64; N]) -> Result<bool, LinkError> {
        self.put(kind, &[numbers.map(u64::to_le_bytes).as_flattened()], 8 * N)
    }

    /// Moves to the next ring, if there is one. False if that has to wait for room.
    pub fn switch(&mut self) -> Result<bool, LinkError> {
        if self.next.is_some() && self.put(record::SWITCH, &[], 0)? {
            self.wake_reader();
            self.ring = self.next.take().map(Writer::new);
        }
        Ok(self.next.is_none())
    }

    #[inline]
    pub fn wake_reader(&mut self) {
        if self.ring.as_mut().is_some_and(Writer::take_bell) {
            self.socket.ring();
        }
    }
}
