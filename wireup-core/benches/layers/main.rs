//! Each layer of core by itself: codec, handshake and delivery.

mod pipe;

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use wireup_core::internal::probe_decoder;
use wireup_core::{Address, Buffer, Completion, Config, ConnectionId, Endpoint, ListenerId, Payload, Secret, Tag};

use self::pipe::Pipe;

struct Pair {
    ends: [Endpoint<Pipe>; 2],
    listener: ListenerId,
    address: Address,
}

impl Pair {
    fn new() -> Pair {
        let mut config = Config::default();
        config.secret = Some(Secret::new("benchmark"));
        let mut ends = Pipe::pair().map(|pipe| Endpoint::new(pipe, config.clone()).unwrap());
        let (listener, address) = ends[1].listen().unwrap();
        Pair { ends, listener, address }
    }

    fn poll(&mut self) {
        self.ends.iter_mut().for_each(Endpoint::poll);
    }

    fn connect(&mut self) -> [ConnectionId; 2] {
        let near = self.ends[0].connect(&self.address).unwrap();
        loop {
            self.poll();
            if let Some(far) = self.ends[1].accept(self.listener).unwrap() {
                return [near, far];
            }
        }
    }
}

fn codec(c: &mut Criterion) {
    // The first byte picks the decoder. Each input is read, written and read again.
    let record = [&[4, 24, 0, 0, 0, 1, 0][..], &[0; 18]].concat();
    let pull = [&[3, 7][..], &[1; 28]].concat();
    for (name, input) in [("codec/record of 8 B", record), ("codec/pull frame", pull)] {
        c.bench_function(name, |b| b.iter(|| assert!(probe_decoder(black_box(&input)))));
    }
}

fn handshake(c: &mut Criterion) {
    let mut pair = Pair::new();
    c.bench_function("handshake/connect and close, both ends", |b| {
        b.iter(|| {
            let [near, _] = pair.connect();
            pair.ends[0].disconnect(near);
            (0..2).for_each(|_| pair.poll());
        });
    });
}

fn delivery(c: &mut Criterion) {
    let mut group = c.benchmark_group("delivery");
    for (name, len, window) in [("8 B alone", 8, 1), ("8 B by 64", 8, 64), ("1 MiB", 1 << 20, 1)] {
        let mut pair = Pair::new();
        let ([near, far], payload) = (pair.connect(), Payload::from(vec![1; len]));
        let mut buffers = vec![Buffer::zeroed(len); window];
        group.throughput(Throughput::Elements(window as u64)).bench_function(name, |b| {
            b.iter(|| {
                for buffer in buffers.drain(..) {
                    pair.ends[1].post_recv(far, Tag(0), Some(buffer));
                    pair.ends[0].post_send(near, Tag(0), payload.clone());
                }
                while buffers.len() < window {
                    pair.poll();
                    while pair.ends[0].next_completion().is_some() {}
                    while let Some((_, Completion::Received(message))) = pair.ends[1].next_completion() {
                        buffers.push(message.into_payload());
                    }
                }
            });
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for layer in [codec, handshake, delivery] {
        layer(&mut criterion);
    }
    criterion.final_summary();
}
