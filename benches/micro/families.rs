//! The five families, by name, on two ranks that are threads, under both values of the flag.

use std::thread;
use std::time::{Duration, Instant};

use criterion::Criterion;
use ringops::{Flag, Flags, Op, OpDesc, Registry, Runtime, RuntimeOptions, Tensor};

const CLASSES: i64 = 1_000_000;

/// An operator with its tensors.
struct Case {
    name: String,
    op: Op,
    input: (&'static str, Tensor),
    outputs: Vec<(&'static str, Tensor)>,
}

impl Case {
    fn new(name: String, desc: &OpDesc, input: (&'static str, Tensor), outputs: &[&'static str]) -> Self {
        let outputs = outputs.iter().map(|&slot| (slot, vector::<f32>(&[]))).collect();
        Self { name, op: Registry::builtin().create(desc).unwrap(), input, outputs }
    }

    fn all() -> Vec<Self> {
        let mut cases =
            vec![Self::new("barrier".into(), &OpDesc::new("barrier"), ("X", vector(&[1])), &["Out"])];
        for name in ["c_allreduce_sum", "c_allgather", "alltoall"] {
            for (size, count) in [("8B", 2), ("1MiB", 1 << 18)] {
                let x = ("X", vector(&vec![0.5_f32; count]));
                cases.push(Self::new(format!("{name}/{size}"), &OpDesc::new(name), x, &["Out"]));
            }
        }
        let sample =
            OpDesc::new("class_center_sample").attr("num_classes", CLASSES).attr("num_samples", CLASSES / 10);
        let labels = vector(&Vec::from_iter((0..4096).map(|index| index * 1_299_709 % (2 * CLASSES))));
        let outputs = ["RemappedLabel", "SampledLocalClassCenter"];
        cases.push(Self::new("class_center_sample/100K of 1M".into(), &sample, ("Label", labels), &outputs));
        cases
    }

    fn time(&mut self, runtime: &Runtime, calls: i64) -> Duration {
        let start = Instant::now();
        for _ in 0..calls {
            let call = self.op.call(runtime).input(self.input.0, &self.input.1);
            self.outputs
                .iter_mut()
                .fold(call, |call, (slot, tensor)| call.output(slot, tensor))
                .run()
                .unwrap();
        }
        start.elapsed()
    }
}

fn vector<T: ringops::Element>(values: &[T]) -> Tensor {
    Tensor::from_slice(values, &[values.len()]).unwrap()
}

/// The first rank's order: a case and a number of calls, or none to stop.
fn share(runtime: &Runtime, mut order: [i64; 2]) -> [i64; 2] {
    runtime.world().unwrap().broadcast(&mut order[..], 0).unwrap();
    order
}

pub fn run(criterion: &mut Criterion) {
    for (path, unified) in [("manager", true), ("legacy", false)] {
        let flags = Flags::default().with(Flag::DynamicStaticUnifiedComm, unified);
        let job = RuntimeOptions::local_job(2).unwrap();
        let join = |rank: usize| (job[rank].clone().flags(flags).start().unwrap(), Case::all());
        thread::scope(|scope| {
            scope.spawn(|| {
                let (runtime, mut cases) = join(1);
                while let [case, calls @ (1..)] = share(&runtime, [0; 2]) {
                    cases[case as usize].time(&runtime, calls);
                }
            });
            let (runtime, cases) = join(0);
            for (index, mut case) in (0..).zip(cases) {
                criterion.bench_function(&format!("{}/{path}", case.name), |bencher| {
                    bencher
                        .iter_custom(|calls| case.time(&runtime, share(&runtime, [index, calls as i64])[1]));
                });
            }
            share(&runtime, [0; 2]);
        });
    }
}
