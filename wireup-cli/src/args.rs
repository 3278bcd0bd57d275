//! The command line.

use std::ffi::OsString;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};

const AFTER_HELP: &str = "\
Settings come from the launcher (srun, mpirun, mpiexec, torchrun), or from:
  WIREUP_RANK, WIREUP_SIZE  This rank, and how many there are
  WIREUP_ROOT               host:port at which rank 0 listens
  WIREUP_JOB                Keeps jobs apart
  WIREUP_ATTEMPT            Keeps restarts of one job apart
  WIREUP_SECRET             What both ends of every connection must know
  WIREUP_TRANSPORT          tcp (the default), verbs or ucx
  WIREUP_INTERFACES         Name prefixes or subnets; ^ excludes, = is exact
  WIREUP_RDMA_DEVICES       name[:port],...
  WIREUP_LISTEN_PORTS       A range, such as 40000-40100
  WIREUP_TIMEOUT            For start-up, closing and all of check [10m]
  WIREUP_PEER_TIMEOUT       Silence after which a peer counts as dead [30s]
  WIREUP_HOSTFILE           Where ranks should be, to name a missing one's host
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
    /// Test every rail between every pair of ranks
    Check(Check),
    /// Measure one workload, and print one line
    Bench(Bench),
    /// Start N ranks of a program on this machine
    Run(Run),
    /// List interfaces, RDMA ports and UCX transports, used or not
    Devices {
        /// Print one line of JSON
        #[arg(long)]
        json: bool,
    },
    /// Ask a job who is present, missing or failed
    Status {
        /// host:port of any rank [default: this user's jobs here]
        address: Option<String>,
        /// Print one line of JSON for each job
        #[arg(long)]
        json: bool,
    },
    /// Print a script that completes this command in a shell
    Completions { shell: clap_complete::Shell },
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
}

#[derive(Debug, Args)]
pub struct Bench {
    /// Start N ranks here, instead of being one rank of a job
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_LOCAL_RANKS))]
    pub ranks: Option<u32>,
    pub workload: Workload,
    /// Size of a message, for latency and stream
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
}

#[derive(Debug, Args)]
pub struct Run {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_LOCAL_RANKS))]
    pub ranks: u32,
    /// Time from telling ranks to end to killing them
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = grace)]
    pub grace: Duration,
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
    fn flags_after_the_program_are_the_programs() {
        for line in ["wireup run -n 2 -- app -n 3 --help", "wireup run -n 2 app -n 3 --help"] {
            let Command::Run(run) = Cli::parse_from(line.split(' ')).command else { panic!("not run") };
            assert_eq!((run.ranks, run.program), (2, ["app", "-n", "3", "--help"].map(OsString::from).to_vec()));
        }
    }
}
