//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};

const AFTER_HELP: &str = "\
Settings come from the launcher (srun, mpirun, mpiexec, torchrun), or from:
  WIREUP_RANK, WIREUP_SIZE  This rank, and how many there are
  WIREUP_ROOT               host:port at which rank 0 listens
  WIREUP_JOIN               host:port,... of members, to join a running group
  WIREUP_JOB                Keeps jobs apart
  WIREUP_ATTEMPT            Keeps restarts of one job apart
  WIREUP_SECRET             What both ends of every connection must know
  WIREUP_ENCRYPTION         on or off (the default); on needs the secret
  WIREUP_TRANSPORT          tcp (the default), verbs or ucx
  WIREUP_INTERFACES         Name prefixes or subnets; ^ excludes, = is exact
  WIREUP_RDMA_DEVICES       name[:port],...
  WIREUP_RDMA_*             TRAFFIC_CLASS, SERVICE_LEVEL, PKEY, GID, RETRY_TIME,
                            RELAXED_ORDERING [as NCCL_IB_* hint]
  WIREUP_LISTEN_PORTS       A range, such as 40000-40100
  WIREUP_ADVERTISE          host[:ports],... that lead here, if on no interface
  WIREUP_TIMEOUT            For start-up, closing and all of check [10m]
  WIREUP_PEER_TIMEOUT       Silence after which a peer counts as dead [30s]
  WIREUP_HOSTFILE           Where ranks should be; by itself, gives rank and root
  WIREUP_LOG                Logs to standard error: info, debug or trace

Exit status: 0 success, 1 the job failed, 2 wrong usage or settings.";

/// Proves the links of a distributed job, and says what is in the way
#[derive(Debug, Parser)]
#[command(name = "wireup", version, after_help = AFTER_HELP, arg_required_else_help = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Test every rail of every host, and name what is wrong
    Check(Check),
    /// Measure one workload, and print one line
    Bench(Bench),
    /// Stay up as one rank, outlive ranks that die, and admit their replacements
    Watch(Watch),
    /// Start N ranks of a program on this machine
    Run(Run),
    /// List interfaces, RDMA ports and UCX transports, used or not
    Devices {
        /// Print one line of JSON
        #[arg(long)]
        json: bool,
    },
    /// Ask a job who is missing or failed, and who waits for whom
    Status {
        /// host:port of any rank [default: this user's jobs here]
        address: Option<String>,
        /// Print one line of JSON for each job
        #[arg(long)]
        json: bool,
    },
    /// Print a script that completes this command in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder, for a package
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

/// More processes than a machine will run, so that a slip of the finger is refused and not tried.
const MAX_LOCAL_RANKS: i64 = 65_536;

#[derive(Debug, Args)]
pub struct Check {
    /// Start N ranks here, instead of being one rank of a job
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_LOCAL_RANKS))]
    pub ranks: Option<u32>,
    /// Print one line of JSON from each rank
    #[arg(long)]
    pub json: bool,
    /// Measure each host's throughput on each rail too
    #[arg(long)]
    pub bandwidth: bool,
    /// Fail on any unusable rail, even if every pair has a path
    #[arg(long)]
    pub strict: bool,
    /// Test each host against K others, or `all` [default: all, but 8 above 32 hosts]
    #[arg(long, value_name = "K", value_parser = peers)]
    pub peers: Option<Peers>,
    /// Fail where a host has fewer working rails
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub expect_rails: Option<u32>,
    /// Fail where a host has a slower rail, as in 200Mbit/s; implies --bandwidth
    #[arg(long, value_name = "RATE", value_parser = rate)]
    pub min_bandwidth: Option<f32>,
    /// Write the hosts at fault, one a line
    #[arg(long, value_name = "FILE")]
    pub bad_hosts: Option<PathBuf>,
    /// Write one JSON document for the whole job
    #[arg(long, value_name = "FILE")]
    pub summary: Option<PathBuf>,
    /// Write one HTML page with the verdict and heat maps
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peers {
    All,
    Some(u32),
}

fn peers(text: &str) -> Result<Peers, &'static str> {
    match text.trim().parse() {
        Ok(peers @ 1..) => Ok(Peers::Some(peers)),
        _ if text.trim().eq_ignore_ascii_case("all") => Ok(Peers::All),
        _ => Err("it is a number from 1, or all"),
    }
}

/// Bytes a second. Bits and bytes differ only in the case of a letter, so a spelling that could be either is refused.
fn rate(text: &str) -> Result<f32, &'static str> {
    let (number, unit) = text.trim().split_at(text.trim().find(char::is_alphabetic).unwrap_or(0));
    let prefix = unit.chars().next().and_then(|first| "KMGT".find(first.to_ascii_uppercase()));
    let (scale, unit) = prefix.map_or((1.0, unit), |index| (1000f32.powi(index as i32 + 1), &unit[1..]));
    let bits = match (unit, unit.to_ascii_lowercase().as_str()) {
        ("B/s", _) | (_, "byte/s" | "bytes/s") => 8.0,
        ("b/s" | "bps", _) | (_, "bit" | "bit/s" | "bits/s") => 1.0,
        _ => return Err("it needs a number and a unit, as in 200Mbit/s, 2.5Gbps or 100MB/s"),
    };
    let rate = number.trim().parse::<f32>().map(|number| number * scale * bits / 8.0);
    rate.ok().filter(|rate| rate.is_normal() && *rate > 0.0).ok_or("it needs a number above 0, as in 2.5Gbit/s")
}

#[derive(Debug, Args)]
pub struct Bench {
    /// Start N ranks here, instead of being one rank of a job
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_LOCAL_RANKS))]
    pub ranks: Option<u32>,
    pub workload: Workload,
    /// Size of a message, a block, or each rank's vector
    #[arg(long, value_name = "B", default_value_t = 8)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(0..=1 << 32))]
    pub bytes: usize,
    /// Steps to time
    #[arg(long, value_name = "S", default_value_t = 1000, value_parser = value_parser!(u64).range(1..1 << 48))]
    pub steps: u64,
    /// Steps to run first, untimed
    #[arg(long, value_name = "S", default_value_t = 10)]
    pub warmup: u64,
    /// Messages in one step of stream
    #[arg(long, value_name = "W", default_value_t = 64, value_parser = value_parser!(u32).range(1..=4096))]
    pub window: u32,
    /// Report the median step, and not the mean
    #[arg(long)]
    pub median: bool,
    /// Check every byte, and the order
    #[arg(long)]
    pub verify: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    /// Join with lazy links, barrier, close: wall time
    Start,
    /// Each rank sends to every other, barrier, close: wall time
    Mesh,
    /// Ping-pong between ranks 0 and 1: half a round trip
    Latency,
    /// Windows of messages from rank 0 to rank 1: the rate
    Stream,
    /// Barriers back to back: the time of one
    Barrier,
    /// A sum of f32 from one buffer into another: the time of one
    Allreduce,
    /// Each rank's bytes are dealt evenly to all ranks: the time of one
    Alltoall,
    /// The last rank kills itself: the time until the others have summed among themselves
    Recover,
    /// Rank 0 reads 1,024 scattered blocks from rank 1's memory: the time of all
    Blocks,
}

#[derive(Debug, Args)]
pub struct Watch {
    /// Print one line of JSON from each rank, for each generation
    #[arg(long)]
    pub json: bool,
    /// Serve this rank's counters to Prometheus, at this address alone
    #[arg(long, value_name = "HOST:PORT")]
    pub metrics: Option<String>,
}

#[derive(Debug, Args)]
pub struct Run {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_LOCAL_RANKS))]
    pub ranks: u32,
    /// Time from telling ranks to end to killing them
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = grace)]
    pub grace: Duration,
    /// Leave the other ranks alone when one fails
    #[arg(long)]
    pub keep_going: bool,
    /// Also start a rank that fails again, at most N times in all
    #[arg(long, value_name = "N")]
    pub restart: Option<u32>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    pub program: Vec<OsString>,
}

fn grace(text: &str) -> Result<Duration, wireup_group::Error> {
    if matches!(text, "0" | "0s") { Ok(Duration::ZERO) } else { wireup_group::internal::parse_duration(text) }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_definition_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn a_rate_is_read_as_people_write_it_unless_that_is_ambiguous() {
        for text in ["200Mbit/s", " 200 mbit ", "0.2Gbps", "25MB/s", "200000 kb/s", "200000000bit/s"] {
            assert_eq!(rate(text), Ok(25e6), "{text}");
        }
        for text in ["200", "200M", "200MBPS", "2,5Gbit/s", "0Gbit/s", "-1Gbit/s", "Gbit/s", "1é", ""] {
            assert!(rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn flags_after_the_program_are_the_programs() {
        for line in ["wireup run -n 2 -- app -n 3 --help", "wireup run -n 2 app -n 3 --help"] {
            let Command::Run(run) = Cli::parse_from(line.split(' ')).command else { panic!("not run") };
            assert_eq!((run.ranks, run.program), (2, ["app", "-n", "3", "--help"].map(OsString::from).to_vec()));
        }
    }
}
