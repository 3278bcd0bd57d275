//! Going on without members that are gone, and taking others in.

use std::sync::Arc;

use wireup_core::{Error, ErrorKind, Phase, Rank};
use wireup_job::{Settled, Step};

use super::{Group, Timed};
use crate::handover::Engine as _;
use crate::watch::Subject;

/// # Generations
///
/// Under [`FailurePolicy::Recover`](crate::FailurePolicy::Recover) the members that remain agree, with no special rank,
/// on a new group: the next *generation*. It keeps the links of the last, and no message crosses from one to the other.
///
/// Every member of the job's whole group calls [`agree`](Group::agree), [`shrink`](Group::shrink) and
/// [`grow`](Group::grow) in the same order. Where a member has been lost and others wait in one of these, every
/// operation of the generation soon fails with that loss, in its sub-groups too, so that nobody is left waiting.
///
/// Each needs a quorum: more than half of the generation's members, or exactly half with rank 0, or every member that
/// has not closed or been seen to exit on its host. Without one it is [`ErrorKind::NoQuorum`]. A process that the others
/// have given up gets [`ErrorKind::Excluded`]. After either it can only close, and [join](crate::Builder::join) anew.
///
/// ```
/// # wireup_group::doctest_ranks_with(3, |builder| builder.policy(wireup_group::FailurePolicy::Recover), |mut group| {
/// if group.rank().0 == 1 {
///     return group.close();
/// }
/// while !group.agree(group.barrier().is_ok())? {
///     group = group.shrink()?;
/// }
/// assert_eq!((group.generation(), group.size()), (1, 2));
/// # Ok(()) });
/// ```
impl Group {
    /// Whether every member of this generation says `ok`. All that survive get the same answer, whoever dies meanwhile.
    /// It is false if a member has been lost before it had its say, or calls `shrink` or `grow` instead.
    pub fn agree(&self, ok: bool) -> Result<bool, Error> {
        self.untimed().agree(ok)
    }

    /// The next generation, of the members that have neither failed nor closed, in their present order. One that dies
    /// meanwhile may still be in it, and is then lost there.
    ///
    /// This group and its sub-groups end: what has not been received is thrown away, and what is posted fails.
    pub fn shrink(&self) -> Result<Group, Error> {
        self.untimed().shrink()
    }

    /// Like [`shrink`](Group::shrink), also without `ranks`, which need not call anything and may be frozen. It is enough
    /// that one member names a rank. To the others that is a failure, so let them finish first what needs that rank.
    pub fn shrink_without(&self, ranks: &[Rank]) -> Result<Group, Error> {
        self.untimed().shrink_without(ranks)
    }

    /// Like [`shrink`](Group::shrink), and admits up to 256 of those who are [waiting](Group::waiting), if every member
    /// calls this. They get the highest ranks, and their [`join`](crate::Builder::join) returns the new generation.
    pub fn grow(&self) -> Result<Group, Error> {
        self.untimed().grow()
    }

    /// How many processes wait to be admitted. Members learn of them at different moments, so decide by
    /// `agree(group.waiting() == 0)`. One that was launched with the rank of a member counts once that member is lost.
    pub fn waiting(&self) -> u32 {
        self.shared.handover.read(|engine| engine.job.waiting())
    }

    /// How many generations came before this group's.
    pub fn generation(&self) -> u64 {
        self.lineage.number
    }

    /// The rank that a member had in the generation before. A newcomer had none, nor has a member of a sub-group.
    pub fn previous_rank(&self, rank: Rank) -> Option<Rank> {
        self.lineage.survivors.iter().nth(rank.index()).filter(|_| self.shared.view.is_generation())
    }

    /// What has become of a rank of the generation before: its rank here, unless it is gone.
    pub fn rank_of_previous(&self, previous: Rank) -> Option<Rank> {
        let place = self.lineage.survivors.iter().position(|rank| rank == previous);
        place.filter(|_| self.shared.view.is_generation()).map(|place| Rank(place as u32))
    }
}

impl Timed<'_> {
    /// [`Group::agree`]. After a timeout it goes on, with the first `ok`, and calling it again takes it up.
    pub fn agree(self, ok: bool) -> Result<bool, Error> {
        Ok(self.settle(Step::Agree(ok))? == Settled::Agreed(true))
    }

    /// [`Group::shrink`]. After a timeout it goes on, and calling it again takes it up.
    pub fn shrink(self) -> Result<Group, Error> {
        self.shrink_without(&[])
    }

    /// [`Group::shrink_without`]. It also takes up a `shrink` or a `grow` that has timed out.
    pub fn shrink_without(self, ranks: &[Rank]) -> Result<Group, Error> {
        ranks.iter().try_for_each(|&rank| self.group.shared.view.check(rank, Phase::Collective).map(drop))?;
        self.renew(Step::Shrink(ranks.iter().copied().collect()))
    }

    /// [`Group::grow`]. After a timeout it goes on, and calling it again takes it up.
    pub fn grow(self) -> Result<Group, Error> {
        self.renew(Step::Grow)
    }

    fn renew(self, step: Step) -> Result<Group, Error> {
        let Settled::Renewed(view, lineage) = self.settle(step)? else {
            return Err(Error::new(ErrorKind::Usage, Phase::Collective, "another thread has called `agree` meanwhile"));
        };
        let mut group = self.group.sibling(|_| Ok(view))?;
        group.lineage = Arc::new(lineage);
        Ok(group)
    }

    fn settle(self, step: Step) -> Result<Settled, Error> {
        let (shared, mut step) = (&self.group.shared, Some(step));
        let settled = shared.block(self.limit, Subject::Step, |engine| {
            if let Some(step) = step.take() {
                if let Err(error) = engine.job.begin_step(&shared.view, step) {
                    return Some(Err(error));
                }
                engine.flush();
            }
            engine.job.poll_step()
        });
        settled?.map_err(|error| shared.view.localize(error))
    }
}
