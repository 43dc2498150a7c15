//! A plan with known sizes allocates in its first run only. The allocator is the process's, so this
//! binary has one test.

#[path = "support/heap.rs"]
mod heap;
mod support;

use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Barrier, Mutex};

use ringops::{DType, Executor, Place, Plan, PlanOptions, Runtime};
use support::sketch::sketch;
use support::{noise, on_ranks, tensor};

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

/// The stacks of the allocations that any thread makes while both ranks run `body`, for one of them.
fn traced(together: &Barrier, body: impl FnOnce()) -> Vec<String> {
    let set_tracing = |value| {
        together.wait();
        heap::IS_TRACING.store(value, SeqCst);
        together.wait();
    };
    set_tracing(true);
    body();
    set_tracing(false);
    let stacks = std::mem::take(&mut *heap::STACKS.lock().unwrap());
    let stacks = stacks.iter().map(ToString::to_string).filter(|stack| !is_from_a_slow_wait(stack)).collect();
    together.wait();
    stacks
}

/// A rank that waits for milliseconds, as on a busy machine, allocates to look for the cause.
fn is_from_a_slow_wait(stack: &str) -> bool {
    stack.contains("wait_in_naps")
}

fn in_second_run(runtime: &Runtime, optimize: bool, together: &Barrier) -> Vec<String> {
    let program = sketch(&format!("{PROGRAM} {}", TRANSFERS[runtime.rank()]));
    let plan =
        Plan::with_options(runtime, &program, &["dx", "loss"], PlanOptions::default().optimize(optimize));
    let mut executor = Executor::new(plan.unwrap());
    let random = |dims: &[usize]| tensor(DType::F32, dims, |index| noise(runtime.rank(), index) / 8.0);
    let (x, label) = (random(&[4, 6]), tensor(DType::I64, &[4], |index| 4.0 * index as f64));
    executor.feed("w", &random(&[8, 6])).unwrap();
    let mut run = || {
        executor
            .feed("x", &x)
            .and_then(|()| executor.feed("label", &label))
            .and_then(|()| executor.run())
            .unwrap();
    };
    run();
    traced(together, run)
}

#[test]
fn the_second_run_allocates_nothing() {
    let (together, seen, unwanted) = (Barrier::new(2), AtomicUsize::new(0), Mutex::new(Vec::new()));
    on_ranks(Place::Cpu, 2, |runtime| {
        seen.fetch_add(traced(&together, || drop(black_box(Box::new(1)))).len(), SeqCst);
        for optimize in [true, false] {
            let stacks = in_second_run(runtime, optimize, &together);
            unwanted.lock().unwrap().extend(stacks);
        }
    });
    assert_eq!(seen.into_inner(), 4, "each rank allocates once on purpose, under each value of the flag");
    let unwanted = unwanted.into_inner().unwrap();
    assert!(unwanted.is_empty(), "{} allocations, the first at\n{}", unwanted.len(), unwanted[0]);
}
