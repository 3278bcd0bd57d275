//! `wireup bench`: workloads that do the same work as those run on MPI and Gloo, and print the same line.

mod blocks;
mod recover;
mod vectors;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use wireup_group::{Buffer, Error, ErrorKind, FailurePolicy, Group, Message, Payload, Phase, Rank, Request, Tag};

use crate::args::{Bench, Workload};
use crate::exit::Exit;
use crate::local;
use crate::pattern::Pattern;
use crate::rank::{self, Voice};

const DATA: Tag = Tag(0);
const ACK: Tag = Tag(1);

/// How much `stream` keeps posted for one rail: enough to keep it busy, and little enough to stay in cache.
const POSTED_BYTES: usize = 2 << 20;
/// The same in shared memory, where a round trip is short.
const POSTED_IN_MEMORY_BYTES: usize = 512 << 10;

/// `stream` has messages up to this size copied, and posts larger ones.
const SMALL_BYTES: usize = 1 << 10;

const MAX_SAMPLES: u64 = 1 << 20;

pub fn main(args: &Bench) -> Exit {
    let start = Instant::now();
    let exit = match args.ranks {
        Some(size) => {
            let victim = (args.workload == Workload::Recover).then_some(size - 1);
            local::fork_ranks_with(size, victim, || one_rank(args, start))
        }
        None => return one_rank(args, start),
    };
    wall_time(args.workload, start).filter(|_| exit == Exit::OK).map_or(exit, |line| Exit::printing(&line))
}

/// The line of a workload that is timed as a whole job.
fn wall_time(workload: Workload, start: Instant) -> Option<String> {
    let name = match workload {
        Workload::Start => "start",
        Workload::Mesh => "mesh",
        _ => return None,
    };
    Some(format!("{name} {} ms\n", start.elapsed().as_micros().div_ceil(1000)))
}

fn one_rank(args: &Bench, start: Instant) -> Exit {
    let builder = match rank::settings() {
        Ok(builder) => builder,
        Err(error) => return Exit::after(error),
    };
    let plan = builder.plan();
    let mut voice = Voice::new(plan.rank, args.ranks.is_some());
    if matches!(args.workload, Workload::Latency | Workload::Stream | Workload::Recover | Workload::Blocks)
        && plan.size == Some(1)
    {
        return voice.fail(&Error::new(ErrorKind::Usage, Phase::Setup, "this workload needs two ranks"));
    }
    let builder = if args.workload == Workload::Recover { builder.policy(FailurePolicy::Recover) } else { builder };
    let result = voice.join(builder).and_then(|mut group| {
        let is_root = group.rank() == Rank::ROOT;
        let line = work(&mut group, args).inspect_err(|error| {
            // Otherwise this rank would just leave, and the others would not learn why.
            if group.failure().is_none() {
                group.abort(error.message());
            }
        })?;
        group.close()?;
        Ok(line.or_else(|| wall_time(args.workload, start).filter(|_| args.ranks.is_none())).filter(|_| is_root))
    });
    voice.progress.end();
    match result {
        Ok(line) => line.map_or(Exit::OK, |line| Exit::printing(&line)),
        Err(error) => voice.fail(&error),
    }
}

fn work(group: &mut Group, args: &Bench) -> Result<Option<String>, Error> {
    Ok(match args.workload {
        Workload::Start => group.barrier().map(|()| None)?,
        Workload::Mesh => mesh(group).map(|()| None)?,
        Workload::Barrier => Some(format!("barrier {:.3} us\n", seconds_per_step(args, || group.barrier())? * 1e6)),
        Workload::Allreduce => Some(format!("allreduce {:.3} us\n", vectors::allreduce(group, args)? * 1e6)),
        Workload::Alltoall => Some(format!("alltoall {:.3} us\n", vectors::alltoall(group, args)? * 1e6)),
        Workload::Recover => Some(format!("recover {:.2} ms\n", recover::recover(group)? * 1e3)),
        Workload::Latency | Workload::Stream | Workload::Blocks if group.rank().0 > 1 => None,
        Workload::Blocks => Some(format!("blocks {:.0} us\n", blocks::blocks(group, args)? * 1e6)),
        Workload::Latency => Some(format!("latency {:.3} us\n", Pair::new(group, args)?.ping_pong()? / 2.0 * 1e6)),
        Workload::Stream => {
            let pair = Pair::new(group, args)?;
            let step = match (group.rank() == Rank::ROOT, args.bytes <= SMALL_BYTES) {
                (true, true) => pair.send_small_windows()?,
                (true, false) => pair.send_windows()?,
                (false, true) => pair.receive_small_windows()?,
                (false, false) => pair.receive_windows()?,
            };
            let rate = f64::from(args.window) / step;
            Some(format!("stream {rate:.*} msg/s\n", if rate < 100.0 { 2 } else { 0 }))
        }
    })
}

fn seconds_per_step(args: &Bench, mut step: impl FnMut() -> Result<(), Error>) -> Result<f64, Error> {
    (0..args.warmup).try_for_each(|_| step())?;
    if args.median {
        return median_step(args.steps, step).map(|median| median.as_secs_f64());
    }
    let start = Instant::now();
    (0..args.steps).try_for_each(|_| step())?;
    Ok(start.elapsed().as_secs_f64() / args.steps as f64)
}

/// Of a long run, evenly spaced steps are kept.
fn median_step(steps: u64, mut step: impl FnMut() -> Result<(), Error>) -> Result<Duration, Error> {
    let stride = steps.div_ceil(MAX_SAMPLES);
    let mut samples = Vec::with_capacity(steps.div_ceil(stride) as usize);
    let mut last = Instant::now();
    for number in 0..steps {
        step()?;
        let began = std::mem::replace(&mut last, Instant::now());
        samples.extend(number.is_multiple_of(stride).then(|| last - began));
    }
    samples.sort_unstable();
    Ok(samples[samples.len() / 2])
}

fn mesh(group: &Group) -> Result<(), Error> {
    let me = group.rank();
    let peers = || (1..group.size()).map(|step| Rank((me.0 + step) % group.size()));
    // Sends are posted while the links are still being made, so each leaves with its handshake.
    let mut links = group.post_connect_all();
    let payload = Payload::copy_from_slice(&me.0.to_le_bytes());
    let sends: Vec<_> = peers().map(|peer| group.post_send(peer, DATA, payload.clone())).collect();
    links.wait()?;
    let mut buffer = Buffer::zeroed(4);
    for peer in peers() {
        group.recv_into(peer, DATA, &mut buffer)?;
        if *buffer != peer.0.to_le_bytes() {
            return Err(damaged(peer, format!("{:?} is not its rank", &*buffer)));
        }
    }
    sends.into_iter().try_for_each(|mut send| send.wait().map(drop))?;
    group.barrier()
}

fn damaged(peer: Rank, how: String) -> Error {
    Error::new(ErrorKind::Protocol, Phase::Transfer, format!("a message from rank {peer} is wrong: {how}"))
        .blaming(peer)
}

/// One end of a workload between ranks 0 and 1. Under `--verify`, each message has its number for a header, and bytes
/// of its own.
struct Pair<'a> {
    group: &'a Group,
    args: &'a Bench,
    peer: Rank,
    pattern: Pattern,
}

impl<'a> Pair<'a> {
    fn new(group: &'a Group, args: &'a Bench) -> Result<Pair<'a>, Error> {
        let pattern = Pattern::new(Buffer::try_zeroed(Pattern::room_for(args.bytes))?);
        Ok(Pair { group, args, peer: Rank(1 - group.rank().0), pattern })
    }

    fn post(&self, number: u64) -> Request<Payload> {
        if self.args.verify {
            let payload = self.pattern.message(number, self.args.bytes);
            self.group.post_send_with_header(self.peer, DATA, &number.to_le_bytes(), payload)
        } else {
            self.group.post_send(self.peer, DATA, self.pattern.message(0, self.args.bytes))
        }
    }

    #[inline]
    fn verify(&self, number: u64, header: &[u8], payload: &[u8]) -> Result<(), Error> {
        if self.args.verify { self.compare(number, header, payload) } else { Ok(()) }
    }

    fn compare(&self, number: u64, header: &[u8], payload: &[u8]) -> Result<(), Error> {
        if header != number.to_le_bytes() {
            return Err(damaged(self.peer, format!("number {number} is due, and its header is {header:?}")));
        }
        self.pattern.verify(number, self.args.bytes, payload).map_err(|how| damaged(self.peer, how))
    }

    fn ping_pong(&self) -> Result<f64, Error> {
        if self.args.verify {
            return self.verified_ping_pong();
        }
        let (group, peer, mut bytes) = (self.group, self.peer, vectors::filled(1u8, self.args.bytes)?);
        seconds_per_step(self.args, || {
            if peer != Rank::ROOT {
                group.send_slice(peer, DATA, &bytes)?;
            }
            group.recv_slice(peer, DATA, &mut bytes)?;
            if peer == Rank::ROOT { group.send_slice(peer, DATA, &bytes) } else { Ok(()) }
        })
    }

    fn verified_ping_pong(&self) -> Result<f64, Error> {
        let (group, peer, send) = (self.group, self.peer, |number| self.post(number).wait().map(drop));
        let mut buffer = Buffer::try_zeroed(self.args.bytes)?;
        let mut number = 0;
        seconds_per_step(self.args, || {
            number += 1;
            if peer != Rank::ROOT {
                send(number)?;
            }
            let envelope = group.recv_into(peer, DATA, &mut buffer)?;
            self.verify(number, envelope.header(), &buffer)?;
            if peer == Rank::ROOT { send(number) } else { Ok(()) }
        })
    }

    /// Under `--verify` a small message has its number in its bytes alone.
    fn send_small_windows(&self) -> Result<f64, Error> {
        let (group, mut numbers, same) = (self.group, 0.., self.pattern.message(0, self.args.bytes));
        seconds_per_step(self.args, || {
            for number in numbers.by_ref().take(self.args.window as usize) {
                let own = self.args.verify.then(|| self.pattern.message(number, self.args.bytes));
                let message = own.as_ref().unwrap_or(&same);
                if !group.try_send(self.peer, DATA, message)? {
                    group.send(self.peer, DATA, message)?;
                }
            }
            group.recv_slice(self.peer, ACK, &mut [0u8]).map(drop)
        })
    }

    fn receive_small_windows(&self) -> Result<f64, Error> {
        let (mut numbers, mut room) = (0u64.., vec![0u8; self.args.bytes]);
        seconds_per_step(self.args, || {
            for number in numbers.by_ref().take(self.args.window as usize) {
                let len = self.group.recv_slice(self.peer, DATA, &mut room)?.payload_bytes();
                self.verify(number, &number.to_le_bytes(), &room[..len])?;
            }
            self.group.send(self.peer, ACK, &[0])
        })
    }

    fn send_windows(&self) -> Result<f64, Error> {
        let mut sends = Vec::with_capacity(self.args.window as usize);
        let mut ack = Buffer::zeroed(1);
        let mut numbers = 0..;
        seconds_per_step(self.args, || {
            sends.extend(numbers.by_ref().take(self.args.window as usize).map(|number| self.post(number)));
            sends.drain(..).try_for_each(|mut send| send.wait().map(drop))?;
            self.group.recv_into(self.peer, ACK, &mut ack).map(drop)
        })
    }

    fn receive_windows(&self) -> Result<f64, Error> {
        let (group, window) = (self.group, self.args.window as usize);
        group.connect(self.peer)?;
        // Striping needs slack, since messages complete in order and rails do not keep pace with each other.
        let posted_bytes = match &group.rails(self.peer)[..] {
            [rail] if rail.device == "shm" => POSTED_IN_MEMORY_BYTES,
            [] | [_] => POSTED_BYTES,
            rails => POSTED_BYTES * rails.len() * 2,
        };
        let depth = (posted_bytes / self.args.bytes.max(1)).max(2).min(window);
        let mut free = (0..depth).map(|_| Buffer::try_zeroed(self.args.bytes)).collect::<Result<Vec<_>, _>>()?;
        let mut posted = VecDeque::<Request<Message>>::with_capacity(depth);
        let mut number = 0;
        seconds_per_step(self.args, || {
            let mut unposted = window;
            loop {
                while unposted > 0
                    && let Some(buffer) = free.pop()
                {
                    posted.push_back(group.post_recv(self.peer, DATA, buffer));
                    unposted -= 1;
                }
                let Some(mut receive) = posted.pop_front() else { break };
                let message = receive.wait()?;
                self.verify(number, message.header(), message.payload())?;
                number += 1;
                free.push(message.into_payload());
            }
            group.send(self.peer, ACK, &[0])
        })
    }
}

#[test]
fn one_slow_step_does_not_move_the_median() {
    let (mut pauses, slow) = ([0, 1, 0, 0, 0].into_iter(), Duration::from_secs(1));
    let step = || {
        std::thread::sleep(slow * pauses.next().unwrap());
        Ok(())
    };
    assert!(median_step(5, step).unwrap() < slow / 5);
}
