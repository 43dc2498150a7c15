//! How labels name elements of a matrix.

/// `Labelled` in `cuda/picks.cu`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Labelled {
    pub(crate) classes: usize,
    /// The distance between the rows of two labels: `classes`, or 0 if all have the same row.
    pub(crate) stride: usize,
    /// The label that names no element.
    pub(crate) ignored: i64,
}
