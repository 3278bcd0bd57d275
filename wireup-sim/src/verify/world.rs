//! One state of a model: the processes, the network between them and the clock.

use std::sync::Arc;
use std::time::Duration;

use wireup_core::Time;

use super::process::{ArrivalId, EXITED, RESET};
use super::wire::{End, MEMORY_RAIL, Outage};
use crate::oracle::invariant::Breach;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Life {
    Unborn,
    Running,
    /// By its own program.
    Stopped,
    Exited,
    /// By a fault.
    Frozen,
    Killed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub life: Life,
    pub local: Option<u32>,
    /// It does not run until then, and what arrives waits for it.
    pub asleep_until: Option<Time>,
    /// It has been stopped for longer than its peers have to bear.
    pub overslept: bool,
}

impl Node {
    pub fn new(life: Life) -> Node {
        Node { life, local: None, asleep_until: None, overslept: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    /// The dialler's.
    pub end: End,
    /// The dialler and the acceptor, while they have it open.
    pub owners: [Option<u8>; 2],
    /// It carries nothing more.
    pub broken: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct World {
    pub now: Time,
    pub nodes: Vec<Node>,
    /// Sorted.
    pub links: Vec<Link>,
    /// What is on its way to each end, and whose that is. Sorted by end, and then oldest first.
    pub flying: Vec<(End, u8, ArrivalId)>,
    pub outage: Outage,
    pub faults: u8,
    /// Whether a link has been reset, or a rail cut.
    pub lossy: bool,
    pub stalled: bool,
    pub delays: u8,
    pub detours: u8,
    pub breach: Option<Arc<Breach>>,
    pub over: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Start(u8),
    Resume(u8),
    /// A poll that finds nothing, for a deadline or for what the transport holds.
    Wake(u8),
    Deliver(End),
    DeliverAll(u8),
    /// The first poll after a sleep, which takes in all that has arrived meanwhile.
    Rouse(u8),
    /// The clock jumps, and nothing is on its way.
    Idle(Time),
    /// The clock jumps, although something is.
    Delay(Time),
    Reset(End),
    Cut(u8),
    Move(u8),
    Kill(u8),
    Freeze(u8),
    PowerOff(u8),
    Stall(Option<u8>, Duration),
    Finish,
}

impl World {
    pub fn is_cut(&self, end: End) -> bool {
        self.outage.covers(end)
    }

    pub fn find(&self, end: End) -> Result<usize, usize> {
        self.links.binary_search_by_key(&End { accepts: false, ..end }, |link| link.end)
    }

    pub fn owner(&self, end: End) -> Option<u8> {
        self.links[self.find(end).ok()?].owners[usize::from(end.accepts)]
    }

    pub fn send_to(&mut self, end: End, arrival: ArrivalId) {
        let Some(link) = self.find(end).ok().map(|at| self.links[at]) else { return };
        let polled = |owner: &u8| self.nodes[usize::from(*owner)].life == Life::Running;
        if let Some(owner) = link.owners[usize::from(end.accepts)].filter(polled)
            && !link.broken
            && !self.is_cut(end)
        {
            self.flying.insert(self.flying.partition_point(|item| item.0 <= end), (end, owner, arrival));
        }
    }

    /// What has left this end still arrives. Only a reset or a cut loses it.
    pub fn shut(&mut self, end: End, last: ArrivalId) {
        let Ok(at) = self.find(end) else { return };
        self.send_to(end.other(), last);
        self.flying.retain(|item| item.0 != end);
        self.links[at].broken = true;
        self.links[at].owners[usize::from(end.accepts)] = None;
        if self.links[at].owners == [None; 2] {
            self.links.remove(at);
        }
    }

    pub fn end_life(&mut self, process: u8, life: Life) {
        self.nodes[usize::from(process)].life = life;
        self.flying.retain(|item| item.1 != process);
        if matches!(life, Life::Exited | Life::Killed) {
            let ends = self.links.iter().flat_map(|link| [link.end, link.end.other()]);
            for end in ends.filter(|&end| self.owner(end) == Some(process)).collect::<Vec<_>>() {
                self.shut(end, if end.rail == MEMORY_RAIL { EXITED } else { RESET });
            }
        }
    }
}
