//! The passes of a PartialFC step over a table of class centres. Each touches only the rows that it
//! is given, and the CPU and the GPU give the same bits.
//!
//! A table is a `float32` or `float64` matrix. Unit rows and their gradients have its dtype or, for
//! `float32`, a 16-bit one.

#[cfg(test)]
mod tests;

use super::arguments::centres::Selection;
pub use super::arguments::centres::{Descent, RowGradient};
use super::operands::{dispatch, expect, expect_float, expect_place};
use crate::device::Stream;
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, TensorView, TensorViewMut};

impl<'a> Selection<'a> {
    fn new(stream: &Stream, table: &TensorView<'_>, indices: Option<TensorView<'a>>) -> Result<Self> {
        expect_place(stream, table)?;
        let (&[table_rows, width], DType::F32 | DType::F64) = (table.dims(), table.dtype()) else {
            return Err(error!(Invalid, "expected a matrix of float32 or float64, got {}", table.spec()));
        };
        indices.map_or(Ok(()), |indices| expect(stream, &indices, DType::I64, indices.numel()))?;
        Ok(Self { indices, count: indices.map_or(table_rows, |indices| indices.numel()), table_rows, width })
    }

    /// Checks that `view` has a row of `dtype` for each that is selected.
    fn expect_rows(&self, stream: &Stream, view: &TensorView<'_>, dtype: DType) -> Result<()> {
        expect(stream, view, dtype, self.count.saturating_mul(self.width))
    }

    fn expect_units(&self, stream: &Stream, units: &TensorView<'_>, table: &TensorView<'_>) -> Result<()> {
        expect_float(units)?;
        let fits = (units.dtype() == DType::F64) == (table.dtype() == DType::F64);
        ensure!(fits, "rows of {} cannot become {}", table.dtype(), units.dtype());
        self.expect_rows(stream, units, units.dtype())
    }
}

/// Writes the table's rows at `indices`, or all of them, each divided by its length.
pub fn normalise(
    stream: &Stream,
    table: TensorView<'_>,
    indices: Option<TensorView<'_>>,
    units: TensorViewMut<'_>,
) -> Result<()> {
    let selection = Selection::new(stream, &table, indices)?;
    selection.expect_units(stream, units.view(), &table)?;
    dispatch!(stream, centres::normalise(selection, table, units))
}

/// Writes the gradient of the rows that [`normalise`] read, in the order of `indices`.
pub fn normalise_grad(
    stream: &Stream,
    table: TensorView<'_>,
    indices: Option<TensorView<'_>>,
    units_grad: TensorView<'_>,
    rows_grad: TensorViewMut<'_>,
) -> Result<()> {
    let selection = Selection::new(stream, &table, indices)?;
    selection.expect_units(stream, &units_grad, &table)?;
    selection.expect_rows(stream, rows_grad.view(), table.dtype())?;
    dispatch!(stream, centres::normalise_grad(selection, table, units_grad, rows_grad))
}

/// Takes a step of SGD on the rows that have a gradient, with momentum if there is a `velocity`.
pub fn descend(
    stream: &Stream,
    descent: Descent,
    gradient: RowGradient<'_>,
    table: TensorViewMut<'_>,
    velocity: Option<TensorViewMut<'_>>,
) -> Result<()> {
    let (dtype, numel) = (table.view().dtype(), table.view().numel());
    let selection = Selection::new(stream, table.view(), Some(gradient.rows))?;
    selection.expect_rows(stream, &gradient.values, dtype)?;
    expect(stream, &gradient.positions, DType::I64, selection.count)?;
    velocity.as_ref().map_or(Ok(()), |velocity| expect(stream, velocity.view(), dtype, numel))?;
    dispatch!(stream, centres::descend(selection, descent, gradient, table, velocity))
}
