use ringops::{DType, Place};

use crate::blocks::{Case, Unary, ring_sizes};
use crate::on_each_device;
use crate::support::*;

on_each_device! {
    #[vendor]
    fn joins_whole_tensors_or_slices(place) {
        for &size in ring_sizes(place) {
            on_ranks(place, size, |runtime| {
                let rank = runtime.rank();
                for case in Case::all(place) {
                    let joined = case.rows_from(2 * size, |row| (row / 2, row % 2));
                    for op in Unary::spellings("c_allgather", "all_gather") {
                        assert_same(&op.attr("nranks", size as i64).apply(runtime, &case.input(rank, 2)), &joined);
                    }
                    let (partial, x) = (Unary::older("partial_allgather"), case.input(rank, 2 * size));
                    let slices = case.rows_from(2 * size, |row| (row / 2, row));
                    assert_same(&partial.apply(runtime, &x), &slices);
                    assert_same(&partial.in_place(runtime, &x), &slices);
                }
                let scalar = tensor(DType::I32, &[], |_| 7.0 + rank as f64);
                let vector = tensor(DType::I32, &[size], |rank| 7.0 + rank as f64);
                assert_same(&Unary::older("c_allgather").apply(runtime, &scalar), &vector);
            });
        }
    }
}

#[test]
fn wrong_membership_and_uneven_slices_are_refused() {
    on_ranks(Place::Cpu, 2, |runtime| {
        for op in Unary::spellings("c_allgather", "all_gather") {
            op.attr("nranks", 3).assert_refuses(runtime, &[4], &["`nranks` is 3", "2 ranks"]);
        }
        let partial = || Unary::older("partial_allgather");
        partial().assert_refuses(runtime, &[3, 3], &["partial_allgather", "[3, 3]", "2 equal slices"]);
        partial().attr("rank", 1 - runtime.rank() as i64).assert_refuses(runtime, &[4], &["`rank` is"]);
        partial().attr("ring_id", 4).assert_refuses(runtime, &[4], &["ring 4 does not exist"]);
        partial().attr("ring_id", -1).assert_refuses(runtime, &[4], &["`ring_id`", "-1"]);
    });
}
