//! A buffer that has been cut up for a transfer, and is put together again afterwards.

use std::collections::VecDeque;

use crate::Buffer;
use crate::types::region::Room;

/// Where a piece belongs: in which part of a vectored buffer, and at what offset of the message.
pub(super) type Spot = (usize, usize);

pub(super) type Piece = (Spot, Room);

/// The pieces of one buffer that need no more bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Pieces {
    back: Vec<Piece>,
    is_vectored: bool,
}

impl Pieces {
    /// Gives the pieces that are to take the first `len` bytes, and keeps the rest.
    pub fn cut(buffer: Buffer, len: usize) -> (Pieces, VecDeque<Piece>) {
        let (mut pieces, mut wanted) =
            (Pieces { back: Vec::new(), is_vectored: buffer.is_vectored() }, VecDeque::new());
        let mut offset = 0;
        for (part, mut room) in buffer.into_parts().into_iter().map(Buffer::into_room).enumerate() {
            let used = room.len().min(len - offset);
            if used > 0 && used == room.len() {
                wanted.push_back(((part, offset), room));
            } else {
                wanted.extend((used > 0).then(|| ((part, offset), room.split_to(used))));
                pieces.back.push(((part, offset + used), room));
            }
            offset += used;
        }
        (pieces, wanted)
    }

    pub fn push(&mut self, piece: Piece) {
        self.back.push(piece);
    }

    /// The buffer, once it has all its pieces. Neighbouring pieces of one allocation join without a copy.
    pub fn join(mut self, len: usize) -> Buffer {
        self.back.sort_unstable_by_key(|piece| piece.0);
        let mut pieces = self.back.into_iter().peekable();
        let mut parts = std::iter::from_fn(|| {
            let ((part, _), mut whole) = pieces.next()?;
            while let Some((_, next)) = pieces.next_if(|next| next.0.0 == part) {
                whole = whole.unsplit(next);
            }
            Some(Buffer::from(whole))
        });
        let mut buffer = if self.is_vectored { Buffer::vectored(parts) } else { parts.next().unwrap_or_default() };
        buffer.set_len(len);
        buffer
    }
}
