//! Sizes and dtypes that the comparison with Paddle on edge values is too small for.

use super::*;
use crate::on_each_device;

/// A function's name, its value, and its derivatives by each operand.
type Pair = (&'static str, fn(f64, f64) -> [f64; 3]);

const PAIRS: [Pair; 4] = [
    ("add", |x, y| [x + y, 1.0, 1.0]),
    ("sub", |x, y| [x - y, 1.0, -1.0]),
    ("mul", |x, y| [x * y, y, x]),
    ("div", |x, y| [x / y, 1.0 / y, -x / (y * y)]),
];

fn in_doubles(tensor_of_floats: &Tensor) -> Tensor {
    let elements = values(tensor_of_floats);
    tensor(DType::F64, tensor_of_floats.dims(), |index| elements[index])
}

on_each_device! {
    fn both_operands_repeat_across_tiles(place) {
        let dims = [3, 29, 37];
        let shapes = [[dims, dims], [dims, [1, 1, 37]], [[3, 1, 37], [1, 29, 1]], [[1, 1, 1], dims]];
        on_ranks(place, 1, |runtime| {
            for (dtype, [x_dims, y_dims]) in FLOATS.into_iter().flat_map(|dtype| shapes.map(|both| (dtype, both))) {
                let positive = |dims: [usize; 3], stream| tensor(dtype, &dims, |index| 1.0 + noise(stream, index));
                let (x, y, slope) = (positive(x_dims, 0), positive(y_dims, 1), positive(dims, 2));
                let [xs, ys, slopes] = [&x, &y, &slope].map(values);
                for (name, function) in PAIRS {
                    let [mut results, mut x_grad, mut y_grad] = [&slopes, &xs, &ys].map(|like| vec![0.0; like.len()]);
                    for (index, slope) in slopes.iter().enumerate() {
                        let [in_x, in_y] = [x_dims, y_dims].map(|part| repeated(index, dims, part));
                        let [value, by_x, by_y] = function(xs[in_x], ys[in_y]);
                        results[index] = value;
                        x_grad[in_x] += slope * by_x;
                        y_grad[in_y] += slope * by_y;
                    }
                    let [forward, backward] = ["", "_grad"].map(|end| OpDesc::new(format!("elementwise_{name}{end}")));
                    let inputs = [("X", &x), ("Y", &y), ("Out@GRAD", &slope)];
                    assert_close(&out(runtime, &forward, &inputs[..2]), &dims, |index| results[index]);
                    let [for_x, for_y] = run_op(runtime, &backward, &inputs, ["X@GRAD", "Y@GRAD"]).unwrap();
                    assert_close(&for_x, &x_dims, |index| x_grad[index]);
                    assert_close(&for_y, &y_dims, |index| y_grad[index]);
                }
            }
        });
    }

    fn functions_agree_in_every_dtype_and_with_finite_differences(place) {
        let names = "abs acos cos elu exp gelu leaky_relu log reciprocal relu6 rsqrt sigmoid silu softplus sqrt square tanh";
        on_ranks(place, 1, |runtime| {
            for name in names.split(' ') {
                let is_signed = !["log", "reciprocal", "rsqrt", "sqrt"].contains(&name);
                let sign = |index: usize| if is_signed && index.is_multiple_of(3) { -1.0 } else { 1.0 };
                let arguments = |dtype, count| tensor(dtype, &[count], |index| sign(index) * (0.2 + 0.6 * noise(0, index)));
                let forward = |x: &Tensor| out(runtime, &OpDesc::new(name), &[("X", x)]);
                let backward = |x: &Tensor, slope: &Tensor| {
                    let saved = [("X", x), ("Out", &forward(x))];
                    run_in_place(runtime, &OpDesc::new(format!("{name}_grad")), slope, &saved).unwrap()
                };
                let (x, weights) = (arguments(DType::F64, 5), random(DType::F64, &[5], 1));
                assert_gradient(&backward(&x, &weights), &x, &weights, forward);
                for dtype in [DType::F16, DType::BF16, DType::F32] {
                    let (x, slope) = (arguments(dtype, 1100), random(dtype, &[1100], 1));
                    let (exact_x, exact_slope) = (in_doubles(&x), in_doubles(&slope));
                    let [results, gradients] = [forward(&exact_x), backward(&exact_x, &exact_slope)].map(|made| values(&made));
                    assert_close(&forward(&x), &[1100], |index| results[index]);
                    assert_close(&backward(&x, &slope), &[1100], |index| gradients[index]);
                }
            }
        });
    }

    fn a_cast_to_an_integer_saturates_in_int64_and_then_wraps(place) {
        let x = Tensor::from_slice(&[f32::NAN, f32::INFINITY, -1e30, 300.7], &[4]).unwrap();
        on_ranks(place, 1, |runtime| {
            let cast = |dtype: &str| out(runtime, &OpDesc::new("cast").attr("out_dtype", dtype), &[("X", &x)]);
            assert_eq!(cast("int64").as_slice::<i64>().unwrap(), [0, i64::MAX, i64::MIN, 300]);
            assert_eq!(cast("uint8").as_slice::<u8>().unwrap(), [0, 255, 0, 44]);
        });
    }

    fn a_logit_far_below_the_others_has_its_true_loss(place) {
        let (logits, label) = (Tensor::from_slice(&[0.0_f32, -200.0], &[1, 2]).unwrap(), scalar(DType::I64, 1.0));
        on_ranks(place, 1, |runtime| {
            let (desc, inputs) = (OpDesc::new("softmax_with_cross_entropy"), [("Logits", &logits), ("Label", &label)]);
            let [_, loss] = run_op(runtime, &desc, &inputs, ["Softmax", "Loss"]).unwrap();
            assert_close(&loss, &[1, 1], |_| 200.0);
        });
    }

    fn optimisers_apply_their_ratios(place) {
        on_ranks(place, 1, |runtime| {
            for dtype in FLOATS {
                let [parameter, gradient, mean] = [0, 1, 2].map(|stream| random(dtype, &[77], stream));
                let square = tensor(dtype, &[77], |index| 0.5 + noise(3, index));
                let [ps, gs, means, squares] = [&parameter, &gradient, &mean, &square].map(values);
                let [rate, power] = [0.5, 0.25].map(|value| scalar(DType::F32, value));
                let step = [("Param", &parameter), ("Grad", &gradient), ("LearningRate", &rate)];

                let desc = OpDesc::new("momentum").attr("mu", 0.5).attr("rescale_grad", 3.0);
                let inputs = [&step[..], &[("Velocity", &mean)]].concat();
                let [moved, _] = run_op(runtime, &desc, &inputs, ["ParamOut", "VelocityOut"]).unwrap();
                assert_close(&moved, &[77], |at| ps[at] - 0.5 * (0.5 * means[at] + 3.0 * gs[at]));

                let desc = OpDesc::new("adamw").attr("beta1", 0.5).attr("beta2", 0.5).attr("epsilon", 0.0);
                let desc = desc.attr("lr_ratio", 0.5).attr("with_decay", true).attr("coeff", 0.4);
                let state = [("Moment1", &mean), ("Moment2", &square), ("Beta1Pow", &power), ("Beta2Pow", &power)];
                let outputs = ["ParamOut", "Moment1Out", "Moment2Out"];
                let [moved, ..] = run_op(runtime, &desc, &[&step[..], &state].concat(), outputs).unwrap();
                assert_close(&moved, &[77], |at| {
                    let [first, second] = [means[at] + gs[at], squares[at] + gs[at] * gs[at]].map(|sum| sum / 2.0 / 0.75);
                    0.9 * ps[at] - 0.25 * first / second.sqrt()
                });
            }
        });
    }
}
