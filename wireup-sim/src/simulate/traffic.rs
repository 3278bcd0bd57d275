//! One rank's sends and receives in one round.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use wireup_core::{Buffer, Completion, EAGER_BYTES, Error, ErrorKind, FailurePolicy, OpId, Payload, Rank, Tag};

use super::network::SimTransport;
use super::plan::{Plan, Way};
use super::witness::{Witness, header};
use crate::member::Member;
use crate::oracle::blame::check_cause;
use crate::oracle::invariant::Breach;
use crate::oracle::invariant::Invariant::{I5, I6, I15};

/// All that a rank works with in one step.
pub(super) struct Context<'a> {
    pub member: &'a mut Member<SimTransport>,
    pub me: u32,
    pub plan: &'a Plan,
    pub witness: &'a mut Witness,
    pub rng: &'a mut Rng,
    /// Whether it has ever had no memory for large receives.
    pub lacked_memory: bool,
}

impl Context<'_> {
    fn fail(&mut self, peer: Option<u32>, error: Error) -> Result<(), Breach> {
        check_cause(&error, peer.map(Rank), self.member.job.failure())?;
        // A rank that could never be dialled fails only those who need it. They cannot go on, and say why.
        if error.kind() == ErrorKind::Unreachable && self.plan.policy == FailurePolicy::FailGroup {
            self.member.job.fail(error.clone());
        }
        self.witness.errors.push(error);
        Ok(())
    }

    /// The caller has been told that a message to `to` is on its way, or has asked no more.
    fn note_sent(&mut self, to: u32, was_gone: bool) {
        if was_gone && !self.witness.records[to as usize].left {
            self.witness.records[self.me as usize].unreached.insert(Rank(to));
        }
    }
}

/// The receives of one source and tag.
#[derive(Default)]
struct Inbox {
    unposted: usize,
    /// Oldest first, each with the capacity of its buffer.
    posted: VecDeque<(OpId, Option<usize>)>,
    /// Those that have been recalled, and have yet to give their buffers back.
    recalled: Vec<(OpId, Option<usize>)>,
    longest: usize,
    /// A receive has failed for want of room, so the next ones bring enough.
    is_wary: bool,
}

pub(super) struct Traffic {
    unsent: VecDeque<usize>,
    /// Each with whether its receiver had gone when it was posted.
    sending: Vec<(usize, OpId, bool)>,
    copies: Vec<usize>,
    inboxes: BTreeMap<(Option<u32>, u64), Inbox>,
    /// How often it may still withdraw its receives.
    withdrawals: u8,
}

impl Traffic {
    pub fn new(plan: &Plan, me: u32, round: usize) -> Traffic {
        let messages = || plan.messages.iter().enumerate().filter(|(_, message)| message.round == round);
        let mut inboxes = BTreeMap::<_, Inbox>::new();
        for (_, message) in messages().filter(|(_, message)| message.to == me) {
            let inbox = inboxes.entry((message.source(), message.tag)).or_default();
            (inbox.unposted, inbox.longest) = (inbox.unposted + 1, inbox.longest.max(message.payload.len()));
        }
        let unsent = messages().filter(|(_, message)| message.from == me).map(|(index, _)| index).collect();
        Traffic { unsent, sending: Vec::new(), copies: Vec::new(), inboxes, withdrawals: 3 }
    }

    pub fn is_done(&self) -> bool {
        self.unsent.is_empty() && self.sending.is_empty() && self.inboxes.is_empty()
    }

    /// The sources that it waits for.
    pub fn awaited(&self) -> impl Iterator<Item = Option<Rank>> {
        self.inboxes.keys().map(|key| key.0.map(Rank))
    }

    /// Takes what has completed, and sends what there is room for.
    pub fn advance(&mut self, cx: &mut Context<'_>, receives: bool) -> Result<(), Breach> {
        while let Some(&index) = self.unsent.front()
            && self.send(cx, index)?
        {
            self.unsent.pop_front();
        }
        self.take_sends(cx)?;
        for (&(source, tag), inbox) in self.inboxes.iter_mut().filter(|_| receives) {
            if self.withdrawals > 0 && cx.rng.u8(..12) == 0 {
                self.withdrawals -= 1;
                inbox.withdraw(cx)?;
            }
            inbox.take_at_once(cx, source, tag)?;
            inbox.post(cx, source, tag);
            while inbox.take(cx, source, tag)? {
                inbox.post(cx, source, tag);
            }
        }
        self.inboxes.retain(|_, inbox| inbox.unposted + inbox.posted.len() + inbox.recalled.len() > 0);
        Ok(())
    }

    /// After a close, when every operation must have given its memory back.
    pub fn finish(&mut self, cx: &mut Context<'_>) -> Result<(), Breach> {
        self.take_sends(cx)?;
        for (&(source, tag), inbox) in &mut self.inboxes {
            while inbox.take(cx, source, tag)? {}
        }
        let kept = self.sending.len()
            + self.inboxes.values().map(|inbox| inbox.posted.len() + inbox.recalled.len()).sum::<usize>();
        I5.require(kept == 0, || format!("{kept} operations never give their buffers back"))
    }

    /// False if there is no room yet.
    fn send(&mut self, cx: &mut Context<'_>, index: usize) -> Result<bool, Breach> {
        let (plan, message) = (cx.plan, &cx.plan.messages[index]);
        let (to, tag, was_gone) = (Rank(message.to), Tag(message.tag), cx.witness.records[message.to as usize].gone);
        if let Way::Lent | Way::LentAtOnce = message.way {
            match cx.member.lend(to, tag, &header((index, false)), &message.payload, message.way == Way::LentAtOnce) {
                Ok(false) => return Ok(false),
                Ok(true) => {
                    cx.witness.note_posted(plan, (index, false));
                    cx.note_sent(to.0, was_gone);
                    self.copies.extend((message.payload.len() > EAGER_BYTES).then_some(index));
                    cx.witness.check_copies(plan, &self.copies)?;
                }
                Err(error) => cx.fail(Some(to.0), error)?,
            }
            return Ok(true);
        }
        let mut post =
            |is_decoy| cx.member.post_send(to, tag, &header((index, is_decoy)), lend(&message.payload, cx.rng));
        let (decoy, op) = ((message.way == Way::BehindDecoy).then(|| post(true)), post(false));
        let is_refused = cx.member.job.is_done(op);
        let recalls = decoy.is_some() && !is_refused && message.payload.len() > EAGER_BYTES && cx.rng.bool();
        if recalls {
            // The receiver resets a link on which it has asked for the message.
            cx.witness.allow_reset(cx.member.job.now());
            cx.member.flush();
        }
        let withdraws = |&decoy: &OpId| match recalls && !cx.member.job.is_done(decoy) {
            true => (cx.member.job.recall(decoy), cx.member.job.is_done(decoy)).1,
            false => cx.member.job.cancel(decoy),
        };
        if let Some(decoy) = decoy.filter(withdraws) {
            let came_back = matches!(cx.member.job.take(decoy), Some(Completion::SendFailed(error, payload))
                if error.kind() == ErrorKind::Cancelled && payload == message.payload);
            I5.require(came_back, || "a cancelled send does not give its payload back at once".into())?;
        } else if let Some(decoy) = decoy {
            (!is_refused).then(|| cx.witness.note_posted(plan, (index, true)));
            cx.member.job.watch(decoy);
            self.sending.push((index, decoy, was_gone));
        }
        (!is_refused).then(|| cx.witness.note_posted(plan, (index, false)));
        if message.way == Way::Abandoned && !is_refused {
            cx.member.job.abandon(op);
            cx.note_sent(to.0, was_gone);
        } else {
            cx.member.job.watch(op);
            self.sending.push((index, op, was_gone));
        }
        Ok(true)
    }

    fn take_sends(&mut self, cx: &mut Context<'_>) -> Result<(), Breach> {
        while let Some(done) = cx.member.job.poll_done() {
            let at = self.sending.iter().position(|send| send.1 == done);
            let at =
                at.ok_or_else(|| I5.broken("an operation that is not watched is said to have completed".into()))?;
            let (index, op, was_gone) = self.sending.swap_remove(at);
            let message = &cx.plan.messages[index];
            match cx.member.job.take(op) {
                Some(Completion::Sent(payload)) if payload == message.payload => cx.note_sent(message.to, was_gone),
                Some(Completion::SendFailed(error, payload)) if payload == message.payload => {
                    cx.fail(Some(message.to), error)?
                }
                other => return Err(I5.broken(format!("the send of message {index} ends as {other:?}"))),
            }
        }
        Ok(())
    }
}

/// The same bytes as they are, as the caller's own, or in two parts.
fn lend(payload: &Payload, rng: &mut Rng) -> Payload {
    let cut = rng.usize(..=payload.len());
    match rng.u8(..3) {
        0 => payload.clone(),
        1 => Payload::from_numbers(payload.clone()),
        _ => Payload::vectored([payload.slice(..cut), Payload::from_numbers(payload.slice(cut..))]),
    }
}

impl Inbox {
    fn post(&mut self, cx: &mut Context<'_>, source: Option<u32>, tag: u64) {
        for _ in 0..std::mem::take(&mut self.unposted) {
            let capacity = match cx.rng.u8(..8) {
                0..=3 if !self.is_wary => None,
                4 if !self.is_wary => Some(4),
                _ => Some(self.longest + cx.rng.usize(..2)),
            };
            let buffer = capacity
                .map(Buffer::zeroed)
                .map(|buffer| if cx.rng.bool() { Buffer::from_owner(buffer) } else { buffer });
            let op = cx.member.post_recv(source.map(Rank), Tag(tag), buffer);
            self.posted.push_back((op, capacity));
        }
    }

    /// Takes some of the messages that are there with no operation, while no receive is posted.
    fn take_at_once(&mut self, cx: &mut Context<'_>, source: Option<u32>, tag: u64) -> Result<(), Breach> {
        while let Some(from) = source.filter(|_| self.posted.is_empty() && self.unposted > 0 && cx.rng.u8(..4) > 0)
            && let Some((header, payload)) = cx.member.take_now(Rank(from), Tag(tag))
        {
            let (_, is_decoy) = cx.witness.check_received(cx.plan, (from, cx.me, tag), &header, &payload)?;
            self.unposted -= usize::from(!is_decoy);
        }
        Ok(())
    }

    /// Abandons, recalls or cancels its receives, newest first. That must lose nothing.
    fn withdraw(&mut self, cx: &mut Context<'_>) -> Result<(), Breach> {
        while let Some(&(op, capacity)) = self.posted.back() {
            if cx.rng.bool() && cx.member.job.cancel(op) {
                let came_back = matches!(cx.member.job.take(op), Some(Completion::RecvFailed(error, buffer))
                    if error.kind() == ErrorKind::Cancelled && buffer.as_ref().map(Buffer::capacity) == capacity);
                I5.require(came_back, || "a cancelled receive does not give its buffer back at once".into())?;
            } else if cx.rng.bool() && !cx.lacked_memory {
                cx.member.job.recall(op);
                if !cx.member.job.is_done(op) {
                    cx.witness.allow_reset(cx.member.job.now());
                }
                self.recalled.push((op, capacity));
            } else {
                cx.member.job.abandon(op);
            }
            self.posted.pop_back();
            self.unposted += 1;
        }
        Ok(())
    }

    /// Takes the oldest receive, if it has completed.
    fn take(&mut self, cx: &mut Context<'_>, source: Option<u32>, tag: u64) -> Result<bool, Breach> {
        while let Some((op, capacity)) = self.recalled.pop_if(|last| cx.member.job.is_done(last.0)) {
            let came_back = matches!(cx.member.job.take(op), Some(Completion::RecvFailed(_, buffer))
if capacity.is_none() || buffer.as_ref().map(Buffer::capacity) == capacity);
            I15.require(came_back, || "a recalled receive does not give its buffer back".into())?;
        }
        let Some((op, capacity)) = self.posted.pop_front_if(|first| cx.member.job.is_done(first.0)) else {
            return Ok(false);
        };
        match cx.member.job.take(op) {
            Some(Completion::Received(got)) => {
                let fits = got.tag() == Tag(tag) && source.is_none_or(|source| got.source() == Some(Rank(source)));
                I6.require(fits, || format!("a receive from {source:?} with tag {tag} gets {got:?}"))?;
                let stream = (got.source().map_or(u32::MAX, |rank| rank.0), cx.me, tag);
                let (_, is_decoy) = cx.witness.check_received(cx.plan, stream, got.header(), got.payload())?;
                self.unposted += usize::from(is_decoy);
            }
            Some(Completion::RecvFailed(error, buffer))
                if buffer.as_ref().map(Buffer::capacity) == capacity || capacity.is_none() =>
            {
                let has_failed = cx.member.job.failure().is_some();
                let lacks_room = match error.kind() {
                    ErrorKind::BufferTooSmall => capacity.is_some_and(|capacity| capacity < self.longest),
                    // It had matched a decoy that was recalled.
                    ErrorKind::Cancelled => {
                        cx.plan.messages.iter().any(|message| message.way == Way::BehindDecoy && message.to == cx.me)
                    }
                    ErrorKind::Exhausted => capacity.is_none() && cx.lacked_memory && !has_failed,
                    _ => false,
                };
                if lacks_room {
                    (self.unposted, self.is_wary) = (self.unposted + 1, true);
                    return Ok(true);
                }
                if let Some(source) = source.filter(|_| error.kind() == ErrorKind::PeerLeft && !has_failed) {
                    cx.witness.check_drained(source, cx.me, tag)?;
                }
                cx.fail(source, error)?;
            }
            other => return Err(I5.broken(format!("a receive from {source:?} ends as {other:?}"))),
        }
        Ok(true)
    }
}
