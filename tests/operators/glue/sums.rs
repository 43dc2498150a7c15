use super::*;
use crate::on_each_device;

fn over_all(name: &str) -> OpDesc {
    OpDesc::new(name).attr("reduce_all", true)
}

fn along(name: &str, axis: i64) -> OpDesc {
    OpDesc::new(name).attr("axis", axis).attr("epsilon", 0.01)
}

fn mean_grad(runtime: &Runtime, x: &Tensor, slope: &Tensor) -> Tensor {
    let [gradient] =
        run_op(runtime, &over_all("reduce_mean_grad"), &[("X", x), ("Out@GRAD", slope)], ["X@GRAD"]).unwrap();
    gradient
}

/// Out, Norm and X@GRAD.
fn norm_and_grad(runtime: &Runtime, axis: i64, x: &Tensor, slope: &Tensor) -> [Tensor; 3] {
    let [unit, norms] = run_op(runtime, &along("norm", axis), &[("X", x)], ["Out", "Norm"]).unwrap();
    let inputs = [("X", x), ("Norm", &norms), ("Out@GRAD", slope)];
    let [gradient] = run_op(runtime, &along("norm_grad", axis), &inputs, ["X@GRAD"]).unwrap();
    [unit, norms, gradient]
}

on_each_device! {
    fn means_and_their_gradients(place) {
        on_ranks(place, 1, |runtime| {
            for dtype in FLOATS {
                for dims in [&[][..], &[3, 5], &[1031], &[300, 1001]] {
                    let x = tensor(dtype, dims, |index| noise(0, index));
                    let count = x.view().numel() as f64;
                    let mean = values(&x).iter().sum::<f64>() / count;
                    assert_close(&out(runtime, &over_all("reduce_mean"), &[("X", &x)]), &[], |_| mean);
                    assert_close(&mean_grad(runtime, &x, &scalar(dtype, 96.0)), dims, |_| 96.0 / count);
                }
                assert!(values(&out(runtime, &over_all("reduce_mean"), &[("X", &random(dtype, &[0], 0))]))[0].is_nan());
            }
            let (x, weight) = (random(DType::F64, &[2, 3], 0), scalar(DType::F64, 1.5));
            let every_axis = OpDesc::new("reduce_mean").attr("dim", vec![-1, 0]).attr("keep_dim", true);
            let forward = |x: &Tensor| out(runtime, &every_axis, &[("X", x)]);
            assert_eq!(forward(&x).dims(), [1, 1]);
            assert_gradient(&mean_grad(runtime, &x, &weight), &x, &weight, forward);
        });
    }

    fn sums_go_over_any_axes(place) {
        // Few long sums and many short ones take different routes.
        let shapes = [[3, 4, 5], [2, 1031, 3], [300, 2, 70], [1, 9, 2100]];
        on_ranks(place, 1, |runtime| {
            for (dtype, dims) in FLOATS.into_iter().flat_map(|dtype| shapes.map(|dims| (dtype, dims))) {
                let x = random(dtype, &dims, 0);
                let xs = values(&x);
                for axes in [&[0][..], &[1], &[2], &[0, 1], &[0, 2], &[1, 2]] {
                    let kept = [0, 1, 2].map(|axis| if axes.contains(&axis) { 1 } else { dims[axis as usize] });
                    let mut sums = vec![0.0; kept.iter().product()];
                    for (index, value) in xs.iter().enumerate() {
                        sums[repeated(index, dims, kept)] += value;
                    }
                    let desc = |name| OpDesc::new(name).attr("dim", axes.to_vec()).attr("keep_dim", true);
                    assert_close(&out(runtime, &desc("reduce_sum"), &[("X", &x)]), &kept, |index| sums[index]);
                    let slope = random(dtype, &kept, 1);
                    let [gradient] = run_op(runtime, &desc("reduce_sum_grad"), &[("X", &x), ("Out@GRAD", &slope)], ["X@GRAD"]).unwrap();
                    let slopes = values(&slope);
                    assert_same(&gradient, &tensor(dtype, &dims, |index| slopes[repeated(index, dims, kept)]));
                }
            }
        });
    }

    fn norms_and_their_gradients(place) {
        let cases: [(&[usize], usize); 7] =
            [(&[3], 0), (&[9, 77], 1), (&[37, 300], 0), (&[3, 40, 5], 1), (&[2, 3, 260], 1), (&[2, 0], 1), (&[2, 0], 0)];
        on_ranks(place, 1, |runtime| {
            for (dtype, (dims, axis)) in FLOATS.into_iter().flat_map(|dtype| cases.map(|case| (dtype, case))) {
                let (x, slope) = (random(dtype, dims, 0), random(dtype, dims, 1));
                let (xs, slopes) = (values(&x), values(&slope));
                let mut norm_dims = dims.to_vec();
                norm_dims[axis] = 1;
                let inner: usize = dims[axis + 1..].iter().product();
                let line = |index: usize| index / (inner * dims[axis]) * inner + index % inner;
                let [mut squares, mut dots] = [0.01, 0.0].map(|start| vec![start; norm_dims.iter().product()]);
                for (index, value) in xs.iter().enumerate() {
                    squares[line(index)] += value * value;
                    dots[line(index)] += value * slopes[index];
                }
                let [unit, norms, gradient] = norm_and_grad(runtime, axis as i64, &x, &slope);
                assert_close(&norms, &norm_dims, |line| squares[line].sqrt());
                assert_close(&unit, dims, |index| xs[index] / squares[line(index)].sqrt());
                assert_close(&gradient, dims, |index| {
                    (slopes[index] - xs[index] * dots[line(index)] / squares[line(index)]) / squares[line(index)].sqrt()
                });
            }
            let (x, weights) = (random(DType::F64, &[2, 3, 2], 0), random(DType::F64, &[2, 3, 2], 1));
            for axis in [0, 1, -1] {
                let [.., gradient] = norm_and_grad(runtime, axis, &x, &weights);
                assert_gradient(&gradient, &x, &weights, |x| out(runtime, &along("norm", axis), &[("X", x)]));
            }
        });
    }
}

#[test]
fn unsupported_attributes_are_named() {
    on_ranks(ringops::Place::Cpu, 1, |runtime| {
        let inputs = [("X", &random(DType::F32, &[2, 3], 0))];
        assert_refused(
            runtime,
            &OpDesc::new("reduce_mean").attr("dim", vec![2]),
            &inputs,
            &["`dim` names axis 2"],
        );
        assert_refused(runtime, &OpDesc::new("p_norm").attr("porder", 1.0), &inputs, &["`porder` is 1.0"]);
        assert_refused(
            runtime,
            &over_all("reduce_mean").attr("out_dtype", 6),
            &inputs,
            &["`out_dtype` is float64"],
        );
        assert_refused(runtime, &along("norm", -3), &inputs, &["`axis` names axis -3", "float32[2, 3]"]);
        assert_refused(runtime, &OpDesc::new("norm"), &inputs, &["`axis` is required"]);
    });
}
