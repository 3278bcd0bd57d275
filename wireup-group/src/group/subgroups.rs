//! Groups made of some of another's ranks.

use wireup_core::{Error, Rank};
use wireup_job::Collective;

use super::{Group, Timed};

/// # Sub-groups
///
/// A sub-group is a [`Group`] with ranks, messages and collectives of its own, on the links, thread, budget and secret
/// of the job. It costs no descriptor and no thread, and can have sub-groups itself. Its messages never match a receive
/// of another group.
///
/// A job's groups can be closed or dropped in any order, and the job closes with the last. A group that has been closed
/// throws away what was sent to it, and a member that waits for it there gets [`PeerLeft`](crate::ErrorKind::PeerLeft)
/// within seconds.
///
/// [`Error::blamed`] and [events](Group::poll_event) give a sub-group's own ranks. An error's text and
/// [`status`](Group::status) give [the job's](Group::job_rank). Under [`Isolate`](crate::FailurePolicy::Isolate), a
/// death ends the collectives of the sub-groups that hold that rank, and nothing else.
///
/// ```
/// # wireup_group::doctest_ranks(4, |group| {
/// use wireup_group::Rank;
///
/// let me = group.rank().0;
/// let row = group.split(me / 2, 0)?.expect("this rank gave a colour");
/// let column = group.subgroup(&[Rank(me % 2), Rank(me % 2 + 2)])?;
/// assert_eq!((row.rank().0, column.rank().0), (me % 2, me / 2));
/// row.barrier()?;
/// column.barrier()
/// # });
/// ```
impl Group {
    /// Splits the group: the ranks that give the same `colour` get a group, in the order of their keys, and then of their
    /// ranks here. One that gives `None` gets none. It is a collective, which every rank must call.
    pub fn split(&self, colour: impl Into<Option<u32>>, key: i64) -> Result<Option<Group>, Error> {
        self.untimed().split(colour, key)
    }

    /// The group of `ranks`, in that order, of which this must be one. Only those ranks call it.
    ///
    /// It sends nothing and waits for nobody, so overlapping groups can be made in any order. The same list can be made
    /// many times: the members' first calls with it give one group, their second calls another, and so on.
    pub fn subgroup(&self, ranks: &[Rank]) -> Result<Group, Error> {
        self.sibling(|job| job.open_listed(&self.shared.view, ranks))
    }

    /// The rank that a member was launched with, if there is such a member.
    pub fn job_rank(&self, rank: Rank) -> Option<Rank> {
        self.shared.outer(rank).ok().map(|seat| self.shared.handover.read(|engine| engine.job.launch_rank(seat)))
    }
}

impl Timed<'_> {
    /// [`Group::split`].
    pub fn split(self, colour: impl Into<Option<u32>>, key: i64) -> Result<Option<Group>, Error> {
        let (group, colour) = (self.group, colour.into());
        let outcome = self.run(Collective::split(colour, key)?)?;
        let Some(colour) = colour else {
            let skipped = group.shared.handover.with(|engine| engine.job.skip_part(&group.shared.view));
            return skipped.map(|()| None).map_err(|error| group.shared.view.localize(error));
        };
        let part = outcome.into_part(colour)?;
        group.sibling(|job| job.open_part(&group.shared.view, &part)).map(Some)
    }
}
