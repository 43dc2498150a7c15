//! The operators that compute locally, each against a plain f64 reference.

mod arithmetic;
mod dropout;
mod elementwise;
mod fill;
mod lookup;
mod matmul;
mod refusals;
mod sums;

use ringops::{DType, OpDesc, Runtime, Tensor};

use crate::support::*;

/// Numbers from -2 up to 2.
fn random(dtype: DType, dims: &[usize], stream: usize) -> Tensor {
    tensor(dtype, dims, |index| 4.0 * noise(stream, index) - 2.0)
}

fn scalar(dtype: DType, value: f64) -> Tensor {
    tensor(dtype, &[1], |_| value)
}

/// One step of arithmetic as a kernel does it: in f32, unless the tensors are f64.
fn step(dtype: DType, exact: f64) -> f64 {
    if dtype == DType::F64 { exact } else { f64::from(exact as f32) }
}

/// Where the element at `index` of a tensor of `dims` lies in one of `part`, whose axes of size 1 repeat.
fn repeated(index: usize, dims: [usize; 3], part: [usize; 3]) -> usize {
    let at = [index / (dims[1] * dims[2]), index / dims[2] % dims[1], index % dims[2]];
    (0..3).fold(0, |offset, axis| offset * part[axis] + at[axis] % part[axis])
}

/// The output `Out` of an operator that must succeed.
#[track_caller]
fn out(runtime: &Runtime, desc: &OpDesc, inputs: &[(&str, &Tensor)]) -> Tensor {
    let [out] = run_op(runtime, desc, inputs, ["Out"]).unwrap();
    out
}

#[track_caller]
fn assert_refused(runtime: &Runtime, desc: &OpDesc, inputs: &[(&str, &Tensor)], words: &[&str]) {
    assert_mentions(run_op(runtime, desc, inputs, ["Out"]).unwrap_err(), words);
}

/// Allows a few roundings in `got`'s dtype, at the size of the largest expected element.
#[track_caller]
fn assert_close(got: &Tensor, dims: &[usize], expected: impl Fn(usize) -> f64) {
    assert_eq!(got.dims(), dims);
    let precision = match got.dtype() {
        DType::BF16 => 2e-2,
        DType::F16 => 2e-3,
        DType::F32 => 4e-6,
        _ => 1e-13,
    };
    let expected: Vec<_> = (0..dims.iter().product()).map(expected).collect();
    let tolerance = precision * expected.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    for (index, (value, expected)) in values(got).into_iter().zip(expected).enumerate() {
        assert!((value - expected).abs() <= tolerance, "{got:?} has {value} at {index}, not {expected}");
    }
}

/// Compares `gradient` with central differences of the sum of `forward(x)` times `weights`, in f64.
#[track_caller]
fn assert_gradient(gradient: &Tensor, x: &Tensor, weights: &Tensor, forward: impl Fn(&Tensor) -> Tensor) {
    const STEP: f64 = 1e-6;
    assert_eq!(gradient.spec(), x.spec());
    let (start, weights) = (values(x), values(weights));
    for (moved, slope) in values(gradient).into_iter().enumerate() {
        let [above, below]: [f64; 2] = [STEP, -STEP].map(|step| {
            let x =
                tensor(DType::F64, x.dims(), |index| start[index] + if index == moved { step } else { 0.0 });
            values(&forward(&x)).iter().zip(&weights).map(|(value, weight)| value * weight).sum()
        });
        let measured = (above - below) / (2.0 * STEP);
        assert!((slope - measured).abs() < 1e-6, "{gradient:?} has {slope} at {moved}, not {measured}");
    }
}
