//! What is measured, and what it must reach.

/// One run of `wireup bench`, or of a peer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Work {
    pub workload: Workload,
    pub ranks: u32,
    pub bytes: u32,
    pub steps: u32,
    /// The rate of each link between two test hosts. None at all means loopback.
    pub rails: &'static [&'static str],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workload {
    Start,
    Mesh,
    Latency,
    Stream,
    Barrier,
}

impl Workload {
    pub fn name(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Mesh => "mesh",
            Self::Latency => "latency",
            Self::Stream => "stream",
            Self::Barrier => "barrier",
        }
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Start | Self::Mesh => "ms",
            Self::Latency | Self::Barrier => "us",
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

pub enum Against {
    /// The fastest of the peers.
    Peers,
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
use Workload::{Barrier, Latency, Mesh, Start, Stream};

pub const fn job(workload: Workload, ranks: u32) -> Work {
    Work { workload, ranks, bytes: 0, steps: 0, rails: &[] }
}

const fn pair(workload: Workload, bytes: u32, steps: u32) -> Work {
    Work { bytes, steps, ..job(workload, 2) }
}

const fn barriers(ranks: u32, steps: u32) -> Work {
    Work { steps, ..job(Barrier, ranks) }
}

const fn striped(rails: &'static [&'static str]) -> Work {
    Work { rails, ..pair(Stream, 1 << 20, 4) }
}

const fn peers(name: &'static str, title: &'static str, work: Work, target: Target) -> Row {
    Row { name, title, work, against: Against::Peers, target }
}

const fn one_rail(times: f64, label: &'static str) -> Against {
    Against::Itself { work: striped(&["1gbit"]), times, label }
}

pub const ROWS: &[Row] = &[
    peers("mesh-64", "mesh, 64 ranks", job(Mesh, 64), Speed(8.0)),
    peers("mesh-128", "mesh, 128 ranks", job(Mesh, 128), Speed(8.0)),
    peers("latency", "latency, 8 B", pair(Latency, 8, 30_000), Time(1.05)),
    peers("stream-8", "stream, 8 B", pair(Stream, 8, 2_000), Speed(10.0)),
    peers("stream-64k", "stream, 64 KiB", pair(Stream, 64 << 10, 300), Speed(1.0)),
    peers("stream-1m", "stream, 1 MiB", pair(Stream, 1 << 20, 30), Speed(1.0)),
    peers("barrier-2", "barrier, 2 ranks", barriers(2, 30_000), Time(1.05)),
    peers("barrier-8", "barrier, 8 ranks", barriers(8, 2_000), Time(1.05)),
    peers("barrier-32", "barrier, 32 ranks", barriers(32, 300), Speed(1.5)),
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
        name: "start-2048",
        title: "start, 2,048 ranks",
        work: job(Start, 2048),
        against: Against::Itself { work: job(Start, 256), times: 1.0, label: "256 ranks" },
        target: Time(12.0),
    },
];
