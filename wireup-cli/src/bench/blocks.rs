//! Rank 0 reads scattered blocks out of rank 1's memory, through agents. The group only passes the blob on.

use wireup_agent::{Access, Agent, Blob, Block, Builder, Direction, InterfaceFilter, Secret};
use wireup_group::{Buffer, Error, Group, Rank};

use super::{DATA, damaged, seconds_per_step};
use crate::args::Bench;
use crate::pattern::Pattern;

const BLOCKS: usize = 1024;
const READER: Rank = Rank(0);
const OWNER: Rank = Rank(1);

/// The job's own secret may have come from its launcher, so the agents get one of their own.
fn open(group: &Group, secret: &[u8]) -> Result<Agent, Error> {
    let builder = Builder::from_env()?.name(format!("rank {}", group.rank())).secret(Secret::new(secret));
    match group.addresses().iter().all(|address| address.ip().is_loopback()) {
        true => builder.interfaces(InterfaceFilter::loopback()).build(),
        false => builder.build(),
    }
}

/// In seconds for each step, on rank 0.
pub fn blocks(group: &Group, args: &Bench) -> Result<f64, Error> {
    // Every block is followed by a gap.
    let (len, size) = (args.bytes, args.bytes.saturating_mul(2 * BLOCKS));
    let pattern = Pattern::new(Buffer::try_zeroed(Pattern::room_for(size))?).message(0, size);
    if group.rank() == OWNER {
        let agent = open(group, group.recv(READER, DATA)?.payload())?;
        let pool = agent.register(pattern.to_vec(), Access::Read)?;
        group.send(READER, DATA, &agent.export([&pool])?.to_bytes())?;
        // It has nothing else to do. Should the reader die, the group knows.
        let mut left = args.warmup.saturating_add(args.steps);
        while left > 0 && group.failure().is_none() {
            left -= u64::from(agent.wait_notification(std::time::Duration::from_millis(100))?.is_some());
        }
        return group.recv(READER, DATA).map(|_| 0.0);
    }
    let secret = wireup_os::random::bytes::<32>()?;
    group.send(OWNER, DATA, &secret)?;
    let (agent, blob) = (open(group, &secret)?, Blob::from_bytes(group.recv(OWNER, DATA)?.payload())?);
    let (pool, remote) = (agent.register(Buffer::try_zeroed(size)?, Access::Local)?, agent.add_remote(&blob)?);
    let far = blob.regions().first().ok_or_else(|| damaged(OWNER, "its blob has no region".into()))?;
    // An odd stride visits every block once, and never two neighbours in a row.
    let offsets = || (0..BLOCKS).map(|at| at * 619 % BLOCKS * 2 * len);
    let prepared = remote.prepare(Direction::Read, offsets().map(|at| Block::new(pool.at(at), far.at(at), len)))?;
    let (zeros, mut got) = (vec![0; len], vec![0; 2 * len]);
    let mut verify_and_clear = || {
        offsets().try_for_each(|at| {
            pool.read(at, &mut got)?;
            pool.write(at, &zeros)?;
            let is_right = got[..len] == pattern[at..at + len] && got[len..] == zeros;
            is_right.then_some(()).ok_or_else(|| damaged(OWNER, format!("the block at byte {at}, or the gap after it")))
        })
    };
    let seconds = seconds_per_step(args, || {
        prepared.post_and_notify(b"done")?.wait()?;
        if args.verify { verify_and_clear() } else { Ok(()) }
    })?;
    if !args.verify {
        verify_and_clear()?;
    }
    group.send(OWNER, DATA, &[]).map(|()| seconds)
}
