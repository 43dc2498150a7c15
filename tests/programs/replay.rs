//! Plans on a GPU: replay as a CUDA graph, and the steady state of those that have peers.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ringops::operator::{Args, Inference, OpContext, OpDef, Operator};
use ringops::{DType, Executor, Place, Plan, PlanOptions, Registry, Result, Runtime, Tensor, internal};

use crate::on_each_device;
use crate::support::sketch::sketch;
use crate::support::*;

const GPU: Place = Place::Cuda(0);
/// A plan allocates in its first run, is watched in its second and is recorded in its third.
const RUNS: usize = 5;

fn executor<'rt>(
    runtime: &'rt Runtime,
    program: &str,
    fetch: &[&str],
    options: PlanOptions<'_>,
) -> Executor<'rt> {
    Executor::new(Plan::with_options(runtime, &sketch(program), fetch, options).unwrap())
}

fn floats(dims: &[usize], stream: usize) -> Tensor {
    tensor(DType::F32, dims, |index| noise(stream, index) / 2.0 - 0.25)
}

fn labels(values: [i64; 4]) -> Tensor {
    Tensor::from_slice(&values, &[4]).unwrap()
}

/// Runs [`AFFINE`] on `x` until it is replayed, and checks that its `y` is always `2 * x + 1`.
#[track_caller]
fn assert_settles(executor: &mut Executor<'_>, dims: &[usize]) {
    for run in 0..RUNS {
        executor.feed("x", &tensor(DType::F32, dims, |index| small(run, index))).unwrap();
        executor.run().unwrap();
        assert_same(
            &executor.fetch("y").unwrap(),
            &tensor(DType::F32, dims, |index| 2.0 * small(run, index) + 1.0),
        );
        assert!(run > 0 || !executor.is_replaying(), "an old graph is in use");
    }
    assert!(executor.is_replaying());
}

const AFFINE: &str = "h = scale x scale=2; g = c_allgather h; y = scale g bias=1";

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_replayed_training_step_has_the_bits_of_a_launched_one() {
    const STEP: &str = "
        input x float32 [4,6]; input label int64 [4]; parameter w float32 [8,6]; ring 1 [[0]]
        RemappedLabel:label SampledLocalClassCenter:rows = class_center_sample Label:label num_classes=8 num_samples=5 fix_seed=true
        centers = gather w Index:rows; logits = matmul_v2 x Y:centers trans_y=true
        Softmax:softmax Loss:loss = margin_cross_entropy Logits:logits Label:label scale=2
        Logits@GRAD:dlogits = margin_cross_entropy_grad Logits:logits Label:label Softmax:softmax Loss@GRAD:loss scale=2
        X@GRAD:dx Y@GRAD:dcenters = matmul_v2_grad x Y:centers Out@GRAD:dlogits trans_y=true
        dx = c_sync_calc_stream dx; sum = c_allreduce_avg dx; other = c_broadcast x ring_id=1
        sum = c_sync_comm_stream sum; c_wait_compute; c_wait_comm ring_id=1; barrier
        X@GRAD:dw = gather_grad w Index:rows Out@GRAD:dcenters
        dw = scale dw scale=-0.01; w = elementwise_add dw Y:w
        sum = alltoall sum; sum = c_reducescatter sum; sum = elementwise_add sum Y:other
        x = uniform_random shape=[2] seed=7";
    const FETCH: [&str; 5] = ["sum", "loss", "rows", "w", "x"];
    on_ranks(GPU, 1, |runtime| {
        let mut executors = [true, false]
            .map(|replay| executor(runtime, STEP, &FETCH, PlanOptions::default().replay(replay)));
        executors.iter_mut().for_each(|executor| executor.feed("w", &floats(&[8, 6], 99)).unwrap());
        for run in 0..2 * RUNS {
            let [replayed, launched] = executors.each_mut().map(|executor| {
                executor.feed("x", &floats(&[4, 6], run)).unwrap();
                executor.feed("label", &labels([run as i64 % 8, 1, 7, 4])).unwrap();
                executor.run().unwrap();
                FETCH.map(|name| executor.fetch(name).unwrap())
            });
            replayed.iter().zip(&launched).for_each(|(replayed, launched)| assert_same(replayed, launched));
            assert!(run < RUNS || executors.each_ref().map(Executor::is_replaying) == [true, false]);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_each_replay_draws_anew_unless_there_is_a_seed() {
    const DRAWS: &str = "
        uniform = uniform_random shape=[64]; again = uniform_random shape=[64]; normal = gaussian_random shape=[64]
        whole = randint shape=[64] high=1000000; seeded = gaussian_random shape=[64] seed=3
        RemappedLabel:remapped SampledLocalClassCenter:sample = class_center_sample Label:label num_classes=100 num_samples=64";
    const FRESH: [&str; 5] = ["uniform", "again", "normal", "whole", "sample"];
    on_bare_ranks(GPU, 1, |runtime| {
        let mut executor =
            executor(runtime, DRAWS, &[&FRESH[..], &["seeded"]].concat(), PlanOptions::default());
        executor.feed("label", &labels([9, 2, 9, 40])).unwrap();
        let (mut fresh, mut seeded) = (HashSet::new(), HashSet::new());
        for run in 1..=3 * RUNS {
            executor.run().unwrap();
            let bytes = |name| executor.fetch(name).unwrap().view().as_bytes().unwrap().to_vec();
            fresh.extend(FRESH.map(bytes));
            seeded.insert(bytes("seeded"));
            assert_eq!([fresh.len(), seeded.len()], [run * FRESH.len(), 1]);
            let sample = executor.fetch("sample").unwrap();
            let sample = sample.as_slice::<i64>().unwrap();
            assert_eq!(sample[..3], [2, 9, 40]);
            assert_eq!(sample.iter().filter(|&&class| class < 100).collect::<HashSet<_>>().len(), 64);
        }
        assert!(executor.is_replaying());
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_replay_reports_bad_data_and_recovers() {
    const LOSS: &str = "Softmax:softmax Loss:loss = margin_cross_entropy Logits:logits Label:label";
    on_bare_ranks(GPU, 1, |runtime| {
        let mut executor = executor(runtime, LOSS, &["loss"], PlanOptions::default());
        executor.feed("logits", &floats(&[4, 8], 0)).unwrap();
        let mut run = |last| {
            executor.feed("label", &labels([0, 3, 5, last])).unwrap();
            (executor.run().and_then(|()| executor.fetch("loss")), executor.is_replaying())
        };
        let expected = run(7).0.unwrap();
        (1..RUNS).for_each(|_| drop(run(7).0.unwrap()));
        let [(bad, bad_is_replayed), (good, good_is_replayed)] = [123, 7].map(run);
        assert_mentions(bad.unwrap_err(), &["margin_cross_entropy", "123"]);
        assert_same(&good.unwrap(), &expected);
        assert!(bad_is_replayed && good_is_replayed);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_replay_follows_new_shapes_and_buffers() {
    on_ranks(GPU, 1, |runtime| {
        let mut executor = executor(runtime, AFFINE, &["y"], PlanOptions::default());
        for dims in [&[6][..], &[2, 3], &[100_000], &[0], &[6]] {
            assert_settles(&mut executor, dims);
        }
        let taken = executor.take("y").unwrap();
        let before = runtime.download(&taken).unwrap();
        assert_settles(&mut executor, &[6]);
        executor.feed_owned("x", runtime.upload(&[0.0_f32; 6][..]).unwrap()).unwrap();
        executor.run().unwrap();
        assert_eq!(values(&executor.fetch("y").unwrap()), [1.0; 6]);
        assert_same(&runtime.download(&taken).unwrap(), &before);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_replay_follows_the_flag_and_the_ring() {
    on_ranks(GPU, 1, |runtime| {
        let mut executor = executor(runtime, AFFINE, &["y"], PlanOptions::default());
        assert_settles(&mut executor, &[6]);
        runtime.set_flag(UNIFIED, !runtime.flag(UNIFIED));
        assert_mentions(executor.run().unwrap_err(), &["c_allgather", UNIFIED.name()]);
        runtime.create_ring(0, &[0]).unwrap();
        assert_settles(&mut executor, &[6]);
        runtime.destroy_ring(0);
        runtime.create_ring(0, &[0]).unwrap();
        assert_settles(&mut executor, &[6]);
        runtime.destroy_ring(0);
        assert_mentions(executor.run().unwrap_err(), &["ring 0 does not exist"]);
    });
}

/// Counts its runs on the host.
struct Tick(Arc<AtomicUsize>);

impl Operator for Tick {
    fn infer(&self, _: &mut Inference<'_>) -> Result<()> {
        Ok(())
    }

    fn run(&self, _: &OpContext<'_>, _: &mut Args<'_>) -> Result<()> {
        self.0.fetch_add(1, Relaxed);
        Ok(())
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_plans_that_need_the_host_or_opt_out_are_not_replayed() {
    on_ranks(GPU, 1, |runtime| {
        let (ticks, mut registry) = (Arc::new(AtomicUsize::new(0)), Registry::builtin().clone());
        let counted = Arc::clone(&ticks);
        registry
            .register(OpDef::new("tick", "", move |_| Ok(Tick(Arc::clone(&counted)))).on_any_place())
            .unwrap();
        let options = PlanOptions::default().registry(&registry);
        let sampler = "label = randint shape=[9] high=8
            RemappedLabel:a SampledLocalClassCenter:b = class_center_sample Label:label num_classes=8 num_samples=2";
        let cases = [
            ("", options, true),
            ("", options.optimize(false), false),
            ("tick", options, false),
            ("go = fill_constant dtype=bool value=1; y = c_allreduce_sum y Cond:go", options, false),
            (sampler, options, false),
        ];
        for (rest, options, is_replayed) in cases {
            let mut executor = executor(runtime, &format!("{AFFINE}; {rest}"), &["y"], options);
            executor.feed("x", &[3.0_f32][..]).unwrap();
            (0..RUNS).for_each(|_| executor.run().unwrap());
            assert_eq!(
                (executor.is_replaying(), values(&executor.fetch("y").unwrap())),
                (is_replayed, vec![7.0]),
                "{rest}"
            );
        }
        assert_eq!(ticks.load(Relaxed), RUNS);
    });
}

on_each_device! {
    fn buckets_of_any_shape_run_without_allocating_on_the_device(place) {
        // More members than one launch copies, at every alignment; the last two have one output.
        const MEMBERS: usize = 150;
        let numel = |member: usize| [16, 4, 0, 1, 4000, 7, 33][member % 7];
        let output = |member: usize| format!("y{}", member.min(MEMBERS - 2));
        let sum = |member| format!("input x{member} int8 [{}]; {} = c_allreduce_sum x{member};", numel(member), output(member));
        let program = (0..MEMBERS).map(sum).collect::<String>()
            + "input big float32 [300000]; large = c_allreduce_max big use_calc_stream=true; beside = relu big";
        let kept = || (0..MEMBERS).filter(|&member| member != MEMBERS - 2);
        let fetch: Vec<_> = kept().map(output).collect();
        on_ranks(place, 2, |runtime| {
            let plan = Plan::with_options(runtime, &sketch(&program), &fetch, PlanOptions::default().spare_cores(true));
            let mut executor = Executor::new(plan.unwrap());
            assert_mentions(executor.plan(), &["c_allreduce_sum and 149 more", "variable `big`, on the comm stream"]);
            executor.feed("big", &floats(&[300_000], runtime.rank())).unwrap();
            for run in 0..3 {
                let value = |rank: usize, member: usize, index| small(2 * (run * MEMBERS + member) + rank, index);
                for member in 0..MEMBERS {
                    let x = tensor(DType::I8, &[numel(member)], |index| value(runtime.rank(), member, index));
                    executor.feed(&format!("x{member}"), &x).unwrap();
                }
                let before = internal::testing::gpu_host_steps(runtime);
                executor.run().unwrap();
                assert_eq!(internal::testing::gpu_host_steps(runtime) > before, run == 0 && is_gpu(place));
                for member in kept() {
                    let sum = tensor(DType::I8, &[numel(member)], |index| value(0, member, index) + value(1, member, index));
                    assert_same(&executor.fetch(&output(member)).unwrap(), &sum);
                }
            }
            assert!(!executor.is_replaying());
        });
    }
}
