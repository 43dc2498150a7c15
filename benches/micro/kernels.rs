//! The reduction kernels, at the widest SIMD level of this processor, on data in its cache.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use ringops::internal::testing::reduce_slices;
use ringops::{Element, Reduction, bf16, f16};

const SOURCE_BYTES: usize = 32 << 10;

fn reductions<T: Element>(criterion: &mut Criterion, value: fn(u8) -> T) {
    let source =
        |rank| Vec::from_iter((0..SOURCE_BYTES / size_of::<T>()).map(|at| value(((at + rank) % 7) as u8)));
    let ([a, b, c, d], mut target) = ([0, 1, 2, 3].map(source), source(0));
    let mut group = criterion.benchmark_group(format!("reduce/{}", T::DTYPE));
    group.throughput(Throughput::Bytes(SOURCE_BYTES as u64));
    for reduction in [Reduction::Sum, Reduction::Max] {
        group.bench_function(format!("{reduction} of 2"), |bencher| {
            bencher.iter(|| reduce_slices([&a, &b], black_box(&mut target), reduction));
        });
    }
    group.bench_function("sum of 4", |bencher| {
        bencher.iter(|| reduce_slices([&a, &b, &c, &d], black_box(&mut target), Reduction::Sum));
    });
}

pub fn run(criterion: &mut Criterion) {
    reductions(criterion, f32::from);
    reductions(criterion, f16::from);
    reductions(criterion, bf16::from);
    reductions(criterion, i64::from);
}
