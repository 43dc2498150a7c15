use ringops::{DType, Place};

use crate::allreduce::reduced;
use crate::blocks::{Case, Unary, ring_sizes};
use crate::on_each_device;
use crate::support::*;

on_each_device! {
    #[vendor]
    fn the_root_gets_each_reduction(place) {
        for &size in ring_sizes(place) {
            on_ranks(place, size, |runtime| {
                let dtypes = if place == Place::Cpu { &NUMBERS[..] } else { &[DType::F32] };
                for (code, (name, reduction)) in REDUCTIONS.into_iter().enumerate() {
                    for (&dtype, dims) in dtypes.iter().zip([&[3, 7][..], &[], &[0, 2]].into_iter().cycle()) {
                        let root = code % size;
                        let x = tensor(dtype, dims, |index| small(runtime.rank(), index));
                        let expected = tensor(dtype, dims, |index| reduced(size, index, reduction));
                        let older = Unary::older(&format!("c_reduce_{name}")).attr("root_id", root as i64);
                        let newer = Unary::newer("reduce").attr("root_id", root as i64).attr("reduce_type", code as i64);
                        for out in [older.apply(runtime, &x), newer.in_place(runtime, &x)] {
                            assert_eq!(out.spec(), x.spec());
                            if runtime.rank() == root {
                                assert_same(&out, &expected);
                            }
                        }
                    }
                }
                for case in Case::all(place) {
                    let (op, x) = (Unary::older("mp_allreduce_sum"), case.input(runtime.rank(), 2));
                    let sum = tensor(case.dtype, x.dims(), |index| (0..size).map(|rank| case.value(rank, index)).sum());
                    assert_same(&op.apply(runtime, &x), &sum);
                    assert_same(&op.in_place(runtime, &x), &sum);
                }
            });
        }
    }
}

#[test]
fn unknown_reductions_are_refused() {
    on_ranks(Place::Cpu, 1, |runtime| {
        for code in [-1, 5] {
            let op = Unary::newer("reduce").attr("reduce_type", code);
            op.assert_refuses(runtime, &[2], &[&format!("`reduce_type` is {code}")]);
        }
    });
}
