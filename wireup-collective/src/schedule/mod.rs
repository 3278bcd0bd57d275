//! A large collective as a sequence of *pieces*, each with this rank's steps for it. They are made as they are needed.
//!
//! All ranks order the pieces alike. The first that is unfinished anywhere has therefore been begun by all that take part
//! in it, however few pieces a rank works on at once, so none waits for ever.

mod pairs;
mod steps;
mod trees;

use self::pairs::Pairs;
pub(crate) use self::steps::{Step, Steps};
use self::trees::Trees;
use crate::call::Kind;
use crate::plan::Plan;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Schedule {
    Trees(Trees),
    Pairs(Pairs),
}

impl Schedule {
    pub fn new(plan: &Plan) -> Schedule {
        match plan.call.kind {
            Kind::Allreduce | Kind::Reduce | Kind::ReduceScatter | Kind::Allgather | Kind::Broadcast => {
                Schedule::Trees(Trees::new(plan))
            }
            _ => Schedule::Pairs(Pairs::default()),
        }
    }

    /// The next piece that this rank has a part in.
    pub fn next(&mut self, plan: &Plan) -> Option<Steps> {
        match self {
            Schedule::Trees(trees) => trees.next(plan),
            Schedule::Pairs(pairs) => pairs.next(plan),
        }
    }
}
