//! Rows of a table of class centres, their gradient, and a step of SGD.

use crate::error::{Error, error};
use crate::tensor::TensorView;

/// A shorter row is divided by this instead of by its length; as in `cuda/centres.cu`.
pub(in crate::kernels) const LEAST_LENGTH: f64 = 1e-12;

/// Rows of a table, after their checks.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct Selection<'a> {
    /// Without them, every row in order.
    pub(in crate::kernels) indices: Option<TensorView<'a>>,
    pub(in crate::kernels) count: usize,
    pub(in crate::kernels) table_rows: usize,
    pub(in crate::kernels) width: usize,
}

/// Takes the index, its position and the number of rows.
pub(in crate::kernels) fn bad_index([index, position, rows]: [i64; 3]) -> Error {
    error!(Invalid, "index {index} at position {position} is out of range for {rows} rows")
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
