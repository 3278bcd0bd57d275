//! Fetching announced messages. The receiver cuts its buffer into pieces, and asks for each over a link of its choice.
//!
//! A piece is asked for on one link at a time, and again only once that link has ended and given it back. So striping
//! and failover can neither repeat a byte nor leave a hole, and the sender keeps no state for them.

use std::collections::{BTreeMap, VecDeque};

use bytes::BytesMut;

use super::Shared;
use super::link::Link;
use crate::frame::Pull;
use crate::transport::LinkId;
use crate::{Buffer, Error, OpId, Rail, Time};

/// A stretch of a buffer, and its offset.
type Piece = (usize, BytesMut);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Transfer {
    op: OpId,
    len: usize,
    rail: Option<Rail>,
    unasked: VecDeque<Piece>,
    /// Pieces that are filled, and the buffer's unused end.
    back: Vec<Piece>,
    asked: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Asked {
    offer: u64,
    offset: usize,
    len: usize,
    link: LinkId,
    at: Time,
    /// `None` while the transport has it.
    piece: Option<BytesMut>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Transfers {
    by_offer: BTreeMap<u64, Transfer>,
    /// The offers with pieces still to ask for, oldest first.
    wanting: VecDeque<u64>,
    by_label: BTreeMap<u64, Asked>,
    labels: u32,
}

impl Transfers {
    pub fn is_empty(&self) -> bool {
        self.by_offer.is_empty()
    }

    /// Starts to fetch `len` bytes, at least one, into `buffer`.
    pub fn start(&mut self, offer: u64, op: OpId, buffer: Buffer, len: usize, rail: Option<Rail>) {
        let (mut whole, mut back) = (buffer.into_whole(), Vec::new());
        if len < whole.len() {
            back.push((len, whole.split_off(len)));
        }
        self.by_offer.insert(offer, Transfer { op, len, rail, unasked: [(0, whole)].into(), back, asked: 0 });
        self.wanting.push_back(offer);
    }

    /// Asks for pieces until every link's window is full, each time on the link that is least busy for its rate.
    /// Labels carry the connection's `slot` in their upper half.
    #[inline]
    pub fn ask(&mut self, links: &mut [Link], slot: u32, shared: &Shared) {
        if self.wanting.is_empty() {
            return;
        }
        let striping = links.iter().filter(|link| link.carries()).count() > 1;
        let mut next = 0;
        while let Some(&offer) = self.wanting.get(next).filter(|_| links.iter().any(Link::can_ask)) {
            let Some(transfer) = self.by_offer.get_mut(&offer).filter(|transfer| !transfer.unasked.is_empty()) else {
                self.wanting.remove(next);
                continue;
            };
            let pin = transfer.rail.filter(|&rail| links.iter().any(|link| link.carries() && link.rail == rail));
            let usable = links.iter_mut().filter(|link| link.can_ask() && pin.is_none_or(|rail| link.rail == rail));
            let Some((link, (offset, rest))) =
                usable.min_by_key(|link| link.window.load()).zip(transfer.unasked.front_mut())
            else {
                next += 1;
                continue;
            };
            let (at, len) = (*offset, link.window.piece_bytes(striping).min(shared.capabilities.max_bulk_bytes));
            let piece = if len < rest.len() {
                *offset += len;
                rest.split_to(len)
            } else {
                transfer.unasked.pop_front().unwrap_or_default().1
            };
            transfer.asked += 1;
            self.labels = self.labels.wrapping_add(1);
            let (label, len) = (u64::from(slot) << 32 | u64::from(self.labels), piece.len());
            link.ask(Pull { label, offer, offset: at as u64, len: len as u32 }, shared.now);
            self.by_label
                .insert(label, Asked { offer, offset: at, len, link: link.id, at: shared.now, piece: Some(piece) });
        }
    }

    pub fn lend(&mut self, link: LinkId, label: u64, len: usize) -> Option<Buffer> {
        let asked = self.by_label.get_mut(&label).filter(|asked| asked.link == link && asked.len == len)?;
        asked.piece.take().map(Buffer::from)
    }

    /// Takes a piece back. Gives when it was asked for, and its offer if that is now complete.
    pub fn take_back(
        &mut self,
        label: u64,
        piece: BytesMut,
        filled: bool,
        shared: &mut Shared,
    ) -> Option<(Time, Option<u64>)> {
        let Asked { offer, offset, at, .. } = self.by_label.remove(&label)?;
        let transfer = self.by_offer.get_mut(&offer)?;
        transfer.asked -= 1;
        if filled {
            transfer.back.push((offset, piece));
        } else {
            if transfer.unasked.is_empty() {
                self.wanting.push_front(offer);
            }
            transfer.unasked.push_front((offset, piece));
        }
        let complete = transfer.asked == 0 && transfer.unasked.is_empty();
        if complete {
            self.by_offer.remove(&offer)?.finish(None, shared);
        }
        Some((at, complete.then_some(offer)))
    }

    /// Takes back the pieces that a lost link had not begun. The transport returns the others.
    pub fn handle_link_lost(&mut self, link: LinkId, shared: &mut Shared) {
        let unbegun = self.by_label.iter_mut().filter(|(_, asked)| asked.link == link);
        let pieces: Vec<_> = unbegun.filter_map(|(&label, asked)| Some((label, asked.piece.take()?))).collect();
        for (label, piece) in pieces.into_iter().rev() {
            self.take_back(label, piece, false, shared);
        }
    }

    /// Fails the transfers of which the transport holds no piece. The rest must wait, to give their buffers back (I5).
    pub fn fail_idle(&mut self, error: &Error, shared: &mut Shared) {
        for (_, transfer) in self.by_offer.extract_if(.., |_, transfer| transfer.asked == 0) {
            transfer.finish(Some(error.clone()), shared);
        }
    }
}

impl Transfer {
    fn finish(mut self, failure: Option<Error>, shared: &mut Shared) {
        self.back.extend(self.unasked);
        self.back.sort_unstable_by_key(|piece| piece.0);
        // Neighbouring pieces of one allocation join without a copy.
        let whole = self.back.into_iter().map(|piece| piece.1).reduce(|mut whole, piece| {
            whole.unsplit(piece);
            whole
        });
        let mut buffer = Buffer::from(whole.unwrap_or_default());
        buffer.set_len(self.len);
        shared.mailbox.finish_moving(self.op, buffer, failure);
    }
}
