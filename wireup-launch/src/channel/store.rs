//! The TCP store of torchrun's agent, which has already taken `MASTER_PORT`.
//!
//! The store outlives a restart, and nodes count restarts differently, so no key can be named after the attempt and a
//! value found under a fixed key may be a dead rank's. Instead each rank draws a ticket from a counter, and rank 0
//! answers each ticket under a key of its own. An answer is therefore always younger than the rank that reads it.

use std::io;
use std::time::{Duration, Instant};

use super::failure::Failure;
use super::offer::MAX_OFFER_BYTES;
use super::wait::{Backoff, Deadline, Server, Stop};
use super::wire::{Wire, describe, resolve};
use crate::address::RootAddress;

// The protocol is PyTorch's own: an opcode, integers in native order, and strings behind a 64-bit length.
const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const WAIT: u8 = 6;
const MAGIC: u32 = 0x3C85_F7CE;
const STOP_WAITING: u8 = 0;

/// For one address, and for one round of answers; the second bounds how long dropping the [`Server`] takes.
const PATIENCE: Duration = Duration::from_secs(3);
const MAX_ANSWERS_PER_ROUND: i64 = 1024;

/// Answers tickets with `offer` until the server is dropped.
pub(crate) fn publish(
    address: &RootAddress,
    prefix: &str,
    offer: String,
    deadline: Deadline,
) -> Result<Server, Failure> {
    let mut store = Store::connect(address, prefix, deadline)?;
    let answered = store.add("answered", 0, deadline).map_err(|error| failed(address, &error))?;
    Server::spawn(move |stop| {
        if let Err(error) = store.serve(answered, &offer, &stop) {
            tracing::warn!("torchrun's store {}; ranks that come later will not find rank 0", describe(&error));
        }
    })
}

pub(crate) fn fetch(address: &RootAddress, prefix: &str, deadline: Deadline) -> Result<String, Failure> {
    let mut store = Store::connect(address, prefix, deadline)?;
    let ticket = store.add("tickets", 1, deadline).map_err(|error| failed(address, &error))?;
    match store.wait_for(&ticket.to_string(), deadline) {
        Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(Failure::NoRoot(format!(" (store at {address})"))),
        answer => answer.map_err(|error| failed(address, &error)),
    }
}

fn failed(address: &RootAddress, error: &io::Error) -> Failure {
    Failure::Launcher(format!("the store at {address} (MASTER_ADDR, MASTER_PORT) {}", describe(error)))
}

struct Store {
    wire: Wire,
    prefix: String,
}

impl Store {
    fn connect(address: &RootAddress, prefix: &str, deadline: Deadline) -> Result<Store, Failure> {
        let backoff = Backoff::until(deadline);
        loop {
            let dialled = resolve(&address.host, deadline).and_then(|candidates| {
                let mut last = Err(io::ErrorKind::NotFound.into());
                for mut candidate in candidates {
                    candidate.set_port(address.port);
                    last = last.or_else(|_| Wire::connect(candidate, deadline.min(Deadline::after(PATIENCE))));
                }
                let mut wire = last?;
                wire.write(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat(), deadline)?;
                Ok(wire)
            });
            match dialled {
                Ok(wire) => return Ok(Store { wire, prefix: prefix.to_owned() }),
                Err(_) if backoff.pause() => {}
                Err(error) => return Err(failed(address, &error)),
            }
        }
    }

    fn serve(&mut self, mut answered: i64, offer: &str, stop: &Stop) -> io::Result<()> {
        let mut last_ticket = Instant::now();
        loop {
            let Some(tickets) = self.count_tickets(stop)? else { return Ok(()) };
            let upto = tickets.min(answered.saturating_add(MAX_ANSWERS_PER_ROUND));
            if upto > answered {
                let sets = (answered + 1..=upto).map(|ticket| self.set(&ticket.to_string(), offer));
                let mut batch: Vec<u8> = sets.flatten().collect();
                batch.extend(self.set("answered", &upto.to_string()));
                self.wire.write(&batch, Deadline::after(PATIENCE))?;
                (answered, last_ticket) = (upto, Instant::now());
            }
            if !stop.pause((last_ticket.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(200))) {
                return Ok(());
            }
        }
    }

    /// Waits for the answer for as long as the server runs: a busy store is not a dead one.
    fn count_tickets(&mut self, stop: &Stop) -> io::Result<Option<i64>> {
        self.send_add("tickets", 0, Deadline::after(PATIENCE))?;
        while stop.pause(Duration::ZERO) {
            match self.number(Deadline::after(Duration::from_millis(100))) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {}
                number => return number.map(Some),
            }
        }
        Ok(None)
    }

    fn key(&self, name: &str) -> Vec<u8> {
        string(&format!("{}/{name}", self.prefix))
    }

    fn set(&self, name: &str, value: &str) -> Vec<u8> {
        [vec![SET], self.key(name), string(value)].concat()
    }

    fn send_add(&mut self, name: &str, amount: i64, deadline: Deadline) -> io::Result<()> {
        self.wire.write(&[&[ADD][..], &self.key(name), &amount.to_ne_bytes()].concat(), deadline)
    }

    fn add(&mut self, name: &str, amount: i64, deadline: Deadline) -> io::Result<i64> {
        self.send_add(name, amount, deadline)?;
        self.number(deadline)
    }

    /// A count or a length. Text from some other kind of server makes a number far out of range.
    fn number(&mut self, deadline: Deadline) -> io::Result<i64> {
        let number = self.wire.read(8, deadline)?.try_into().map_or(-1, i64::from_ne_bytes);
        if (0..=i64::from(u32::MAX)).contains(&number) { Ok(number) } else { Err(foreign()) }
    }

    fn wait_for(&mut self, name: &str, deadline: Deadline) -> io::Result<String> {
        self.wire.write(&[&[WAIT][..], &1u64.to_ne_bytes(), &self.key(name)].concat(), deadline)?;
        if self.wire.read(1, deadline)? != [STOP_WAITING] {
            return Err(foreign());
        }
        self.wire.write(&[vec![GET], self.key(name)].concat(), deadline)?;
        let len = usize::try_from(self.number(deadline)?).ok().filter(|&len| len <= MAX_OFFER_BYTES);
        String::from_utf8(self.wire.read(len.ok_or_else(foreign)?, deadline)?).map_err(|_| foreign())
    }
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}

fn foreign() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it does not speak the protocol of PyTorch 2.2 or later")
}
