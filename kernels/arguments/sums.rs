//! The layout of a norm, and the scratch of a mean.

/// The bytes of scratch that `mean` needs, for a GPU's partial sums.
pub(crate) const MEAN_SCRATCH: usize = 1024 * size_of::<f64>();

/// A tensor as the lines along one axis; `Lines` in `cuda/sums.cu`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(in crate::kernels) struct Lines {
    pub(in crate::kernels) count: usize,
    pub(in crate::kernels) len: usize,
    /// The distance between a line's elements, and so the number of lines that are interleaved.
    pub(in crate::kernels) step: usize,
}
