//! Barrier, broadcast and allgather.

use wireup_barrier::{Allgather, Barrier, Broadcast, Bytes};
use wireup_core::{Error, ErrorKind, Phase, Rank};

use super::{Group, Timed};
use crate::Request;
use crate::collectives::Machine;
use crate::engine::Engine;
use crate::handover::Engine as _;
use crate::request::Ticket;
use crate::watch::Subject;

/// # Collectives
///
/// Every rank must call the same collectives in the same order. They never wait behind messages that the application
/// has not taken. One that needs a rank which has left or failed fails the whole group, under any policy.
///
/// One that [times out](Group::within) has been entered, and goes on in the background. If this rank's next collective
/// is of the same kind, timed, untimed or posted, it takes that one up again. With other bytes it is
/// [`ErrorKind::Usage`].
///
/// Broadcast and allgather are meant for what start-up exchanges, such as ids and addresses. They are not tuned for
/// bulk data, and always travel over TCP.
///
/// ```
/// # wireup_group::doctest_ranks(3, |group| {
/// let names = group.allgather("x".repeat(group.rank().index()).as_bytes())?;
/// assert_eq!(names, [&b""[..], b"x", b"xx"]);
///
/// let mut barrier = group.post_barrier();
/// // Work that needs no other rank goes here.
/// barrier.wait()
/// # });
/// ```
impl Group {
    /// Waits until every rank has entered this barrier.
    pub fn barrier(&self) -> Result<(), Error> {
        self.untimed().barrier()
    }

    /// Gives every rank the `bytes` of `root`. Those of the other ranks are ignored.
    pub fn broadcast(&self, root: Rank, bytes: &[u8]) -> Result<Vec<u8>, Error> {
        self.untimed().broadcast(root, bytes)
    }

    /// Gives every rank the `bytes` of all, in order of rank. Their lengths may differ.
    pub fn allgather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        self.untimed().allgather(bytes)
    }

    /// Enters a barrier now, to wait for it later. Up to 4,096 collectives may be posted.
    pub fn post_barrier(&self) -> Request<()> {
        self.post_collective(self.barrier_machine(), &[])
    }

    /// The posted form of [`broadcast`](Group::broadcast).
    pub fn post_broadcast(&self, root: Rank, bytes: &[u8]) -> Request<Vec<u8>> {
        let bytes = self.own_share(root, bytes);
        self.post_collective(self.broadcast_machine(root, bytes), bytes)
    }

    /// The posted form of [`allgather`](Group::allgather).
    pub fn post_allgather(&self, bytes: &[u8]) -> Request<Vec<Vec<u8>>> {
        self.post_collective(self.allgather_machine(bytes), bytes)
    }

    fn barrier_machine(&self) -> Result<Machine, Error> {
        let mut barrier = Barrier::new(self.rank().0, self.size()).map_err(misuse)?;
        barrier.enter().map_err(misuse)?;
        Ok(Machine::Barrier(barrier))
    }

    fn own_share<'a>(&self, root: Rank, bytes: &'a [u8]) -> &'a [u8] {
        if root == self.rank() { bytes } else { &[] }
    }

    fn broadcast_machine(&self, root: Rank, bytes: &[u8]) -> Result<Machine, Error> {
        let bytes = self.copy_to_send(bytes)?;
        Ok(Machine::Broadcast(Broadcast::new(self.rank().0, self.size(), root.0, bytes).map_err(misuse)?, root))
    }

    fn allgather_machine(&self, bytes: &[u8]) -> Result<Machine, Error> {
        self.check_length(bytes.len())?;
        Ok(Machine::Allgather(Allgather::new(self.rank().0, self.size(), bytes).map_err(misuse)?))
    }

    fn post_collective<T: Output>(&self, machine: Result<Machine, Error>, given: &[u8]) -> Request<T> {
        fn finish<T: Output>(engine: &mut Engine, ticket: &mut Ticket) -> Option<Result<T, Error>> {
            let Subject::Collective(number) = ticket.subject else { return None };
            Some(engine.collectives.take(number)?.map(T::from_parts))
        }
        let posted = self.shared.handover.with(|engine| {
            let number = engine.collectives.post(machine?, given, None);
            engine.flush();
            number
        });
        match posted {
            Ok(number) => Request::new(&self.shared, Subject::Collective(number), None, finish),
            Err(error) => Request::refused(&self.shared, Subject::Collective(0), error),
        }
    }
}

impl Timed<'_> {
    /// [`Group::barrier`].
    pub fn barrier(self) -> Result<(), Error> {
        self.run(self.group.barrier_machine()?, &[])
    }

    /// [`Group::broadcast`].
    pub fn broadcast(self, root: Rank, bytes: &[u8]) -> Result<Vec<u8>, Error> {
        let bytes = self.group.own_share(root, bytes);
        self.run(self.group.broadcast_machine(root, bytes)?, bytes)
    }

    /// [`Group::allgather`].
    pub fn allgather(self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        self.run(self.group.allgather_machine(bytes)?, bytes)
    }

    fn run<T: Output>(self, machine: Machine, given: &[u8]) -> Result<T, Error> {
        let (shared, kind) = (&self.group.shared, machine.kind());
        // Posted and waited for under one lock: between two, it would look like work left to the standby thread.
        let (mut machine, mut posted) = (Some(machine), None);
        let result = shared.block(self.limit, Subject::Collective(u64::MAX), |engine| {
            if let Some(machine) = machine.take() {
                match engine.collectives.post(machine, given, self.limit.patience()) {
                    Ok(number) => posted = Some(number),
                    Err(error) => return Some(Err(error)),
                }
                engine.flush();
            }
            engine.collectives.take(posted?)
        });
        if let (Err(_), Some(number)) = (&result, posted) {
            shared.handover.with(|engine| engine.collectives.interrupt(number, kind, given));
        }
        result?.map(T::from_parts)
    }
}

fn misuse(error: wireup_barrier::Error) -> Error {
    Error::new(ErrorKind::Usage, Phase::Collective, error.to_string())
}

/// What a collective yields.
trait Output {
    fn from_parts(parts: Vec<Bytes>) -> Self;
}

impl Output for () {
    fn from_parts(_: Vec<Bytes>) {}
}

impl Output for Vec<u8> {
    fn from_parts(mut parts: Vec<Bytes>) -> Vec<u8> {
        parts.pop().unwrap_or_default().into()
    }
}

impl Output for Vec<Vec<u8>> {
    fn from_parts(parts: Vec<Bytes>) -> Vec<Vec<u8>> {
        parts.iter().map(|part| part.to_vec()).collect()
    }
}
