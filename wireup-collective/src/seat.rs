//! One rank's place in a group: who shares a host with whom, and the trees that follow from that.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::call::MAX_MESSAGE_SHIFT;
use crate::error::Error;

/// Where ranks outnumber cores, each level of a tree costs a context switch. So a host's tree is all but flat.
const RADIX_IN_HOST: usize = 8;
/// Few senders converge on one link, and a rank has few connections.
const RADIX_ACROSS_HOSTS: usize = 4;

/// One rank's place in a group. Make it once for all the group's collectives; clones share it.
///
/// Every rank's seat must be made from the same hosts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Seat(pub(crate) Arc<Placement>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Placement {
    pub rank: u32,
    pub size: u32,
    /// The ranks of each host. The hosts are in the order of their first ranks.
    pub hosts: Vec<Vec<u32>>,
    pub place: Place,
    /// This rank's neighbours in the tree of signals.
    pub signals: Branch,
    /// The two tops are each other's parent.
    pub is_top: bool,
    pub message_shift: u8,
}

/// A rank's host, and its index there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub host: usize,
    pub index: usize,
}

/// A node's neighbours in a tree. The children that have less below them come first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Branch {
    pub parent: Option<u32>,
    pub children: SmallVec<[u32; 12]>,
}

impl Seat {
    /// The seat of `rank`, given for each rank anything that tells its host from the others.
    ///
    /// ```
    /// let seat = wireup_collective::Seat::new(2, ["a", "a", "b"])?;
    /// assert_eq!((seat.rank(), seat.size()), (2, 3));
    /// # Ok::<(), wireup_collective::Error>(())
    /// ```
    pub fn new<H: Ord>(rank: u32, hosts: impl IntoIterator<Item = H>) -> Result<Seat, Error> {
        let (mut known, mut members, mut place, mut size) = (BTreeMap::new(), Vec::<Vec<u32>>::new(), None, 0);
        for (name, other) in hosts.into_iter().zip(0..u32::MAX) {
            let host = *known.entry(name).or_insert(members.len());
            members.resize_with(known.len(), Vec::new);
            if other == rank {
                place = Some(Place { host, index: members[host].len() });
            }
            members[host].push(other);
            size += 1;
        }
        let place = place.ok_or_else(|| Error::Invalid(format!("there is no rank {rank} in a group of {size}")))?;
        let (signals, message_shift) = (Branch::default(), MAX_MESSAGE_SHIFT);
        let mut placement = Placement { rank, size, hosts: members, place, signals, is_top: false, message_shift };
        placement.plant_signals();
        Ok(Seat(Arc::new(placement)))
    }

    /// Sends the signals over another tree, which every rank has to do. They go up to its *top*, and down again. That
    /// is one rank with no `parent`, or two that are each other's.
    pub fn with_tree(mut self, parent: Option<u32>, children: impl IntoIterator<Item = u32>, is_top: bool) -> Seat {
        let placement = Arc::make_mut(&mut self.0);
        (placement.signals, placement.is_top) = (Branch { parent, children: children.into_iter().collect() }, is_top);
        self
    }

    /// Keeps each message's payload within `bytes`, which are at least 8. The schedules depend on a limit below 1 MiB,
    /// so ranks that differ in one are in conflict.
    pub fn with_max_message_bytes(mut self, bytes: usize) -> Result<Seat, Error> {
        if bytes < size_of::<u64>() {
            return Err(Error::Invalid(format!("a collective needs messages of 8 bytes, and the limit is {bytes}")));
        }
        Arc::make_mut(&mut self.0).message_shift = MAX_MESSAGE_SHIFT.min(bytes.ilog2() as u8);
        Ok(self)
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> u32 {
        self.0.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> u32 {
        self.0.size
    }
}

impl Placement {
    pub fn max_message_bytes(&self) -> usize {
        1 << self.message_shift
    }

    /// Rank 0 and its last child become two tops, which saves a step unless its other children are as near.
    fn plant_signals(&mut self) {
        let apex = Place { host: 0, index: 0 };
        let other_top = self.branch_at(apex, apex, 0, false).children.last().copied();
        let other_top = other_top.filter(|_| self.size == 2 || self.hosts.len() > 1);
        self.signals = self.branch_at(self.place, apex, 0, false);
        self.is_top = self.rank == 0 || Some(self.rank) == other_top;
        if self.rank == 0 && other_top.is_some() {
            self.signals.parent = self.signals.children.pop();
        }
    }

    pub fn place_of(&self, rank: u32) -> Place {
        let find = |(host, ranks): (usize, &Vec<u32>)| Some(Place { host, index: ranks.binary_search(&rank).ok()? });
        self.hosts.iter().enumerate().find_map(find).unwrap_or(self.place)
    }

    /// The neighbours of the rank at `place`, in a tree over all ranks that enters each host once.
    ///
    /// `turn` picks the rank that speaks for each host but that of the `apex`. With `relays`, it also picks the apex's
    /// only child among the hosts and in its own, so that an apex that never changes does no more than the others.
    pub fn branch_at(&self, place: Place, apex: Place, turn: usize, relays: bool) -> Branch {
        let speaker = |host: usize| if host == apex.host { apex.index } else { turn % self.hosts[host].len() };
        let (neighbours, relay) = (&self.hosts[place.host], relays.then_some(turn));
        let mut branch = Branch::default();
        let within = Fan { apex: speaker(place.host), count: neighbours.len(), radix: RADIX_IN_HOST };
        let parent = within.visit(place.index, relay.filter(|_| place.host == apex.host), |child| {
            branch.children.push(neighbours[child]);
        });
        branch.parent = parent.map(|parent| neighbours[parent]).or_else(|| {
            let across = Fan { apex: apex.host, count: self.hosts.len(), radix: RADIX_ACROSS_HOSTS };
            let parent = across.visit(place.host, relay, |host| branch.children.push(self.hosts[host][speaker(host)]));
            parent.map(|host| self.hosts[host][speaker(host)])
        });
        branch
    }
}

/// A k-nomial tree over the numbers below `count`, turned so that `apex` is its root.
#[derive(Clone, Copy)]
struct Fan {
    apex: usize,
    count: usize,
    radix: usize,
}

impl Fan {
    /// Visits the children of `node`, and gives its parent.
    fn visit(self, node: usize, relay: Option<usize>, mut child: impl FnMut(usize)) -> Option<usize> {
        let Fan { apex, count, radix } = self;
        let Some(turn) = relay.filter(|_| count > 2) else { return self.visit_plain(node, child) };
        let others = Fan { apex: turn % (count - 1), count: count - 1, radix };
        let outer = |other: usize| (apex + 1 + other) % count;
        if node == apex {
            child(outer(others.apex));
            return None;
        }
        Some(others.visit_plain((node + count - apex - 1) % count, |other| child(outer(other))).map_or(apex, outer))
    }

    fn visit_plain(self, node: usize, mut child: impl FnMut(usize)) -> Option<usize> {
        let Fan { apex, count, radix } = self;
        let (distance, mut unit) = ((node + count - apex) % count, 1);
        while unit < count {
            let digit = distance / unit % radix;
            if digit > 0 {
                return Some((node + count - digit * unit) % count);
            }
            let steps = (1..radix).map(|digit| digit * unit).take_while(|step| distance + step < count);
            steps.for_each(|step| child((node + step) % count));
            unit *= radix;
        }
        None
    }
}
