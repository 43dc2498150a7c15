//! Kernels that treat each element alone.
//!
//! f16 and bf16 are computed in f32 and rounded once, and no product is fused with a sum, so the
//! CPU and the GPU give the same bits. Integers wrap.

pub(crate) use super::arguments::elementwise::Affine;
use super::operands::{dispatch, expect, expect_alike, expect_float, expect_number, expect_place};
use crate::device::Stream;
use crate::error::Result;
use crate::tensor::{InOut, TensorView, TensorViewMut};

/// Sets every element, or both parts of a complex one, to the low bytes of `bits`.
pub(crate) fn fill(stream: &Stream, bits: u64, output: TensorViewMut<'_>) -> Result<()> {
    expect_place(stream, output.view())?;
    dispatch!(stream, elementwise::fill(bits, output))
}

/// Applies `affine`, with the one element of `factor`, if given, in place of its own factor.
///
/// For integers, the terms are first rounded toward zero, as in Paddle.
#[inline]
pub(crate) fn scale(
    stream: &Stream,
    affine: &Affine,
    factor: Option<&TensorView<'_>>,
    data: InOut<'_>,
) -> Result<()> {
    expect_alike(stream, data.output(), data.input())?;
    expect_number(data.input())?;
    if let Some(factor) = factor {
        expect(stream, factor, factor.dtype(), 1)?;
    }
    dispatch!(stream, elementwise::scale(affine, factor, data))
}

/// Keeps positive numbers, and writes 0 for the rest, NaN included.
pub(crate) fn relu(stream: &Stream, data: InOut<'_>) -> Result<()> {
    expect_alike(stream, data.output(), data.input())?;
    expect_float(data.input())?;
    dispatch!(stream, elementwise::relu(data))
}

/// Keeps `gradient` where `activation` is positive, and writes 0 elsewhere.
pub(crate) fn relu_grad(stream: &Stream, gradient: InOut<'_>, activation: TensorView<'_>) -> Result<()> {
    expect_paired_floats(stream, &gradient, &activation)?;
    dispatch!(stream, elementwise::relu_grad(gradient, activation))
}

/// Subtracts `gradient` times the one element of `rate`, whose dtype is free.
pub(crate) fn sgd(
    stream: &Stream,
    parameter: InOut<'_>,
    gradient: TensorView<'_>,
    rate: TensorView<'_>,
) -> Result<()> {
    expect_paired_floats(stream, &parameter, &gradient)?;
    expect(stream, &rate, rate.dtype(), 1)?;
    dispatch!(stream, elementwise::sgd(parameter, gradient, rate))
}

fn expect_paired_floats(stream: &Stream, data: &InOut<'_>, other: &TensorView<'_>) -> Result<()> {
    expect_float(data.input())?;
    expect_alike(stream, data.output(), data.input())?;
    expect_alike(stream, other, data.input())
}
