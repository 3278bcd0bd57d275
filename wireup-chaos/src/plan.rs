//! What a seed stands for: a job, its traffic and its faults. The trial, its ranks and the judge each draw the same.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use wireup_group::{EAGER_BYTES, FailurePolicy};

pub const PEER_TIMEOUT: Duration = Duration::from_secs(2);
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// For joining and closing. It outlasts the others, so that no close gives up on a rank that only waits for the victim.
pub const TIMEOUT: Duration = Duration::from_secs(6);
/// A rank that has not ended this long after the start has hung.
pub const LIMIT: Duration = Duration::from_secs(20);

/// How many messages each tag carries in a round.
const PER_ROUND: [u32; 2] = [3, 1];
/// The longest message but one.
pub const LARGE_BYTES: usize = 256 << 10;
/// The length of the one message for which there is no memory. Nothing else asks for just this much.
pub const UNAFFORDABLE_BYTES: usize = 1_234_567;

/// The main fault of a trial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Fault {
    /// One rank is killed.
    Kill,
    /// One rank is stopped for good.
    Stop,
    /// One rank has no free descriptor from then on.
    LastingShortage,
    /// One rank has no free descriptor for a moment.
    BriefShortage,
    /// One rank is stopped for a fraction of the peer timeout.
    ShortStop,
    /// All ranks are stopped for longer than the peer timeout.
    Pause,
    /// Connections are reset.
    Resets,
    /// One rank has no memory for a message, the first few times that it tries to receive it.
    NoMemory,
}

impl Fault {
    /// Whether the victim may fail, and be blamed.
    pub fn harms(self) -> bool {
        matches!(self, Fault::Kill | Fault::Stop | Fault::LastingShortage)
    }

    pub fn takes_descriptors(self) -> bool {
        matches!(self, Fault::LastingShortage | Fault::BriefShortage)
    }
}

/// The part of a rank's life at whose start the delay before a fault begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Stage {
    Join,
    /// The first round, in which links are made.
    Connect,
    /// A later round.
    Traffic,
    Close,
}

/// What the links between ranks run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Carrier {
    Tcp,
    Shm,
    Mixed,
}

/// The messages of one sender, receiver and tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stream {
    pub from: u32,
    pub to: u32,
    pub tag: u32,
}

impl Stream {
    /// The numbers of its messages in `round`.
    pub fn numbers(self, round: u32) -> std::ops::Range<u32> {
        let count = PER_ROUND[self.tag as usize];
        round * count..(round + 1) * count
    }

    pub fn round_of(self, number: u32) -> u32 {
        number / PER_ROUND[self.tag as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    Barrier,
    Broadcast { root: u32 },
    Allgather,
}

/// Resets of all of one rank's connections.
#[derive(Clone, Copy, Debug)]
pub struct Burst {
    pub count: u32,
    pub gap: Duration,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub seed: u64,
    pub size: u32,
    pub policy: FailurePolicy,
    /// Whether every rank sends to every other, or only to the next.
    pub mesh: bool,
    pub rounds: u32,
    /// Whether each round ends with a collective.
    pub collectives: bool,
    pub manual: Vec<u32>,
    pub fault: Fault,
    pub victim: u32,
    pub stage: Stage,
    /// The round that [`Stage::Connect`] or [`Stage::Traffic`] means.
    pub round: u32,
    pub delay: Duration,
    /// How long a fault that passes lasts.
    pub length: Duration,
    /// The ranks that reset their connections at the time of the fault.
    pub resetting: Vec<u32>,
    pub burst: Burst,
}

impl Plan {
    pub fn draw(seed: u64) -> Plan {
        use Fault::*;
        let rng = &mut Rng::with_seed(seed);
        let fault = pick(
            rng,
            [Kill, Kill, Kill, Stop, Stop, LastingShortage, BriefShortage, ShortStop, Pause, Resets, Resets, NoMemory],
        );
        let stage = match fault {
            NoMemory => pick(rng, [Stage::Connect, Stage::Traffic]),
            _ => pick(rng, [Stage::Join, Stage::Connect, Stage::Traffic, Stage::Traffic, Stage::Close]),
        };
        let (size, rounds) = (pick(rng, [2, 2, 3, 3, 4, 4, 5, 6, 8, 8, 11]), rng.u32(2..=6));
        let victim = rng.u32(..size);
        // Silence never condemns a manual rank, so none is a victim that only its silence would give away.
        let may_be_manual = |rank| rank != victim || !matches!(fault, Stop | LastingShortage);
        let some_are_manual = rng.u8(..3) == 0;
        let manual = (0..size).filter(|&rank| some_are_manual && may_be_manual(rank) && rng.bool()).collect();
        let (has_resets, is_widespread) = (fault == Resets || rng.u8(..5) == 0, rng.bool());
        // A shortage of descriptors is hardly felt unless a link has to be made.
        let victim_resets = has_resets || (fault.takes_descriptors() && rng.u8(..4) > 0);
        let resets = |&rank: &u32| if rank == victim { victim_resets } else { has_resets && is_widespread };
        let longest_delay_us = match stage {
            Stage::Join => 20_000,
            Stage::Connect | Stage::Traffic => 4000,
            Stage::Close => 2000,
        };
        Plan {
            seed,
            size,
            policy: pick(rng, [FailurePolicy::FailGroup, FailurePolicy::Isolate]),
            mesh: size <= 8 && rng.bool(),
            rounds,
            collectives: rng.bool(),
            manual,
            fault,
            victim,
            stage,
            round: if stage == Stage::Traffic { rng.u32(1..rounds) } else { 0 },
            delay: Duration::from_micros(rng.u64(..longest_delay_us) >> rng.u8(..6)),
            length: match fault {
                Pause => PEER_TIMEOUT + Duration::from_millis(rng.u64(..1200)),
                _ => Duration::from_millis(rng.u64(1..300)),
            },
            resetting: (0..size).filter(resets).collect(),
            burst: Burst { count: rng.u32(1..=8), gap: Duration::from_micros(rng.u64(..8000) >> rng.u8(..6)) },
        }
    }

    /// Of three seeds running, one is over TCP, one over shared memory, and in one a single rank has none.
    pub fn carrier(&self) -> Carrier {
        [Carrier::Tcp, Carrier::Shm, Carrier::Mixed][(self.seed % 3) as usize]
    }

    pub fn has_shared_memory(&self, rank: u32) -> bool {
        match self.carrier() {
            Carrier::Tcp => false,
            Carrier::Shm => true,
            Carrier::Mixed => rank != self.rng(&[0, 0, 5]).u32(..self.size),
        }
    }

    /// Random numbers for one small choice, which every process draws alike.
    pub fn rng(&self, choice: &[u32]) -> Rng {
        let mix = |seed: u64, &word: &u32| Rng::with_seed(seed ^ u64::from(word)).u64(..);
        Rng::with_seed(choice.iter().fold(self.seed.rotate_left(32), mix))
    }

    pub fn streams(&self) -> impl Iterator<Item = Stream> {
        let (size, steps) = (self.size, if self.mesh { 1..self.size } else { 1..2 });
        let pairs = steps.flat_map(move |step| (0..size).map(move |from| (from, (from + step) % size)));
        pairs.flat_map(|(from, to)| (0..PER_ROUND.len() as u32).map(move |tag| Stream { from, to, tag }))
    }

    pub fn message_bytes(&self, stream: Stream, number: u32) -> usize {
        let before_victim = Stream { from: (self.victim + self.size - 1) % self.size, to: self.victim, tag: 0 };
        if (self.fault, stream, number) == (Fault::NoMemory, before_victim, before_victim.numbers(self.round).start + 1)
        {
            return UNAFFORDABLE_BYTES;
        }
        let rng = &mut self.rng(&[stream.from, stream.to, stream.tag, number]);
        let lengths = pick(rng, [0..2, 0..64, 0..64, 0..4096, 0..EAGER_BYTES + 1, EAGER_BYTES + 1..LARGE_BYTES + 1]);
        rng.usize(lengths)
    }

    /// The collective that ends `round`.
    pub fn collective(&self, round: u32) -> Option<Collective> {
        let rng = &mut self.rng(&[round]);
        let root = rng.u32(..self.size);
        self.collectives
            .then(|| pick(rng, [Collective::Barrier, Collective::Broadcast { root }, Collective::Allgather]))
    }
}

pub fn pick<T: Clone, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)].clone()
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { size, policy, rounds, manual, fault, victim, stage, round, delay, resetting, .. } = self;
        let shape = if self.mesh { "mesh" } else { "ring" };
        let collectives = if self.collectives { "with" } else { "without" };
        write!(
            f,
            "{size} ranks in a {shape}, {policy:?}, {rounds} rounds {collectives} collectives, manual: {manual:?}; "
        )?;
        write!(f, "over {:?}; ", self.carrier())?;
        write!(f, "{fault:?} at rank {victim}, {delay:?} into {stage:?}")?;
        if *stage == Stage::Traffic {
            write!(f, " (round {round})")?;
        }
        if matches!(fault, Fault::BriefShortage | Fault::ShortStop | Fault::Pause) {
            write!(f, ", for {:?}", self.length)?;
        }
        if !resetting.is_empty() {
            write!(f, "; {} resets {:?} apart at {resetting:?}", self.burst.count, self.burst.gap)?;
        }
        Ok(())
    }
}

#[test]
fn the_seed_that_a_regression_test_replays_keeps_its_meaning() {
    let Plan { fault, stage, policy, collectives, size, .. } = Plan::draw(2754);
    assert_eq!(Plan::draw(2754).carrier(), Carrier::Tcp);
    assert_eq!((fault, stage), (Fault::LastingShortage, Stage::Join));
    assert_eq!((policy, collectives, size), (FailurePolicy::Isolate, false, 5));
}
