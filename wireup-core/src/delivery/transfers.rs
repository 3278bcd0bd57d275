//! Fetching announced messages. The receiver cuts its buffer into pieces, and asks for each over a link of its choice.
//!
//! A piece is asked for on one link at a time, and again only once that link has ended and given it back. So striping
//! and failover can neither repeat a byte nor leave a hole, and the sender keeps no state for them.

use std::collections::{BTreeMap, VecDeque};

use super::mailbox::Mailbox;
use super::pieces::{Piece, Pieces, Spot};
use crate::link::local::Local;
use crate::link::state::Link;
use crate::transport::LinkId;
use crate::types::region::Room;
use crate::wire::frame::Pull;
use crate::{Buffer, Completion, Error, ErrorKind, OpId, Phase, Rail, Time};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Transfer {
    op: OpId,
    len: usize,
    rail: Option<Rail>,
    unasked: VecDeque<Piece>,
    back: Pieces,
    asked: usize,
    /// The sender has taken the message back, so it ends once no piece is asked for.
    is_withdrawn: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Asked {
    offer: u64,
    spot: Spot,
    len: usize,
    link: LinkId,
    at: Time,
    /// `None` while the transport has it.
    piece: Option<Room>,
    /// Whether the transport has a buffer for it. If that is not the piece, it is copied there once it is filled.
    is_begun: bool,
    /// The recalled receive that the transport's buffer is a piece of.
    owed_to: Option<(OpId, Spot)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Transfers {
    by_offer: BTreeMap<u64, Transfer>,
    /// The offers with pieces still to ask for, oldest first.
    wanting: VecDeque<u64>,
    unasked_bytes: usize,
    by_label: BTreeMap<u64, Asked>,
    labels: u32,
    /// The buffers of recalled receives, and how many pieces of each the transport still has.
    recalled: BTreeMap<OpId, (Pieces, usize)>,
}

impl Transfers {
    pub fn is_empty(&self) -> bool {
        self.by_offer.is_empty()
    }

    /// Starts to fetch `len` bytes, at least one, into `buffer`.
    pub fn start(&mut self, offer: u64, op: OpId, buffer: Buffer, len: usize, rail: Option<Rail>) {
        let (back, unasked) = Pieces::cut(buffer, len);
        self.by_offer.insert(offer, Transfer { op, len, rail, unasked, back, asked: 0, is_withdrawn: false });
        self.wanting.push_back(offer);
        self.unasked_bytes = self.unasked_bytes.saturating_add(len);
    }

    /// Asks for pieces until every link's window is full, each time on the link that is least busy for its rate.
    /// Labels carry the connection's `slot` in their upper half.
    #[inline]
    pub fn ask(&mut self, links: &mut [Link], slot: u32, local: &Local) {
        if self.wanting.is_empty() {
            return;
        }
        let striping = links.iter().filter(|link| link.carries()).count() > 1;
        let (fastest, mut next) = (if striping { fastest(links) } else { None }, 0);
        while let Some(&offer) = self.wanting.get(next).filter(|_| links.iter().any(Link::can_ask)) {
            let Some(transfer) = self.by_offer.get_mut(&offer).filter(|transfer| !transfer.unasked.is_empty()) else {
                self.wanting.remove(next);
                continue;
            };
            let pin = transfer.rail.filter(|&rail| links.iter().any(|link| link.carries() && link.rail == rail));
            let to_beat = fastest.map(|at| (links[at].pace, links[at].window.asked_bytes() + self.unasked_bytes));
            let keeps_up = |link: &Link| {
                let len = link.window.piece_bytes(striping).min(self.unasked_bytes);
                let lags = |(pace, all)| link.pace.would_lag(link.window.asked_bytes() + len, &pace, all);
                !to_beat.is_some_and(lags) || (!link.window.is_busy() && link.pace.is_stale(len, local.now))
            };
            let suits = |link: &Link| pin.map_or_else(|| keeps_up(link), |rail| link.rail == rail);
            let usable = links.iter_mut().filter(|link| link.can_ask() && suits(link));
            let Some((link, (next_spot, rest))) =
                usable.min_by_key(|link| link.window.load()).zip(transfer.unasked.front_mut())
            else {
                if pin.is_none() && to_beat.is_some() {
                    break;
                }
                next += 1;
                continue;
            };
            let (spot, len) = (*next_spot, link.window.piece_bytes(striping).min(local.capabilities.max_bulk_bytes));
            let piece = if len < rest.len() {
                next_spot.1 += len;
                rest.split_to(len)
            } else {
                transfer.unasked.pop_front().unwrap_or_default().1
            };
            transfer.asked += 1;
            self.labels = self.labels.wrapping_add(1);
            let (label, len) = (u64::from(slot) << 32 | u64::from(self.labels), piece.len());
            self.unasked_bytes = self.unasked_bytes.saturating_sub(len);
            link.ask(Pull { label, offer, offset: spot.1 as u64, len: len as u32 }, local.now);
            let (link, at, piece) = (link.id, local.now, Some(piece));
            self.by_label.insert(label, Asked { offer, spot, len, link, at, piece, is_begun: false, owed_to: None });
        }
    }

    /// A transport that might keep a buffer for good gets none of the caller's memory.
    pub fn lend(&mut self, link: LinkId, label: u64, len: usize, returns_memory: bool) -> Option<Buffer> {
        let is_it = |asked: &&mut Asked| asked.link == link && asked.len == len && !asked.is_begun;
        let asked = self.by_label.get_mut(&label).filter(is_it)?;
        asked.is_begun = true;
        let piece = asked.piece.take_if(|piece| returns_memory || matches!(piece, Room::Own(_)));
        Some(piece.map_or_else(|| Buffer::zeroed(len), Buffer::from))
    }

    /// Takes a piece back, with the `buffer` that the transport had. Gives when it was asked for, and its offer if that
    /// is now complete.
    pub fn take_back(
        &mut self,
        label: u64,
        buffer: Option<Buffer>,
        filled: bool,
        mailbox: &mut Mailbox,
    ) -> Option<(Time, Option<u64>)> {
        let Asked { offer, spot, at, piece, owed_to, .. } = self.by_label.remove(&label)?;
        let piece = match (piece, buffer.map(Buffer::into_room)) {
            (Some(mut piece), Some(other)) => {
                if filled && piece.len() == other.len() {
                    piece.copy_from_slice(&other);
                }
                if let Some((op, spot)) = owed_to {
                    self.give_to_recalled(op, Some((spot, other)), mailbox);
                }
                piece
            }
            (piece, returned) => piece.or(returned)?,
        };
        let transfer = self.by_offer.get_mut(&offer)?;
        transfer.asked -= 1;
        if filled || transfer.is_withdrawn {
            transfer.back.push((spot, piece));
        } else {
            if transfer.unasked.is_empty() {
                self.wanting.push_front(offer);
            }
            self.unasked_bytes += piece.len();
            transfer.unasked.push_front((spot, piece));
        }
        let (is_over, is_withdrawn) = (transfer.asked == 0 && transfer.unasked.is_empty(), transfer.is_withdrawn);
        if is_over {
            self.by_offer.remove(&offer)?.finish(None, mailbox);
        }
        Some((at, (is_over && !is_withdrawn).then_some(offer)))
    }

    /// Takes back the pieces that a lost link had not begun. The transport returns the others.
    pub fn handle_link_lost(&mut self, link: LinkId, mailbox: &mut Mailbox) {
        let unbegun = self.by_label.iter().filter(|(_, asked)| asked.link == link && !asked.is_begun);
        for label in unbegun.map(|(&label, _)| label).rev().collect::<Vec<_>>() {
            self.take_back(label, None, false, mailbox);
        }
    }

    /// Fetches an offer into `room` instead, for a later receive. Its own receive fails as soon as it has all the pieces
    /// of its buffer back. What has arrived is asked for again, which spares a large copy here.
    pub fn rehouse(&mut self, offer: u64, room: Buffer, mailbox: &mut Mailbox) {
        let Some(transfer) = self.by_offer.get_mut(&offer) else { return };
        let (op, mut old) = (transfer.op, std::mem::take(&mut transfer.back));
        transfer.op = mailbox.disown(op);
        for piece in transfer.unasked.drain(..) {
            self.unasked_bytes = self.unasked_bytes.saturating_sub(piece.1.len());
            old.push(piece);
        }
        let mut asked: Vec<_> = self.by_label.values_mut().filter(|asked| asked.offer == offer).collect();
        asked.sort_unstable_by_key(|asked| asked.spot);
        let (mut rest, mut offset, mut owed) = (room.into_room(), 0, 0);
        for asked in asked {
            transfer.unasked.push_back(((0, offset), rest.split_to(asked.spot.1 - offset)));
            match asked.piece.replace(rest.split_to(asked.len)) {
                Some(piece) => old.push((asked.spot, piece)),
                None => (asked.owed_to, owed) = (Some((op, asked.spot)), owed + 1),
            }
            (asked.spot.0, offset) = (0, asked.spot.1 + asked.len);
        }
        transfer.unasked.push_back(((0, offset), rest));
        transfer.unasked.retain(|piece| !piece.1.is_empty() && !transfer.is_withdrawn);
        self.unasked_bytes += transfer.unasked.iter().map(|piece| piece.1.len()).sum::<usize>();
        self.wanting.push_front(offer);
        self.recalled.insert(op, (old, owed));
        self.give_to_recalled(op, None, mailbox);
    }

    fn give_to_recalled(&mut self, op: OpId, piece: Option<Piece>, mailbox: &mut Mailbox) {
        let Some((pieces, owed)) = self.recalled.get_mut(&op) else { return };
        if let Some(piece) = piece {
            pieces.push(piece);
            *owed -= 1;
        }
        if *owed == 0 {
            let error = Error::new(ErrorKind::Cancelled, Phase::Transfer, "the operation was cancelled");
            let buffer = self.recalled.remove(&op).map(|(pieces, _)| pieces.join(usize::MAX));
            mailbox.ops.complete(op, Completion::RecvFailed(error, buffer));
        }
    }

    /// The sender has taken an offer back. Gives the links on which pieces of it are asked for, and may never come.
    pub fn handle_withdrawn(&mut self, offer: u64, mailbox: &mut Mailbox) -> Vec<LinkId> {
        let Some(transfer) = self.by_offer.get_mut(&offer) else { return Vec::new() };
        transfer.is_withdrawn = true;
        for piece in transfer.unasked.drain(..) {
            self.unasked_bytes = self.unasked_bytes.saturating_sub(piece.1.len());
            transfer.back.push(piece);
        }
        if transfer.asked > 0 {
            return self.by_label.values().filter(|asked| asked.offer == offer).map(|asked| asked.link).collect();
        }
        self.by_offer.remove(&offer).into_iter().for_each(|transfer| transfer.finish(None, mailbox));
        Vec::new()
    }

    /// Fails the transfers of which the transport holds no piece. The rest must wait, to give their buffers back (I5).
    pub fn fail_idle(&mut self, error: &Error, mailbox: &mut Mailbox) {
        for (_, transfer) in self.by_offer.extract_if(.., |_, transfer| transfer.asked == 0) {
            transfer.finish(Some(error.clone()), mailbox);
        }
    }
}

/// The place of the working link that has been delivering fastest.
fn fastest(links: &[Link]) -> Option<usize> {
    let measured = |&at: &usize| links[at].carries() && links[at].outdone_at.is_none() && links[at].pace.is_known();
    (0..links.len()).filter(measured).min_by_key(|&at| links[at].pace.time_for(1 << 20))
}

impl Transfer {
    fn finish(mut self, failure: Option<Error>, mailbox: &mut Mailbox) {
        self.unasked.into_iter().for_each(|piece| self.back.push(piece));
        let buffer = self.back.join(self.len);
        match failure {
            None if self.is_withdrawn => mailbox.note_withdrawn(self.op, buffer),
            failure => mailbox.finish_moving(self.op, buffer, failure),
        }
    }
}
