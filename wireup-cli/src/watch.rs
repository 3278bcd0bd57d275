//! `wireup watch`: one rank of a group that stays up, goes on without those that die, and admits their replacements.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde::Serialize;
use wireup_group::{Error, ErrorKind, Event, FailurePolicy, Group, Phase, Rank, RankSet};

use crate::exit::Exit;
use crate::metrics::Metrics;
use crate::rank::{self, Voice};
use crate::sys::{self, Signals};
use crate::{args, output};

/// How often a wait looks whether the rank has been told to leave.
const TICK: Duration = Duration::from_millis(100);
/// How often all members check on each other, and each probes the rails to one of its peers.
const ROUND: Duration = Duration::from_secs(1);
/// Up to this size, a rank keeps a link to every other. Above it, to those on its host.
const MESH_RANKS: u32 = 64;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize)]
struct Line<'a> {
    generation: u64,
    rank: u32,
    members: &'a [u32],
}

#[derive(Serialize)]
struct Failure<'a> {
    ok: bool,
    error: &'a str,
    code: &'a str,
}

#[derive(Default)]
struct Flags {
    is_member: AtomicBool,
    must_leave: AtomicBool,
}

pub fn main(args: &args::Watch) -> Exit {
    let fail = |error: Error, voice: &Voice| {
        if args.json {
            print_json(&Failure { ok: false, error: error.message(), code: error.kind().code() });
        }
        voice.fail(&error)
    };
    let (flags, builder) = match listen_for_signals().and_then(|flags| Ok((flags, rank::settings()?))) {
        Ok(both) => both,
        Err(error) => return fail(error, &Voice::new(None, false)),
    };
    let mut voice = Voice::new(builder.plan().rank, false);
    let metrics = match args.metrics.as_deref().map(Metrics::new).transpose() {
        Ok(metrics) => metrics,
        Err(error) => return fail(error, &voice),
    };
    let joined = voice.join(builder.policy(FailurePolicy::Recover));
    flags.is_member.store(true, Ordering::SeqCst);
    voice.progress.end();
    let mut group = match joined {
        Ok(group) => group,
        Err(error) => return fail(error, &voice),
    };
    let mut watcher = Watcher { flags, json: args.json, metrics };
    let exit = loop {
        match watcher.watch(&group) {
            Ok(next) => group = next,
            Err(_) if watcher.must_leave() => break Exit::OK,
            Err(error) => break fail(error, &voice),
        }
    };
    // It has no message whose loss would matter.
    _ = group.close_within(CLOSE_TIMEOUT);
    exit
}

/// Must come before any thread is started, since those inherit the blocked signals.
fn listen_for_signals() -> Result<Arc<Flags>, Error> {
    let (signals, flags) = (Signals::block(&[libc::SIGTERM, libc::SIGINT]), Arc::new(Flags::default()));
    let theirs = flags.clone();
    let listen = move || {
        while signals.take(None).is_none_or(|signal| signal.number == libc::SIGCHLD) {}
        theirs.must_leave.store(true, Ordering::SeqCst);
        // A join cannot be called off from here, and there is nobody to say goodbye to.
        if !theirs.is_member.load(Ordering::SeqCst) {
            sys::exit_child(Exit::OK.0);
        }
    };
    let no_thread = |error| Error::new(ErrorKind::Exhausted, Phase::Setup, format!("cannot start a thread: {error}"));
    std::thread::Builder::new().spawn(listen).map(|_| flags).map_err(no_thread)
}

fn print_json(line: &impl Serialize) {
    output::out(&format!("{}\n", serde_json::to_string(line).unwrap_or_default()));
}

struct Watcher {
    flags: Arc<Flags>,
    json: bool,
    metrics: Option<Metrics>,
}

impl Watcher {
    fn must_leave(&self) -> bool {
        self.flags.must_leave.load(Ordering::SeqCst)
    }

    /// Repeats a call that can be taken up again, until it ends or the rank must leave.
    fn patiently<T>(&self, mut call: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
        loop {
            if self.must_leave() {
                return Err(Error::new(ErrorKind::Cancelled, Phase::Close, "this rank was told to leave"));
            }
            match call() {
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                result => return result,
            }
        }
    }

    /// Stays in one generation for as long as it is whole and nobody waits, and gives the next.
    fn watch(&mut self, group: &Group) -> Result<Group, Error> {
        let peers = link_up(group);
        self.publish(group)?;
        let mut is_whole = self.introduce(group)?;
        let mut probed = peers.iter().cycle();
        while is_whole {
            let _probe = probed.next().map(|&peer| group.post_ping(peer));
            is_whole = self.rest(group) && self.patiently(|| group.within(TICK).agree(true))?;
            self.publish(group)?;
        }
        let next = self.patiently(|| group.within(TICK).grow())?;
        if next.rank() == Rank::ROOT {
            let lost = (0..group.size()).map(Rank).filter(|&rank| next.rank_of_previous(rank).is_none());
            lost.filter_map(|rank| group.peer_error(rank)).take(16).for_each(output::error);
        }
        Ok(next)
    }

    fn publish(&mut self, group: &Group) -> Result<(), Error> {
        self.metrics.as_mut().map_or(Ok(()), |metrics| metrics.update(group))
    }

    /// Prints the generation's line, and says whether all members took part in it.
    fn introduce(&self, group: &Group) -> Result<bool, Error> {
        let launched = |rank| group.job_rank(rank).unwrap_or(rank).0;
        let mut gather = group.post_allgather(&launched(group.rank()).to_le_bytes());
        let shares = self.patiently(|| gather.wait_timeout(TICK));
        let members: Vec<u32> = match &shares {
            Ok(shares) => shares.iter().filter_map(|share| share[..].try_into().ok().map(u32::from_le_bytes)).collect(),
            Err(error) if group.failure().is_some() => return Err(error.clone()),
            // A generation that has lost a member already has its line too.
            Err(_) => (0..group.size()).map(Rank).map(launched).collect(),
        };
        let (generation, rank) = (group.generation(), group.rank().0);
        if self.json {
            print_json(&Line { generation, rank, members: &members });
        } else if rank == 0 {
            let (count, ranks) = (members.len(), members.into_iter().map(Rank).collect::<RankSet>());
            output::out(&format!("generation {generation}: {count} present, launched as {ranks}\n"));
        }
        Ok(shares.is_ok())
    }

    /// Lets one round go by. False means that the members should change.
    fn rest(&self, group: &Group) -> bool {
        let until = Instant::now() + ROUND;
        while Instant::now() < until && !self.must_leave() {
            let event = group.wait_event(TICK);
            let is_loss =
                matches!(event, Some(Event::PeerLeft { .. } | Event::PeerFailed { .. } | Event::GroupFailed { .. }));
            if is_loss || group.waiting() > 0 {
                return false;
            }
        }
        true
    }
}

/// Starts the links that this rank watches, and gives their peers. Only a link on its host can prove a peer's death.
fn link_up(group: &Group) -> Vec<Rank> {
    let host = |rank| group.member(rank).map(|member| member.host);
    let (mine, others) =
        (host(group.rank()), (1..group.size()).map(|step| Rank((group.rank().0 + step) % group.size())));
    let is_watched = |&rank: &Rank| group.size() <= MESH_RANKS || host(rank) == mine;
    let peers: Vec<Rank> = others.filter(is_watched).take(MESH_RANKS as usize).collect();
    peers.iter().for_each(|&peer| drop(group.post_connect(peer)));
    peers
}
