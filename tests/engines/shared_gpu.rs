//! Processes that share a GPU, on the peer engine and on NCCL.

use std::os::unix::process::parent_id;

use ringops::{DType, ErrorKind, Place, Reduction, Runtime, RuntimeOptions, Task, Tensor};

use crate::collectives::{Comparison, RARE, deterministic, random, special};
use crate::support::{TIMEOUT, assert_mentions, assert_same, on_threads, processes, tensor};

/// Of f32: several slots and a part of one.
const MANY: usize = 3_500_001;

fn on_gpu(options: RuntimeOptions, engine: &str) -> RuntimeOptions {
    options.timeout(TIMEOUT).place(Place::Cuda(0)).engine(engine)
}

/// `name` keeps apart the tests that run side by side.
fn compare(name: &str, sizes: &[usize], choose: fn(RuntimeOptions) -> RuntimeOptions, body: fn(&Comparison)) {
    for &size in sizes {
        processes::run(size, true, |options| {
            let job = format!("reference-{}-{name}-{size}", parent_id());
            let rings = Comparison::start(choose(options), &job);
            body(&rings);
            rings.tested.finish().unwrap();
        });
    }
}

fn on_engine(engine: &str, size: usize, body: fn(&Runtime)) {
    processes::run(size, true, |options| {
        let runtime = on_gpu(options, engine).start().unwrap();
        body(&runtime);
        runtime.finish().unwrap();
    });
}

fn message(rank: usize) -> Tensor {
    tensor(DType::F32, &[MANY], |index| random(rank, index))
}

fn check_reductions(rings: &Comparison) {
    for count in [0, 1, 1000, 300_001] {
        for dtype in [DType::BF16, DType::F32] {
            rings.check_reductions(dtype, count, Reduction::Sum, random);
        }
    }
    rings.check_every_reduction(1001, random);
    rings.check_every_reduction(1001, special);
    rings.check_any_bits(20_001);
    // More than the staging memory holds.
    rings.check_reductions(DType::F64, 9_000_001, Reduction::Sum, random);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_reductions_on_nccl_have_the_bits_of_shm_under_the_flag() {
    // Two ranks swap all their data; three cut it into shares.
    compare("nccl", &[2, 3], |options| on_gpu(deterministic(options), "nccl"), check_reductions);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_nccl_takes_every_dtype_on_one_rank() {
    compare(
        "alone",
        &[1],
        |options| on_gpu(options, "nccl"),
        |rings| {
            rings.check_reductions(DType::F16, 1001, Reduction::Avg, random);
            for reduction in [Reduction::Sum, Reduction::Avg] {
                for dtype in RARE {
                    let bytes = Vec::from_iter((1..=3 * dtype.size() as u8).map(|byte| byte | 0x40));
                    let input = Tensor::from_bytes(dtype, &[3], &bytes).unwrap();
                    rings.check("all_reduce", dtype, 3, &|ring, out| {
                        ring.all_reduce((&input, out), reduction).unwrap()
                    });
                }
            }
        },
    );
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_reductions_on_peer_have_the_bits_of_shm() {
    compare("peer", &[1, 2, 3, 4], |options| on_gpu(options, "peer"), check_reductions);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_peer_moves_blocks_of_any_size_and_alignment() {
    let check = |rings: &Comparison| {
        let (rank, size) = (rings.shm.rank(), rings.shm.size());
        for (dtype, block) in
            [(DType::U8, 1), (DType::U8, (4 << 20) + 3), (DType::F32, MANY), (DType::I64, 1 << 19)]
        {
            let all = tensor(dtype, &[size * block], |index| random(rank, index).abs());
            let (one, root) = (all.view().partial(1, block).unwrap(), block % size);
            rings.check("all_gather", dtype, size * block, &|ring, out| ring.all_gather((one, out)).unwrap());
            rings.check("all_to_all", dtype, size * block, &|ring, out| ring.all_to_all(&all, out).unwrap());
            rings.check("broadcast", dtype, block, &|ring, out| ring.broadcast((one, out), root).unwrap());
            rings.check("scatter", dtype, block, &|ring, out| ring.scatter(&all, out, root).unwrap());
        }
    };
    compare("moves", &[2, 3], |options| on_gpu(options, "peer"), check);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_peer_runs_an_exchange_whose_peers_take_its_parts_in_any_order() {
    on_engine("peer", 3, |runtime| {
        let (ring, rank) = (runtime.world().unwrap(), runtime.rank());
        let own = message(rank);
        for (first, second, sends_first) in [(1, 2, true), (2, 1, true), (1, 2, false), (2, 1, false)] {
            let mut got = [(); 2].map(|()| Tensor::zeros(DType::F32, &[MANY]).unwrap());
            if rank == 0 {
                let mut exchange = ring.exchange();
                for (peer, got) in (1..).zip(&mut got) {
                    exchange.send(&own, peer).unwrap().recv(got, peer).unwrap();
                }
                exchange.run().unwrap();
                drop(exchange);
                (1..).zip(&got).for_each(|(peer, got)| assert_same(got, &message(peer)));
                continue;
            }
            if rank == second {
                ring.recv(&mut [0_u8][..], first).unwrap();
            }
            for sends in [sends_first, !sends_first] {
                if sends { ring.send(&own, 0) } else { ring.recv(&mut got[0], 0) }.unwrap();
            }
            if rank == first {
                ring.send(&[0_u8][..], second).unwrap();
            }
            assert_same(&got[0], &message(0));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_peer_sends_wait_in_the_background_while_other_rings_come_and_go() {
    on_engine("peer", 2, |runtime| {
        let (rank, peer) = (runtime.rank(), 1 - runtime.rank());
        let from = [(); 2].map(|()| runtime.new_group(&[0, 1]).unwrap());
        let batches = [0, 2, 4].map(|step| runtime.upload(&message(rank + step)).unwrap());
        let sends = batches.map(|batch| from[rank].send(batch, peer).unwrap());
        for ring_id in 100..103 {
            runtime.create_ring(ring_id, &[0, 1]).unwrap();
            let mut sum = [ring_id as i32 + rank as i32];
            runtime.ring(ring_id).unwrap().all_reduce(&mut sum[..], Reduction::Sum).unwrap();
            assert_eq!(sum, [2 * ring_id as i32 + 1]);
            runtime.destroy_ring(ring_id);
        }
        assert!(!sends[0].is_done().unwrap());
        runtime.world().unwrap().barrier().unwrap();
        for step in [0, 2, 4] {
            let received = from[peer].recv(DType::F32, &[MANY], peer).and_then(Task::wait).unwrap();
            assert_same(&runtime.download(&received).unwrap(), &message(peer + step));
        }
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_peer_keeps_the_deadline_while_a_full_stream_blocks_the_host() {
    processes::run(2, true, |options| {
        let runtime = on_gpu(options, "peer").timeout(TIMEOUT / 6).start().unwrap();
        let group = runtime.new_group(&[0, 1]).unwrap();
        if runtime.rank() == 0 {
            let cause = group.recv(DType::U8, &[4 << 30], 1).and_then(Task::wait).unwrap_err();
            assert_eq!(cause.kind(), ErrorKind::Timeout, "{cause}");
            assert_mentions(cause, &["rank 1"]);
            runtime.store().set("over", &[]).unwrap();
        }
        let is_over = |_| runtime.store().get("over", TIMEOUT / 1000).unwrap().is_some();
        assert!((0..1000).any(is_over));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_nccl_meets_a_first_exchange_with_separate_calls() {
    on_engine("nccl", 2, |runtime| {
        let (rank, own) = (runtime.rank(), message(runtime.rank()));
        for sends_first in [true, false] {
            let group = runtime.new_group(&[0, 1]).unwrap();
            let (ring, mut got) = (group.ring(), Tensor::zeros(DType::F32, &[MANY]).unwrap());
            if rank == 0 {
                ring.exchange().send(&own, 1).unwrap().recv(&mut got, 1).unwrap().run().unwrap();
            } else {
                for sends in [sends_first, !sends_first] {
                    if sends { ring.send(&own, 0) } else { ring.recv(&mut got, 0) }.unwrap();
                }
            }
            assert_same(&got, &message(1 - rank));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_nccl_starts_a_first_reply_before_its_receive_is_made() {
    on_engine("nccl", 2, |runtime| {
        let group = runtime.new_group(&[0, 1]).unwrap();
        if runtime.rank() == 0 {
            group.ring().send(&message(0), 1).unwrap();
            assert!(runtime.store().get("replied", TIMEOUT / 2).unwrap().is_some());
            let reply = group.recv(DType::F32, &[MANY], 1).and_then(Task::wait).unwrap();
            assert_same(&runtime.download(&reply).unwrap(), &message(0));
        } else {
            let reply =
                group.recv(DType::F32, &[MANY], 0).and_then(|task| group.send(task.wait()?, 0)).unwrap();
            runtime.store().set("replied", &[]).unwrap();
            reply.wait().unwrap();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_nccl_is_aborted_while_a_thread_is_stuck_in_it() {
    processes::run(2, true, |options| {
        let runtime = on_gpu(options, "nccl").timeout(TIMEOUT / 4).start().unwrap();
        let ring = runtime.world().unwrap();
        if runtime.rank() == 0 {
            let cause = ring.send(&[7_u8][..], 1).unwrap_err();
            assert_eq!(cause.kind(), ErrorKind::Timeout, "{cause}");
            runtime.store().set("over", &[]).unwrap();
        }
        let is_over = |_| runtime.store().get("over", TIMEOUT / 1000).unwrap().is_some();
        assert!((0..1000).any(is_over));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_calls_leave_the_callers_context_current() {
    use cudarc::driver::sys;

    fn current() -> sys::CUcontext {
        let mut context = std::ptr::null_mut();
        // SAFETY: it writes the handle.
        unsafe { sys::cuCtxGetCurrent(&mut context) }.result().unwrap();
        context
    }

    for (engine, has_context) in [("peer", false), ("peer", true), ("nccl", false), ("nccl", true)] {
        processes::run(2, true, |options| {
            cudarc::driver::result::init().unwrap();
            if has_context {
                // SAFETY: the parameters may be null. The new context is not the primary one, and is current.
                unsafe { sys::cuCtxCreate_v4(&mut current(), std::ptr::null_mut(), 0, 0) }.result().unwrap();
            }
            let ours = current();
            assert_eq!(ours.is_null(), !has_context);
            let runtime = on_gpu(options, engine).start().unwrap();
            let group = runtime.new_group(&[0, 1]).unwrap();
            assert_eq!(current(), ours);
            let data = runtime.upload(&[1 + runtime.rank() as i32][..]).unwrap();
            let sum = group.all_reduce(data, Reduction::Sum).and_then(Task::wait).unwrap();
            assert_eq!(runtime.download(&sum).unwrap().as_slice::<i32>().unwrap(), [3]);
            assert_eq!(current(), ours);
            let cause = group.ring().broadcast(&mut [0_u8][..], runtime.rank()).unwrap_err();
            assert_eq!((cause.kind(), current()), (ErrorKind::Mismatch, ours));
            drop((sum, group));
            drop(runtime);
            assert_eq!(current(), ours);
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_peer_is_refused_to_threads() {
    for cause in on_threads(2, |options| on_gpu(options, "peer").start().map(drop)) {
        assert_mentions(cause.unwrap_err(), &["the peer engine needs", "ranks 0 and 1 are threads"]);
    }
}

#[test]
fn peer_is_refused_on_the_cpu() {
    let cause = on_threads(1, |options| options.engine("peer").start().map(drop)).remove(0);
    assert_mentions(cause.unwrap_err(), &["the peer engine does not run on cpu"]);
}
