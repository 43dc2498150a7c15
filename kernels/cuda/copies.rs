//! Launches `copies.cu`.

use super::each::THREADS;
use super::sources::COPIES;
use crate::device::Stream;
use crate::device::cuda::{CudaDevice, Grid, Kernel};
use crate::error::Result;

/// As in `copies.cu`. They must fit the 4 KiB of a kernel's parameters.
pub(in crate::kernels) const MOST_COPIES: usize = 128;
/// What a block is given of the longest copy.
const BLOCK_BYTES: usize = 16 * THREADS;

/// `Copy` in `copies.cu`.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(in crate::kernels) struct Piece {
    pub(in crate::kernels) from: u64,
    pub(in crate::kernels) to: u64,
    pub(in crate::kernels) bytes: usize,
}

/// # Safety
/// The ranges lie on the stream's GPU, and none that is written overlaps another.
pub(in crate::kernels) unsafe fn copy(stream: &Stream, pieces: &[Piece]) -> Result<()> {
    let Some(longest @ 1..) = pieces.iter().map(|piece| piece.bytes).max() else { return Ok(()) };
    let mut all = [Piece::default(); MOST_COPIES];
    all[..pieces.len()].copy_from_slice(pieces);
    let blocks = (longest.div_ceil(BLOCK_BYTES) as u32, pieces.len() as u32);
    let grid = Grid { blocks, threads: THREADS as u32, shared_bytes: 0 };
    let kernel = Kernel { source: &COPIES, parts: &["copy_many"] };
    // SAFETY: the caller vouches for the ranges.
    unsafe { CudaDevice::behind(stream)?.launch(stream, kernel, grid, &[&all]) }
}
