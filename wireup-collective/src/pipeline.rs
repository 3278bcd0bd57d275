//! Takes the steps of a bounded number of pieces at once.

use std::collections::VecDeque;

use smallvec::SmallVec;

use crate::action::{Action, Area, Span, Ticket, Transfer};
use crate::plan::Plan;
use crate::schedule::{Schedule, Step, Steps};

/// How far a piece may be ahead of the oldest that is unfinished. It has to cover the network's queues.
const WINDOW: usize = 64;
/// How many scratch buffers may be in use, unless one piece alone needs more.
const MAX_SCRATCH: usize = 32;

/// A receiver may have to keep a message whose piece it has not begun, and has only so much room for that. So that the
/// message which it needs first is never stuck behind those, one up to this size overtakes none of an earlier piece.
const KEPT_WHOLE_BYTES: usize = 32 << 10;
/// A larger one is taken to be only announced, and overtakes while fewer than this many are on their way to its peer.
const MAX_OVERTAKING: u16 = 16;
/// For this, peers are told apart by their remainder.
const PEER_CLASSES: u32 = u64::BITS;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Piece {
    steps: Vec<Step>,
    taken: usize,
    /// How many of its transfers are under way.
    moving: usize,
    scratch: SmallVec<[u16; 8]>,
    /// The classes of the peers that it has yet to send to.
    owed: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pipeline {
    schedule: Schedule,
    /// The next piece, which waits for room.
    waiting: Option<Steps>,
    pieces: VecDeque<Piece>,
    /// How many pieces there were before those.
    retired: u64,
    /// The one that was freed last is used first, since it is likeliest to be in the cache.
    free_scratch: Vec<u16>,
    scratch_count: u16,
    /// The sends under way, for each class of peers.
    sending: [u16; PEER_CLASSES as usize],
    actions: VecDeque<Action>,
}

fn class_of(transfer: &Transfer) -> usize {
    (transfer.peer % PEER_CLASSES) as usize
}

impl Piece {
    fn note_owed(&mut self) {
        let bit = |step: &Step| if let Step::Send(transfer) = step { 1 << class_of(transfer) } else { 0 };
        self.owed = self.steps[self.taken..].iter().fold(0, |owed, step| owed | bit(step));
    }

    fn pass_waits(&mut self) {
        while let Some(&Step::Await(at)) = self.steps.get(self.taken)
            && matches!(self.steps[at], Step::Ended)
        {
            self.taken += 1;
        }
    }

    fn is_finished(&self) -> bool {
        self.taken == self.steps.len() && self.moving == 0
    }

    fn locate(&self, span: Span) -> Span {
        let Area::Scratch(own) = span.area else { return span };
        Span { area: Area::Scratch(self.scratch[usize::from(own)]), ..span }
    }
}

impl Pipeline {
    pub fn new(plan: &Plan) -> Pipeline {
        let mut schedule = Schedule::new(plan);
        Pipeline {
            waiting: schedule.next(plan),
            schedule,
            pieces: VecDeque::new(),
            retired: 0,
            free_scratch: Vec::new(),
            scratch_count: 0,
            sending: [0; _],
            actions: VecDeque::new(),
        }
    }

    pub fn is_over(&self) -> bool {
        self.waiting.is_none() && self.pieces.is_empty()
    }

    /// Transfers come first, so that other ranks have work while this one computes.
    pub fn poll_action(&mut self, plan: &Plan) -> Option<Action> {
        if self.actions.is_empty() {
            self.retire();
            self.begin(plan);
            self.start_transfers();
        }
        self.actions.pop_front().or_else(|| self.take_compute())
    }

    fn retire(&mut self) {
        for piece in &mut self.pieces {
            piece.pass_waits();
            if piece.is_finished() {
                self.free_scratch.extend(piece.scratch.drain(..));
            }
        }
        while self.pieces.pop_front_if(|piece| piece.is_finished()).is_some() {
            self.retired += 1;
        }
    }

    fn begin(&mut self, plan: &Plan) {
        while self.pieces.len() < WINDOW {
            let in_use = usize::from(self.scratch_count) - self.free_scratch.len();
            let fits = |steps: &mut Steps| {
                in_use == 0 || steps.scratch == 0 || in_use + usize::from(steps.scratch) <= MAX_SCRATCH
            };
            let Some(steps) = self.waiting.take_if(fits) else { return };
            let mut piece = Piece { steps: steps.list, taken: 0, moving: 0, scratch: SmallVec::new(), owed: 0 };
            for _ in 0..steps.scratch {
                piece.scratch.push(self.free_scratch.pop().unwrap_or_else(|| {
                    self.scratch_count += 1;
                    self.scratch_count - 1
                }));
            }
            piece.note_owed();
            // A rank that is alone, and works in place, has nothing to do.
            self.pieces.extend((!piece.is_finished()).then_some(piece));
            self.waiting = self.schedule.next(plan);
        }
    }

    fn start_transfers(&mut self) {
        let mut owed_earlier = 0u64;
        for (piece, number) in self.pieces.iter_mut().zip(self.retired..) {
            while let Some(&step @ (Step::Send(transfer) | Step::Receive(transfer))) = piece.steps.get(piece.taken) {
                let ticket = Ticket { piece: number, step: piece.taken as u32 };
                let (class, located) =
                    (class_of(&transfer), Transfer { span: piece.locate(transfer.span), ticket, ..transfer });
                if matches!(step, Step::Send(_)) {
                    let may_overtake = transfer.span.len > KEPT_WHOLE_BYTES && self.sending[class] < MAX_OVERTAKING;
                    if owed_earlier & 1 << class != 0 && !may_overtake {
                        break;
                    }
                    self.sending[class] += 1;
                    self.actions.push_back(Action::Send(located));
                } else {
                    self.actions.push_back(Action::Receive(located));
                }
                (piece.taken, piece.moving) = (piece.taken + 1, piece.moving + 1);
                piece.note_owed();
                piece.pass_waits();
            }
            owed_earlier |= piece.owed;
        }
    }

    fn take_compute(&mut self) -> Option<Action> {
        self.pieces.iter_mut().find_map(|piece| {
            let Step::Compute(mut compute) = *piece.steps.get(piece.taken)? else { return None };
            (compute.into, compute.from) = (piece.locate(compute.into), compute.from.map(|from| piece.locate(from)));
            piece.taken += 1;
            Some(Action::Compute(compute))
        })
    }

    /// Gives the transfer, unless the ticket is of none that is under way.
    pub fn handle_done(&mut self, ticket: Ticket) -> Option<Transfer> {
        let piece = self.pieces.get_mut(ticket.piece.checked_sub(self.retired)?.try_into().ok()?)?;
        let step = piece.steps[..piece.taken].get_mut(ticket.step as usize)?;
        let (Step::Send(transfer) | Step::Receive(transfer)) = *step else { return None };
        if let Step::Send(_) = std::mem::replace(step, Step::Ended) {
            self.sending[class_of(&transfer)] -= 1;
        }
        piece.moving -= 1;
        Some(transfer)
    }
}
