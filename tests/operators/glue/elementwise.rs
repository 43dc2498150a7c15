use super::*;
use crate::on_each_device;

const SHAPES: [&[usize]; 4] = [&[], &[2, 0], &[5], &[7, 143]];

/// Checks the bits of an operator's output, in place and not.
#[track_caller]
fn assert_gives(
    runtime: &Runtime,
    desc: &OpDesc,
    inputs: &[(&str, &Tensor)],
    output: &str,
    expected: impl Fn(usize) -> f64,
) {
    let data = inputs[0].1;
    let expected = tensor(data.dtype(), data.dims(), expected);
    assert_same(&run_op(runtime, desc, inputs, [output]).unwrap()[0], &expected);
    assert_same(&run_in_place(runtime, desc, data, &inputs[1..]).unwrap(), &expected);
}

fn scale(factor: f64, bias: f64) -> OpDesc {
    OpDesc::new("scale").attr("scale", factor).attr("bias", bias)
}

fn add(axis: i64) -> OpDesc {
    OpDesc::new("elementwise_add").attr("axis", axis)
}

on_each_device! {
    fn scale_rounds_each_step_of_floats(place) {
        on_ranks(place, 1, |runtime| {
            for (dtype, dims) in FLOATS.into_iter().flat_map(|dtype| SHAPES.map(|dims| (dtype, dims))) {
                let x = random(dtype, dims, 0);
                let (xs, step) = (values(&x), |exact| step(dtype, exact));
                let after = |index: usize| step(step(xs[index] * step(0.3)) + step(0.7));
                assert_gives(runtime, &scale(0.3, 0.7), &[("X", &x)], "Out", after);
                let factor = scalar(DType::F64, 0.3);
                assert_gives(runtime, &scale(9.0, 0.7), &[("X", &x), ("ScaleTensor", &factor)], "Out", after);
                let before = |index: usize| step(step(xs[index] + step(0.7)) * step(0.3));
                assert_gives(runtime, &scale(0.3, 0.7).attr("bias_after_scale", false), &[("X", &x)], "Out", before);
            }
        });
    }

    fn scale_keeps_integers_exact(place) {
        on_ranks(place, 1, |runtime| {
            let large: Vec<i64> = (0..100).map(|index| (1 << 60) + index).collect();
            let x = Tensor::from_slice(&large, &[100]).unwrap();
            for factor in NUMBERS.map(|dtype| scalar(dtype, 9.0)) {
                let got = out(runtime, &scale(1.0, -5.0), &[("X", &x), ("ScaleTensor", &factor)]);
                let wrapped: Vec<_> = large.iter().map(|value| value.wrapping_mul(9) - 5).collect();
                assert_eq!(got.as_slice::<i64>().unwrap(), wrapped, "{factor:?}");
            }
            for dtype in [DType::I8, DType::U8, DType::I32, DType::I64] {
                let x = tensor(dtype, &[41], |index| index as f64);
                assert_gives(runtime, &scale(3.0, 2.0), &[("X", &x)], "Out", |index| index as f64 * 3.0 + 2.0);
                for (factor, whole) in [(0.5, 0.0), (2.9, 2.0), (f64::NAN, 0.0)] {
                    assert_gives(runtime, &scale(factor, 1.75), &[("X", &x)], "Out", |index| index as f64 * whole + 1.0);
                }
            }
        });
    }

    fn add_broadcasts_along_any_run_of_axes(place) {
        // Y's dimensions, the axis, and how many neighbours in X share an element of Y.
        let cases: [(&[usize], i64, usize); 8] = [
            (&[2, 3, 37], -1, 1),
            (&[3, 37], -1, 1),
            (&[1, 1, 37], 0, 1),
            (&[], -1, 1),
            (&[1], 1, 1),
            (&[3], 1, 37),
            (&[3, 1], -1, 37),
            (&[2], 0, 111),
        ];
        on_ranks(place, 1, |runtime| {
            for dtype in NUMBERS {
                let numbers = |dims, stream| tensor(dtype, dims, |index| 60.0 * noise(stream, index));
                let x = numbers(&[2, 3, 37], 0);
                for (dims, axis, run) in cases {
                    let y = numbers(dims, 1);
                    let (xs, ys) = (values(&x), values(&y));
                    let sum = |index: usize| step(dtype, xs[index] + ys[index / run % ys.len()]);
                    assert_gives(runtime, &add(axis), &[("X", &x), ("Y", &y)], "Out", sum);
                }
                assert_gives(runtime, &add(-1), &[("X", &numbers(&[3, 0], 0)), ("Y", &numbers(&[0], 1))], "Out", |_| 0.0);
            }
            let largest = scalar(DType::I32, i32::MAX.into());
            assert_gives(runtime, &add(-1), &[("X", &largest), ("Y", &largest)], "Out", |_| -2.0);
        });
    }

    fn assign_relu_and_sgd(place) {
        on_ranks(place, 1, |runtime| {
            let [assign, relu, relu_grad, sgd] = ["assign", "relu", "relu_grad", "sgd"].map(OpDesc::new);
            for (dtype, dims) in FLOATS.into_iter().flat_map(|dtype| SHAPES.map(|dims| (dtype, dims))) {
                let (x, slope) = (random(dtype, dims, 0), random(dtype, dims, 1));
                let (xs, slopes) = (values(&x), values(&slope));
                assert_gives(runtime, &assign, &[("X", &x)], "Out", |index| xs[index]);
                assert_gives(runtime, &relu, &[("X", &x)], "Out", |index| xs[index].max(0.0));
                let passed = |index: usize| if xs[index] > 0.0 { slopes[index] } else { 0.0 };
                let activation = out(runtime, &relu, &[("X", &x)]);
                assert_gives(runtime, &relu_grad, &[("Out@GRAD", &slope), ("Out", &activation)], "X@GRAD", passed);
                let inputs = [("Param", &x), ("Grad", &slope), ("LearningRate", &scalar(DType::F32, 0.1))];
                let stepped = |index: usize| step(dtype, xs[index] - step(dtype, f64::from(0.1_f32) * slopes[index]));
                assert_gives(runtime, &sgd, &inputs, "ParamOut", stepped);
            }
            assert_gives(runtime, &relu, &[("X", &scalar(DType::F32, f64::NAN))], "Out", |_| 0.0);

            let (x, weights) = (random(DType::F64, &[9], 0), random(DType::F64, &[9], 1));
            let forward = |x: &Tensor| out(runtime, &relu, &[("X", x)]);
            let gradient = run_in_place(runtime, &relu_grad, &weights, &[("Out", &forward(&x))]).unwrap();
            assert_gradient(&gradient, &x, &weights, forward);
        });
    }
}

#[test]
fn unsupported_operands_are_named() {
    on_ranks(ringops::Place::Cpu, 1, |runtime| {
        let floats = |dims| random(DType::F32, dims, 0);
        let x = floats(&[2, 3, 4]);
        let cases: [(&[usize], i64); 5] =
            [(&[3], -1), (&[2, 2, 4], -1), (&[4], 3), (&[2, 3, 4, 1], -1), (&[4], -2)];
        for (dims, axis) in cases {
            assert_refused(
                runtime,
                &add(axis),
                &[("X", &x), ("Y", &floats(dims))],
                &["`axis`", &axis.to_string()],
            );
        }
        assert_refused(
            runtime,
            &add(-1),
            &[("X", &x), ("Y", &scalar(DType::F64, 1.0))],
            &["Y is float64", "float32"],
        );
        assert_refused(runtime, &scale(1.0, 0.0), &[("X", &scalar(DType::Bool, 1.0))], &["X is bool"]);
        assert_refused(
            runtime,
            &scale(1.0, 0.0),
            &[("X", &x), ("ScaleTensor", &x)],
            &["ScaleTensor", "one element"],
        );
        let inputs = [("Grad", &floats(&[24])), ("LearningRate", &floats(&[]))];
        let sgd = |desc: OpDesc| run_in_place(runtime, &desc, &x, &inputs).unwrap_err();
        assert_mentions(sgd(OpDesc::new("sgd")), &["Grad is float32[24]", "float32[2, 3, 4]"]);
        assert_mentions(sgd(OpDesc::new("sgd").attr("multi_precision", true)), &["`multi_precision`"]);
    });
}
