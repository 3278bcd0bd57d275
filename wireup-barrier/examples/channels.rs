//! Five threads run a broadcast, an allgather and a barrier over the standard library's channels.

// Only the library has to be pure.
#![allow(clippy::disallowed_macros, clippy::disallowed_methods, clippy::disallowed_types)]

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};

use wireup_barrier::{Allgather, Barrier, Broadcast, Bytes, Error};

const SIZE: u32 = 5;

/// A message is known by the name of its collective and its sender.
type Key = (&'static str, u32);

struct Post {
    rank: u32,
    peers: Vec<Sender<(Key, Bytes)>>,
    inbox: Receiver<(Key, Bytes)>,
    early: HashMap<Key, Bytes>,
}

impl Post {
    fn send(&self, collective: &'static str, to: u32, bytes: Bytes) {
        self.peers[to as usize].send(((collective, self.rank), bytes)).expect("the peer is waiting for this");
    }

    fn recv(&mut self, collective: &'static str, from: u32) -> Bytes {
        loop {
            if let Some(bytes) = self.early.remove(&(collective, from)) {
                return bytes;
            }
            self.early.extend(self.inbox.recv());
        }
    }
}

fn run(mut post: Post) -> Result<(), Error> {
    let rank = post.rank;

    let mut broadcast = Broadcast::new(rank, SIZE, 3, format!("hello from {rank}"))?;
    loop {
        while let Some(message) = broadcast.poll_message() {
            post.send("broadcast", message.to, message.bytes);
        }
        let Some(from) = broadcast.awaited().next() else { break };
        broadcast.handle_message(from, post.recv("broadcast", from))?;
    }

    let mut gather = Allgather::new(rank, SIZE, "*".repeat(rank as usize).as_bytes())?;
    loop {
        while let Some(message) = gather.poll_message() {
            post.send("allgather", message.to, message.bytes);
        }
        let Some(from) = gather.awaited().next() else { break };
        gather.handle_message(from, post.recv("allgather", from))?;
    }

    let mut barrier = Barrier::new(rank, SIZE)?;
    let number = barrier.enter()?;
    loop {
        while let Some(signal) = barrier.poll_signal() {
            post.send("barrier", signal.to, Bytes::new());
        }
        let Some(from) = barrier.awaited().next() else { break };
        post.recv("barrier", from);
        barrier.handle_signal(from, number)?;
    }

    assert_eq!(barrier.passed(), number);
    println!("rank {rank}: {:?}, {:?}", broadcast.output().expect("done"), gather.output().expect("done"));
    Ok(())
}

fn main() -> Result<(), Error> {
    let (peers, inboxes): (Vec<_>, Vec<_>) = (0..SIZE).map(|_| channel()).unzip();
    let posts =
        (0..).zip(inboxes).map(|(rank, inbox)| Post { rank, peers: peers.clone(), inbox, early: HashMap::new() });
    let threads: Vec<_> = posts.map(|post| std::thread::spawn(|| run(post))).collect();
    threads.into_iter().try_for_each(|thread| thread.join().expect("no rank panics"))
}
