//! What it costs to reach an operator, on one rank and one element.

use std::hint::black_box;

use criterion::Criterion;
use ringops::{OpDesc, Reduction, Registry, RuntimeOptions};

pub fn run(criterion: &mut Criterion) {
    let runtime = RuntimeOptions::local_job(1).unwrap().remove(0).start().unwrap();
    let (registry, ring, mut data) = (Registry::builtin(), runtime.world().unwrap(), [1.0_f32]);
    let desc = OpDesc::new("c_allreduce_sum").attr("ring_id", 0);
    let op = registry.create(&desc).unwrap();
    let mut group = criterion.benchmark_group("dispatch");
    group.bench_function("find by name", |bencher| {
        bencher.iter(|| registry.get(black_box("c_allreduce_sum")))
    });
    group.bench_function("build by name", |bencher| bencher.iter(|| registry.create(&desc).unwrap()));
    group.bench_function("call a built operator", |bencher| {
        bencher.iter(|| op.call(&runtime).in_place(&mut data[..]).run().unwrap());
    });
    group.bench_function("call the ring", |bencher| {
        bencher.iter(|| ring.all_reduce(&mut data[..], Reduction::Sum).unwrap());
    });
}
