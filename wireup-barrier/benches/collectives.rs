//! The cost of the state machines alone: a whole group in one thread, with no messaging.
#![allow(missing_docs)]

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use wireup_barrier::{Allgather, Barrier};

fn collectives(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("collectives");
    for size in [2, 32, 1024] {
        group.throughput(Throughput::Elements(size.into()));
        let mut runnable: Vec<u32> = Vec::new();

        let mut ranks: Vec<_> = (0..size).map(|rank| Barrier::new(rank, size).unwrap()).collect();
        group.bench_function(BenchmarkId::new("barrier", size), |bencher| {
            bencher.iter(|| {
                ranks.iter_mut().for_each(|rank| _ = rank.enter().unwrap());
                runnable.extend(0..size);
                while let Some(from) = runnable.pop() {
                    while let Some(signal) = ranks[from as usize].poll_signal() {
                        ranks[signal.to as usize].handle_signal(from, signal.number).unwrap();
                        runnable.push(signal.to);
                    }
                }
            });
        });

        group.bench_function(BenchmarkId::new("allgather_64_bytes", size), |bencher| {
            bencher.iter(|| {
                let mut ranks: Vec<_> = (0..size).map(|rank| Allgather::new(rank, size, &[7; 64]).unwrap()).collect();
                runnable.extend(0..size);
                while let Some(from) = runnable.pop() {
                    while let Some(message) = ranks[from as usize].poll_message() {
                        ranks[message.to as usize].handle_message(from, message.bytes).unwrap();
                        runnable.push(message.to);
                    }
                }
                ranks[0].output().unwrap()
            });
        });
    }
}

criterion_group!(benches, collectives);
criterion_main!(benches);
