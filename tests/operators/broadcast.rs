use ringops::{DType, Place};

use crate::blocks::{Case, Unary, ring_sizes};
use crate::on_each_device;
use crate::support::*;

on_each_device! {
    #[vendor]
    fn copies_the_tensor_of_any_root(place) {
        for &size in ring_sizes(place) {
            on_ranks(place, size, |runtime| {
                for (index, case) in Case::all(place).into_iter().enumerate() {
                    let (root, x) = (index % size, case.input(runtime.rank(), 3));
                    for op in Unary::spellings("c_broadcast", "broadcast") {
                        let op = op.attr("root", root as i64);
                        assert_same(&op.apply(runtime, &x), &case.input(root, 3));
                        assert_same(&op.in_place(runtime, &x), &case.input(root, 3));
                    }
                }
                let scalar = |rank| tensor(DType::F64, &[], |_| 0.5 + rank as f64);
                assert_same(&Unary::older("c_broadcast").apply(runtime, &scalar(runtime.rank())), &scalar(0));
            });
        }
    }
}

#[test]
fn the_root_is_a_position_in_the_ring() {
    on_bare_ranks(Place::Cpu, 3, |runtime| {
        runtime.create_ring(5, &[2, 0, 1]).unwrap();
        let (case, op) =
            (Case { dtype: DType::I64, width: 4 }, || Unary::older("c_broadcast").attr("ring_id", 5));
        assert_same(&op().apply(runtime, &case.input(runtime.rank(), 1)), &case.input(2, 1));
        op().attr("root", 3).assert_refuses(runtime, &[2], &["`root` is 3", "3 ranks"]);
        op().attr("root", -1).assert_refuses(runtime, &[2], &["`root`", "-1"]);
    });
}
