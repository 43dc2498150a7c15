//! Means and L2 norms. Sums are kept in f64, in an order that depends only on the shape.

use super::arguments::sums::Lines;
pub(crate) use super::arguments::sums::MEAN_SCRATCH;
use super::operands::{dispatch, expect, expect_alike, expect_float, expect_place, expect_scratch};
use crate::device::Stream;
use crate::error::{Result, ensure};
use crate::tensor::{TensorView, TensorViewMut};

/// Writes the mean of all elements, which is NaN if there are none.
pub(crate) fn mean(
    stream: &Stream,
    input: TensorView<'_>,
    output: TensorViewMut<'_>,
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    expect_place(stream, &input)?;
    expect_float(&input)?;
    expect(stream, output.view(), input.dtype(), 1)?;
    expect_scratch(stream, scratch.view(), MEAN_SCRATCH)?;
    dispatch!(stream, sums::mean(input, output, scratch))
}

impl Lines {
    /// Checks that `norms` has an element for each line of `input`.
    fn of(stream: &Stream, input: &TensorView<'_>, axis: usize, norms: &TensorView<'_>) -> Result<Self> {
        expect_float(input)?;
        let dims = input.dims();
        ensure!(axis < dims.len(), "{} has no axis {axis}", input.spec());
        let step = dims[axis + 1..].iter().product();
        let count = dims[..axis].iter().product::<usize>() * step;
        expect(stream, norms, input.dtype(), count)?;
        Ok(Self { count, len: dims[axis], step })
    }
}

/// Writes `sqrt(sum of squares + epsilon)` along `axis` to `norms`, and `input` over that to `output`.
pub(crate) fn norm(
    stream: &Stream,
    input: TensorView<'_>,
    axis: usize,
    epsilon: f64,
    output: TensorViewMut<'_>,
    norms: TensorViewMut<'_>,
) -> Result<()> {
    let lines = Lines::of(stream, &input, axis, norms.view())?;
    expect_alike(stream, output.view(), &input)?;
    dispatch!(stream, sums::norm(lines, input, epsilon, output, norms))
}

/// Turns the `gradient` of [`norm`]'s output into that of its input.
pub(crate) fn norm_grad(
    stream: &Stream,
    input: TensorView<'_>,
    axis: usize,
    norms: TensorView<'_>,
    gradient: TensorView<'_>,
    output: TensorViewMut<'_>,
) -> Result<()> {
    let lines = Lines::of(stream, &input, axis, &norms)?;
    expect_alike(stream, &gradient, &input)?;
    expect_alike(stream, output.view(), &input)?;
    dispatch!(stream, sums::norm_grad(lines, input, norms, gradient, output))
}
