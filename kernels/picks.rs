//! Single elements of each row: the one that a label names, or the largest ones.

pub(crate) use super::arguments::picks::Labelled;
use super::arguments::rows::BadIndex;
use super::arguments::sums::Lines;
use super::elementwise::fill;
use super::operands::{dispatch, expect, expect_float, expect_number, expect_place, expect_scratch};
use crate::device::Stream;
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, TensorView, TensorViewMut};

const BAD_LABEL: BadIndex = |[label, row, classes]| {
    error!(Invalid, "nll_loss label {label} in row {row} is out of range for {classes} classes")
};

impl Labelled {
    fn check(self, stream: &Stream, [matrix, labels, column]: [&TensorView<'_>; 3]) -> Result<()> {
        expect_float(matrix)?;
        let size = if self.stride == 0 { self.classes } else { labels.numel().saturating_mul(self.classes) };
        ensure!([0, self.classes].contains(&self.stride), "rows cannot lie {} apart", self.stride);
        expect(stream, matrix, matrix.dtype(), size)?;
        expect(stream, labels, DType::I64, column.numel())?;
        expect(stream, column, matrix.dtype(), labels.numel())
    }

    /// Writes the element that each label names, or 0.
    pub(crate) fn take(
        self,
        stream: &Stream,
        matrix: TensorView<'_>,
        labels: TensorView<'_>,
        mut column: TensorViewMut<'_>,
    ) -> Result<()> {
        self.check(stream, [&matrix, &labels, column.view()])?;
        fill(stream, 0, column.reborrow())?;
        dispatch!(stream, picks::copy_labelled(self, BAD_LABEL, labels, false, matrix, column))
    }

    /// Writes each label's number to the element that it names, and 0 to all others.
    pub(crate) fn put(
        self,
        stream: &Stream,
        column: TensorView<'_>,
        labels: TensorView<'_>,
        mut matrix: TensorViewMut<'_>,
    ) -> Result<()> {
        self.check(stream, [matrix.view(), &labels, &column])?;
        fill(stream, 0, matrix.reborrow())?;
        dispatch!(stream, picks::copy_labelled(self, BAD_LABEL, labels, true, column, matrix))
    }
}

/// The elements of int64 scratch that [`top`] needs for lines of this length.
pub(crate) fn top_scratch(len: usize) -> usize {
    2 * len
}

/// Writes the `count` largest or smallest elements along `axis` in order, and their indices.
///
/// NaN is the largest number, and the first of equal elements comes first.
pub(crate) fn top(
    stream: &Stream,
    (input, axis): (TensorView<'_>, usize),
    (count, is_largest): (usize, bool),
    [values, indices]: [TensorViewMut<'_>; 2],
    scratch: TensorViewMut<'_>,
) -> Result<()> {
    expect_number(&input)?;
    expect_place(stream, &input)?;
    let dims = input.dims();
    ensure!(
        dims.get(axis).is_some_and(|&len| count <= len),
        "{} has no {count} elements on axis {axis}",
        input.spec()
    );
    let step = dims[axis + 1..].iter().product();
    let lines = Lines { count: dims[..axis].iter().product::<usize>() * step, len: dims[axis], step };
    expect(stream, values.view(), input.dtype(), lines.count * count)?;
    expect(stream, indices.view(), DType::I64, lines.count * count)?;
    expect_scratch(stream, scratch.view(), top_scratch(lines.len) * size_of::<i64>())?;
    if lines.count * count == 0 {
        return Ok(());
    }
    dispatch!(stream, picks::top(lines, count, is_largest, input, [values, indices], scratch))
}
