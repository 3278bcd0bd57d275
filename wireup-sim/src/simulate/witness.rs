//! What has truly happened in a run, for each rank's results to be held against.

use std::collections::BTreeMap;

use wireup_core::{Epoch, Error, Rank, RankSet, Time};

use super::plan::Plan;
use crate::oracle::collective::{Collective, check_agreement};
use crate::oracle::invariant::Breach;
use crate::oracle::invariant::Invariant::{I4, I5, I6, I8, I9, I11};

/// A message's place in the plan, and whether it is the decoy ahead of that.
pub(super) type MessageId = (usize, bool);

pub(super) fn header((index, is_decoy): MessageId) -> [u8; 3] {
    [index as u8, (index >> 8) as u8, is_decoy.into()]
}

/// The messages of one sender, receiver and tag.
#[derive(Default)]
struct Stream {
    /// Those that were posted and not cancelled.
    posted: Vec<MessageId>,
    received: usize,
}

#[derive(Clone, Default)]
pub(super) struct Record {
    /// The collectives that it has called, and the number of the last barrier or allgather that it has finished.
    pub entered: Vec<Collective>,
    pub passed: usize,
    /// How many rounds it has posted its receives for.
    pub receiving: usize,
    pub closing: bool,
    /// It began to close with its group unharmed.
    pub left: bool,
    pub closed_well: bool,
    /// It has lacked descriptors or memory.
    pub short: bool,
    /// Its process has exited or been killed.
    pub gone: bool,
    /// The ranks that some message of its own can never reach, although they have not closed in good order.
    pub unreached: RankSet,
}

pub(super) struct Witness {
    epoch: Option<Epoch>,
    /// By rank.
    pub records: Vec<Record>,
    streams: BTreeMap<(u32, u32, u64), Stream>,
    /// The errors that the process being run has got, and that have not been judged.
    pub errors: Vec<Error>,
    /// Since when no rail has had a reason to be down, unless an ordeal may have given it one.
    pub healed_at: Time,
    /// Whether the run has no fault at all.
    pub is_calm: bool,
}

impl Witness {
    pub fn new(size: u32, healed_at: Time, is_calm: bool) -> Witness {
        let records = vec![Record::default(); size as usize];
        Witness { epoch: None, records, streams: BTreeMap::new(), errors: Vec::new(), healed_at, is_calm }
    }

    /// A transfer is recalled, which may reset its links. They then have the usual time to work again.
    pub fn allow_reset(&mut self, now: Time) {
        (self.is_calm, self.healed_at) = (false, self.healed_at.max(now));
    }

    pub fn check_epoch(&mut self, epoch: Epoch) -> Result<(), Breach> {
        I4.require(*self.epoch.get_or_insert(epoch) == epoch, || "two ranks have different epochs".into())
    }

    pub fn note_posted(&mut self, plan: &Plan, id: MessageId) {
        let message = &plan.messages[id.0];
        self.streams.entry((message.from, message.to, message.tag)).or_default().posted.push(id);
    }

    /// Demands that `got` is the next message of its sender and tag, and says which that is.
    pub fn check_received(
        &mut self,
        plan: &Plan,
        (from, to, tag): (u32, u32, u64),
        got_header: &[u8],
        got: &[u8],
    ) -> Result<MessageId, Breach> {
        let stream = self.streams.entry((from, to, tag)).or_default();
        let due = stream.posted.get(stream.received).copied();
        let Some(id) = due.filter(|&id| got_header == header(id)) else {
            let is_later = stream.posted[stream.received..].iter().any(|&id| got_header == header(id));
            let what = format!("message {due:?} of rank {from} is due, and the header is {:?}", got_header);
            return Err(if is_later { I11 } else { I6 }.broken(what));
        };
        stream.received += 1;
        I6.require(*got == *plan.messages[id.0].payload, || format!("message {id:?} has other bytes"))?;
        Ok(id)
    }

    /// Demands that a receiver which is told that `from` has left has had all that it posted. A sender that has given
    /// it up leaves all the same, and then its close has to fail.
    pub fn check_drained(&mut self, from: u32, to: u32, tag: u64) -> Result<(), Breach> {
        let lacking = self.streams.get(&(from, to, tag)).map_or(0, |stream| stream.posted.len() - stream.received);
        let sender = &mut self.records[from as usize];
        if lacking > 0 && !sender.closed_well {
            sender.unreached.insert(Rank(to));
            return Ok(());
        }
        I11.require(lacking == 0, || {
            format!("it is told that rank {from} has left, and lacks {lacking} of its messages")
        })
    }

    /// Demands that the copies which no receive can have taken are within the bound, but for one for each peer.
    pub fn check_copies(&self, plan: &Plan, copies: &[usize]) -> Result<(), Breach> {
        let mut held: BTreeMap<u32, Vec<usize>> = BTreeMap::new();
        for message in copies.iter().map(|&index| &plan.messages[index]) {
            let receiver = &self.records[message.to as usize];
            if receiver.receiving <= message.round && !receiver.closing && !receiver.gone {
                held.entry(message.to).or_default().push(message.payload.len());
            }
        }
        let bytes: usize = held.values().map(|lens| lens.iter().sum::<usize>() - lens.iter().max().unwrap_or(&0)).sum();
        I5.require(bytes <= plan.copy_budget_bytes, || format!("it keeps {bytes} bytes of copies, over its bound"))
    }

    /// Demands that the ranks which are said to hold up collective `number` include all that do.
    pub fn check_latecomers(&self, number: usize, named: &RankSet) -> Result<(), Breach> {
        let is_late = |record: &Record| record.entered.len() < number && !record.closing && !record.gone;
        let unnamed = (0..).zip(&self.records).find(|&(rank, record)| is_late(record) && !named.contains(Rank(rank)));
        I9.require(unnamed.is_none(), || format!("it names only [{named}] as late for collective {number}"))
    }

    /// Holds the collectives of `rank`, and its close, against those of the others.
    pub fn check_collectives(&self, rank: u32) -> Result<(), Breach> {
        let own = &self.records[rank as usize];
        self.records.iter().enumerate().try_for_each(|(peer, other)| {
            I8.require(other.entered.len() >= own.passed, || {
                format!("it has finished what rank {peer} has not entered")
            })?;
            check_agreement(&own.entered, own.passed, own.closed_well, &other.entered)
        })
    }
}
