//! Whom a rank lets in, on one transport.

use std::collections::BTreeMap;

use bytes::Bytes;
use wireup_core::internal::{self, Admission, Gate, Grounds, Hello, Incarnation, Purpose, Refusal};
use wireup_core::{Rank, RankSet};

use crate::roster::Roster;

/// The connections of one rank on one transport. A job has one hub, or two if messages have a transport of their own.
pub(crate) type Hub = internal::Hub<RosterGate>;

/// The hub that carries the rendezvous, the control links and the collectives. The last one carries the messages.
pub(crate) const CONTROL: usize = 0;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RosterGate {
    /// Whether joiners and operators are served, or why not.
    pub service: Result<(), &'static str>,
    /// The roster and this rank, once there are any.
    pub membership: Option<(Roster, Rank)>,
    /// Members whose one connection has been and gone.
    pub barred: BTreeMap<Incarnation, Refusal>,
    /// If the group can recover, the ranks that have failed. Later seats may then have been given out than it knows of.
    pub left_out: Option<RankSet>,
    /// The news of the group's failure.
    pub last_words: Bytes,
}

impl RosterGate {
    pub fn new(service: Result<(), &'static str>) -> RosterGate {
        RosterGate { service, membership: None, barred: BTreeMap::new(), left_out: None, last_words: Bytes::new() }
    }
}

impl Gate for RosterGate {
    fn vet(&self, hello: &Hello) -> Admission {
        match (hello.purpose, &self.membership) {
            (Purpose::Join | Purpose::Status, _) => {
                self.service.map_or_else(|reason| Admission::refuse(Grounds::Leaving, reason), |()| Admission::Admit)
            }
            (Purpose::Listener(_), _) => Admission::refuse(Grounds::Unwanted, "this process has no listeners"),
            (Purpose::Member { .. }, None) => Admission::Wait,
            (Purpose::Member { epoch, local, peer }, Some((roster, rank))) => {
                match self.left_out.as_ref().filter(|_| roster.epoch() == epoch) {
                    Some(_) if peer >= roster.size() => return Admission::Wait,
                    Some(failed)
                        if failed.contains(Rank(peer)) && !self.barred.contains_key(&hello.from.incarnation) =>
                    {
                        return Admission::refuse(Grounds::Condemned, "the group has gone on without it");
                    }
                    _ => {}
                }
                let is_listed = roster.incarnation(Rank(peer)) == Some(hello.from.incarnation);
                let is_in_order = hello.serial == 0 && (peer == local || hello.connector == (peer < local));
                if roster.epoch() != epoch || Rank(local) != *rank || !is_listed || !is_in_order {
                    return Admission::refuse(Grounds::Unwanted, "the dialler is not in the roster of this epoch");
                }
                self.barred.get(&hello.from.incarnation).cloned().map_or(Admission::Admit, Admission::Refuse)
            }
        }
    }

    fn last_words(&self) -> Bytes {
        self.last_words.clone()
    }
}
