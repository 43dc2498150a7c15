//! Ranks that wait for each other are told so, without waiting for the deadline.

use std::thread;
use std::time::Duration;

use ringops::{DType, ErrorKind, Executor, OpDesc, Place, Plan, Program, Reduction, Result, Runtime, Tensor};

use crate::support::{on_bare_ranks, on_ranks, vendor};
use crate::{assert_fails, on_each_device};

const PLACES: [Place; 2] = [Place::Cpu, vendor::PLACE];

/// Rings 1 and 2, in that order on rank 0 and in the other on rank 1.
fn crossed(runtime: &Runtime) -> [u32; 2] {
    if runtime.rank() == 0 { [1, 2] } else { [2, 1] }
}

on_each_device! {
    #[vendor]
    fn rings_in_opposite_orders(place) {
        on_bare_ranks(place, 2, |runtime| {
            let all_reduce = |ring_id| runtime.ring(ring_id)?.all_reduce(&mut [1_i32][..], Reduction::Sum);
            for ring_id in [1, 2] {
                runtime.create_ring(ring_id, &[0, 1]).unwrap();
                all_reduce(ring_id).unwrap();
            }
            assert_fails(crossed(runtime).into_iter().try_for_each(all_reduce), ErrorKind::Deadlock, &[
                "rank 0 waits for rank 1 in all_reduce(sum) of 1 int32 on ring 1",
                "rank 1 waits for rank 0 in all_reduce(sum) of 1 int32 on ring 2",
            ]);
        });
    }
}

#[test]
fn everybody_sends_first() {
    for size in [2, 3] {
        on_ranks(Place::Cpu, size, |runtime| {
            let outcome = runtime.ring(0).unwrap().send(&[7_u8][..], (runtime.rank() + 1) % size);
            let last = format!("rank {} waits for rank 0 in send of 1 uint8 to rank 0", size - 1);
            assert_fails(outcome, ErrorKind::Deadlock, &["rank 0 waits for rank 1 in send", &last]);
        });
    }
}

#[test]
fn a_rank_that_waits_for_a_cycle_hears_of_it() {
    on_bare_ranks(Place::Cpu, 3, |runtime| {
        let outcome = runtime.world().and_then(|ring| match runtime.rank() {
            0 => ring.recv(&mut [0_u8][..], 1),
            _ => ring.recv(&mut [0_u8][..], 0),
        });
        assert_fails(outcome, ErrorKind::Deadlock, &["rank 0 waits for rank 1", "rank 1 waits for rank 0"]);
    });
}

#[test]
fn a_collective_meets_another_kind_of_wait() {
    type Wait = fn(&Runtime) -> Result<()>;
    let waits: [(Wait, &str); 3] = [
        (Runtime::finish, "to finish"),
        (|runtime| runtime.create_ring(1, &[1, 0]), "to join ring 1"),
        (|runtime| runtime.ring(0)?.recv(&mut [0_u8][..], 0), "in recv of 1 uint8"),
    ];
    for (wait, what) in waits {
        on_ranks(Place::Cpu, 2, |runtime| {
            let outcome =
                if runtime.rank() == 0 { runtime.ring(0).unwrap().barrier() } else { wait(runtime) };
            let parts = ["rank 0 waits for rank 1 in barrier", &format!("rank 1 waits for rank 0 {what}")];
            assert_fails(outcome, ErrorKind::Deadlock, &parts);
        });
    }
}

/// Two all-reduces on crossed rings, of which the second reads `second_input`.
fn run_crossed_plan(runtime: &Runtime, on_calc_stream: bool, second_input: &str) -> Result<Tensor> {
    let (mut program, x) = (Program::new(), Tensor::from_slice(&[runtime.rank() as i32 + 1], &[1])?);
    program.declare_input("x", *x.spec());
    for (ring_id, (from, to)) in crossed(runtime).into_iter().zip([("x", "y"), (second_input, "z")]) {
        let op = OpDesc::new("c_allreduce_sum").input("X", from).output("Out", to);
        program.declare_ring(ring_id, vec![vec![0, 1]]);
        program.push(op.attr("ring_id", i64::from(ring_id)).attr("use_calc_stream", on_calc_stream));
    }
    let mut executor = Executor::new(Plan::new(runtime, &program, &["y", "z"])?);
    executor.feed("x", &x)?;
    executor.run()?;
    executor.fetch("z")
}

#[test]
fn plans_that_wait_for_each_other_name_their_operators() {
    for (place, on_calc_stream) in PLACES.into_iter().flat_map(|place| [(place, true), (place, false)]) {
        on_bare_ranks(place, 2, |runtime| {
            let waits =
                |rank: usize| format!("rank {rank} waits for rank {} in op 0 (c_allreduce_sum)", 1 - rank);
            let parts = [&waits(0), &waits(1), "on ring 1", "on ring 2"];
            assert_fails(run_crossed_plan(runtime, on_calc_stream, "y"), ErrorKind::Deadlock, &parts);
        });
    }
}

#[test]
fn crossed_rings_on_their_own_streams_are_no_cycle() {
    for place in PLACES {
        on_bare_ranks(place, 2, |runtime| {
            assert_eq!(run_crossed_plan(runtime, false, "x").unwrap().as_slice::<i32>().unwrap(), [3]);
        });
    }
}

#[test]
fn tasks_that_wait_for_each_other() {
    on_bare_ranks(Place::Cpu, 2, |runtime| {
        let group = runtime.new_group(&[0, 1]).unwrap();
        let outcome = group.recv(DType::F32, &[3], 1 - runtime.rank()).unwrap().wait();
        assert_fails(
            outcome,
            ErrorKind::Deadlock,
            &["rank 0 waits for rank 1 in recv", "rank 1 waits for rank 0"],
        );
    });
}

#[test]
fn a_rank_that_will_move_again_is_in_no_cycle() {
    on_bare_ranks(Place::Cpu, 2, |runtime| {
        let (rank, ring) = (runtime.rank(), runtime.world().unwrap());
        // Both have a receive in flight, but rank 1 sends what rank 0 needs after a long pause.
        let group = runtime.new_group(&[0, 1]).unwrap();
        if rank == 0 {
            let mut value = [0_u8];
            ring.recv(&mut value[..], 1).unwrap();
            group.send(Tensor::from_slice(&value, &[1]).unwrap(), 1).unwrap().wait().unwrap();
        } else {
            let echo = group.recv(DType::U8, &[1], 0).unwrap();
            thread::sleep(Duration::from_millis(300));
            ring.send(&[9_u8][..], 0).unwrap();
            assert_eq!(echo.wait().unwrap().as_slice::<u8>().unwrap(), [9]);
        }
    });
}

#[test]
fn one_rank_plans_while_another_finishes() {
    on_bare_ranks(Place::Cpu, 2, |runtime| {
        let outcome = match runtime.rank() {
            0 => runtime.finish(),
            _ => Plan::new(runtime, &Program::new(), &[""; 0]).map(drop),
        };
        assert_fails(
            outcome,
            ErrorKind::Mismatch,
            &["rank 0 is about to finish", "rank 1 is about to build a plan"],
        );
    });
}
