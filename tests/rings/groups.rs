//! Process groups and their tasks.

use ringops::{DType, ErrorKind, OpDesc, Place, Reduction, Result, Task, Tensor};

use crate::calls::gathered;
use crate::on_each_device;
use crate::support::*;

on_each_device! {
    #[vendor]
    fn tasks_run_in_order_and_can_be_awaited_in_any(place) {
        on_bare_ranks(place, 2, |runtime| {
            let group = runtime.new_group(&[1, 0]).unwrap();
            let (own, peer) = (group.ring().rank(), runtime.rank());
            let inputs = [[1, 2, 3, 4], [10, 20, 30, 40]];
            let x = || runtime.upload(&inputs[own][..]).unwrap();
            let pass = || if own == 0 { group.send(x(), peer) } else { group.recv(DType::I32, &[4], peer) };
            let tasks: [(Result<Task<'_>>, &[i32]); 6] = [
                (group.all_reduce(x(), Reduction::Prod), &[10, 40, 90, 160]),
                (group.broadcast(x(), 1), &inputs[1]),
                (pass(), &inputs[0]),
                (group.all_gather(x()), inputs.as_flattened()),
                (group.reduce_scatter(x(), Reduction::Sum), &[[11, 22], [33, 44]][own]),
                (group.all_to_all(x()), &[[1, 2, 10, 20], [3, 4, 30, 40]][own]),
            ];
            let reduced = group.reduce(x(), Reduction::Min, 1).unwrap();
            for (index, (task, expected)) in tasks.into_iter().enumerate().rev() {
                let out = task.and_then(if index % 2 == 0 { Task::wait } else { Task::join_calc_stream }).unwrap();
                assert_same(&runtime.download(&out).unwrap(), &Tensor::from_slice(expected, &[expected.len()]).unwrap());
            }
            let least = runtime.download(&reduced.wait().unwrap()).unwrap();
            assert!(own == 0 || least.as_slice::<i32>().unwrap() == inputs[0]);
        });
    }
}

#[test]
fn a_registered_group_takes_precedence_over_both_paths() {
    on_ranks(Place::Cpu, 3, |runtime| {
        runtime.new_group(&[2, 0, 1]).unwrap().register(0);
        let own = tensor(DType::I32, &[], |_| runtime.rank() as f64);
        for unified in [true, false] {
            runtime.set_flag(UNIFIED, unified);
            let [all] = run_op(runtime, &OpDesc::new("c_allgather"), &[("X", &own)], ["Out"]).unwrap();
            assert_eq!(values(&all), [2.0, 0.0, 1.0]);
            assert_eq!(runtime.world().unwrap().members(), [2, 0, 1]);
        }
        runtime.destroy_ring(0);
        assert_mentions(runtime.ring(0).err().unwrap(), &["ring 0 does not exist"]);
    });
}

#[test]
fn a_ring_splits_by_color_and_key() {
    for place in [Place::Cpu, vendor::PLACE] {
        on_bare_ranks(place, 6, |runtime| {
            let rank = runtime.rank();
            runtime.create_ring(1, &[5, 4, 3, 2, 1, 0]).unwrap();
            let (color, key) = [
                (Some(u32::MAX), 0),
                (Some(0), 9),
                (None, 0),
                (Some(0), -4),
                (Some(u32::MAX), 0),
                (Some(0), 2),
            ][rank];
            let group = runtime.split(&runtime.ring(1).unwrap(), color, key).unwrap();
            let members = group.as_ref().map(|group| gathered(&group.ring(), rank));
            assert_eq!(members, color.map(|color| if color == 0 { vec![3, 5, 1] } else { vec![4, 0] }));
            if let Some(group) = group {
                let reversed =
                    runtime.split(&group.ring(), Some(1), -(group.ring().rank() as i64)).unwrap().unwrap();
                assert!(gathered(&reversed.ring(), rank).iter().rev().eq(&members.unwrap()));
            }
        });
    }
}

#[test]
fn bad_arguments_leave_the_group_usable() {
    on_bare_ranks(Place::Cpu, 2, |runtime| {
        let group = runtime.new_group(&[0, 1]).unwrap();
        let bools = |count| Tensor::zeros(DType::Bool, &[count]).unwrap();
        for (task, words) in [
            (group.all_reduce(bools(2), Reduction::Avg), "no average"),
            (group.reduce(bools(2), Reduction::Avg, 0), "no average"),
            (group.reduce_scatter(bools(2), Reduction::Avg), "no average"),
            (group.reduce_scatter(bools(3), Reduction::Max), "do not divide 3"),
            (group.all_to_all(bools(3)), "do not divide 3"),
            (group.broadcast(bools(1), 2), "the root is 2"),
            (group.send(bools(1), runtime.rank()), "is this rank"),
            (group.recv(DType::F32, &[1], 2), "the peer is 2"),
        ] {
            assert_mentions(task.err().unwrap(), &[words]);
        }
        assert_eq!(gathered(&group.ring(), runtime.rank()), [0, 1]);
    });
}

#[test]
fn a_failed_task_fails_those_behind_it_and_the_group() {
    for place in [Place::Cpu, vendor::PLACE] {
        on_bare_ranks(place, 2, |runtime| {
            let group = runtime.new_group(&[0, 1]).unwrap();
            let start = |count| group.all_reduce(runtime.upload(&vec![1_i32; count][..])?, Reduction::Sum);
            let (wrong, behind) = (start(3 + runtime.rank()), start(1));
            let outcomes = [behind, wrong, start(1)].map(|task| task.and_then(Task::wait).err());
            for error in outcomes.into_iter().chain([group.ring().barrier().err()]).map(Option::unwrap) {
                assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
            }
        });
    }
}

#[test]
fn a_task_that_is_dropped_forgotten_or_outlives_its_group_still_runs() {
    on_bare_ranks(Place::Cpu, 2, |runtime| {
        let group = runtime.new_group(&[0, 1]).unwrap();
        let start = |round| {
            let own = tensor(DType::I32, &[70_000], |index| small(round + runtime.rank(), index));
            group.all_reduce(own, Reduction::Sum).unwrap()
        };
        let tasks = [0, 1, 2].map(start);
        drop(group);
        for (round, task) in tasks.into_iter().enumerate() {
            match (runtime.rank(), round) {
                (0, 0) => std::mem::forget(task),
                (0, _) => drop(task),
                _ => {
                    let sum =
                        tensor(DType::I32, &[70_000], |index| small(round, index) + small(round + 1, index));
                    assert_same(&task.wait().unwrap(), &sum);
                }
            }
        }
    });
}
