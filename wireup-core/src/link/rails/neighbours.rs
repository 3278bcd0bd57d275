//! Two processes of one host: shared memory is their only rail, unless it cannot be dialled.
//!
//! The network is not even planned until then. Slowness never counts, so load adds no second link.

use super::Rails;
use crate::link::local::Local;
use crate::link::matching::{Candidate, is_memory};
use crate::link::path::{Cover, Path, Problem};
use crate::transport::{LinkErrorKind, LinkId};

impl Rails {
    pub(super) fn is_memory(&self, ends: Candidate, local: &Local) -> bool {
        local.me.advert.nics.get(usize::from(ends.local)).is_some_and(is_memory)
    }

    /// Whether shared memory is its only rail. That has no frames to drop, so a silence there is the process's own.
    pub fn is_in_memory(&self, local: &Local) -> bool {
        self.paths.iter().all(|path| self.is_memory(path.ends, local))
    }

    /// Turns to the network if a dial of `rail` has shown that shared memory does not serve this pair. Where it has
    /// served before, a refusal shows that the peer has gone.
    pub(super) fn review_memory(&mut self, rail: usize, problem: &Problem, local: &Local) {
        let path = &self.paths[rail];
        let is_barred = problem.is(LinkErrorKind::Unreachable) || (problem.is_absence() && !path.has_worked());
        if is_barred && self.is_memory(path.ends, local) && !std::mem::replace(&mut self.shuns_memory, true) {
            self.plan(local.now, local);
        }
    }

    /// A link on the network beside one in shared memory, as when both ends have dialled and one was refused.
    pub(super) fn bypassed_link(&self, local: &Local) -> Option<LinkId> {
        let is_settled = self
            .links
            .iter()
            .any(|link| link.carries() && link.probed_at.is_none() && self.is_memory(self.path_of(link).ends, local));
        let is_bypassed = |path: &Path| path.cover == Cover::Bypassed && !self.is_memory(path.ends, local);
        self.links.iter().find(|link| is_settled && is_bypassed(self.path_of(link))).map(|link| link.id)
    }
}
