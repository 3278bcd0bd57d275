//! Asking a rank of a job how it is doing.

use crate::codec::{PutRanks, ReadRanks};
use crate::roster::MAX_RANKS;
use crate::survey::answers::Answers;
use wireup_core::internal::Purpose;
use wireup_core::internal::{Decoded, MAX_NAME_BYTES, Put, Reader};
use wireup_core::internal::{Hub, sleep_time};
use wireup_core::internal::{HubRole, Identity, Notice};
use wireup_core::{Config, ConnectionId, Error, ErrorKind, Phase, Rank, Status, Transport};

/// The most ranks whose hosts a status gives.
pub(crate) const MAX_HOSTS: usize = 1024;

pub(crate) fn encode(status: &Status) -> Vec<u8> {
    let mut out = Vec::new();
    out.text(&status.job, MAX_NAME_BYTES)
        .text(&status.attempt, MAX_NAME_BYTES)
        .maybe_rank(status.rank)
        .u32(status.size);
    out.short(status.phase.code().as_bytes()).u64(status.collective.unwrap_or(0));
    for set in [&status.present, &status.missing, &status.left, &status.failed, &status.not_entered] {
        out.ranks(set);
    }
    out.flag(status.error.is_some());
    if let Some(error) = &status.error {
        out.error(error);
    }
    out.u16(status.hosts.len() as u16);
    for (rank, host) in &status.hosts {
        out.u32(rank.0).text(host, MAX_NAME_BYTES);
    }
    let Status { waits, rails_down: rails, rates, .. } = status.clone();
    // The two sets have no use of their own here.
    let survey = Answers { answered: status.silent.clone(), waiting: status.culprits.clone(), waits, rails, rates };
    if survey != Answers::default() {
        survey.encode(out.flag(true));
        out.u16(status.cycle.len() as u16);
        status.cycle.iter().for_each(|rank| _ = out.u32(rank.0));
    }
    out
}

pub(crate) fn decode(bytes: &[u8]) -> Decoded<Status> {
    let reader = &mut Reader(bytes);
    let (job, attempt) = (reader.text(MAX_NAME_BYTES)?, reader.text(MAX_NAME_BYTES)?);
    let mut status = Status::new(job, attempt, reader.maybe_rank()?, reader.u32()?.min(MAX_RANKS), reader.phase()?);
    status.collective = Some(reader.u64()?).filter(|&number| number > 0);
    for set in [&mut status.present, &mut status.missing, &mut status.left, &mut status.failed, &mut status.not_entered]
    {
        *set = reader.ranks(MAX_RANKS)?;
    }
    status.error = reader.flag()?.then(|| reader.error(MAX_RANKS)).transpose()?;
    for _ in 0..reader.u16()? {
        status.hosts.insert(Rank(reader.u32()?), reader.text(MAX_NAME_BYTES)?);
    }
    if reader.flag().unwrap_or(false) {
        let Answers { answered, waiting, waits, rails, rates } = Answers::decode(reader, MAX_RANKS)?;
        (status.silent, status.culprits) = (answered, waiting);
        (status.waits, status.rails_down, status.rates) = (waits, rails, rates);
        status.cycle = (0..reader.u16()?).map(|_| reader.u32().map(Rank)).collect::<Decoded<_>>()?;
    }
    Ok(status)
}

/// One question to one rank. To connect is to ask.
pub struct StatusQuery<T> {
    transport: T,
    hub: Hub<()>,
    connection: ConnectionId,
}

impl<T: Transport> StatusQuery<T> {
    /// Asks whoever listens at one of `locators`. Of `config`, only the secret and the timeout matter.
    pub fn new(mut transport: T, config: Config, locators: Vec<Vec<u8>>) -> Result<StatusQuery<T>, Error> {
        let timeout = config.timeout;
        let mut hub = Hub::new(&mut transport, config, (), HubRole::First)?;
        let connection = hub.open_brief(Purpose::Status, Identity::whoever(&locators), timeout);
        Ok(StatusQuery { transport, hub, connection })
    }

    /// Waits for the answer.
    pub fn run(mut self) -> Result<Status, Error> {
        let fail = |kind: ErrorKind, text: &str| Err(Error::new(kind, Phase::Connect, text));
        let deadline = self.transport.now() + self.hub.config().timeout;
        loop {
            let now = self.transport.now();
            self.hub.set_now(now);
            self.hub.poll(false, &mut self.transport);
            self.hub.flush(&mut self.transport);
            while let Some((_, _, notice)) = self.hub.poll_notice() {
                match notice {
                    Notice::Control(bytes) => {
                        return decode(&bytes)
                            .or_else(|why| fail(ErrorKind::Protocol, &format!("the answer is malformed: {why}")));
                    }
                    Notice::Ended(ending) if ending.cause.is_orderly() => {
                        return fail(ErrorKind::PeerLeft, "the process there is closing, or is in no group");
                    }
                    Notice::Ended(ending) => return Err(ending.error(&ending.peer.title())),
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
