//! Functions of one float, their derivatives, and conversions between dtypes.
//!
//! f16 and bf16 are computed in f32. The CPU and the GPU may differ in the last places.

pub(crate) use super::arguments::functions::{Function, Unary};
use super::operands::{dispatch, expect, expect_alike, expect_float, expect_place};
use crate::device::Stream;
use crate::error::Result;
use crate::tensor::{DType, InOut, TensorView, TensorViewMut};

pub(crate) fn apply(stream: &Stream, unary: Unary, data: InOut<'_>) -> Result<()> {
    expect_float(data.input())?;
    expect_alike(stream, data.output(), data.input())?;
    dispatch!(stream, functions::apply(unary, data))
}

/// Multiplies `gradient` by the derivative. `saved` is what [`Function::derives_from_value`] says.
pub(crate) fn derive(
    stream: &Stream,
    unary: Unary,
    gradient: InOut<'_>,
    saved: TensorView<'_>,
) -> Result<()> {
    expect_float(&saved)?;
    expect_alike(stream, gradient.input(), &saved)?;
    expect_alike(stream, gradient.output(), &saved)?;
    dispatch!(stream, functions::derive(unary, gradient, saved))
}

/// Floats round to nearest and integers wrap. A float becomes an integer by way of int64, toward
/// zero and saturated, with 0 for NaN. Anything but 0 is true.
pub(crate) fn cast(stream: &Stream, from: TensorView<'_>, to: TensorViewMut<'_>) -> Result<()> {
    if from.dtype() == to.view().dtype() {
        return stream.copy(from, to);
    }
    [from.dtype(), to.view().dtype()].into_iter().try_for_each(DType::expect_basic)?;
    expect_place(stream, &from)?;
    expect(stream, to.view(), to.view().dtype(), from.numel())?;
    dispatch!(stream, functions::cast(from, to))
}
