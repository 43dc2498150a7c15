//! The passes of a PartialFC step over a table of class centres. Each touches only the rows that it
//! is given, and the CPU and the GPU give the same bits.
//!
//! A table is a `float32` or `float64` matrix. Unit rows and their gradients have its dtype or, for
//! `float32`, a 16-bit one.

#[cfg(test)]
mod tests;

use super::operands::{dispatch, expect, expect_float, expect_place};
use crate::device::Stream;
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{DType, TensorView, TensorViewMut};

/// A shorter row is divided by this instead of by its length; as in `cuda/centres.cu`.
pub(super) const LEAST_LENGTH: f64 = 1e-12;

/// Rows of a table, after their checks.
#[derive(Clone, Copy)]
pub(super) struct Selection<'a> {
    /// Without them, every row in order.
    pub(super) indices: Option<TensorView<'a>>,
    pub(super) count: usize,
    pub(super) table_rows: usize,
    pub(super) width: usize,
}

/// Takes the index, its position and the number of rows.
pub(super) fn bad_index([index, position, rows]: [i64; 3]) -> Error {
    error!(Invalid, "index {index} at position {position} is out of range for {rows} rows")
}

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

/// The gradient of some rows of a table. One row may have several entries, which add up.
#[derive(Clone, Copy)]
pub struct RowGradient<'a> {
    /// Each entry's row of the table, as `int64` in ascending order.
    pub rows: TensorView<'a>,
    /// Each entry's row of `values`, as `int64`.
    pub positions: TensorView<'a>,
    /// As many rows as there are entries.
    pub values: TensorView<'a>,
}

/// The numbers of a step of SGD; `Descent` in `cuda/centres.cu`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Descent {
    /// The learning rate.
    pub rate: f64,
    /// The share of the velocity that is kept.
    pub momentum: f64,
    /// The share of a row that is added to its gradient.
    pub weight_decay: f64,
    /// Unless 0, the step looks ahead as Nesterov's does.
    pub nesterov: u64,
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
