use std::time::Duration;

use ringops::{DType, OpDesc, Place, Reduction};

use crate::blocks::Unary;
use crate::on_each_device;
use crate::support::*;

const ON_A_RING: [&str; 4] = ["barrier", "c_sync_comm_stream", "c_wait_compute", "c_wait_comm"];

on_each_device! {
    #[vendor]
    fn a_barrier_holds_every_rank_and_waits_pass_their_input_on(place) {
        on_ranks(place, if place == Place::Cpu { 3 } else { 2 }, |runtime| {
            for late in 0..runtime.size() {
                let key = format!("rank {late} has come");
                if runtime.rank() == late {
                    std::thread::sleep(Duration::from_millis(20));
                    runtime.store().set(&key, b"yes").unwrap();
                }
                run_op(runtime, &OpDesc::new("barrier"), &[], []).unwrap();
                assert!(runtime.store().get(&key, Duration::ZERO).unwrap().is_some());
            }
            let x = tensor(DType::I32, &[2, 3], |index| small(runtime.rank(), index));
            for op in ON_A_RING.into_iter().chain(["c_sync_calc_stream"]).map(Unary::older) {
                assert_same(&op.apply(runtime, &x), &x);
                assert_same(&op.in_place(runtime, &x), &x);
            }
        });
    }
}

#[test]
fn waits_for_the_comm_stream_outlast_its_work() {
    on_bare_ranks(Place::Cpu, 2, |runtime| {
        let group = runtime.new_group(&[0, 1]).unwrap();
        group.register(0);
        for name in ["c_sync_comm_stream", "c_wait_comm", "barrier"] {
            if runtime.rank() == 1 {
                std::thread::sleep(Duration::from_millis(20));
            }
            let own = tensor(DType::I64, &[1], |_| 3.0 + runtime.rank() as f64);
            let task = group.all_reduce(own, Reduction::Sum).unwrap();
            run_op(runtime, &OpDesc::new(name), &[], []).unwrap();
            assert!(task.is_done().unwrap(), "{name}");
            assert_eq!(values(&task.wait().unwrap()), [7.0]);
        }
    });
}

#[test]
fn only_the_wait_for_the_calc_stream_needs_no_ring() {
    on_bare_ranks(Place::Cpu, 1, |runtime| {
        run_op(runtime, &OpDesc::new("c_sync_calc_stream"), &[], []).unwrap();
        for name in ON_A_RING {
            Unary::older(name).assert_refuses(runtime, &[1], &[name, "ring 0 does not exist"]);
        }
    });
}
