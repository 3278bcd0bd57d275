//! A prefill worker writes the pages of a request's KV cache into a decode worker's, and tells it so.

use wireup_agent::{Access, Agent, Blob, Block, Direction, Error, InterfaceFilter};

const PAGE: usize = 16 << 10;

fn open(name: &str) -> Result<Agent, Error> {
    Agent::builder().name(name).interfaces(InterfaceFilter::loopback()).build()
}

/// In a real deployment this is another process, which gets the blob and the pages with the request.
fn prefill(blob: &[u8], pages: &[usize]) -> Result<(), Error> {
    let (agent, blob) = (open("prefill")?, Blob::from_bytes(blob)?);
    let computed = agent.register(vec![0.5f32; pages.len() * PAGE / 4], Access::Local)?;
    let blocks = pages
        .iter()
        .enumerate()
        .map(|(at, page)| Block::new(computed.at(at * PAGE), blob.regions()[0].at(page * PAGE), PAGE));
    agent.add_remote(&blob)?.prepare(Direction::Write, blocks)?.post_and_notify(b"request 17")?.wait()
}

fn main() -> Result<(), Error> {
    let decode = open("decode")?;
    let cache = decode.register(vec![0f32; 64 * PAGE / 4], Access::Write)?;
    prefill(&decode.export([&cache])?.to_bytes(), &[40, 3, 17])?;

    let notification = decode.wait_notification(None)?.expect("there is no timeout");
    let cache = cache.deregister().into_owner::<Vec<f32>>().expect("that is what was registered");
    let filled: Vec<_> = (0..64).filter(|page| cache[page * PAGE / 4] == 0.5).collect();
    println!("{} from {}: pages {filled:?}", String::from_utf8_lossy(&notification.bytes), notification.from);
    assert_eq!(filled, [3, 17, 40]);
    Ok(())
}
