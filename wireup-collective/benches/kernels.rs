//! How fast one piece is combined with another, for each set of instructions that this processor has.
#![allow(missing_docs)]

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use wireup_collective::{ElementType, Kernels, Reduction};

const PIECE_BYTES: usize = 512 << 10;

fn kernels(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("kernels");
    group.throughput(Throughput::Bytes(PIECE_BYTES as u64));
    for element in [ElementType::F16, ElementType::Bf16, ElementType::F32, ElementType::F64, ElementType::I32] {
        for reduction in [Reduction::Sum, Reduction::Max] {
            for kernels in Kernels::available() {
                let (mut into, other) = (vec![0x3c; PIECE_BYTES], vec![0x3b; PIECE_BYTES]);
                group.bench_function(BenchmarkId::new(format!("{reduction}_{element}"), kernels.name()), |bencher| {
                    bencher.iter(|| kernels.combine(element, reduction, &mut into, &other));
                });
            }
        }
    }
}

criterion_group!(benches, kernels);
criterion_main!(benches);
