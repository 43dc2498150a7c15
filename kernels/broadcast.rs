//! Kernels on tensors that repeat or are strided: functions of two tensors, and copies.
//!
//! As in [`elementwise`](super::elementwise), f16 and bf16 are computed in f32 and integers wrap.

pub(crate) use super::arguments::broadcast::Binary;
pub(crate) use super::arguments::walk::{Strides, Walk, dense, spread};
use super::operands::{dispatch, expect, expect_alike, expect_float, expect_number, expect_place};
use crate::device::Stream;
use crate::error::{Result, ensure};
use crate::tensor::{DType, InOut, TensorView, TensorViewMut};

#[inline]
fn expect_side(stream: &Stream, walk: &Walk, side: usize, view: &TensorView<'_>, dtype: DType) -> Result<()> {
    expect(stream, view, dtype, view.numel())?;
    walk.expect_within(side, view)
}

/// Writes `function` of `data`'s input and `y`, which are the two sides of a walk over the output.
pub(crate) fn binary(
    stream: &Stream,
    function: Binary,
    walk: &Walk,
    data: InOut<'_>,
    y: TensorView<'_>,
) -> Result<()> {
    if function.takes_integers() { expect_number(&y) } else { expect_float(&y) }?;
    expect(stream, data.output(), y.dtype(), walk.count)?;
    expect_side(stream, walk, 0, data.input(), y.dtype())?;
    expect_side(stream, walk, 1, &y, y.dtype())?;
    ensure!(
        matches!(data, InOut::Separate(..)) || walk.is_dense(0),
        "a repeated input cannot be overwritten"
    );
    dispatch!(stream, broadcast::binary(function, walk, data, y))
}

/// Multiplies `gradient`, over which the walk goes, by the derivative of `function` by one side.
///
/// Where a maximum or a minimum is a tie, each side gets half.
pub(crate) fn binary_grad(
    stream: &Stream,
    (function, side): (Binary, usize),
    walk: &Walk,
    gradient: InOut<'_>,
    operands: [TensorView<'_>; 2],
) -> Result<()> {
    let dtype = gradient.input().dtype();
    expect_float(gradient.input())?;
    expect(stream, gradient.input(), dtype, walk.count)?;
    expect_alike(stream, gradient.output(), gradient.input())?;
    (0..2).try_for_each(|side| expect_side(stream, walk, side, &operands[side], dtype))?;
    dispatch!(stream, broadcast::binary_grad(function, side, walk, gradient, operands))
}

/// Copies elements of any real dtype from the walk's first side to its second, which repeats none.
pub(crate) fn copy(stream: &Stream, walk: &Walk, from: TensorView<'_>, to: TensorViewMut<'_>) -> Result<()> {
    ensure!(!from.dtype().is_complex(), "expected real elements, got {}", from.spec());
    expect_place(stream, &from)?;
    walk.expect_within(0, &from)?;
    expect_side(stream, walk, 1, to.view(), from.dtype())?;
    dispatch!(stream, broadcast::copy(walk, from, to))
}
