//! An allgather's bytes. A table holds the shares of a subtree, each behind its length as a little-endian `u64`.
//!
//! A table is kept and sent as a list of pieces. No message is then over the limit, whatever the total is, and only
//! small pieces are ever copied together.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};
use wireup_core::{Error, ErrorKind, Phase, Rank, RankSet};

use super::memory::{copy_of, room_for};
use crate::tree::Tree;

const LENGTH_BYTES: usize = 8;
/// Marks the length of a share that was over its rank's limit. Its bytes are left out.
const REFUSED: u64 = 1 << 63;
/// Pieces are copied together up to this size.
const JOINED_BYTES: usize = 256 << 10;

/// The table of one rank.
pub(super) fn of_share(share: &[u8], max_message_bytes: usize) -> Result<Bytes, Error> {
    let len = share.len() as u64;
    let (len, share) = if share.len() > max_message_bytes { (len | REFUSED, &[][..]) } else { (len, share) };
    Ok(copy_of(&[&len.to_le_bytes(), share])?.into())
}

/// The shares in the table of a whole group. Every rank has the same table, and so the same result.
pub(super) fn shares(pieces: Vec<Bytes>, order: &[Rank]) -> Result<Vec<Vec<u8>>, Error> {
    let malformed = || Error::new(ErrorKind::Protocol, Phase::Collective, "an allgather's table is malformed");
    let mut table = Reader { left: pieces.iter().map(Bytes::len).sum(), pieces: pieces.into_iter(), at: Bytes::new() };
    let (mut shares, mut refused, mut largest) = (vec![Vec::new(); order.len()], RankSet::new(), 0);
    for &rank in order {
        let len = table.try_get_u64_le().map_err(|_| malformed())?;
        if len & REFUSED != 0 {
            refused.insert(rank);
            largest = largest.max(len & !REFUSED);
            continue;
        }
        let len = usize::try_from(len).ok().filter(|&len| len <= table.remaining()).ok_or_else(malformed)?;
        let mut share = room_for(len)?;
        bytes::BufMut::put(&mut share, (&mut table).take(len));
        shares[rank.index()] = share;
    }
    if table.has_remaining() {
        return Err(malformed());
    }
    if !refused.is_empty() {
        let problem = format!("the allgather is refused: rank {refused} gave up to {largest} bytes, over its limit");
        return Err(Error::new(ErrorKind::TooLarge, Phase::Collective, problem).blaming(refused));
    }
    Ok(shares)
}

/// Reads across pieces, and lets go of each as it is passed.
struct Reader {
    at: Bytes,
    pieces: std::vec::IntoIter<Bytes>,
    left: usize,
}

impl Buf for Reader {
    fn remaining(&self) -> usize {
        self.left
    }

    fn chunk(&self) -> &[u8] {
        if self.at.is_empty() { self.pieces.as_slice().first().map_or(&[], |piece| piece) } else { &self.at }
    }

    fn advance(&mut self, mut count: usize) {
        self.left -= count;
        while count > self.at.len() {
            count -= self.at.len();
            let Some(next) = self.pieces.next() else { return };
            self.at = next;
        }
        self.at.advance(count);
    }
}

/// A table that is arriving, or has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Table {
    pieces: Vec<Bytes>,
    len: usize,
    /// How many more pieces the last one promised.
    more: u32,
}

/// The tables that one rank has, on the way up and down the barrier's tree.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tables {
    /// In the order of their shares: this rank's own at 1, then its children's, and its parent's before or after.
    slots: BTreeMap<usize, Table>,
    parent_slot: usize,
    size: u32,
    max_message_bytes: usize,
}

impl Tables {
    pub fn new(me: Rank, size: u32, own: Bytes, max_message_bytes: usize) -> Tables {
        let own = Table { len: own.len(), pieces: vec![own], more: 0 };
        let parent_slot = if me == Rank::ROOT { usize::MAX } else { 0 };
        Tables { slots: [(1, own)].into(), parent_slot, size, max_message_bytes }
    }

    /// Takes in a piece, and says whether it is its table's first. `None` means that no honest rank sends it.
    pub fn handle_piece(&mut self, tree: &Tree, from: Rank, piece: Bytes, more: u32) -> Option<bool> {
        let most = self.max_message_bytes.saturating_add(LENGTH_BYTES).saturating_mul(self.size as usize);
        let slot = tree.children.iter().position(|&child| child == from).map_or(self.parent_slot, |at| at + 2);
        let table = self.slots.entry(slot).or_default();
        let is_first = table.pieces.is_empty();
        (table.len, table.more) = (table.len + piece.len(), table.more.checked_sub(1).unwrap_or(more));
        let is_sound = !piece.is_empty() && table.len <= most && table.more == more;
        table.pieces.push(piece);
        is_sound.then_some(is_first)
    }

    /// The messages for the parent, once all children have been heard.
    pub fn subtree(&self) -> Vec<Bytes> {
        self.cut(self.slots.iter().filter(|(slot, _)| **slot != self.parent_slot).flat_map(|(_, table)| &table.pieces))
    }

    /// The whole table, once the parent has been heard too. Tops swap halves, and any other rank gets it all.
    pub fn whole(&self, tree: &Tree) -> Vec<Bytes> {
        let tables = self.slots.iter().filter(|(slot, _)| tree.is_top || **slot == self.parent_slot);
        self.cut(tables.flat_map(|(_, table)| &table.pieces))
    }

    /// Joins small pieces, and slices those that are too large for a message.
    fn cut<'a>(&self, pieces: impl Iterator<Item = &'a Bytes>) -> Vec<Bytes> {
        let (limit, mut messages) = (self.max_message_bytes.max(1), Vec::new());
        let (mut pieces, mut run) = (pieces.peekable(), Vec::<&[u8]>::new());
        while let Some(first) = pieces.next() {
            let mut len = first.len();
            run.clear();
            run.push(first);
            while let Some(next) = pieces.next_if(|next| len + next.len() <= limit.min(JOINED_BYTES)) {
                len += next.len();
                run.push(next);
            }
            match run.len() {
                1 => messages.extend(first.chunks(limit).map(|chunk| first.slice_ref(chunk))),
                _ => messages.push(run.concat().into()),
            }
        }
        messages
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree() -> Tree {
        Tree { parent: Some(Rank(2)), is_top: true, children: vec![Rank(1), Rank(3)] }
    }

    fn tables(limit: usize, own: &[u8]) -> Tables {
        Tables::new(Rank(0), 4, of_share(own, limit).unwrap(), limit)
    }

    #[test]
    fn large_pieces_are_passed_on_without_a_copy() {
        let mut tables = tables(usize::MAX, b"small");
        let large = of_share(&vec![1; JOINED_BYTES], usize::MAX).unwrap();
        tables.handle_piece(&tree(), Rank(1), large.clone(), 0).unwrap();
        let messages = tables.subtree();
        assert_eq!((messages.len(), messages[1].as_ptr()), (2, large.as_ptr()));
    }

    #[test]
    fn small_pieces_travel_as_one_message() {
        let mut tables = tables(usize::MAX, b"a");
        (1..4).for_each(|rank| {
            assert_eq!(tables.handle_piece(&tree(), Rank(rank), of_share(b"b", 1).unwrap(), 0), Some(true))
        });
        assert_eq!(tables.whole(&tree()).len(), 1);
    }

    #[test]
    fn a_table_that_is_endless_or_miscounted_is_refused() {
        let piece = Bytes::from_static(&[0; 16]);
        let mut endless = tables(16, b"");
        assert!((0..100).any(|sent| endless.handle_piece(&tree(), Rank(1), piece.clone(), 1000 - sent).is_none()));
        let mut miscounted = tables(16, b"");
        assert_eq!(miscounted.handle_piece(&tree(), Rank(1), piece.clone(), 2), Some(true));
        assert_eq!(miscounted.handle_piece(&tree(), Rank(1), piece, 2), None);
        assert_eq!(tables(16, b"").handle_piece(&tree(), Rank(1), Bytes::new(), 9), None);
    }

    #[test]
    fn a_table_that_is_short_or_long_is_malformed() {
        let table = Bytes::from([of_share(b"ab", 9).unwrap(), of_share(b"", 9).unwrap()].concat());
        let bytewise = |len| (0..len).map(|at| table.slice(at..=at)).collect();
        assert_eq!(shares(bytewise(table.len()), &[Rank(1), Rank(0)]).unwrap(), [&b""[..], b"ab"]);
        assert_eq!(shares(bytewise(table.len()), &[Rank(0)]).unwrap_err().kind(), ErrorKind::Protocol);
        for len in 0..table.len() {
            assert_eq!(shares(bytewise(len), &[Rank(0), Rank(1)]).unwrap_err().kind(), ErrorKind::Protocol);
        }
    }
}
