//! The layouts of sums and norms.

/// The partial sums that a GPU makes at most, if a sum has fewer results than that.
pub(in crate::kernels) const PARTIAL_SUMS: usize = 1 << 12;

/// The elements of float64 scratch that a sum with this many results needs.
pub(crate) fn sum_scratch(results: usize) -> usize {
    results.max(PARTIAL_SUMS)
}

/// What is added up, and what becomes of the total; `Total` in `cuda/sums.cu`.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub(crate) enum Total {
    Sum,
    /// NaN if there are no terms.
    Mean,
    Squares,
    RootOfSquares,
}

/// A tensor as the lines along one axis; `Lines` in `cuda/sums.cu`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(in crate::kernels) struct Lines {
    pub(in crate::kernels) count: usize,
    pub(in crate::kernels) len: usize,
    /// The distance between a line's elements, and so the number of lines that are interleaved.
    pub(in crate::kernels) step: usize,
}
