use ringops::{DType, OpDesc, Reduction};

use crate::on_each_device;
use crate::support::*;

/// The reduction over `size` ranks of [`small`] values.
pub fn reduced(size: usize, index: usize, reduction: Reduction) -> f64 {
    reduce_exactly((0..size).map(|rank| small(rank, index)), reduction)
}

on_each_device! {
    #[vendor]
    fn every_reduction_of_every_dtype(place) {
        for size in if is_gpu(place) { vec![1, 2] } else { vec![1, 2, 3, 4] } {
            on_ranks(place, size, |runtime| {
                for (code, (name, reduction)) in REDUCTIONS.into_iter().enumerate() {
                    for dtype in NUMBERS {
                        let x = tensor(dtype, &[3, 7], |index| small(runtime.rank(), index));
                        let expected = tensor(dtype, &[3, 7], |index| reduced(size, index, reduction));
                        let legacy = OpDesc::new(format!("c_allreduce_{name}"));
                        assert_same(&run_op(runtime, &legacy, &[("X", &x)], ["Out"]).unwrap()[0], &expected);
                        let phi = OpDesc::new("all_reduce").attr("reduce_type", code as i64);
                        assert_same(&run_in_place(runtime, &phi, &x, &[]).unwrap(), &expected);
                    }
                }
            });
        }
    }

    #[vendor]
    fn averages_bools_and_edge_shapes(place) {
        on_ranks(place, 2, |runtime| {
            let run = |name: &str, x| run_in_place(runtime, &OpDesc::new(name), x, &[]);
            for dims in [&[][..], &[0, 3], &[1], &[300_001]] {
                for dtype in [DType::I32, DType::F32] {
                    let x = tensor(dtype, dims, |index| -small(runtime.rank(), index));
                    let mean = tensor(dtype, dims, |index| -reduced(2, index, Reduction::Avg));
                    assert_same(&run_in_place(runtime, &OpDesc::new("c_allreduce_avg"), &x, &[]).unwrap(), &mean);
                }
            }
            let bits = tensor(DType::Bool, &[4], |index| (index >> runtime.rank() & 1) as f64);
            assert_eq!(values(&run("c_allreduce_sum", &bits).unwrap()), [0.0, 1.0, 1.0, 1.0]);
            assert_eq!(values(&run("c_allreduce_prod", &bits).unwrap()), [0.0, 0.0, 0.0, 1.0]);
            assert_mentions(run("c_allreduce_avg", &bits).unwrap_err(), &["bools have no average"]);
        });
    }

    #[vendor]
    fn cond_and_root_decide_who_gets_the_sum(place) {
        on_ranks(place, 3, |runtime| {
            let x = tensor(DType::F32, &[40_000], |index| small(runtime.rank(), index));
            let sum = tensor(DType::F32, &[40_000], |index| reduced(3, index, Reduction::Sum));
            for (cond, expected) in [(0.0, &x), (1.0, &sum)] {
                let cond = tensor(DType::Bool, &[1], |_| cond);
                assert_same(&run_in_place(runtime, &OpDesc::new("c_allreduce_sum"), &x, &[("Cond", &cond)]).unwrap(), expected);
            }
            for root in 0..3 {
                let [out] = run_op(runtime, &OpDesc::new("c_reduce_sum").attr("root_id", root), &[("X", &x)], ["Out"]).unwrap();
                if runtime.rank() as i32 == root {
                    assert_same(&out, &sum);
                }
            }
            let outside = run_in_place(runtime, &OpDesc::new("reduce").attr("root_id", 3), &x, &[]);
            assert_mentions(outside.unwrap_err(), &["`root_id` is 3", "3 ranks"]);
        });
    }
}
