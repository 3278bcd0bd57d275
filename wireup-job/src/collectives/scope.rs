//! What all the collectives of one view have in common.

use wireup_collective::Seat;
use wireup_core::{Error, ErrorKind, Phase, Rank, Transport};

use crate::tree::{Placement, Tree};
use crate::{Job, View};

/// Its ranks are the view's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Scope {
    pub view: View,
    pub placement: Placement,
    pub tree: Tree,
}

impl Scope {
    /// It takes a look at every member, so that is left until the first collective.
    pub fn new(view: View) -> Scope {
        Scope { view, ..Scope::default() }
    }

    #[inline]
    pub fn survey<T: Transport>(&mut self, job: &Job<T>) {
        if self.placement.host_count() == 0 {
            self.place(job);
        }
    }

    #[cold]
    fn place<T: Transport>(&mut self, job: &Job<T>) {
        self.placement = Placement::new(self.view.rank(), self.view.members().map(|rank| job.host_key(rank)));
        self.tree = Tree::new(self.view.rank(), &self.placement);
    }

    /// This rank's seat for collectives on vectors, whose signals take the same tree as all others.
    pub fn seat<T: Transport>(&mut self, job: &Job<T>) -> Result<Seat, Error> {
        self.survey(job);
        let Tree { parent, is_top, ref children } = self.tree;
        Seat::new(self.view.rank().0, self.view.members().map(|rank| job.host_key(rank)))
            .and_then(|seat| seat.with_max_message_bytes(job.max_message_bytes()))
            .map(|seat| seat.with_tree(parent.map(u32::from), children.iter().map(|child| child.0), is_top))
            .map_err(|error| Error::new(ErrorKind::TooLarge, Phase::Collective, error.to_string()))
    }

    /// A member, for people.
    pub fn describe<T: Transport>(&self, job: &Job<T>, rank: Rank) -> String {
        job.describe(&self.view.outer(rank).into())
    }
}
