use ringops::Place;

use super::*;
use crate::on_each_device;

fn fill(name: &str, dtype: DType, dims: &[usize]) -> OpDesc {
    let shape: Vec<_> = dims.iter().map(|&dim| dim as i64).collect();
    OpDesc::new(name).attr("dtype", dtype.name()).attr("shape", shape)
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

on_each_device! {
    fn constants_of_every_dtype(place) {
        on_ranks(place, 1, |runtime| {
            for dtype in NUMBERS.into_iter().chain([DType::Bool]) {
                for dims in [&[][..], &[0, 2], &[3, 101]] {
                    let desc = fill("fill_constant", dtype, dims).attr("value", 7.25);
                    assert_same(&out(runtime, &desc, &[]), &tensor(dtype, dims, |_| 7.25));
                }
            }
            let constant = |dtype| fill("fill_constant", dtype, &[2]).attr("value", 1.0);
            let written = |dtype, text: &str| out(runtime, &constant(dtype).attr("str_value", text), &[]);
            for whole in [i64::MAX, i64::MIN, (1 << 53) + 1] {
                assert_eq!(written(DType::I64, &whole.to_string()).as_slice::<i64>().unwrap(), [whole; 2]);
                let plain = out(runtime, &constant(DType::I64).attr("value", whole), &[]);
                assert_eq!(plain.as_slice::<i64>().unwrap(), [whole; 2]);
            }
            assert_eq!(values(&written(DType::I8, "-3.0")), [-3.0; 2]);
            assert_eq!(values(&written(DType::F64, "0.1")), [0.1; 2]);
            for dtype in FLOATS {
                assert_eq!(values(&written(dtype, "-inf")), [f64::NEG_INFINITY; 2]);
                assert!(values(&written(dtype, "nan"))[1].is_nan());
            }
        });
    }

    fn random_fills_have_their_distributions(place) {
        on_ranks(place, 1, |runtime| {
            let draw = |desc: OpDesc| values(&out(runtime, &desc.attr("seed", 11), &[]));
            for dtype in FLOATS {
                let uniform = draw(fill("uniform_random", dtype, &[40_001]).attr("min", -1.0).attr("max", 3.0));
                assert!(uniform.iter().all(|value| (-1.0..3.0).contains(value)), "{dtype}");
                for (edge, share) in [(0.0, 0.25), (1.0, 0.5), (2.5, 0.875)] {
                    let below = mean(uniform.iter().map(|&value| f64::from(value < edge)));
                    assert!((below - share).abs() < 0.012, "{dtype}: {below} lie below {edge}");
                }
                let normal = draw(fill("gaussian_random", dtype, &[40_001]).attr("mean", 1.0).attr("std", 2.0));
                let standard: Vec<_> = normal.iter().map(|value| (value - 1.0) / 2.0).collect();
                for (power, expected, slack) in [(1, 0.0, 0.02), (2, 1.0, 0.03), (4, 3.0, 0.2)] {
                    let moment = mean(standard.iter().map(|value| value.powi(power)));
                    assert!((moment - expected).abs() < slack, "{dtype}: moment {power} is {moment}");
                }
                let correlation = mean(standard.windows(2).map(|pair| pair[0] * pair[1]));
                assert!(correlation.abs() < 0.02, "{dtype}: neighbours correlate by {correlation}");
                // The bounds, and the mean and the variance between them.
                let cut = fill("truncated_gaussian_random", dtype, &[40_001]).attr("mean", 1.0).attr("std", 2.0);
                for (desc, [low, high, centre, variance]) in [
                    (cut.clone(), [-3.0, 5.0, 1.0, 3.095]),
                    (cut.clone().attr("a", 1.0).attr("b", 99.0), [1.0, 99.0, 2.596, 1.454]),
                    (cut.attr("a", 21.0).attr("b", 99.0), [21.0, 99.0, 21.196, 0.038]),
                ] {
                    let drawn = draw(desc);
                    assert!(drawn.iter().all(|value| (low..=high).contains(value)), "{dtype}: from {low}");
                    let moments = [1, 2].map(|power| mean(drawn.iter().map(|value| (value - centre).powi(power))));
                    assert!(moments[0].abs() < 0.03 && (moments[1] - variance).abs() < 0.06, "{dtype}: {moments:?}");
                }
            }
            for dtype in [DType::I32, DType::I64] {
                let mut counts = [0.0_f64; 7];
                for value in draw(fill("randint", dtype, &[70_000]).attr("low", -3).attr("high", 4)) {
                    counts[usize::try_from(value as i64 + 3).unwrap()] += 1.0;
                }
                let chi_square: f64 = counts.iter().map(|count| (count - 1e4).powi(2) / 1e4).sum();
                assert!(chi_square < 22.5, "{dtype}: {counts:?}");
            }
        });
    }

    fn a_seed_fixes_the_draw_on_every_call_and_place(place) {
        let fills = [
            fill("uniform_random", DType::F64, &[333]).attr("min", 0.1),
            fill("uniform_random", DType::BF16, &[3333]),
            fill("gaussian_random", DType::F32, &[333]),
            fill("randint", DType::I64, &[333]).attr("low", i64::MIN).attr("high", i64::MAX),
        ];
        let on_cpu = on_threads(1, |options| {
            let runtime = options.place(Place::Cpu).start().unwrap();
            fills.each_ref().map(|desc| out(&runtime, &desc.clone().attr("seed", 5), &[]))
        });
        on_ranks(place, 1, |runtime| {
            for (desc, expected) in fills.iter().zip(&on_cpu[0]) {
                let draw = |seed| out(runtime, &desc.clone().attr("seed", seed), &[]);
                assert_same(&draw(5), expected);
                assert_ne!(values(&draw(6)), values(expected));
                assert_ne!(values(&draw(0)), values(&draw(0)));
            }
        });
    }
}

#[test]
fn bad_attributes_are_named() {
    on_ranks(Place::Cpu, 1, |runtime| {
        let one = |name, dtype| fill(name, dtype, &[1]);
        for (desc, words) in [
            (one("fill_constant", DType::F32).attr("shape", vec![2, -1]), ["`shape`", "[2, -1]"]),
            (one("fill_constant", DType::F32).attr("str_value", "one"), ["`str_value`", "one"]),
            (one("fill_constant", DType::U8).attr("value", 256), ["`value` is 256", "uint8"]),
            (one("fill_constant", DType::I32).attr("str_value", "nan"), ["`str_value` is NaN", "int32"]),
            (one("uniform_random", DType::F32).attr("min", 2.0), ["`min`", "2.0 and 1.0"]),
            (one("uniform_random", DType::F32).attr("diag_num", 1), ["`diag_num` is 1", "only 0"]),
            (one("uniform_random", DType::I32), ["`dtype`", "int32"]),
            (one("gaussian_random", DType::F32).attr("std", -1.0), ["`std`", "-1.0"]),
            (one("randint", DType::I64).attr("high", 0), ["`high`", "0 and 0"]),
            (one("randint", DType::I32).attr("high", 1_i64 << 32), ["4294967296", "int32"]),
        ] {
            assert_refused(runtime, &desc, &[], &words);
        }
    });
}
