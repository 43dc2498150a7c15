use super::*;
use crate::on_each_device;

const COUNT: usize = 20_000;

fn desc(name: &str, mode: &str) -> OpDesc {
    OpDesc::new(name).attr("dropout_prob", 0.2).attr("dropout_implementation", mode)
}

on_each_device! {
    fn the_result_and_the_gradient_follow_the_mask(place) {
        on_ranks(place, 1, |runtime| {
            for (dtype, (mode, factor)) in FLOATS.into_iter().zip([("upscale_in_train", 1.25), ("downgrade_in_infer", 1.0)].repeat(2)) {
                let (x, slope) = (random(dtype, &[COUNT], 0), random(dtype, &[COUNT], 1));
                let [result, mask] = run_op(runtime, &desc("dropout", mode), &[("X", &x)], ["Out", "Mask"]).unwrap();
                let [xs, slopes, kept] = [&x, &slope, &mask].map(values);
                // Seven standard deviations.
                assert!((kept.iter().sum::<f64>() / COUNT as f64 - 0.8).abs() < 0.02);
                assert_close(&result, &[COUNT], |index| xs[index] * kept[index] * factor);
                let gradient = run_in_place(runtime, &desc("dropout_grad", mode), &slope, &[("Mask", &mask)]).unwrap();
                assert_close(&gradient, &[COUNT], |index| slopes[index] * kept[index] * factor);
            }
        });
    }

    fn only_a_fixed_seed_repeats_the_mask(place) {
        on_ranks(place, 1, |runtime| {
            let x = random(DType::F32, &[500], 0);
            let dropped = |is_fixed: bool, seed: i64| {
                let desc = desc("dropout", "upscale_in_train").attr("fix_seed", is_fixed).attr("seed", seed);
                values(&out(runtime, &desc, &[("X", &x)]))
            };
            assert_eq!(dropped(true, 7), dropped(true, 7));
            assert_ne!(dropped(true, 7), dropped(true, 8));
            assert_ne!(dropped(false, 7), dropped(false, 7));
        });
    }
}
