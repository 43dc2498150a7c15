use ringops::Place;

use crate::blocks::{Case, Unary, ring_sizes};
use crate::on_each_device;
use crate::support::*;

on_each_device! {
    #[vendor]
    fn each_rank_gets_its_block_of_the_sum_or_the_root(place) {
        for &size in ring_sizes(place) {
            on_ranks(place, size, |runtime| {
                let rank = runtime.rank();
                for (index, case) in Case::all(place).into_iter().enumerate() {
                    let (root, x) = (index % size, case.input(rank, 2 * size));
                    let sum = tensor(case.dtype, &[2, case.width], |index| {
                        (0..size).map(|source| case.value(source, 2 * rank * case.width + index)).sum()
                    });
                    for op in Unary::spellings("c_reducescatter", "reduce_scatter") {
                        assert_same(&op.apply(runtime, &x), &sum);
                    }
                    let scatter = Unary::older("c_scatter").attr("root", root as i64);
                    assert_same(&scatter.apply(runtime, &x), &case.rows_from(2, |row| (root, 2 * rank + row)));
                }
            });
        }
    }
}

#[test]
fn uneven_blocks_and_wrong_attributes_are_refused() {
    on_ranks(Place::Cpu, 2, |runtime| {
        for op in [Unary::older("c_reducescatter"), Unary::newer("reduce_scatter"), Unary::older("c_scatter")]
        {
            op.assert_refuses(runtime, &[5, 2], &["2 ranks do not divide 5"]);
            op.assert_refuses(runtime, &[], &["no axis"]);
            op.attr("nranks", 4).assert_refuses(runtime, &[4], &["`nranks` is 4"]);
        }
        Unary::older("c_scatter").attr("root", 2).assert_refuses(runtime, &[4], &["`root` is 2"]);
    });
}
