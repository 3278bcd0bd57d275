//! Barrier, broadcast and allgather.

use wireup_core::{EAGER_BYTES, Error, Rank};
use wireup_job::{Collective, Collectives, Outcome, Shortcut};

use super::{Group, Timed};
use crate::Request;
use crate::engine::Engine;
use crate::handover::Engine as _;
use crate::watch::Subject;

/// # Collectives
///
/// Every rank must call the same collectives in the same order. They never wait behind messages that the application
/// has not taken. One that needs a rank which has left or failed fails the whole group, under any policy. In a
/// [sub-group](Group::split) it fails only the collectives of that.
///
/// Ranks that call different ones, or name different roots, fail the group with a
/// [`Conflict`](crate::ErrorKind::Conflict) that names both calls.
///
/// A broadcast returns without waiting for the verdict, and only ever with the bytes of the root that
/// this rank named. The next barrier, allgather or close waits for it, and so does the 33rd broadcast in a row that
/// some rank has not entered.
///
/// One that [times out](Group::within) has been entered, and goes on in the background. If this rank's next collective
/// is of the same kind, timed, untimed or posted, it takes that one up again. With other bytes it is
/// [`Usage`](crate::ErrorKind::Usage).
///
/// Broadcast and allgather are meant for what start-up exchanges, such as ids and addresses. They are not tuned for
/// bulk data, and never take verbs or UCX. The [collectives on vectors](Group::collective) are.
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
    ///
    /// If they are over the [limit](crate::Builder::max_message_bytes), the root's call is refused and has not entered.
    pub fn broadcast(&self, root: Rank, bytes: &[u8]) -> Result<Vec<u8>, Error> {
        self.untimed().broadcast(root, bytes)
    }

    /// Gives every rank the `bytes` of all, in order of rank. Their lengths may differ, and their total has no limit.
    ///
    /// If one rank's are over the [limit](crate::Builder::max_message_bytes), every rank gets
    /// [`TooLarge`](crate::ErrorKind::TooLarge), which blames that rank, and the group goes on.
    pub fn allgather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        self.untimed().allgather(bytes)
    }

    /// Enters a barrier now, to wait for it later. Up to 4,096 collectives may be posted.
    pub fn post_barrier(&self) -> Request<()> {
        self.post_on_bytes(Ok(Collective::barrier()), |_| Ok(()))
    }

    /// The posted form of [`broadcast`](Group::broadcast).
    pub fn post_broadcast(&self, root: Rank, bytes: &[u8]) -> Request<Vec<u8>> {
        self.post_on_bytes(self.prepare_broadcast(root, bytes), Outcome::into_bytes)
    }

    /// The posted form of [`allgather`](Group::allgather).
    pub fn post_allgather(&self, bytes: &[u8]) -> Request<Vec<Vec<u8>>> {
        self.post_on_bytes(self.prepare_allgather(bytes), Outcome::into_shares)
    }

    fn prepare_broadcast(&self, root: Rank, bytes: &[u8]) -> Result<Collective, Error> {
        let bytes = if root == self.rank() { bytes } else { &[] };
        self.check_length(bytes.len())?;
        Collective::broadcast(root, bytes).map(|collective| self.digested(collective, bytes))
    }

    fn prepare_allgather(&self, bytes: &[u8]) -> Result<Collective, Error> {
        Collective::allgather(bytes, self.facts.max_message_bytes).map(|collective| self.digested(collective, bytes))
    }

    /// Reads a large share now if posting it would, which is done under the lock.
    fn digested(&self, mut collective: Collective, bytes: &[u8]) -> Collective {
        let context = self.shared.view.context();
        let is_interrupted = |engine: &Engine| engine.collectives.get(context).is_some_and(Collectives::is_interrupted);
        if bytes.len() > EAGER_BYTES && self.shared.handover.read(is_interrupted) {
            collective.digest();
        }
        collective
    }

    fn post_on_bytes<T: Default>(
        &self,
        collective: Result<Collective, Error>,
        convert: fn(Outcome) -> Result<T, Error>,
    ) -> Request<T> {
        let context = self.shared.view.context();
        let posted = self.shared.handover.with(|engine| {
            let number = engine.collectives.post(&engine.job, context, collective?, None);
            engine.flush();
            number
        });
        match posted {
            Ok(number) => Request::of_collective(&self.shared, number, convert),
            Err(error) => Request::refused(&self.shared, Subject::Collective(context, 0), error),
        }
    }
}

impl Timed<'_> {
    /// [`Group::barrier`].
    pub fn barrier(self) -> Result<(), Error> {
        let (shared, context) = (&self.group.shared, self.group.shared.view.context());
        let dashed = shared.handover.dash(
            (&mut Shortcut::default(), self.limit.allows_a_dash()),
            |engine, shortcut| {
                let taking = engine.collectives.cut_barrier(&mut engine.job, context, shortcut);
                engine.turn(taking)
            },
            |engine, shortcut| {
                engine.collectives.post(&engine.job, context, shortcut.into_barrier(), self.limit.patience())
            },
        );
        dashed.or_else(|posted| {
            let number = posted.map_err(|error| shared.view.localize(error))?;
            self.run_from(Collective::barrier(), Some(number)).map(drop)
        })
    }

    /// [`Group::broadcast`].
    pub fn broadcast(self, root: Rank, bytes: &[u8]) -> Result<Vec<u8>, Error> {
        self.run(self.group.prepare_broadcast(root, bytes)?)?.into_bytes()
    }

    /// [`Group::allgather`].
    pub fn allgather(self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        self.run(self.group.prepare_allgather(bytes)?)?.into_shares()
    }

    pub(super) fn run(self, collective: Collective) -> Result<Outcome, Error> {
        self.run_from(collective, None)
    }

    /// Waits for `collective`, which it posts unless that has been done.
    fn run_from(self, mut collective: Collective, mut posted: Option<u64>) -> Result<Outcome, Error> {
        let (shared, context) = (&self.group.shared, self.group.shared.view.context());
        // Posted and waited for under one lock: between two, it would look like work left to the standby thread.
        let result = shared.block(self.limit, Subject::Collective(context, u64::MAX), |engine| {
            if posted.is_none() {
                match engine.collectives.post(&engine.job, context, collective.clone(), self.limit.patience()) {
                    Ok(number) => posted = Some(number),
                    Err(error) => return Some(Err(error)),
                }
                engine.flush();
            }
            engine.collectives.take(context, posted?)
        });
        if let (Err(_), Some(number)) = (&result, posted) {
            collective.digest();
            shared
                .handover
                .with(|engine| engine.collectives.with(context, |driver| driver.interrupt(number, collective)));
        }
        result?.map_err(|error| shared.view.localize(error))
    }
}
