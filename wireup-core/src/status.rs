//! Asking a rank of a job how it is doing.

use std::collections::BTreeMap;

use crate::connection::{End, Notice};
use crate::handshake::Purpose;
use crate::hub::{Hub, sleep_time};
use crate::roster::MAX_RANKS;
use crate::wire::{Decoded, MAX_NAME_BYTES, Put, Reader};
use crate::{Config, ConnectionId, Error, ErrorKind, Phase, Rank, RankSet, Transport};

/// The most ranks whose hosts a status gives.
pub(crate) const MAX_HOSTS: usize = 1024;

/// What one rank knows of its job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The job's name.
    pub job: String,
    /// Its attempt, often empty.
    pub attempt: String,
    /// The rank that answered, if it has one yet.
    pub rank: Option<Rank>,
    /// The size of the group.
    pub size: u32,
    /// What that rank is doing.
    pub phase: Phase,
    /// The ranks that have joined, and have neither left nor failed.
    pub present: RankSet,
    /// The ranks that start-up is waiting for.
    pub missing: RankSet,
    /// The ranks that have closed.
    pub left: RankSet,
    /// The ranks that have failed.
    pub failed: RankSet,
    /// The number, from 1, of a collective that is stalled.
    pub collective: Option<u64>,
    /// The ranks that have not entered it.
    pub not_entered: RankSet,
    /// The hosts, where known, of the first 1,024 ranks that are missing, have failed or have not entered.
    pub hosts: BTreeMap<Rank, String>,
    /// Why the group has failed.
    pub error: Option<Error>,
}

impl Status {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.text(&self.job, MAX_NAME_BYTES).text(&self.attempt, MAX_NAME_BYTES).maybe_rank(self.rank).u32(self.size);
        out.short(self.phase.code().as_bytes()).u64(self.collective.unwrap_or(0));
        for set in [&self.present, &self.missing, &self.left, &self.failed, &self.not_entered] {
            out.ranks(set);
        }
        out.flag(self.error.is_some());
        if let Some(error) = &self.error {
            out.error(error);
        }
        out.u16(self.hosts.len() as u16);
        for (rank, host) in &self.hosts {
            out.u32(rank.0).text(host, MAX_NAME_BYTES);
        }
        out
    }

    pub(crate) fn decode(bytes: &[u8]) -> Decoded<Status> {
        let reader = &mut Reader(bytes);
        Ok(Status {
            job: reader.text(MAX_NAME_BYTES)?,
            attempt: reader.text(MAX_NAME_BYTES)?,
            rank: reader.maybe_rank()?,
            size: reader.u32()?.min(MAX_RANKS),
            phase: reader.phase()?,
            collective: Some(reader.u64()?).filter(|&number| number > 0),
            present: reader.ranks(MAX_RANKS)?,
            missing: reader.ranks(MAX_RANKS)?,
            left: reader.ranks(MAX_RANKS)?,
            failed: reader.ranks(MAX_RANKS)?,
            not_entered: reader.ranks(MAX_RANKS)?,
            error: reader.flag()?.then(|| reader.error(MAX_RANKS)).transpose()?,
            hosts: (0..reader.u16()?)
                .map(|_| Ok((Rank(reader.u32()?), reader.text(MAX_NAME_BYTES)?)))
                .collect::<Decoded<_>>()?,
        })
    }
}

/// One question to one rank. To connect is to ask.
pub struct StatusQuery<T> {
    transport: T,
    hub: Hub,
    connection: ConnectionId,
}

impl<T: Transport> StatusQuery<T> {
    /// Asks whoever listens at one of `locators`. Of `config`, only the secret and the timeout matter.
    pub fn new(mut transport: T, config: Config, locators: Vec<Vec<u8>>) -> Result<StatusQuery<T>, Error> {
        let timeout = config.timeout;
        let mut hub = Hub::new(&mut transport, config, None, false)?;
        let connection = hub.open_brief(Purpose::Status, Hub::whoever(&locators), timeout);
        Ok(StatusQuery { transport, hub, connection })
    }

    /// Waits for the answer.
    pub fn run(mut self) -> Result<Status, Error> {
        let fail = |kind: ErrorKind, text: &str| Err(Error::new(kind, Phase::Connect, text));
        let deadline = self.transport.now() + self.hub.shared.config.timeout;
        loop {
            let now = self.transport.now();
            self.hub.poll(now, false, &mut self.transport);
            self.hub.flush(&mut self.transport);
            while let Some((_, _, notice)) = self.hub.poll_notice().filter(|notice| notice.0 == self.connection) {
                match notice {
                    Notice::Control(bytes) => {
                        return Status::decode(&bytes)
                            .or_else(|why| fail(ErrorKind::Protocol, &format!("the answer is malformed: {why}")));
                    }
                    Notice::Ended { end: End::Failed(error), .. } => return Err(error),
                    Notice::Ended { .. } => {
                        return fail(ErrorKind::PeerLeft, "the process there is closing, or is in no group");
                    }
                    _ => {}
                }
            }
            if now >= deadline {
                let why = self.hub.explain(self.connection, &self.transport);
                return fail(ErrorKind::TimedOut, &format!("no answer in time: {why}"));
            }
            self.transport.wait(sleep_time(now, deadline.min(self.hub.next_deadline()), None));
        }
    }
}
