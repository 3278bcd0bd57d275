//! The benchmark of each of wireup's transports. It is no part of the public API.
//!
//! Two endpoints are driven by one thread: the processor time of both ends, with no wake-ups in it.

use criterion::{Criterion, Throughput};
use wireup_core::{Address, Buffer, Completion, Config, ConnectionId, Endpoint, ListenerId, Payload, Tag, Transport};

struct Pair<T> {
    a: Endpoint<T>,
    b: Endpoint<T>,
    listener: (ListenerId, Address),
}

impl<T: Transport> Pair<T> {
    fn new(open: impl Fn() -> T) -> Pair<T> {
        let [a, mut b] = [(); 2].map(|()| Endpoint::new(open(), Config::default()).unwrap());
        let listener = b.listen().unwrap();
        Pair { a, b, listener }
    }

    fn poll(&mut self) {
        self.a.poll();
        self.b.poll();
        while self.a.next_event().or_else(|| self.b.next_event()).is_some() {}
    }

    fn connect(&mut self) -> (ConnectionId, ConnectionId) {
        let ab = self.a.connect(&self.listener.1).unwrap();
        loop {
            self.poll();
            if let Some(ba) = self.b.accept(self.listener.0).unwrap() {
                return (ab, ba);
            }
        }
    }

    /// Sends one message into each of `buffers`.
    fn transfer(&mut self, (ab, ba): (ConnectionId, ConnectionId), payload: &Payload, buffers: &mut Vec<Buffer>) {
        let count = buffers.len();
        for buffer in buffers.drain(..) {
            self.b.post_recv(ba, Tag(0), Some(buffer));
            self.a.post_send(ab, Tag(0), payload.clone());
        }
        while buffers.len() < count {
            self.poll();
            while let Some((_, completion)) = self.b.next_completion().or_else(|| self.a.next_completion()) {
                match completion {
                    Completion::Received(message) => buffers.push(message.into_payload()),
                    Completion::Sent(_) => {}
                    failed => panic!("{failed:?}"),
                }
            }
        }
    }
}

/// Times the transport that `open` makes, under `name`.
pub fn run<T: Transport>(name: &str, open: impl Fn() -> T) {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group(name);
    let mut pair = Pair::new(open);
    group.bench_function("connect and disconnect", |bencher| {
        bencher.iter(|| {
            let (ab, ba) = pair.connect();
            pair.a.disconnect(ab);
            pair.b.disconnect(ba);
        });
    });
    let connection = pair.connect();
    for (count, len) in [(1, 8), (64, 8), (64, 16 << 10), (16, 1 << 20)] {
        let mut source = pair.a.allocate(len).unwrap();
        source.fill(1);
        let payload = Payload::from(source);
        let mut buffers: Vec<Buffer> = (0..count).map(|_| pair.b.allocate(len).unwrap()).collect();
        group.throughput(Throughput::Bytes((count * len) as u64));
        group.bench_function(format!("{count} x {len} bytes"), |bencher| {
            bencher.iter(|| pair.transfer(connection, &payload, &mut buffers));
        });
    }
    group.finish();
    criterion.final_summary();
}
