//! Sums along axes, and L2 norms. Sums are kept in f64, in an order that depends only on the shape.

use super::arguments::sums::Lines;
pub(crate) use super::arguments::sums::{Total, sum_scratch};
use super::arguments::walk::{Strides, Walk, dense};
use super::operands::{dispatch, expect, expect_alike, expect_float, expect_place, expect_scratch};
use crate::device::Stream;
use crate::error::{Result, ensure};
use crate::tensor::{TensorView, TensorViewMut};

/// Adds up `input` into `output`, whose `strides` on the input's axes are 0 along those to sum over.
/// `scratch` has [`sum_scratch`] elements of float64.
pub(crate) fn sum(
    stream: &Stream,
    total: Total,
    (input, strides): (TensorView<'_>, Strides),
    output: TensorViewMut<'_>,
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    let (walk, results) = (Walk::new(input.dims(), [dense(input.dims()), strides]), output.view().numel());
    expect_place(stream, &input)?;
    expect_float(&input)?;
    expect(stream, output.view(), input.dtype(), results)?;
    walk.expect_within(1, output.view())?;
    expect_scratch(stream, scratch.view(), sum_scratch(results) * size_of::<f64>())?;
    if results == 0 {
        return Ok(());
    }
    dispatch!(stream, sums::sum(total, &walk, input, output, scratch))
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
