//! Every operator that communicates gives on two hosts what it gives on one.

use ringops::{
    DType, Executor, Flag, Flags, OpDesc, Plan, Program, Reduction, Runtime, RuntimeOptions, Tensor,
};

use crate::rig::{EVEN, UNEVEN, start};
use crate::support::hosts::Cluster;
use crate::support::*;

const RANKS: usize = 4;

/// Asserts that each rank's results are those that it gets on one host, but for `rounding`.
fn compare(cluster: &Cluster, flags: Flags, rounding: f64, body: fn(&Runtime) -> Vec<(String, Tensor)>) {
    let rank = |options: RuntimeOptions| body(&start(options.flags(flags).timeout(TIMEOUT)));
    let (apart, together) = (cluster.run(rank), on_threads(RANKS, rank));
    assert!(together.iter().all(|results| !results.is_empty()));
    assert!(apart.iter().map(Vec::len).eq(together.iter().map(Vec::len)));
    for ((name, got), (_, expected)) in apart.iter().flatten().zip(together.iter().flatten()) {
        assert_eq!(got.spec(), expected.spec(), "{name}");
        let differs = |&(got, expected): &(f64, f64)| !((got - expected).abs()..).contains(&rounding);
        assert_eq!(values(got).into_iter().zip(values(expected)).find(differs), None, "{name}");
    }
}

struct Recorder<'a> {
    runtime: &'a Runtime,
    results: Vec<(String, Tensor)>,
}

impl Recorder<'_> {
    fn run(&mut self, desc: &OpDesc, inputs: &[(&str, &Tensor)], outputs: [&str; 2]) -> [Tensor; 2] {
        let results = run_op(self.runtime, desc, inputs, outputs).unwrap();
        results.iter().for_each(|result| self.keep(desc, result));
        results
    }

    fn unary(&self, desc: &OpDesc, slots: [&str; 2], x: &Tensor) -> Tensor {
        run_op(self.runtime, desc, &[(slots[0], x)], [slots[1]]).map(|[out]| out).unwrap()
    }

    fn keep(&mut self, desc: &OpDesc, result: &Tensor) {
        self.results.push((format!("{desc:?}"), self.runtime.upload(result).unwrap()));
    }

    fn collectives(&mut self, x: &Tensor) {
        let (older, newer) = (["X", "Out"], ["x", "out"]);
        let mut ops = Vec::from(
            [
                "mp_allreduce_sum",
                "c_allgather",
                "partial_allgather",
                "c_concat",
                "c_reducescatter",
                "alltoall",
            ]
            .map(|name| (OpDesc::new(name), older)),
        );
        ops.extend(["all_gather", "reduce_scatter", "all_to_all"].map(|name| (OpDesc::new(name), newer)));
        for (code, (name, _)) in (0_i64..).zip(REDUCTIONS) {
            ops.push((OpDesc::new(format!("c_allreduce_{name}")), older));
            ops.push((OpDesc::new("all_reduce").attr("reduce_type", code), newer));
            let root = code % RANKS as i64;
            let to_root = [
                (OpDesc::new(format!("c_reduce_{name}")), older),
                (OpDesc::new("reduce").attr("reduce_type", code), newer),
            ];
            for (desc, slots) in to_root {
                let result = self.unary(&desc.clone().attr("root_id", root), slots, x);
                if self.runtime.rank() as i64 == root {
                    self.keep(&desc, &result);
                }
            }
        }
        for root in 0..RANKS as i64 {
            let rooted = [("c_broadcast", older), ("c_scatter", older), ("broadcast", newer)];
            ops.extend(rooted.map(|(name, slots)| (OpDesc::new(name).attr("root", root), slots)));
        }
        for (desc, slots) in ops {
            self.keep(&desc, &self.unary(&desc, slots, x));
        }
        run_op(self.runtime, &OpDesc::new("barrier"), &[], []).unwrap();
    }

    /// Between every two ranks, in both directions.
    fn transfers(&mut self, x: &Tensor) {
        let dims = Vec::from_iter(x.dims().iter().map(|&dim| dim as i64));
        let dynamic = |name| OpDesc::new(name).attr("dynamic_shape", true);
        let pairs = [
            (OpDesc::new("send_v2"), OpDesc::new("recv_v2"), ["X", "Out"]),
            (OpDesc::new("partial_send"), OpDesc::new("partial_recv"), ["X", "Out"]),
            (dynamic("p_send"), dynamic("p_recv"), ["x", "out"]),
        ];
        for (send, recv, [input, output]) in pairs {
            let recv = recv.attr("dtype", x.dtype().to_string()).attr("out_shape", dims.clone());
            for (from, to) in (0..RANKS * RANKS).map(|pair| (pair / RANKS, pair % RANKS)) {
                if from != to && self.runtime.rank() == from {
                    run_op(self.runtime, &send.clone().attr("peer", to as i64), &[(input, x)], []).unwrap();
                } else if from != to && self.runtime.rank() == to {
                    let recv = recv.clone().attr("peer", from as i64);
                    self.keep(&recv, &run_op(self.runtime, &recv, &[], [output]).unwrap()[0]);
                }
            }
        }
    }

    fn experts(&mut self) {
        let (rank, rows) = (self.runtime.rank(), |from: usize, to: usize| ((from + 2 * to) % 3) as f64);
        let local = tensor(DType::I64, &[RANKS], |to| rows(rank, to));
        let global = tensor(DType::I64, &[RANKS], |from| rows(from, rank));
        let mut x =
            tensor(DType::F32, &[values(&local).iter().sum::<f64>() as usize, 5], |at| noise(rank, at));
        for desc in ["global_scatter", "global_gather"].map(OpDesc::new) {
            let inputs = [("X", &x), ("local_count", &local), ("global_count", &global)];
            [x] = run_op(self.runtime, &desc, &inputs, ["Out"]).unwrap();
            self.keep(&desc, &x);
        }
    }

    fn sharded_classes(&mut self) {
        let rank = self.runtime.rank();
        let label = tensor(DType::I64, &[12], |row| (40.0 * noise(9, row)).floor());
        let sample = OpDesc::new("class_center_sample").attr("num_classes", 10).attr("num_samples", 6);
        let outputs = ["RemappedLabel", "SampledLocalClassCenter"];
        self.run(&sample.attr("fix_seed", true), &[("Label", &label)], outputs);

        let label = tensor(DType::I64, &[12, 1], |row| values(&label)[row]);
        let logits = tensor(DType::F64, &[12, 10], |at| noise(rank, at) - 0.5);
        let upstream = tensor(DType::F64, &[12, 1], |row| noise(8, row));
        for (form, kept) in [("", "Softmax"), ("fused_", "LogSum")] {
            for loss in ["margin_cross_entropy", "c_softmax_with_cross_entropy"] {
                let mut inputs = vec![("Logits", &logits), ("Label", &label)];
                let [state, _] = self.run(&OpDesc::new(format!("{form}{loss}")), &inputs, [kept, "Loss"]);
                if loss.starts_with("margin") {
                    inputs.extend([(kept, &state), ("Loss@GRAD", &upstream)]);
                    let grad = OpDesc::new(format!("{form}{loss}_grad"));
                    self.keep(&grad, &run_op(self.runtime, &grad, &inputs, ["Logits@GRAD"]).unwrap()[0]);
                }
            }
        }
    }

    /// Makes ring 1 as a startup program does, in reverse order, and sums on its comm stream.
    fn program(&mut self) {
        let position = RANKS - 1 - self.runtime.rank();
        let mut others = Vec::from_iter((0..RANKS).map(|position| format!("member {position}")));
        let own = others.remove(position);
        let of_ring = |name| OpDesc::new(name).attr("ring_id", 1);
        let name_members =
            of_ring("c_gen_nccl_id").attr("endpoint", own.as_str()).attr("other_endpoints", others);
        let init = of_ring("c_comm_init").input("X", "id").attr("nranks", RANKS as i64);
        let (mut startup, mut step) = (Program::new(), Program::new());
        startup.push(name_members.output("Out", "id").attr("rank", position as i64));
        startup.push(init.attr("rank", position as i64));
        Executor::new(Plan::new(self.runtime, &startup, &[""; 0]).unwrap()).run().unwrap();

        let x = tensor(DType::I32, &[3], |at| (10 * position + at) as f64);
        let gather = of_ring("c_allgather").input("X", "x").output("Out", "all");
        step.declare_input("x", *x.spec()).push(gather.clone());
        let mut executor = Executor::new(Plan::new(self.runtime, &step, &["all"]).unwrap());
        executor.feed("x", &x).and_then(|()| executor.run()).unwrap();
        self.keep(&gather, &executor.fetch("all").unwrap());
    }
}

fn every_operator(runtime: &Runtime) -> Vec<(String, Tensor)> {
    let mut recorder = Recorder { runtime, results: Vec::new() };
    let shapes = NUMBERS.map(|dtype| (dtype, 3)).into_iter().chain([(DType::F32, 20_001)]);
    for (dtype, width) in shapes {
        let x = tensor(dtype, &[2 * RANKS, width], |at| small(runtime.rank(), at));
        recorder.collectives(&x);
        recorder.transfers(&x);
    }
    recorder.experts();
    recorder.sharded_classes();
    recorder.program();
    runtime.finish().unwrap();
    recorder.results
}

#[test]
#[ignore = "needs root"]
fn root_every_operator_runs_between_namespaces() {
    for cluster in [EVEN, UNEVEN].map(Cluster::build) {
        for unified in [true, false] {
            compare(&cluster, Flags::default().with(UNIFIED, unified), 1e-9, every_operator);
        }
    }
}

fn random_sums(runtime: &Runtime) -> Vec<(String, Tensor)> {
    let cases = [DType::BF16, DType::F32].map(|dtype| [1, 1000, 300_001].map(|count| (dtype, count)));
    let sum = |(dtype, count)| {
        let mut data = tensor(dtype, &[count], |at| noise(runtime.rank(), at) * 100.0 - 50.0);
        runtime.world().unwrap().all_reduce(&mut data, Reduction::Sum).unwrap();
        (data.spec().to_string(), data)
    };
    cases.into_iter().flatten().map(sum).collect()
}

#[test]
#[ignore = "needs root"]
fn root_deterministic_sums_have_the_bits_of_one_host() {
    for cluster in [EVEN, UNEVEN, &[0, 1, 1, 0]].map(Cluster::build) {
        compare(&cluster, Flags::default().with(Flag::DeterministicReduce, true), 0.0, random_sums);
    }
}
