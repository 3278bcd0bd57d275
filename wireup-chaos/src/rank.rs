//! The program of one rank: it joins, exchanges messages round by round, and closes.

use std::collections::VecDeque;
use std::time::Duration;

use wireup_group::{Buffer, Builder, Error, ErrorKind, Group, Message, Notice, Payload, Phase, Rank, Request, Tag};

use crate::content::Content;
use crate::plan::{CONNECT_TIMEOUT, Collective, Fault, LARGE_BYTES, PEER_TIMEOUT, Plan, Stage, Stream, TIMEOUT};
use crate::record::{self, Call, Fact};
use crate::strike::Fuse;

/// How often a call is made again that has failed for want of something that the plan takes away for a moment.
const RETRIES: u32 = 50;
const RETRY_PAUSE: Duration = Duration::from_millis(20);

pub fn play(plan: &Plan, me: u32) {
    let (content, fuse) = (Content::new(plan), Fuse::lay(plan, me));
    fuse.reach(Stage::Join, 0);
    let Some(group) = attempt(Call::Join, join(plan, me)) else { return };
    record::write(Fact::Joined);
    let player = Player { plan, me, content, group };
    for round in 0..plan.rounds {
        fuse.reach(if round == 0 { Stage::Connect } else { Stage::Traffic }, round);
        // It rightly refuses to start when descriptors are short.
        if round == 0 && plan.mesh && !plan.fault.takes_descriptors() && plan.rng(&[me, 0, 0]).u8(..4) == 0 {
            attempt(Call::ConnectAll, player.group.connect_all());
        }
        player.exchange(round);
        if !player.collect(round) || player.group.failure().is_some() {
            break;
        }
    }
    record::write(Fact::Closing);
    fuse.reach(Stage::Close, 0);
    if attempt(Call::Close, player.group.close()).is_some() {
        record::write(Fact::Closed);
    }
}

fn attempt<T>(call: Call, result: Result<T, Error>) -> Option<T> {
    result.inspect_err(|error| record::write(Fact::Failed(call, error.into()))).ok()
}

fn join(plan: &Plan, me: u32) -> Result<Group, Error> {
    let join = || {
        let builder = Builder::from_env()?.rank(Rank(me)).size(plan.size).job(format!("chaos-{}", plan.seed));
        let builder = builder.timeout(TIMEOUT).connect_timeout(CONNECT_TIMEOUT).peer_timeout(PEER_TIMEOUT);
        let builder = builder.shared_memory(plan.has_shared_memory(me));
        let note = |notice: &Notice| {
            if let Notice::Warning(text) = notice {
                record::write(Fact::Note(text.clone()));
            }
        };
        builder.policy(plan.policy).manual(plan.manual.contains(&me)).on_notice(note).join()
    };
    // Without a descriptor there is no listening, and that is reported at once.
    let retries = if (plan.fault, plan.victim) == (Fault::BriefShortage, me) { RETRIES } else { 0 };
    for _ in 0..retries {
        match join() {
            Err(error) if error.phase() == Phase::Setup => record::write(Fact::Note(error.to_string())),
            result => return result,
        }
        std::thread::sleep(RETRY_PAUSE);
    }
    join()
}

struct Player<'a> {
    plan: &'a Plan,
    me: u32,
    content: Content<'a>,
    group: Group,
}

impl Player<'_> {
    /// Makes every call of the round whatever fails, so that a message that arrives after an error is seen.
    fn exchange(&self, round: u32) {
        record::write(Fact::Round(round));
        let rng = &mut self.plan.rng(&[self.me, round, 1]);
        let mut incoming = Vec::from_iter(self.plan.streams().filter(|stream| stream.to == self.me));
        rng.shuffle(&mut incoming);
        let lacks_memory = (self.plan.fault, self.plan.victim) == (Fault::NoMemory, self.me);
        let (posts_receives, brings_buffers) = (rng.bool(), rng.bool() && !lacks_memory);
        let buffer = || brings_buffers.then(|| Buffer::zeroed(LARGE_BYTES));

        let mut receives = VecDeque::new();
        for stream in incoming.into_iter().flat_map(|stream| stream.numbers(round).map(move |_| stream)) {
            receives.push_back((stream, posts_receives.then(|| self.post_receive(stream, buffer()))));
        }
        let mut sends = Vec::new();
        for stream in self.plan.streams().filter(|stream| stream.from == self.me) {
            for number in stream.numbers(round) {
                // In manual mode `send` can wait for the receive, which may itself be behind a send.
                let borrows = rng.bool() && !self.plan.manual.contains(&self.me);
                sends.extend(self.send(stream, number, borrows).map(|request| (stream, number, request)));
            }
        }
        let mut retries = if lacks_memory { RETRIES } else { 0 };
        while let Some((stream, posted)) = receives.pop_front() {
            let result = self.receive(stream, posted, buffer);
            if retries > 0 && result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Exhausted) {
                retries -= 1;
                receives.push_back((stream, posts_receives.then(|| self.post_receive(stream, None))));
            }
            attempt(Call::Receive(stream), result.map(record::write));
        }
        for (stream, number, mut request) in sends {
            record_send(stream, number, request.wait().map(drop));
        }
    }

    fn send(&self, stream: Stream, number: u32, borrows: bool) -> Option<Request<Payload>> {
        let (to, tag) = (Rank(stream.to), Tag(stream.tag.into()));
        let (header, payload) = (number.to_le_bytes(), self.content.message(stream, number));
        if !borrows {
            return Some(self.group.post_send_with_header(to, tag, &header, payload));
        }
        record_send(stream, number, self.group.send_with_header(to, tag, &header, &payload));
        None
    }

    fn post_receive(&self, stream: Stream, buffer: Option<Buffer>) -> Request<Message> {
        self.group.post_recv(Rank(stream.from), Tag(stream.tag.into()), buffer)
    }

    fn receive(
        &self,
        stream: Stream,
        posted: Option<Request<Message>>,
        buffer: impl Fn() -> Option<Buffer>,
    ) -> Result<Fact, Error> {
        let (from, tag) = (Rank(stream.from), Tag(stream.tag.into()));
        let inspect = |message: Message| self.content.inspect(stream, message.header(), message.payload());
        if let Some(mut request) = posted {
            return request.wait().map(inspect);
        }
        let Some(mut buffer) = buffer() else { return self.group.recv(from, tag).map(inspect) };
        let envelope = self.group.recv_into(from, tag, &mut buffer)?;
        Ok(self.content.inspect(stream, envelope.header(), &buffer))
    }

    /// Runs the round's collective if it has one, and says whether to go on.
    fn collect(&self, round: u32) -> bool {
        let Some(collective) = self.plan.collective(round) else { return true };
        let (Player { content, group, .. }, share) = (self, self.content.share(round, self.me));
        record::write(Fact::Entering(round));
        let result = match collective {
            Collective::Barrier => group.barrier().map(|()| Fact::Collected(round)),
            Collective::Broadcast { root } => {
                group.broadcast(Rank(root), &share).map(|bytes| content.inspect_shares(round, root..root + 1, &[bytes]))
            }
            Collective::Allgather => {
                group.allgather(&share).map(|parts| content.inspect_shares(round, 0..self.plan.size, &parts))
            }
        };
        attempt(Call::Collective(round), result.map(record::write)).is_some()
    }
}

fn record_send(stream: Stream, number: u32, result: Result<(), Error>) {
    attempt(Call::Send(stream), result.map(|()| record::write(Fact::Sent(stream, number))));
}
