//! A plan with known sizes allocates in its first run only. The counter is the process's, so this
//! binary has one test.

#[path = "support/heap.rs"]
mod heap;
mod support;

use std::sync::Barrier;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use ringops::{DType, Executor, Place, Plan, PlanOptions, Runtime};
use support::sketch::sketch;
use support::{TIMEOUT, noise, on_ranks, tensor};

/// It has no large matrix product, for which the library that computes it allocates a packing buffer.
const PROGRAM: &str = "
    input x float32 [4,6]; input label int64 [4]; parameter w float32 [8,6]
    ring 1 [[1,0]]
    RemappedLabel:label SampledLocalClassCenter:rows = class_center_sample Label:label num_classes=8 num_samples=5
    centers = gather w Index:rows
    Out:unit Norm:norm = norm centers axis=1
    logits = uniform_random shape=[4,5] seed=1
    Softmax:softmax Loss:loss = margin_cross_entropy Logits:logits Label:label
    Logits@GRAD:dlogits = margin_cross_entropy_grad Logits:logits Label:label Softmax:softmax Loss@GRAD:loss
    dx = relu x; scores = matmul_v2 x Y:w trans_y=true
    dx = c_allreduce_sum dx; loss = c_allreduce_sum loss; other = c_broadcast x ring_id=1
    X@GRAD:dw = gather_grad w Index:rows Out@GRAD:unit
    w = elementwise_add dw Y:w
    dx = c_allgather dx; dx = alltoall dx; dx = c_reducescatter dx; dx = c_concat dx; dx = c_split dx
    barrier;";
const TRANSFERS: [&str; 2] =
    ["send_v2 dx peer=1; send_v2 dw peer=1", "a = recv_v2 out_shape=[4,6]; b = recv_v2 out_shape=[8,6]"];

/// The allocations, on any thread of either rank, from the end of a new plan's first run to the end
/// of its second.
fn in_second_run(runtime: &Runtime, optimize: bool, together: &Barrier) -> usize {
    let program = sketch(&format!("{PROGRAM} {}", TRANSFERS[runtime.rank()]));
    let plan =
        Plan::with_options(runtime, &program, &["dx", "loss"], PlanOptions::default().optimize(optimize));
    let mut executor = Executor::new(plan.unwrap());
    let random = |dims: &[usize]| tensor(DType::F32, dims, |index| noise(runtime.rank(), index) / 8.0);
    let (x, label) = (random(&[4, 6]), tensor(DType::I64, &[4], |index| 4.0 * index as f64));
    executor.feed("w", &random(&[8, 6])).unwrap();
    let [first, second] = [(); 2].map(|()| {
        executor
            .feed("x", &x)
            .and_then(|()| executor.feed("label", &label))
            .and_then(|()| executor.run())
            .unwrap();
        together.wait();
        let count = heap::ALLOCATIONS.load(SeqCst);
        together.wait();
        count
    });
    second - first
}

#[test]
fn the_second_run_allocates_nothing() {
    let together = Barrier::new(2);
    on_ranks(Place::Cpu, 2, |runtime| {
        for optimize in [true, false] {
            // A rank that waits for milliseconds allocates to look for the cause, as on a busy machine.
            let start = Instant::now();
            while let count @ 1.. = in_second_run(runtime, optimize, &together) {
                let mut late = [u8::from(start.elapsed() > TIMEOUT)];
                runtime.world().unwrap().all_reduce(&mut late[..], ringops::Reduction::Max).unwrap();
                assert_eq!(late, [0], "{count} allocations with optimize = {optimize}");
            }
        }
    });
}
