//! What a rank writes down. Each fact is written before the rank goes on, so a killed rank's record is complete too.

use std::io::Write;

use serde::{Deserialize, Serialize};

use crate::plan::Stream;
use crate::sys;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fact {
    Joined,
    /// No receive of this round has been posted before.
    Round(u32),
    /// The send of the message with this number has succeeded.
    Sent(Stream, u32),
    /// A message has arrived, and has every byte of the one with this number.
    Received(Stream, u32),
    Corrupt(String),
    /// It is about to enter the collective of this round.
    Entering(u32),
    /// The collective of this round has succeeded, with the right bytes.
    Collected(u32),
    Closing,
    /// The close has succeeded.
    Closed,
    Failed(Call, Failure),
    /// The main fault is about to happen.
    Struck,
    /// So many connections have been reset.
    Reset(u32),
    /// For people only.
    Note(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Call {
    Join,
    ConnectAll,
    Send(Stream),
    Receive(Stream),
    Collective(u32),
    Close,
}

/// An error of wireup, with its kind and phase by their codes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: String,
    pub phase: String,
    pub blamed: Vec<u32>,
    pub message: String,
}

impl From<&wireup_group::Error> for Failure {
    fn from(error: &wireup_group::Error) -> Failure {
        Failure {
            kind: error.kind().code().into(),
            phase: error.phase().code().into(),
            blamed: error.blamed().iter().map(|rank| rank.0).collect(),
            message: error.message().into(),
        }
    }
}

/// How a rank's process ended.
#[derive(Clone, Debug, PartialEq)]
pub enum End {
    Exited,
    /// By `SIGKILL`, and not from the trial.
    Killed,
    /// With this other status.
    Crashed(String),
    /// It was still there at the end of the trial.
    Remained,
}

/// All that is known of one rank.
#[derive(Clone, Debug)]
pub struct Record {
    /// Each with its time in microseconds, on a clock that all ranks share.
    pub facts: Vec<(u64, Fact)>,
    pub end: End,
}

impl Record {
    /// Reads a rank's output. Any line that is not a fact, such as one of a panic, becomes a note.
    pub fn read(output: &str, end: End) -> Record {
        let mut latest_us = 0;
        let facts = output.lines().map(|line| {
            let (at_us, fact) = serde_json::from_str(line).unwrap_or_else(|_| (latest_us, Fact::Note(line.into())));
            latest_us = at_us;
            (at_us, fact)
        });
        Record { facts: facts.collect(), end }
    }

    pub fn facts(&self) -> impl Iterator<Item = &Fact> {
        self.facts.iter().map(|(_, fact)| fact)
    }

    pub fn time_us(&self, of: &Fact) -> Option<u64> {
        self.facts.iter().find(|(_, fact)| fact == of).map(|&(at_us, _)| at_us)
    }

    pub fn has(&self, fact: &Fact) -> bool {
        self.time_us(fact).is_some()
    }

    pub fn failures(&self) -> impl Iterator<Item = (Call, &Failure)> {
        self.facts()
            .filter_map(|fact| if let Fact::Failed(call, failure) = fact { Some((*call, failure)) } else { None })
    }
}

/// Adds to this process's record, in one write.
pub fn write(fact: Fact) {
    let mut line = serde_json::to_vec(&(sys::clock_us(), fact)).expect("every fact can be written as JSON");
    line.push(b'\n');
    std::io::stdout().write_all(&line).expect("the trial gives each rank a file");
}
