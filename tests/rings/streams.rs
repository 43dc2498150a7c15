//! Comm streams, and their order with the calc stream.

use std::sync::mpsc;
use std::time::Duration;

use ringops::{DType, ErrorKind, Executor, OpDesc, Place, Plan, Program, Reduction, Runtime, Task};

use crate::parallel::context;
use crate::support::*;

/// Rank 1 makes its calls only after rank 0 has queued all of its own, or has blocked in one.
fn rank_0_first<T>(runtime: &Runtime, key: &str, calls: impl FnOnce() -> T) -> T {
    if runtime.rank() == 1 {
        let went_first = (0..1000).any(|_| {
            std::thread::sleep(TIMEOUT / 2000);
            runtime.store().get(key, Duration::ZERO).unwrap().is_some()
        });
        assert!(went_first, "rank 0 is blocked");
    }
    let outcome = calls();
    runtime.store().set(key, b"queued").unwrap();
    outcome
}

/// The calc stream is held up by sums that wait for a late rank, and the comm stream reads them.
fn the_comm_stream_sees_a_delayed_calc_stream(place: Place) {
    const COUNT: usize = 1 << 16;
    on_bare_ranks(place, 2, |runtime| {
        let context = context(runtime, 2);
        let own =
            |round: usize| tensor(DType::F32, &[COUNT], |index| small(2 * round + runtime.rank(), index));
        let total = |round: usize, factor: f64| {
            tensor(DType::F32, &[COUNT], |index| {
                factor * (small(2 * round, index) + small(2 * round + 1, index))
            })
        };
        let queue = |mut data| {
            for _ in 0..3 {
                data = context.all_reduce_by_stream(data, 1, true).unwrap().join_calc_stream().unwrap();
            }
            context.wait_compute(0).unwrap();
            let task = context.all_reduce_by_stream(data, 0, false).unwrap();
            context.wait_comm(0).unwrap();
            task
        };
        // A library may block while it connects, on a ring's first calls.
        queue(runtime.upload(&own(0)).unwrap()).wait().unwrap();

        let data = runtime.upload(&own(1)).unwrap();
        let task = rank_0_first(runtime, "sums", || {
            let task = queue(data);
            assert!(runtime.rank() == 1 || !task.is_done().unwrap());
            task
        });
        assert_same(&runtime.download(&task.wait().unwrap()).unwrap(), &total(1, 8.0));

        let sum = |from, to, ring_id: i32| {
            let op = OpDesc::new("c_allreduce_sum").input("X", from).output("Out", to);
            op.attr("ring_id", ring_id).attr("use_calc_stream", ring_id == 1)
        };
        let scale = |from, to| OpDesc::new("scale").input("X", from).output("Out", to).attr("scale", 3.0);
        let mut without_waits = Program::new();
        without_waits.push(sum("x", "late", 1)).push(sum("late", "twice", 0));
        without_waits.push(scale("x", "beside")).push(scale("twice", "out"));
        let mut executor = Executor::new(Plan::new(runtime, &without_waits, &["beside", "out"]).unwrap());
        for round in 2..4 {
            executor.feed("x", &own(round)).unwrap();
            std::thread::sleep(Duration::from_millis(100 * runtime.rank() as u64));
            executor.run().unwrap();
            assert_same(&executor.fetch("out").unwrap(), &total(round, 6.0));
        }
    });
}

#[test]
fn the_comm_stream_sees_a_delayed_calc_stream_on_the_vendors_device() {
    the_comm_stream_sees_a_delayed_calc_stream(vendor::PLACE);
}

#[test]
#[ignore = "needs a GPU"]
fn the_comm_stream_sees_a_delayed_calc_stream_on_a_gpu() {
    the_comm_stream_sees_a_delayed_calc_stream(Place::Cuda(0));
}

#[test]
fn only_wait_compute_orders_the_comm_stream_after_the_calc_stream() {
    on_bare_ranks(vendor::PLACE, 2, |runtime| {
        let (context, device) = (context(runtime, 1), runtime.device_context());
        let calc = device.stream().native::<vendor::Queue>().unwrap();
        for (waits, sum) in [(false, 2.0), (true, 14.0)] {
            let data = runtime.upload(&[1_u8][..]).unwrap();
            context.synchronize_compute().unwrap();
            let ((release, held), memory) = (mpsc::channel(), calc.span(data.view().address(), 1));
            calc.launch(move || held.recv().into_iter().for_each(|()| memory.write(&[7])));
            if waits {
                context.wait_compute(0).unwrap();
            }
            let task = context.all_reduce_by_stream(data, 0, false).unwrap();
            if waits {
                assert!(!task.is_done().unwrap());
                release.send(()).unwrap();
            }
            let result = task.wait().unwrap();
            drop(release);
            assert_eq!(values(&runtime.download(&result).unwrap()), [sum]);
        }
    });
}

#[test]
fn a_cpu_comm_stream_leaves_the_caller_free_and_blocking_calls_queue_behind_it() {
    on_bare_ranks(Place::Cpu, 2, |runtime| {
        let (group, own) = (runtime.new_group(&[0, 1]).unwrap(), 3 + runtime.rank() as i32);
        let task = rank_0_first(runtime, "sum", || {
            let task = group.all_reduce(runtime.upload(&[own][..]).unwrap(), Reduction::Sum).unwrap();
            assert!(runtime.rank() == 1 || !task.is_done().unwrap());
            task
        });
        let mut product = [own];
        group.ring().all_reduce(&mut product[..], Reduction::Prod).unwrap();
        assert!(task.is_done().unwrap());
        assert_eq!((values(&task.wait().unwrap()), product), (vec![7.0], [12]));
    });
}

#[test]
fn neighbours_can_both_send_first_with_a_ring_for_each_direction() {
    on_bare_ranks(Place::Cpu, 2, |runtime| {
        let (rank, peer) = (runtime.rank(), 1 - runtime.rank());
        let from = [(); 2].map(|()| runtime.new_group(&[0, 1]).unwrap());
        for count in [0, 1, 300_007] {
            let batch = |rank: usize, step: usize| {
                tensor(DType::F32, &[count], |index| (index + 7 * step + rank) as f64)
            };
            let sends = [0, 1, 2].map(|step| from[rank].send(batch(rank, step), peer).unwrap());
            for (step, send) in sends.into_iter().enumerate() {
                let received = from[peer].recv(DType::F32, &[count], peer).and_then(Task::wait).unwrap();
                assert_same(&received, &batch(peer, step));
                assert_same(&send.wait().unwrap(), &batch(rank, step));
            }
        }
    });
}

#[test]
fn neighbours_that_both_send_first_on_one_ring_are_told() {
    on_bare_ranks(Place::Cpu, 2, |runtime| {
        let (group, peer) = (runtime.new_group(&[0, 1]).unwrap(), 1 - runtime.rank());
        let _send = group.send(tensor(DType::F32, &[1 << 20], |_| 1.0), peer).unwrap();
        let error = group.recv(DType::F32, &[1 << 20], peer).and_then(Task::wait).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Deadlock, "{error}");
    });
}
