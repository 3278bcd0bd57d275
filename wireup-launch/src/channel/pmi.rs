//! The PMI-1 wire protocol: lines of `key=value` on an inherited socket, one answer to each.

use std::io;
use std::sync::Mutex;

use super::at_exit;
use super::failure::Failure;
use super::wait::{Backoff, Deadline};
use super::wire::{Wire, describe};
use crate::errors::quoted;
use crate::inherited::duplicate_socket;

/// Each look-up of a name is a call to the one `srun` or `mpiexec` process, so larger jobs use the barrier.
pub(crate) const MAX_POLLING_RANKS: u32 = 1024;
const MAX_SPACE_BYTES: usize = 256;

/// The launcher allows one session for the life of a process.
static SESSION: Mutex<Option<Session>> = Mutex::new(None);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    /// `publish_name` and `lookup_name`, which wait for no other rank. Servers need not implement them.
    Names,
    /// `put`, `barrier_in` and `get`. A rank that never comes stalls the barrier, and cannot be named.
    Barrier,
}

/// Publishes `offer`, or with `None` fetches it.
pub(crate) fn exchange(
    fd: i32,
    mode: Mode,
    group: u32,
    offer: Option<&str>,
    deadline: Deadline,
) -> Result<String, Failure> {
    let busy = |_| Failure::Launcher("another thread is joining a group; join them one after another".to_owned());
    let mut session = SESSION.try_lock().map_err(busy)?;
    let session = match &mut *session {
        Some(session) => session,
        none => {
            let socket = duplicate_socket(fd).map_err(|why| Failure::NoChannel(format!("PMI_FD=\"{fd}\" {why}")))?;
            at_exit::finalize_at_exit(finalize);
            none.insert(Session::new(Wire::new(socket)))
        }
    };
    session.exchange(mode, group, offer, deadline)
}

fn finalize(deadline: Deadline) {
    if let Some(mut session) = SESSION.try_lock().ok().and_then(|mut session| session.take()) {
        let _ = session.call("finalize", "", "finalize_ack", deadline);
    }
}

pub(crate) struct Session {
    wire: Wire,
    /// The name of the job's key-value space, once `init` has been answered.
    space: Option<String>,
    /// After a call has failed, a late answer to it could be taken for the next one's.
    broken: Option<Failure>,
}

impl Session {
    pub(crate) fn new(wire: Wire) -> Session {
        Session { wire, space: None, broken: None }
    }

    pub(crate) fn exchange(
        &mut self,
        mode: Mode,
        group: u32,
        offer: Option<&str>,
        deadline: Deadline,
    ) -> Result<String, Failure> {
        let space = self.open(deadline)?;
        // Hydra can be pointed at a name server that several jobs share.
        let service = format!("service=wireup-{group}-{space}");
        let key = format!("kvsname={space} key=wireup-{group}");
        match (mode, offer) {
            (Mode::Names, Some(offer)) => {
                self.demand("publish_name", &format!("{service} port={offer}"), "publish_result", deadline)?;
                Ok(offer.to_owned())
            }
            (Mode::Names, None) => self.look_up(&service, deadline),
            (Mode::Barrier, _) => {
                if let Some(offer) = offer {
                    self.demand("put", &format!("{key} value={offer}"), "put_result", deadline)?;
                }
                self.demand("barrier_in", "", "barrier_out", deadline)?;
                Ok(self.demand("get", &key, "get_result", deadline)?.get("value").unwrap_or_default().to_owned())
            }
        }
    }

    fn open(&mut self, deadline: Deadline) -> Result<String, Failure> {
        if let Some(space) = &self.space {
            return Ok(space.clone());
        }
        self.demand("init", "pmi_version=1 pmi_subversion=1", "response_to_init", deadline)?;
        let reply = self.demand("get_my_kvsname", "", "my_kvsname", deadline)?;
        let space = reply.get("kvsname").filter(|space| (1..=MAX_SPACE_BYTES).contains(&space.len()));
        let space = space.ok_or_else(|| Failure::Launcher("the PMI server gave no usable kvsname".to_owned()))?;
        Ok(self.space.insert(space.to_owned()).clone())
    }

    fn look_up(&mut self, service: &str, deadline: Deadline) -> Result<String, Failure> {
        let backoff = Backoff::until(deadline);
        loop {
            let reply = self.call("lookup_name", service, "lookup_result", deadline.with_grace())?;
            match reply.get("port") {
                Some(offer) if reply.is_success() => return Ok(offer.to_owned()),
                _ if backoff.pause() => {}
                _ => return Err(Failure::NoRoot(String::new())),
            }
        }
    }

    /// A call that has to succeed.
    fn demand(&mut self, command: &str, fields: &str, answer: &str, deadline: Deadline) -> Result<Reply, Failure> {
        let reply = self.call(command, fields, answer, deadline)?;
        if reply.is_success() {
            return Ok(reply);
        }
        let why = reply.get("msg").or(reply.get("info")).or(reply.get("rc")).unwrap_or_default();
        Err(Failure::Launcher(format!("the PMI server refused {command}: {}", quoted(why))))
    }

    fn call(&mut self, command: &str, fields: &str, answer: &str, deadline: Deadline) -> Result<Reply, Failure> {
        if let Some(failure) = &self.broken {
            return Err(failure.clone());
        }
        // Slurm takes one read for one command, so each is written whole and only after the last was answered.
        let line = format!("cmd={command}{}{fields}\n", if fields.is_empty() { "" } else { " " });
        let reply = self.wire.write(line.as_bytes(), deadline).and_then(|()| self.wire.read_line(deadline)).map(Reply);
        let why = match reply {
            Ok(reply) if reply.get("cmd") == Some(answer) => return Ok(reply),
            Ok(reply) => {
                format!("the PMI server answered {command} with {}", quoted(reply.get("cmd").unwrap_or(&reply.0)))
            }
            Err(error) if command == "barrier_in" && error.kind() == io::ErrorKind::TimedOut => {
                "the PMI barrier did not end in time: a rank never reached it, and PMI cannot say which".to_owned()
            }
            Err(error) if command == "init" && error.kind() != io::ErrorKind::TimedOut => {
                let cause = "it has died, or this rank's one session was used up by an earlier program";
                let why = format!("the PMI server {} at init: {cause}", describe(&error));
                return Err(self.broken.insert(Failure::NoChannel(why)).clone());
            }
            Err(error) => format!("the PMI server {} at {command}", describe(&error)),
        };
        Err(self.broken.insert(Failure::Launcher(why)).clone())
    }
}

/// One line from the server.
pub(crate) struct Reply(pub(crate) String);

impl Reply {
    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
    }

    /// Hydra reports in `rc`; Slurm's name service reports in `info` alone.
    pub(crate) fn is_success(&self) -> bool {
        self.get("rc").map_or_else(|| self.get("info").is_none_or(|info| info == "ok"), |rc| rc == "0")
    }
}
