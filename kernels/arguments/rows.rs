//! Bands of columns, and the tables of lookups.

use crate::error::Error;

/// Where a band of columns lies in a flat tensor, in elements: row `r` starts at
/// `offset + r * stride`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Columns {
    pub(crate) offset: usize,
    pub(crate) stride: usize,
}

/// The numbers of a lookup; `Table` in `cuda/rows.cu`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(in crate::kernels) struct Table {
    pub(in crate::kernels) rows: usize,
    pub(in crate::kernels) width: usize,
    pub(in crate::kernels) start: i64,
    /// Indices lie below it; negative if they have no limit.
    pub(in crate::kernels) limit: i64,
    /// What is added to a negative index.
    pub(in crate::kernels) wrap: i64,
}

/// Words the report of a bad index: its value, its position and [`Table::limit`].
pub(in crate::kernels) type BadIndex = fn([i64; 3]) -> Error;

/// The bytes of scratch that `gather_grad` needs: two lists of a row and a position per index.
pub(crate) fn gather_grad_scratch(indices: usize) -> usize {
    2 * indices * size_of::<[i64; 2]>()
}
