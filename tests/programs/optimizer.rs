//! What each optimisation does, and where it holds back.

use ringops::{DType, Executor, Place, Plan, PlanOptions, Runtime, Tensor};

use crate::on_each_device;
use crate::support::sketch::sketch;
use crate::support::{assert_same, noise, on_ranks, small, tensor, values};

const DECLARED: &str = "input a float32 [4]; input b float32 [2,3]; input c float32 []; input whole int32 [4]
    input rows float32 [-1]; input big float32 [300000]; input go bool [1]; input label int64 [2]
    parameter kept float32 [2,3]; ring 1 [[1,0]];";

fn plan<'rt>(runtime: &'rt Runtime, program: &str, fetch: &[&str], options: PlanOptions<'_>) -> Plan<'rt> {
    Plan::with_options(runtime, &sketch(&format!("{DECLARED} {program}")), fetch, options).unwrap()
}

/// Each step's operator, with a star if it is on a comm stream.
fn outline(plan: &Plan<'_>) -> String {
    let step = |line: &str| {
        let name = line.split(['(', ')']).nth(1)?.replace("c_allreduce_", "");
        Some(if line.contains("comm stream") { name + "*" } else { name })
    };
    plan.to_string().lines().filter_map(step).collect::<Vec<_>>().join("; ")
}

#[track_caller]
fn assert_outlines(options: PlanOptions<'_>, cases: &[(&str, &str)]) {
    on_ranks(Place::Cpu, 2, |runtime| {
        for (program, expected) in cases {
            assert_eq!(outline(&plan(runtime, program, &[], options)), *expected, "{program}");
        }
    });
}

#[test]
fn buckets_take_neighbours_that_are_alike_and_independent() {
    let between = |middle: &str| format!("x = c_allreduce_sum a; {middle}; y = c_allreduce_sum b");
    let cases = [
        (between("c = c_allreduce_sum c"), "sum and 2 more"),
        (between("b = relu b; c_wait_compute; z = relu a"), "relu; c_wait_compute; relu; sum and 1 more"),
        (between("z = relu x"), "sum; relu; sum"),
        (between("a = relu a"), "sum; relu; sum"),
        (between("x = relu c"), "sum; relu; sum"),
        (between("z = c_allreduce_sum x"), "sum; sum and 1 more"),
        (between("z = c_allreduce_max c"), "sum; max; sum"),
        (between("z = c_allreduce_sum whole"), "sum; sum; sum"),
        (between("z = c_allreduce_sum rows"), "sum; sum; sum"),
        (between("z = c_allreduce_sum big"), "sum; sum; sum"),
        (between("z = c_allreduce_sum c Cond:go"), "sum; sum; sum"),
        (between("z = c_reduce_sum c"), "sum; c_reduce_sum; sum"),
        (between("z = c_allreduce_sum c ring_id=1"), "sum*; sum*; sum"),
        (between("barrier ring_id=1"), "sum*; barrier; sum"),
        (format!("z = c_broadcast c ring_id=1; {}", between("z = relu z")), "c_broadcast*; sum; relu; sum"),
        (
            "big = fill_constant shape=[1024];".to_owned() + &"x = c_allreduce_sum big;".repeat(70),
            "fill_constant; sum and 63 more; sum and 5 more",
        ),
    ];
    assert_outlines(
        PlanOptions::default().spare_cores(false),
        &cases.each_ref().map(|(program, outline)| (&**program, *outline)),
    );
}

#[test]
fn ranks_keep_the_buckets_that_all_of_them_propose() {
    const SUMS: [&str; 4] =
        ["w = c_allreduce_sum a", "x = c_allreduce_sum b", "y = c_allreduce_sum c", "z = c_allreduce_sum a"];
    let (plain, cut) = (SUMS.join(";"), [SUMS[0], "t = relu w", SUMS[1], SUMS[2], SUMS[3]].join(";"));
    let cases = [
        (&cut, true, "sum; sum and 2 more"),
        (&plain.replace("sum c", "sum rows"), true, "sum and 1 more; sum; sum"),
        (&plain.replace("sum b", "sum a"), true, "sum; sum; sum and 1 more"),
        (&SUMS[..3].join(";"), true, "sum; sum; sum; sum"),
        (&String::new(), true, "sum; sum; sum; sum"),
        (&plain, false, "sum; sum; sum; sum"),
    ];
    on_ranks(Place::Cpu, 3, |runtime| {
        for (odd, optimize, expected) in cases {
            if runtime.rank() == 2 {
                plan(runtime, odd, &[], PlanOptions::default().optimize(optimize));
            } else {
                assert_eq!(outline(&plan(runtime, &plain, &[], PlanOptions::default())), expected, "{odd}");
            }
        }
    });
}

#[test]
fn a_collective_overlaps_compute_where_that_pays() {
    const WORK: &str = "h = relu big";
    let large = format!("x = c_allreduce_sum big use_calc_stream=true; {WORK}; y = c_allgather a; {WORK}");
    let crossed = format!("x = c_allreduce_sum big use_calc_stream=true; {WORK}; barrier ring_id=1");
    let small = format!("x = c_allreduce_sum a; {WORK}");
    let spare = [
        (&*large, "sum*; relu; c_allgather*; relu"),
        (&crossed, "sum; relu; barrier"),
        (&small, "sum; relu"),
        ("x = c_allreduce_sum big; h = relu x", "sum; relu"),
        ("x = c_allreduce_sum a; barrier ring_id=1", "sum*; barrier"),
    ];
    assert_outlines(PlanOptions::default().spare_cores(true), &spare);
    assert_outlines(PlanOptions::default().spare_cores(false), &[(&large, "sum; relu; c_allgather; relu")]);
    assert_outlines(
        PlanOptions::default().optimize(false),
        &[(&large, "sum; relu; c_allgather*; relu"), (&small, "sum*; relu")],
    );
}

#[test]
fn a_loss_is_fused_if_only_its_gradient_reads_the_softmax() {
    const LOSS: &str = "Softmax:s Loss:l = margin_cross_entropy Logits:b Label:label";
    const GRADIENT: &str =
        "Logits@GRAD:d = margin_cross_entropy_grad Softmax:s Logits:b Label:label Loss@GRAD:l";
    let pair = format!("{LOSS}; {GRADIENT}");
    let cases: [(String, &[&str], usize); 10] = [
        (LOSS.into(), &["l"], 1),
        (pair.clone(), &["d"], 2),
        (format!("{pair}; {pair}; s = relu a"), &["s"], 4),
        (pair.replace("margin_", "c_softmax_with_").replace("s Logits:b", "s"), &["d"], 2),
        (pair.clone(), &["s"], 0),
        (pair.replace(":s", ":kept"), &[], 0),
        (format!("{pair}; z = relu s"), &[], 0),
        (format!("{pair} scale=2"), &[], 0),
        (format!("{LOSS}; b = relu b; {GRADIENT}"), &[], 0),
        (format!("{LOSS}; label = scale label; {GRADIENT}"), &[], 0),
    ];
    on_ranks(Place::Cpu, 2, |runtime| {
        for (program, fetch, fused) in &cases {
            let count = |optimize| {
                outline(&plan(runtime, program, fetch, PlanOptions::default().optimize(optimize)))
                    .matches("fused_")
                    .count()
            };
            assert_eq!([count(true), count(false)], [*fused, 0], "{program}");
        }
    });
}

#[test]
fn a_buffer_is_reused_once_its_variable_is_done_with() {
    let chain =
        |operator: &str| (0..20).map(|at| format!("v{} = {operator} v{at};", at + 1)).collect::<String>();
    let cases: [(String, &[&str], [usize; 2]); 5] = [
        (chain("relu"), &["v20"], [2, 22]),
        (chain("relu"), &["v5", "v20"], [3, 22]),
        (chain("alltoall"), &["v20"], [3, 22]),
        // The broadcast holds `v0` and `y` to the end, and a small variable does not take a large buffer.
        ("y = c_broadcast v0 ring_id=1; barrier; z = relu v0".into(), &[], [4, 4]),
        ("h = relu big; z = relu a; k = relu big".into(), &["v0"], [5, 6]),
    ];
    on_ranks(Place::Cpu, 2, |runtime| {
        for (program, fetch, buffers) in &cases {
            for (optimize, count) in [true, false].into_iter().zip(buffers) {
                let plan = plan(
                    runtime,
                    &format!("v0 = relu a; {program}"),
                    fetch,
                    PlanOptions::default().optimize(optimize),
                );
                assert!(plan.to_string().ends_with(&format!("\nbuffers: {count}")), "{program}\n{plan}");
            }
        }
    });
}

/// Feeds each input that the plan has, runs it, and returns the results.
fn run(executor: &mut Executor<'_>, inputs: &[(&str, Tensor)], fetch: &[&str]) -> Vec<Tensor> {
    inputs.iter().for_each(|(name, tensor)| executor.feed(name, tensor).unwrap());
    executor.run().unwrap();
    fetch.iter().map(|name| executor.fetch(name).unwrap()).collect()
}

#[test]
fn large_communicated_tensors_lie_in_the_arena_and_keep_their_bits() {
    on_ranks(Place::Cpu, 2, |runtime| {
        let program = "x = relu big; x = c_allreduce_sum x; y = c_allgather x; z = c_allreduce_max a";
        let mut executors = [true, false].map(|optimize| {
            let plan = plan(runtime, program, &["y"], PlanOptions::default().optimize(optimize));
            // No peer touches `y`, and `a` is small.
            assert_eq!(plan.to_string().contains("in the shared arena: 1\n"), optimize, "{plan}");
            Executor::new(plan)
        });
        for round in 0..3 {
            let input =
                |count| tensor(DType::F32, &[count], |index| noise(2 * round + runtime.rank(), index));
            let inputs = [("big", input(300_000)), ("a", input(4))];
            let [optimised, plain] = executors.each_mut().map(|executor| run(executor, &inputs, &["y"]));
            assert_same(&optimised[0], &plain[0]);
        }
    });
}

#[test]
fn dynamic_tensors_lie_in_the_arena_and_small_or_huge_ones_do_not() {
    on_ranks(Place::Cpu, 2, |runtime| {
        for (rows, is_shared) in [(-1, true), (170, false), (171, true), (65_536, false)] {
            let program = format!("input wide float32 [{rows},768]; y = c_allreduce_sum wide");
            let plan = plan(runtime, &program, &["y"], PlanOptions::default());
            assert_eq!(plan.to_string().contains("in the shared arena"), is_shared, "{plan}");
        }
    });
}

on_each_device! {
    #[vendor]
    fn an_optimised_plan_follows_new_shapes(place) {
        const PROGRAM: &str = "
            h = scale rows scale=2; h = c_allgather h; g = c_allreduce_sum h; g = c_allgather rows
            large = c_allreduce_sum big use_calc_stream=true; beside = scale big bias=1
            x = c_allreduce_sum a; t = scale b bias=1; y = c_allreduce_sum t; t = c_allreduce_sum c
            k = scale g bias=3; k = c_reducescatter k; k = elementwise_add rows Y:k; large = elementwise_add large Y:beside";
        const FETCH: [&str; 6] = ["h", "k", "large", "x", "y", "t"];
        on_ranks(place, 2, |runtime| {
            let mut executors = [true, false].map(|optimize| {
                Executor::new(plan(runtime, PROGRAM, &FETCH, PlanOptions::default().optimize(optimize).spare_cores(true)))
            });
            let steps = outline(executors[0].plan());
            assert!(steps.contains("sum*; scale; scale; sum and 2 more"), "{steps}");
            for (round, rows) in [3, 100_000, 0, 7].into_iter().enumerate() {
                let input = |dims: &[usize]| tensor(DType::F32, dims, |index| small(2 * round + runtime.rank(), index));
                let inputs = [("rows", &[rows][..]), ("big", &[300_000]), ("a", &[4]), ("b", &[2, 3]), ("c", &[])];
                let inputs = inputs.map(|(name, dims)| (name, input(dims)));
                let [optimised, plain] = executors.each_mut().map(|executor| run(executor, &inputs, &FETCH));
                optimised.iter().zip(&plain).for_each(|(optimised, plain)| assert_same(optimised, plain));
                let k = |index| 3.0 * small(2 * round + runtime.rank(), index) + 6.0;
                assert_same(&optimised[1], &tensor(DType::F32, &[rows], k));
                let y = |index| small(2 * round, index) + small(2 * round + 1, index) + 2.0;
                assert_same(&optimised[4], &tensor(DType::F32, &[2, 3], y));
            }
        });
    }

    #[vendor]
    fn fused_losses_differ_by_rounding_only(place) {
        on_ranks(place, 2, |runtime| {
            for (loss, logits) in [("margin_cross_entropy", "Logits:z"), ("c_softmax_with_cross_entropy", "")] {
                let program = format!(
                    "z = scale b scale=0.9; Softmax:s Loss:l = {loss} Logits:z Label:label
                     Logits@GRAD:s = {loss}_grad Softmax:s {logits} Label:label Loss@GRAD:l"
                );
                let b = tensor(DType::F32, &[2, 3], |index| noise(runtime.rank(), index));
                let inputs = [("b", b), ("label", tensor(DType::I64, &[2], |index| 1.0 + 3.0 * index as f64))];
                let [fused, plain] = [true, false].map(|optimize| {
                    let plan = plan(runtime, &program, &["l", "s"], PlanOptions::default().optimize(optimize));
                    assert_eq!(outline(&plan).contains("fused_"), optimize);
                    run(&mut Executor::new(plan), &inputs, &["l", "s"]).iter().flat_map(values).collect::<Vec<_>>()
                });
                let scale = plain.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
                assert!(scale > 0.5 && fused.iter().zip(&plain).all(|(a, b)| (a - b).abs() < 1e-5 * scale), "{fused:?} {plain:?}");
            }
        });
    }
}
