use super::*;
use crate::on_each_device;

const TRANSPOSES: [[bool; 2]; 4] = [[false, false], [false, true], [true, false], [true, true]];

fn desc(name: &str, [trans_x, trans_y]: [bool; 2]) -> OpDesc {
    OpDesc::new(name).attr("trans_x", trans_x).attr("trans_y", trans_y)
}

/// X, Y and the gradient of their product.
fn operands(dtype: DType, [rows, depth, columns]: [usize; 3], transposed: [bool; 2]) -> [Tensor; 3] {
    let stored = |[a, b]: [usize; 2], transposed| if transposed { [b, a] } else { [a, b] };
    let (x, y) = (stored([rows, depth], transposed[0]), stored([depth, columns], transposed[1]));
    [random(dtype, &x, 0), random(dtype, &y, 1), random(dtype, &[rows, columns], 2)]
}

on_each_device! {
    fn products_and_gradients_match_plain_loops(place) {
        on_ranks(place, 1, |runtime| {
            for sizes @ [rows, depth, columns] in [[1, 1, 1], [5, 1, 3], [1, 9, 4], [33, 70, 19], [130, 131, 5], [3, 0, 2], [0, 3, 2]] {
                for (dtype, transposed) in FLOATS.into_iter().flat_map(|dtype| TRANSPOSES.map(|both| (dtype, both))) {
                    let [x, y, slope] = operands(dtype, sizes, transposed);
                    let [xs, ys, slopes] = [&x, &y, &slope].map(values);
                    let [mut product, mut x_grad, mut y_grad] = [&slopes, &xs, &ys].map(|like| vec![0.0; like.len()]);
                    for (at, slope) in slopes.iter().enumerate() {
                        let (row, column) = (at / columns, at % columns);
                        for k in 0..depth {
                            let in_x = if transposed[0] { k * rows + row } else { row * depth + k };
                            let in_y = if transposed[1] { column * depth + k } else { k * columns + column };
                            product[at] += xs[in_x] * ys[in_y];
                            x_grad[in_x] += slope * ys[in_y];
                            y_grad[in_y] += slope * xs[in_x];
                        }
                    }
                    println!("{dtype}, sizes {sizes:?}, transposed {transposed:?}");
                    let inputs = [("X", &x), ("Y", &y), ("Out@GRAD", &slope)];
                    let got = out(runtime, &desc("matmul_v2", transposed), &inputs[..2]);
                    assert_close(&got, &[rows, columns], |index| product[index]);
                    let grad = desc("matmul_v2_grad", transposed);
                    let [for_x, for_y] = run_op(runtime, &grad, &inputs, ["X@GRAD", "Y@GRAD"]).unwrap();
                    assert_close(&for_x, x.dims(), |index| x_grad[index]);
                    assert_close(&for_y, y.dims(), |index| y_grad[index]);
                    assert_same(&run_op(runtime, &grad, &inputs, ["Y@GRAD"]).unwrap()[0], &for_y);
                }
            }
        });
    }

    fn gradients_match_finite_differences(place) {
        on_ranks(place, 1, |runtime| {
            for transposed in TRANSPOSES {
                let [x, y, weights] = operands(DType::F64, [2, 3, 4], transposed);
                let inputs = [("X", &x), ("Y", &y), ("Out@GRAD", &weights)];
                let [for_x, for_y] = run_op(runtime, &desc("matmul_v2_grad", transposed), &inputs, ["X@GRAD", "Y@GRAD"]).unwrap();
                let product = |x: &Tensor, y: &Tensor| out(runtime, &desc("matmul_v2", transposed), &[("X", x), ("Y", y)]);
                assert_gradient(&for_x, &x, &weights, |x| product(x, &y));
                assert_gradient(&for_y, &y, &weights, |y| product(&x, y));
            }
        });
    }
}

#[test]
fn other_shapes_are_refused() {
    on_ranks(ringops::Place::Cpu, 1, |runtime| {
        let (matmul, x) = (OpDesc::new("matmul_v2"), random(DType::F32, &[2, 3], 0));
        assert_refused(runtime, &matmul, &[("X", &x), ("Y", &x)], &["inner sizes are 3 and 2"]);
        let batched = random(DType::F32, &[2, 3, 2], 1);
        assert_refused(runtime, &matmul, &[("X", &x), ("Y", &batched)], &["Y is float32[2, 3, 2]", "2-D"]);
    });
}
