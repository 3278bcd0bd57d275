//! The rings in which a link is written to: when one is offered, and how large.
//!
//! The reader makes the ring, so nothing is lost if either end cannot map it. Both ends keep their memory in bounds:
//! a busy link gets a small ring, and one that fills it gets a larger one while there are few of those.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::Common;
use crate::pipe::WIDE_BYTES;
use crate::ring::{Corrupt, Memory, Reader};
use crate::segment::{MIN_BYTES, Segment};
use crate::socket::Socket;

/// A link is busy if it brings more than so many records within this time. Heartbeats alone never make it so.
const BUSY: (u32, Duration) = (8, Duration::from_secs(1));
/// The larger sizes, each with the size of all rings up to which it is given. The first holds the longest packet whole.
const LARGER: [(usize, usize); 2] = [(260 << 10, 2 << 20), (64 << 10, LARGER_UP_TO)];
/// Beyond this, in either direction, rings are small.
const LARGER_UP_TO: usize = 3 << 20;
/// A peer has no reason to offer more rings than there are sizes.
const MAX_OFFERS: usize = LARGER.len() + 1;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Wish {
    Small,
    Large,
}

#[derive(Default)]
pub(super) struct Rings {
    pub current: Option<Reader<Segment>>,
    offered: Option<Reader<Segment>>,
    wish: Option<Wish>,
    /// The records on the socket, since a time.
    recent: Option<(u32, Instant)>,
    offers_heard: usize,
    /// The size of the last ring that was adopted.
    adopted_bytes: usize,
    /// The peer has declined a large ring.
    is_confined: bool,
    /// Why a ring could not be made or mapped.
    pub problem: Option<String>,
    has_given_up: bool,
}

fn largest(common: &Common) -> usize {
    LARGER.into_iter().find(|&(_, limit)| common.ring_bytes < limit).map_or(MIN_BYTES, |(bytes, _)| bytes)
}

impl Rings {
    /// Takes them off the transport's account, when the link ends.
    pub fn release(&self, common: &mut Common) {
        common.ring_bytes -= self.current.iter().chain(&self.offered).map(Reader::len).sum::<usize>();
        common.adopted_bytes -= self.adopted_bytes;
    }

    /// Whether one is to be offered.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.wish.is_some()
    }

    fn wish_for(&mut self, wish: Wish) {
        if self.offered.is_none() && !self.has_given_up && !(self.is_confined && self.current.is_some()) {
            self.wish = self.wish.max(Some(if self.is_confined { Wish::Small } else { wish }));
        }
    }

    pub fn handle_socket_record(&mut self, len: usize) {
        let now = Instant::now();
        let (count, since) = self.recent.filter(|&(_, since)| now < since + BUSY.1).unwrap_or((0, now));
        self.recent = Some((count.saturating_add(1), since));
        if len >= MIN_BYTES {
            self.wish_for(Wish::Large);
        } else if count >= BUSY.0 {
            self.wish_for(Wish::Small);
        }
    }

    /// One turn has read so many bytes out of the ring.
    pub fn handle_ring_turn(&mut self, bytes: usize, common: &Common) {
        if self.current.as_ref().is_some_and(|ring| bytes >= ring.len() / 5 && ring.len() < largest(common)) {
            self.wish_for(Wish::Large);
        }
    }

    /// The peer has lent a bulk, which a wide ring might have carried faster.
    pub fn handle_loan(&mut self, common: &Common) {
        if largest(common) >= WIDE_BYTES && self.current.as_ref().is_none_or(|ring| ring.len() < WIDE_BYTES) {
            self.wish_for(Wish::Large);
        }
    }

    pub fn offer(&mut self, socket: &Socket, common: &mut Common) {
        let bytes = if self.wish.take() == Some(Wish::Large) { largest(common) } else { MIN_BYTES };
        if self.current.as_ref().is_some_and(|ring| ring.len() >= bytes) {
            return;
        }
        self.recent = None;
        match Segment::create(bytes) {
            Ok((segment, file)) => {
                let ring = Reader::new(segment);
                // If the socket is full, more traffic will ask again.
                if socket.offer(file.as_fd()).is_ok() {
                    (self.offered, common.ring_bytes) = (Some(ring), common.ring_bytes + bytes);
                }
            }
            Err(error) => (self.problem, self.has_given_up) = (Some(error.to_string()), true),
        }
    }

    pub fn switch(&mut self, common: &mut Common) -> Result<(), Corrupt> {
        let next = self.offered.take().ok_or(Corrupt("the peer moves to a ring that was not offered"))?;
        common.ring_bytes -= self.current.replace(next).map_or(0, |ring| ring.len());
        Ok(())
    }

    /// The peer will not write to the ring that was offered. It may yet to a small one.
    pub fn handle_declined(&mut self, common: &mut Common) {
        let Some(ring) = self.offered.take() else { return };
        common.ring_bytes -= ring.len();
        self.has_given_up = ring.len() == MIN_BYTES;
        self.is_confined = true;
        self.wish_for(Wish::Small);
    }

    /// Maps a ring that the peer offers, unless it is a large one and this process writes to enough of those.
    pub fn adopt(&mut self, file: BorrowedFd<'_>, common: &mut Common) -> Option<Segment> {
        self.offers_heard = self.offers_heard.saturating_add(1);
        let mapped = (self.offers_heard <= MAX_OFFERS).then(|| Segment::adopt(file))?;
        let segment = mapped.map_err(|error| self.problem = Some(error.to_string())).ok()?;
        if segment.len() > MIN_BYTES && common.adopted_bytes >= LARGER_UP_TO {
            return None;
        }
        common.adopted_bytes += segment.len();
        common.adopted_bytes -= std::mem::replace(&mut self.adopted_bytes, segment.len());
        Some(segment)
    }
}
