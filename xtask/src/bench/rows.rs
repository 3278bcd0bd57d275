//! What is measured, and what it must reach.

/// One run of `wireup bench`, or of a peer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Work {
    pub workload: Workload,
    pub ranks: u32,
    pub bytes: u32,
    pub steps: u32,
    /// How many test hosts share the ranks. None at all means loopback.
    pub hosts: u32,
    /// The rate of each rail of a test host.
    pub rails: &'static [&'static str],
    /// Variables for wireup.
    pub settings: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workload {
    Start,
    Mesh,
    Latency,
    Stream,
    Barrier,
    Allreduce,
    Alltoall,
    Recover,
    Blocks,
}

impl Workload {
    pub fn name(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Mesh => "mesh",
            Self::Latency => "latency",
            Self::Stream => "stream",
            Self::Barrier => "barrier",
            Self::Allreduce => "allreduce",
            Self::Alltoall => "alltoall",
            Self::Recover => "recover",
            Self::Blocks => "blocks",
        }
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Start | Self::Mesh | Self::Recover => "ms",
            Self::Latency | Self::Barrier | Self::Allreduce | Self::Alltoall | Self::Blocks => "us",
            Self::Stream => "msg/s",
        }
    }

    /// Whether the figure is the wall time of the whole job.
    pub fn is_whole_job(self) -> bool {
        matches!(self, Self::Start | Self::Mesh)
    }

    /// Turns a figure into one of which more is better.
    pub fn speed(self, figure: f64) -> f64 {
        if self == Self::Stream { figure } else { 1.0 / figure }
    }
}

/// What ranks of one host talk through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    /// Whatever each side picks by itself.
    Default,
    Tcp,
}

pub enum Against {
    /// The fastest of the peers. By default, those that have only TCP are among them for `mesh` alone.
    Peers(Path),
    /// The figure that the links' rates allow, with no header counted.
    Links(f64),
    /// wireup itself on other work, with that figure multiplied by `times`.
    Itself { work: Work, times: f64, label: &'static str },
}

#[derive(Clone, Copy)]
pub enum Target {
    /// At least this many times the other's speed.
    Speed(f64),
    /// At most this many times the other's time.
    Time(f64),
}

impl Target {
    /// The ratio in this target's terms, from ours divided by the other's speed.
    pub fn ratio(self, speedup: f64) -> f64 {
        match self {
            Self::Speed(_) => speedup,
            Self::Time(_) => 1.0 / speedup,
        }
    }

    pub fn is_met_by(self, ratio: f64) -> bool {
        match self {
            Self::Speed(least) => ratio >= least,
            Self::Time(most) => ratio <= most,
        }
    }
}

pub struct Row {
    pub name: &'static str,
    pub title: &'static str,
    pub work: Work,
    pub against: Against,
    pub target: Target,
}

use Target::{Speed, Time};
use Workload::{Allreduce, Alltoall, Barrier, Blocks, Latency, Mesh, Recover, Start, Stream};

const MIB: u32 = 1 << 20;
const ENCRYPTED: &str = "WIREUP_SHARED_MEMORY=off WIREUP_ENCRYPTION=on WIREUP_SECRET=only-for-benchmarks";

pub const fn job(workload: Workload, ranks: u32) -> Work {
    Work { workload, ranks, bytes: 0, steps: 0, hosts: 0, rails: &[], settings: "" }
}

const fn steps(workload: Workload, ranks: u32, bytes: u32, steps: u32) -> Work {
    Work { bytes, steps, ..job(workload, ranks) }
}

const fn striped(rails: &'static [&'static str]) -> Work {
    Work { hosts: 2, rails, ..steps(Stream, 2, MIB, 4) }
}

const fn shm(name: &'static str, title: &'static str, work: Work, target: Target) -> Row {
    Row { name, title, work, against: Against::Peers(Path::Default), target }
}

const fn tcp(name: &'static str, title: &'static str, work: Work, target: Target) -> Row {
    Row { name, title, work, against: Against::Peers(Path::Tcp), target }
}

const fn one_rail(times: f64, label: &'static str) -> Against {
    Against::Itself { work: striped(&["1gbit"]), times, label }
}

/// Against the same run with no encryption. Neither has shared memory.
const fn encrypted(name: &'static str, title: &'static str, work: Work, target: Target) -> Row {
    let plain = Work { settings: "WIREUP_SHARED_MEMORY=off", ..work };
    let against = Against::Itself { work: plain, times: 1.0, label: "unencrypted" };
    Row { name, title, work: Work { settings: ENCRYPTED, ..work }, against, target }
}

impl Row {
    /// The heading that it stands under.
    pub fn section(&self) -> &'static str {
        match self.against {
            _ if self.work.settings == ENCRYPTED => "With encryption, over TCP",
            Against::Peers(Path::Default) => "Default settings, on both sides",
            Against::Peers(Path::Tcp) => "TCP alone, on both sides",
            Against::Links(_) | Against::Itself { .. } => "Rails and scale",
        }
    }

    /// Whether `word` picks it: its name, or one or more whole parts of that, such as `tcp` or `allreduce-1m`.
    pub fn is_named(&self, word: &str) -> bool {
        format!("-{}-", self.name).contains(&format!("-{word}-"))
    }
}

/// The steps are as many as take the fastest peer about a fifth of a second.
pub const ROWS: &[Row] = &[
    shm("shm-mesh-64", "mesh, 64 ranks", job(Mesh, 64), Speed(10.0)),
    shm("shm-mesh-128", "mesh, 128 ranks", job(Mesh, 128), Speed(10.0)),
    shm("shm-latency", "latency, 8 B", steps(Latency, 2, 8, 300_000), Time(1.25)),
    shm("shm-stream-8", "stream, 8 B", steps(Stream, 2, 8, 20_000), Speed(1.0)),
    shm("shm-stream-64k", "stream, 64 KiB", steps(Stream, 2, 64 << 10, 500), Speed(1.0)),
    shm("shm-stream-1m", "stream, 1 MiB", steps(Stream, 2, MIB, 40), Speed(1.0)),
    shm("shm-barrier-2", "barrier, 2 ranks", steps(Barrier, 2, 0, 500_000), Time(1.25)),
    shm("shm-barrier-8", "barrier, 8 ranks", steps(Barrier, 8, 0, 10_000), Speed(1.0)),
    shm("shm-barrier-32", "barrier, 32 ranks", steps(Barrier, 32, 0, 1_000), Speed(1.5)),
    shm("shm-allreduce-8b-2", "allreduce, 8 B, 2 ranks", steps(Allreduce, 2, 8, 400_000), Time(1.25)),
    shm("shm-allreduce-8b-8", "allreduce, 8 B, 8 ranks", steps(Allreduce, 8, 8, 10_000), Time(1.25)),
    shm("shm-allreduce-1m-2", "allreduce, 1 MiB, 2 ranks", steps(Allreduce, 2, MIB, 1_000), Speed(1.2)),
    shm("shm-allreduce-1m-8", "allreduce, 1 MiB, 8 ranks", steps(Allreduce, 8, MIB, 100), Speed(1.2)),
    shm("shm-allreduce-25m-2", "allreduce, 25 MiB, 2 ranks", steps(Allreduce, 2, 25 * MIB, 25), Speed(1.2)),
    shm("shm-allreduce-25m-8", "allreduce, 25 MiB, 8 ranks", steps(Allreduce, 8, 25 * MIB, 5), Speed(1.2)),
    shm("shm-alltoall", "alltoall, 1 MiB, 8 ranks", steps(Alltoall, 8, MIB, 300), Speed(1.0)),
    shm("shm-blocks", "blocks, 1,024 of 16 KiB", steps(Blocks, 2, 16 << 10, 50), Speed(1.5)),
    shm("shm-recover-8", "recover, 8 ranks", job(Recover, 8), Speed(1.0)),
    shm("shm-recover-32", "recover, 32 ranks", job(Recover, 32), Speed(1.0)),
    tcp("tcp-mesh-64", "mesh, 64 ranks", job(Mesh, 64), Speed(8.0)),
    tcp("tcp-mesh-128", "mesh, 128 ranks", job(Mesh, 128), Speed(8.0)),
    tcp("tcp-latency", "latency, 8 B", steps(Latency, 2, 8, 20_000), Time(1.0)),
    tcp("tcp-stream-8", "stream, 8 B", steps(Stream, 2, 8, 1_500), Speed(10.0)),
    tcp("tcp-stream-64k", "stream, 64 KiB", steps(Stream, 2, 64 << 10, 200), Speed(1.0)),
    tcp("tcp-stream-1m", "stream, 1 MiB", steps(Stream, 2, MIB, 20), Speed(1.0)),
    tcp("tcp-barrier-2", "barrier, 2 ranks", steps(Barrier, 2, 0, 25_000), Time(1.05)),
    tcp("tcp-barrier-8", "barrier, 8 ranks", steps(Barrier, 8, 0, 2_000), Time(1.05)),
    tcp("tcp-barrier-32", "barrier, 32 ranks", steps(Barrier, 32, 0, 300), Speed(1.5)),
    tcp("tcp-allreduce-8b-2", "allreduce, 8 B, 2 ranks", steps(Allreduce, 2, 8, 25_000), Time(1.05)),
    tcp("tcp-allreduce-8b-8", "allreduce, 8 B, 8 ranks", steps(Allreduce, 8, 8, 2_000), Time(1.05)),
    tcp("tcp-allreduce-1m-2", "allreduce, 1 MiB, 2 ranks", steps(Allreduce, 2, MIB, 500), Speed(1.0)),
    tcp("tcp-allreduce-1m-8", "allreduce, 1 MiB, 8 ranks", steps(Allreduce, 8, MIB, 60), Speed(1.0)),
    tcp("tcp-allreduce-25m-2", "allreduce, 25 MiB, 2 ranks", steps(Allreduce, 2, 25 * MIB, 15), Speed(1.0)),
    tcp("tcp-allreduce-25m-8", "allreduce, 25 MiB, 8 ranks", steps(Allreduce, 8, 25 * MIB, 4), Speed(1.0)),
    tcp("tcp-alltoall", "alltoall, 1 MiB, 8 ranks", steps(Alltoall, 8, MIB, 100), Speed(1.0)),
    tcp("tcp-blocks", "blocks, 1,024 of 16 KiB", steps(Blocks, 2, 16 << 10, 50), Speed(1.5)),
    Row {
        name: "rails-2",
        title: "stream, 1 MiB, 2 rails of 1 Gbit/s",
        work: striped(&["1gbit"; 2]),
        against: one_rail(2.0, "2 × one rail"),
        target: Speed(0.97),
    },
    Row {
        name: "rails-4",
        title: "stream, 1 MiB, 4 rails of 1 Gbit/s",
        work: striped(&["1gbit"; 4]),
        against: one_rail(4.0, "4 × one rail"),
        target: Speed(0.97),
    },
    Row {
        name: "rails-uneven",
        title: "stream, 1 MiB, 1 Gbit/s + 200 Mbit/s",
        work: striped(&["1gbit", "200mbit"]),
        against: one_rail(1.2, "1.2 × one rail"),
        target: Speed(0.90),
    },
    Row {
        name: "rails-allreduce",
        title: "allreduce, 64 MiB, 4 hosts with 2 ranks and 2 rails of 1 Gbit/s",
        work: Work { hosts: 4, rails: &["1gbit"; 2], ..steps(Allreduce, 8, 64 * MIB, 4) },
        // Each host has to send 2 × 3/4 of the vector, and its rails carry 2,000 bits in a microsecond.
        against: Against::Links(1.5 * (64 * MIB * 8) as f64 / 2_000.0),
        target: Speed(0.90),
    },
    Row {
        name: "rails-blocks",
        title: "blocks, 1,024 of 16 KiB, 4 rails of 1 Gbit/s",
        work: Work { hosts: 2, rails: &["1gbit"; 4], ..steps(Blocks, 2, 16 << 10, 30) },
        against: Against::Links((16 * MIB * 8) as f64 / 4_000.0),
        target: Speed(0.90),
    },
    Row {
        name: "start-2048",
        title: "start, 2,048 ranks",
        work: job(Start, 2048),
        against: Against::Itself { work: job(Start, 256), times: 1.0, label: "256 ranks" },
        target: Time(12.0),
    },
    encrypted("encrypted-latency", "latency, 8 B", steps(Latency, 2, 8, 20_000), Time(1.15)),
    encrypted("encrypted-stream", "stream, 1 MiB", steps(Stream, 2, MIB, 20), Speed(0.5)),
    encrypted("encrypted-mesh", "mesh, 64 ranks", job(Mesh, 64), Time(2.5)),
    Row {
        name: "encrypted-rails",
        title: "stream, 1 MiB, 4 rails of 1 Gbit/s",
        work: Work { settings: ENCRYPTED, ..striped(&["1gbit"; 4]) },
        against: one_rail(4.0, "4 × one rail, unencrypted"),
        target: Speed(0.97),
    },
];

#[test]
fn a_word_picks_the_rows_that_have_it_whole() {
    let picked = |word| ROWS.iter().filter(|row| row.is_named(word)).map(|row| row.name).collect::<Vec<_>>();
    assert_eq!(picked("stream-8"), ["shm-stream-8", "tcp-stream-8"]);
    assert_eq!(picked("tcp-allreduce-1m"), ["tcp-allreduce-1m-2", "tcp-allreduce-1m-8"]);
    assert!(picked("stream-6").is_empty() && ROWS.iter().all(|row| picked(row.name) == [row.name]));
}
