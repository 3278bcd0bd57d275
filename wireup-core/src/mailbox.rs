//! Posted operations, and the matching of receives with messages, in order for each source and tag.

mod queues;

use std::collections::VecDeque;

use smallvec::SmallVec;

use self::queues::Queues;
use crate::arena::Arena;
use crate::frame::Lane;
use crate::message::Header;
use crate::{Buffer, Completion, ConnectionId, Error, ErrorKind, Message, OpId, Phase, Rail, Rank, RankSet, Tag};

/// The most operations that may be posted and not yet taken.
pub(crate) const MAX_OPS: usize = 1 << 22;

/// Where a message comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Source {
    Rank(Rank),
    Connection(ConnectionId),
    /// Sorts last, so that it bounds a search over all sources.
    Any,
}

impl Source {
    #[inline]
    fn rank(self) -> Option<Rank> {
        if let Source::Rank(rank) = self { Some(rank) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Topic {
    pub lane: Lane,
    pub tag: Tag,
    pub source: Source,
}

/// All of a message but its payload.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Envelope {
    pub topic: Topic,
    /// Its place among all arrivals, by which an abandoned message gets back in line.
    pub order: u64,
    pub header: Header,
    pub len: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Body {
    Eager(SmallVec<[u8; 64]>),
    /// Still with the sender, under this number.
    Offer(u64),
    /// Arrived for a receive that was then abandoned.
    Held(Buffer),
    /// Still arriving for a receive that was abandoned.
    Moving(OpId),
}

/// A message that no receive has taken.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mail {
    pub envelope: Envelope,
    pub body: Body,
    /// The connection whose credit it uses, and how much.
    pub charge: Option<(ConnectionId, u64)>,
}

/// A receive that has been matched, with the caller's buffer if there is one.
pub(crate) struct Claim {
    pub op: OpId,
    pub buffer: Option<Buffer>,
    pub rail: Option<Rail>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Op {
    Sending {
        connection: ConnectionId,
        abandoned: bool,
    },
    Posted {
        topic: Topic,
        buffer: Option<Buffer>,
        rail: Option<Rail>,
    },
    Moving(Envelope),
    /// An abandoned receive whose message is still arriving, and the later receive that it is now for.
    Orphan {
        envelope: Envelope,
        heir: Option<OpId>,
    },
    Heir {
        orphan: OpId,
        buffer: Option<Buffer>,
    },
    Done(Completion, Option<(Topic, u64)>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mailbox {
    ops: Arena<Op>,
    posted: Queues<(u64, OpId)>,
    mail: Queues<Mail>,
    /// Completions in order, for an owner that asks for the next one. Those taken by name are skipped.
    done: Option<VecDeque<OpId>>,
    /// Where the search for a message from any source goes on, so that all sources get their turn.
    turn: Source,
    order: u64,
    max_message_bytes: usize,
    /// How many operations have completed.
    pub completed: u64,
}

impl Mailbox {
    pub fn new(max_message_bytes: usize, lists_completions: bool) -> Mailbox {
        let (posted, mail, done) = (Queues::new(), Queues::new(), lists_completions.then(VecDeque::new));
        Mailbox {
            ops: Arena::default(),
            posted,
            mail,
            done,
            turn: Source::Any,
            order: 0,
            max_message_bytes,
            completed: 0,
        }
    }

    #[inline]
    pub fn next_order(&mut self) -> u64 {
        self.order += 1;
        self.order
    }

    #[inline]
    pub fn check_room(&self) -> Result<(), Error> {
        if self.ops.len() < MAX_OPS {
            return Ok(());
        }
        let problem = format!("{MAX_OPS} operations are posted and not yet taken, which is the limit");
        Err(Error::new(ErrorKind::Exhausted, Phase::Transfer, problem))
    }

    #[inline]
    pub fn start_send(&mut self, connection: ConnectionId) -> OpId {
        OpId(self.ops.insert_with(|_| Op::Sending { connection, abandoned: false }))
    }

    /// An operation that is over as soon as it is posted.
    pub fn refuse(&mut self, completion: Completion) -> OpId {
        let op = OpId(self.ops.insert_with(|_| Op::Done(completion, None)));
        self.note_done(op);
        op
    }

    /// Posts a receive, and gives the message that is already there for it, if one is and it fits.
    #[inline]
    pub fn post(&mut self, topic: Topic, buffer: Option<Buffer>, rail: Option<Rail>) -> (OpId, Option<(Claim, Mail)>) {
        let order = self.next_order();
        let op = OpId(self.ops.insert_with(|_| Op::Posted { topic, buffer, rail }));
        let Some((found, len)) = self.find_mail(topic) else {
            self.posted.queue(topic).push_back((order, op));
            return (op, None);
        };
        (op, self.fit(op, len).and_then(|claim| Some((claim, self.mail.remove(&found, |_| true)?))))
    }

    #[inline]
    fn find_mail(&mut self, topic: Topic) -> Option<(Topic, u64)> {
        let mail = if topic.source == Source::Any {
            let (first, last) =
                (Topic { source: Source::Rank(Rank(0)), ..topic }, Topic { source: self.turn, ..topic });
            let later = self.mail.range(last..=topic).find(|(found, _)| **found != last);
            let (found, queue) = later.or_else(|| self.mail.range(first..topic).next())?;
            self.turn = found.source;
            queue.front()?
        } else {
            self.mail.front(&topic)?
        };
        Some((mail.envelope.topic, mail.envelope.len))
    }

    /// The oldest posted receive that takes a message of `len` bytes. Those that it does not fit fail on the way.
    #[inline]
    pub fn claim(&mut self, topic: Topic, len: u64) -> Option<Claim> {
        loop {
            let any = Topic { source: Source::Any, ..topic };
            // A stream or a ping-pong has receives posted for one topic only, and needs no search.
            let from = if self.posted.has_only(&topic) {
                topic
            } else {
                match (self.posted.front(&topic), self.posted.front(&any)) {
                    (None, None) => return None,
                    (Some(named), open) if open.is_none_or(|open| named < open) => topic,
                    _ => any,
                }
            };
            let (_, op) = self.posted.remove(&from, |_| true)?;
            if let Some(claim) = self.fit(op, len) {
                return Some(claim);
            }
        }
    }

    #[inline]
    fn fit(&mut self, op: OpId, len: u64) -> Option<Claim> {
        let Some(Op::Posted { buffer, rail, .. }) = self.ops.get_mut(op.0) else { return None };
        let (buffer, rail) = (buffer.take(), *rail);
        let room = buffer.as_ref().map_or(self.max_message_bytes, Buffer::capacity);
        if len <= room as u64 {
            return Some(Claim { op, buffer, rail });
        }
        let (kind, what) = match buffer {
            Some(_) => (ErrorKind::BufferTooSmall, "the buffer holds"),
            None => (ErrorKind::TooLarge, "the limit is"),
        };
        let error = Error::new(kind, Phase::Transfer, format!("the message has {len} bytes, and {what} {room}"));
        self.complete(op, Completion::RecvFailed(error, buffer));
        None
    }

    /// Keeps a message for a later receive.
    #[inline]
    pub fn keep(&mut self, mail: Mail) {
        let queue = self.mail.queue(mail.envelope.topic);
        let behind = queue.iter().rev().take_while(|other| other.envelope.order > mail.envelope.order).count();
        queue.insert(queue.len() - behind, mail);
    }

    /// Completes a receive with a copy of `bytes`.
    #[inline]
    pub fn deliver(&mut self, claim: Claim, envelope: Envelope, bytes: &[u8]) {
        let payload = match claim.buffer {
            Some(mut buffer) => {
                buffer.set_len(bytes.len());
                buffer.copy_from_slice(bytes);
                buffer
            }
            None => bytes::BytesMut::from(bytes).into(),
        };
        self.received(claim.op, envelope, payload);
    }

    /// Gives a receive a message whose payload is here, or is on its way for an abandoned receive.
    #[inline]
    pub fn deliver_body(&mut self, claim: Claim, envelope: Envelope, body: Body) {
        match body {
            Body::Eager(bytes) if claim.buffer.is_none() && bytes.spilled() => {
                self.received(claim.op, envelope, bytes.into_vec().into());
            }
            Body::Eager(bytes) => self.deliver(claim, envelope, &bytes),
            Body::Held(buffer) if claim.buffer.is_none() => self.received(claim.op, envelope, buffer),
            Body::Held(buffer) => self.deliver(claim, envelope, &buffer),
            Body::Moving(orphan) => {
                self.set(orphan, Op::Orphan { envelope, heir: Some(claim.op) });
                self.set(claim.op, Op::Heir { orphan, buffer: claim.buffer });
            }
            Body::Offer(_) => debug_assert!(false, "an offer is its connection's to fetch"),
        }
    }

    #[inline]
    fn received(&mut self, op: OpId, envelope: Envelope, payload: Buffer) {
        let Envelope { topic, order, header, .. } = envelope;
        let source = topic.source.rank();
        let message = Message { source, tag: topic.tag, header, payload };
        self.set(op, Op::Done(Completion::Received(message), Some((topic, order))));
        self.note_done(op);
    }

    pub fn start_moving(&mut self, op: OpId, envelope: Envelope) {
        self.set(op, Op::Moving(envelope));
    }

    /// Ends a receive whose payload came in pieces.
    pub fn finish_moving(&mut self, op: OpId, buffer: Buffer, failure: Option<Error>) {
        let (envelope, heir) = match (self.ops.get(op.0).cloned(), &failure) {
            (Some(Op::Moving(envelope)), None) => return self.received(op, envelope, buffer),
            (Some(Op::Moving(_)), Some(error)) => {
                return self.complete(op, Completion::RecvFailed(error.clone(), Some(buffer)));
            }
            (Some(Op::Orphan { envelope, heir }), _) => (envelope, heir),
            _ => return,
        };
        self.ops.remove(op.0);
        self.mail.remove(&envelope.topic, |mail| mail.body == Body::Moving(op));
        let claim = heir.and_then(|op| match self.ops.get_mut(op.0)? {
            Op::Heir { buffer, .. } => Some(Claim { op, buffer: buffer.take(), rail: None }),
            _ => None,
        });
        match (claim, failure) {
            (Some(claim), None) => self.deliver_body(claim, envelope, Body::Held(buffer)),
            (Some(claim), Some(error)) => self.complete(claim.op, Completion::RecvFailed(error, claim.buffer)),
            (None, None) => self.keep(Mail { envelope, body: Body::Held(buffer), charge: None }),
            (None, Some(_)) => {}
        }
    }

    #[inline]
    fn set(&mut self, op: OpId, state: Op) {
        if let Some(slot) = self.ops.get_mut(op.0) {
            *slot = state;
        }
    }

    #[inline]
    pub fn complete(&mut self, op: OpId, completion: Completion) {
        if let Some(Op::Sending { abandoned: true, .. }) = self.ops.get(op.0) {
            self.ops.remove(op.0);
        } else {
            self.set(op, Op::Done(completion, None));
            self.note_done(op);
        }
    }

    #[inline]
    fn note_done(&mut self, op: OpId) {
        self.completed += 1;
        if let Some(done) = &mut self.done {
            if done.len() > 2 * self.ops.len() + 64 {
                done.retain(|op| self.ops.get(op.0).is_some());
            }
            done.push_back(op);
        }
    }

    #[inline]
    pub fn is_done(&self, op: OpId) -> bool {
        matches!(self.ops.get(op.0), Some(Op::Done(..)))
    }

    #[inline]
    pub fn take(&mut self, op: OpId) -> Option<Completion> {
        match self.is_done(op).then(|| self.ops.remove(op.0))?? {
            Op::Done(completion, _) => Some(completion),
            _ => None,
        }
    }

    /// Whether a completion waits to be taken, in a mailbox that lists them.
    pub fn has_done(&self) -> bool {
        self.done.iter().flatten().any(|&op| self.is_done(op))
    }

    pub fn take_next(&mut self) -> Option<(OpId, Completion)> {
        loop {
            let op = self.done.as_mut()?.pop_front()?;
            if let Some(completion) = self.take(op) {
                return Some((op, completion));
            }
        }
    }

    /// The connection that an unfinished send is on.
    pub fn sending_on(&self, op: OpId) -> Option<ConnectionId> {
        if let Op::Sending { connection, .. } = self.ops.get(op.0)? { Some(*connection) } else { None }
    }

    /// Fails a receive that no message has matched, and says whether `op` was one.
    pub fn fail_posted(&mut self, op: OpId, error: &Error) -> bool {
        let Some(Op::Posted { topic, buffer, .. }) = self.ops.get_mut(op.0) else { return false };
        let (topic, buffer) = (*topic, buffer.take());
        self.posted.remove(&topic, |entry| entry.1 == op);
        self.complete(op, Completion::RecvFailed(error.clone(), buffer));
        true
    }

    /// Fails the unmatched receives of some topics.
    pub fn fail_topics(&mut self, which: impl Fn(&Topic) -> bool, error: &Error) {
        let queues = self.posted.range(..).filter(|(topic, _)| which(topic));
        for op in queues.flat_map(|(_, queue)| queue).map(|entry| entry.1).collect::<Vec<_>>() {
            self.fail_posted(op, error);
        }
    }

    /// The ranks that receives are posted for by name.
    pub fn awaited_ranks(&self) -> RankSet {
        self.posted.range(..).filter_map(|(topic, _)| topic.source.rank()).collect()
    }

    pub fn has_mail(&self, source: Source) -> bool {
        self.mail.range(..).any(|(topic, _)| topic.source == source)
    }

    /// Removes the messages that `which` picks.
    pub fn purge(&mut self, which: impl Fn(&Mail) -> bool) -> Vec<Mail> {
        self.mail.purge(which)
    }

    /// Forgets an operation. A send goes on; a receive's message goes back in line for the next one.
    pub fn abandon(&mut self, op: OpId) {
        let (envelope, body) = match self.ops.get_mut(op.0) {
            None | Some(Op::Orphan { .. }) => return,
            Some(Op::Sending { abandoned, .. }) => return *abandoned = true,
            Some(Op::Moving(envelope)) => (envelope.clone(), Body::Moving(op)),
            Some(_) => match self.ops.remove(op.0) {
                Some(Op::Posted { topic, .. }) => {
                    self.posted.remove(&topic, |entry| entry.1 == op);
                    return;
                }
                Some(Op::Done(Completion::Received(Message { header, payload, .. }), Some((topic, order)))) => {
                    (Envelope { topic, order, header, len: payload.len() as u64 }, Body::Held(payload))
                }
                Some(Op::Heir { orphan, .. }) => match self.ops.get(orphan.0) {
                    Some(Op::Orphan { envelope, .. }) => (envelope.clone(), Body::Moving(orphan)),
                    _ => return,
                },
                _ => return,
            },
        };
        if let Body::Moving(orphan) = body {
            self.set(orphan, Op::Orphan { envelope: envelope.clone(), heir: None });
        }
        match self.claim(envelope.topic, envelope.len) {
            Some(claim) => self.deliver_body(claim, envelope, body),
            None => self.keep(Mail { envelope, body, charge: None }),
        }
        self.completed += 1;
    }
}
