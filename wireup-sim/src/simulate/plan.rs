//! What the ranks of one run are to do: rounds of messages, each followed by a collective or by none.

use std::time::Duration;

use fastrand::Rng;
use wireup_core::{FailurePolicy, Payload};

use crate::oracle::collective::Collective;
use crate::oracle::vector::{Shape, Vectors};

const LENGTHS: [usize; 7] = [0, 8, 1500, 5000, 20_000, 40_000, 200_000];
/// Messages with this tag or a higher one are received from any rank. There is one such tag for each round.
const FIRST_OPEN_TAG: u64 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Owned,
    Abandoned,
    /// Owned, and behind another that is then cancelled if it can be.
    BehindDecoy,
    Lent,
    LentAtOnce,
}

pub(super) struct Planned {
    pub round: usize,
    pub from: u32,
    pub to: u32,
    pub tag: u64,
    pub way: Way,
    pub payload: Payload,
}

impl Planned {
    /// The source that its receive names.
    pub fn source(&self) -> Option<u32> {
        (self.tag < FIRST_OPEN_TAG).then_some(self.from)
    }
}

pub(super) struct Round {
    /// How long every rank is idle before it.
    pub rest: Duration,
    /// How long each rank waits before it posts its receives, while its budget fills.
    pub lateness: Vec<Duration>,
    /// What each rank calls at its end. Without one, ranks go on or leave while others still talk.
    pub collectives: Option<Vec<Collective>>,
}

pub(super) struct Plan {
    pub size: u32,
    pub policy: FailurePolicy,
    pub budget_bytes: usize,
    pub copy_budget_bytes: usize,
    pub connects_all: bool,
    pub rounds: Vec<Round>,
    pub messages: Vec<Planned>,
}

/// A collective on vectors of about `len` elements.
fn vectors(rng: &mut Rng, size: u32, len: usize) -> Vectors {
    let root = rng.u32(..size);
    let (shape, count) = match rng.u8(..10) {
        0 => (Shape::Reduce(root), len),
        1 => (Shape::Broadcast(root), len),
        2 => (Shape::ReduceScatter, len / size as usize),
        3 => (Shape::Allgather, len / size as usize),
        4 => (Shape::Gather(root), len / 4),
        5 => (Shape::Scatter(root), len / 4),
        6 => (Shape::AlltoallUneven, len / size as usize),
        _ => (Shape::Allreduce, len),
    };
    let max_message_bytes = if len <= LENGTHS[2] { [1 << 10, 1 << 20][rng.usize(..2)] } else { 1 << 20 };
    Vectors { shape, count, max_message_bytes }
}

impl Plan {
    pub fn new(rng: &mut Rng, size: u32, delay: Duration) -> Plan {
        let policy = if rng.u8(..3) == 0 { FailurePolicy::Isolate } else { FailurePolicy::FailGroup };
        let isolates = policy == FailurePolicy::Isolate;
        // A collective that fails takes the group with it, whatever the policy.
        let (has_collectives, count) = (!isolates || rng.u8(..3) == 0, rng.usize(1..4));
        let round = |_| {
            let len = LENGTHS[rng.usize(..6)];
            let call =
                [Collective::Barrier, Collective::Broadcast(rng.u32(..size), len), Collective::Allgather(len / 4)];
            // Drawn apart, so that the seeds which tests name for their timings keep their faults and their traffic.
            let mut aside = Rng::with_seed(!rng.get_seed());
            let vector = aside.bool().then(|| vectors(&mut aside, size, len));
            let mut calls = vec![vector.map_or(call[rng.usize(..3)], Collective::Vector); size as usize];
            if rng.u8(..25) == 0 {
                let other = [Collective::Barrier, Collective::Broadcast(rng.u32(..size), len), call[2]];
                let odd = match (aside.u8(..3), vector) {
                    (0, Some(same)) => Some(Vectors { count: same.count + 1, ..same }),
                    (1, _) => Some(vectors(&mut aside, size, len)),
                    _ => None,
                };
                calls[rng.usize(..size as usize)] = odd.map_or(other[rng.usize(..3)], Collective::Vector);
            }
            Round {
                rest: Duration::from_secs(if rng.u8(..12) == 0 { 25 } else { 0 }),
                lateness: (0..size).map(|_| delay * rng.u32(..40).saturating_sub(25)).collect(),
                collectives: (has_collectives && rng.u8(..4) > 0).then_some(calls),
            }
        };
        let rounds: Vec<Round> = (0..count).map(round).collect();

        let mut noise = vec![0; LENGTHS[6] + 256];
        rng.fill(&mut noise);
        let (noise, busy) = (Payload::from(noise), (rng.u32(..size), rng.u32(..size)));
        let message = |index: u32| {
            let (round, start) = (rng.usize(..count), index as usize % 256);
            // One pair has enough to spend a budget, and for order to matter.
            let (from, to) = if rng.u8(..3) == 0 { busy } else { (rng.u32(..size), rng.u32(..size)) };
            // A receive from any rank goes on waiting when a failure is isolated, and fails once all others have left.
            let tag = if !isolates && from != to && rng.u8(..5) == 0 {
                FIRST_OPEN_TAG + round as u64
            } else {
                rng.u64(..FIRST_OPEN_TAG)
            };
            let way = [Way::Owned, Way::Abandoned, Way::BehindDecoy, Way::Lent, Way::LentAtOnce, Way::LentAtOnce]
                [rng.usize(..6)];
            Planned { round, from, to, tag, way, payload: noise.slice(start..start + LENGTHS[rng.usize(..7)]) }
        };
        let messages = (0..6 * size).map(message).collect();
        let (budget_bytes, copy_budget_bytes) =
            ([32 << 10, 256 << 10, 64 << 20][rng.usize(..3)], [64 << 10, 256 << 20][rng.usize(..2)]);
        Plan { size, policy, budget_bytes, copy_budget_bytes, connects_all: rng.bool(), rounds, messages }
    }

    pub fn is_mismatched(&self) -> bool {
        self.rounds.iter().flat_map(|round| &round.collectives).any(|calls| calls.iter().any(|call| *call != calls[0]))
    }

    /// How long the ranks are idle in all.
    pub fn rest(&self) -> Duration {
        self.rounds.iter().map(|round| round.rest).sum()
    }
}
