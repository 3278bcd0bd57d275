//! Every rank's bytes reach all the others, along the edges that a barrier uses.
//!
//! A message is a table: the parts of consecutive ranks, each behind its length as a little-endian `u64`.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};

use crate::topology::{Neighbours, Tree, edge, take_highest};
use crate::{Error, Outgoing};

/// One rank's part in one allgather. Keeping the messages of different collectives apart is up to the caller.
///
/// The largest message holds every rank's bytes, and 8 more for each rank.
///
/// ```
/// use wireup_barrier::Allgather;
///
/// let (mut a, mut b) = (Allgather::new(0, 2, b"short")?, Allgather::new(1, 2, b"and longer")?);
/// b.handle_message(0, a.poll_message().unwrap().bytes)?;
/// a.handle_message(1, b.poll_message().unwrap().bytes)?;
/// assert_eq!(a.output().unwrap(), ["short", "and longer"]);
/// # Ok::<(), wireup_barrier::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Allgather {
    tree: Tree,
    heard: u32,
    told: u32,
    /// Tables that do not overlap, by their first rank.
    tables: BTreeMap<u32, Bytes>,
}

impl Allgather {
    /// The part of `rank` in a group of `size`, which contributes `bytes`.
    pub fn new(rank: u32, size: u32, bytes: &[u8]) -> Result<Allgather, Error> {
        let tree = Tree::new(rank, size)?;
        let table = [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
        Ok(Allgather { tree, heard: 0, told: 0, tables: BTreeMap::from([(rank, table.into())]) })
    }

    /// Takes in a message from another rank.
    pub fn handle_message(&mut self, from: u32, bytes: Bytes) -> Result<(), Error> {
        let tree = self.tree;
        let bit = edge(tree.rank, from, tree.may_speak(self.told & tree.parent != 0) & !self.heard)?;
        let is_whole = bit == tree.parent && !tree.is_top;
        let span = if is_whole { 0..tree.size } else { tree.span(bit) };
        let mut rest = bytes.clone();
        if !span.clone().all(|_| next_part(&mut rest).is_some()) || !rest.is_empty() {
            return Err(Error::Malformed { from });
        }
        if is_whole {
            self.tables.clear();
        }
        self.tables.insert(span.start, bytes);
        self.heard |= bit;
        Ok(())
    }

    /// The next message to deliver.
    pub fn poll_message(&mut self) -> Option<Outgoing> {
        let Tree { rank, parent, children, .. } = self.tree;
        if self.heard & children != children {
            return None;
        }
        let (bit, bytes) = if parent & !self.told != 0 {
            (parent, self.merge(rank, rank.saturating_add(parent)))
        } else if self.heard & parent != 0 {
            (take_highest(&mut (children & !self.told))?, self.merge(0, u32::MAX))
        } else {
            return None;
        };
        self.told |= bit;
        Some(Outgoing { to: rank ^ bit, bytes })
    }

    /// The ranks from which a message is still needed.
    pub fn awaited(&self) -> Neighbours {
        Neighbours::new(self.tree.rank, (self.tree.children | self.tree.parent) & !self.heard)
    }

    /// Every rank's bytes in order of rank, once they are here and every message has been yielded.
    pub fn output(&self) -> Option<Vec<Bytes>> {
        let all = self.tree.children | self.tree.parent;
        let parts = |mut table: Bytes| std::iter::from_fn(move || next_part(&mut table));
        (self.heard & self.told == all).then(|| self.tables.values().cloned().flat_map(parts).collect())
    }

    /// Makes one table of those of the ranks `first..end`.
    fn merge(&mut self, first: u32, end: u32) -> Bytes {
        let mut tables: Vec<Bytes> = self.tables.extract_if(first..end, |_, _| true).map(|(_, table)| table).collect();
        let merged = if tables.len() == 1 { tables.remove(0) } else { tables.concat().into() };
        self.tables.insert(first, merged.clone());
        merged
    }
}

fn next_part(table: &mut Bytes) -> Option<Bytes> {
    let len = usize::try_from(table.try_get_u64_le().ok()?).ok()?;
    (len <= table.len()).then(|| table.split_to(len))
}
