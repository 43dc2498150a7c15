use ringops::{DType, Place};

use crate::blocks::{Case, Unary, ring_sizes};
use crate::on_each_device;
use crate::support::*;

on_each_device! {
    #[vendor]
    fn concat_joins_the_last_axis_and_split_undoes_it(place) {
        for &size in ring_sizes(place) {
            on_ranks(place, size, |runtime| {
                let leading = [&[2, 3][..], &[], &[4], &[1]].into_iter().cycle();
                let no_rows = (Case { dtype: DType::F32, width: 3 }, &[0][..]);
                for (case, leading) in Case::all(place).into_iter().zip(leading).chain([no_rows]) {
                    let Case { dtype, width } = case;
                    let part = tensor(dtype, &[leading, &[width]].concat(), |index| case.value(runtime.rank(), index));
                    let whole = tensor(dtype, &[leading, &[size * width]].concat(), |index| {
                        case.value(index / width % size, index / (size * width) * width + index % width)
                    });
                    for on_calc in [true, false] {
                        let op = |name| Unary::older(name).attr("use_calc_stream", on_calc);
                        assert_same(&op("c_concat").apply(runtime, &part), &whole);
                        assert_same(&op("c_split").apply(runtime, &whole), &part);
                    }
                }
            });
        }
    }

    #[vendor]
    fn identity_copies_and_needs_no_ring(place) {
        on_bare_ranks(place, 1, |runtime| {
            let inputs = Case::all(place).into_iter().map(|case| case.input(0, 3));
            for x in inputs.chain([tensor(DType::F16, &[], |_| 1.5)]) {
                assert_same(&Unary::older("c_identity").apply(runtime, &x), &x);
                assert_same(&Unary::older("c_identity").in_place(runtime, &x), &x);
            }
        });
    }
}

#[test]
fn a_missing_or_uneven_last_axis_is_refused() {
    on_ranks(Place::Cpu, 2, |runtime| {
        Unary::older("c_split").assert_refuses(runtime, &[2, 3], &["2 ranks do not divide 3", "dimension 1"]);
        for name in ["c_concat", "c_split"] {
            Unary::older(name).assert_refuses(runtime, &[], &[name, "0-d"]);
            Unary::older(name).attr("nranks", 1).assert_refuses(runtime, &[4], &["`nranks` is 1"]);
            Unary::older(name).attr("rank", 2).assert_refuses(runtime, &[4], &["`rank` is 2"]);
        }
    });
}
