use ringops::Place;

use crate::blocks::{Case, Unary, ring_sizes};
use crate::on_each_device;
use crate::support::*;

on_each_device! {
    #[vendor]
    fn swaps_blocks(place) {
        for &size in ring_sizes(place) {
            on_ranks(place, size, |runtime| {
                let rank = runtime.rank();
                for case in Case::all(place) {
                    let swapped = case.rows_from(2 * size, |row| (row / 2, 2 * rank + row % 2));
                    for op in Unary::spellings("alltoall", "all_to_all") {
                        assert_same(&op.apply(runtime, &case.input(rank, 2 * size)), &swapped);
                    }
                }
            });
        }
    }
}

#[test]
fn the_ranks_must_divide_the_first_axis() {
    on_ranks(Place::Cpu, 2, |runtime| {
        for op in Unary::spellings("alltoall", "all_to_all") {
            op.assert_refuses(runtime, &[3, 2], &["2 ranks do not divide 3"]);
            op.assert_refuses(runtime, &[], &["no axis"]);
        }
    });
}
