//! The cost of one rank's executor alone: every message is there at once, and no piece is copied or combined.
#![allow(missing_docs)]

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use wireup_collective::{Action, ElementType, Executor, Operation, Reduction, Seat};

fn run(seat: &Seat, operation: &Operation, vector: &mut [u8]) {
    let mut executor = Executor::new(seat, operation, ElementType::F32, None, vector).unwrap();
    while !executor.is_done() {
        match executor.poll_action().unwrap() {
            Some(Action::Send(send)) => executor.handle_sent(send.ticket),
            Some(Action::Receive(receive)) => executor.handle_received(receive.ticket, receive.span.len).unwrap(),
            Some(Action::Signal { .. } | Action::Compute(_)) => {}
            None => {
                let tally = &vector[..executor.signal().len()];
                executor.awaited().inspect(|&peer| executor.handle_signal(peer, &executor.header(), tally).unwrap());
            }
        }
    }
    executor.finish(vector);
}

fn schedules(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("schedules");
    for size in [2, 8, 1024] {
        let seat = Seat::new(0, (0..size).map(|rank| rank / 8)).unwrap();
        for (name, operation, len) in [
            ("allreduce_8_bytes", Operation::allreduce(Reduction::Sum), 8),
            ("allreduce_25_mib", Operation::allreduce(Reduction::Sum), 25 << 20),
            ("allgather_25_mib", Operation::allgather(), 25 << 20),
            ("alltoall_1_mib", Operation::alltoall(), 1 << 20),
        ] {
            let mut vector = vec![0; len];
            group.bench_function(BenchmarkId::new(name, size), |bencher| {
                bencher.iter(|| run(&seat, &operation, &mut vector));
            });
        }
    }
}

criterion_group!(benches, schedules);
criterion_main!(benches);
