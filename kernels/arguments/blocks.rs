//! Where the blocks of a reduction lie.

/// `sources` blocks of `count` elements, `stride` bytes apart from `first` on, except that the one
/// with the index `own` lies at `input`. `Blocks` in `blocks.cu`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Blocks {
    pub(crate) first: u64,
    pub(crate) stride: usize,
    pub(crate) sources: usize,
    pub(crate) own: usize,
    pub(crate) input: u64,
    pub(crate) output: u64,
    pub(crate) count: usize,
}
