//! Launches of kernels that visit their items with `GRID_LOOP`.

use crate::device::Stream;
use crate::device::cuda::{Argument, CudaDevice, Grid, Kernel, Source};
use crate::error::Result;
use crate::tensor::TensorView;

/// As in `numbers.cuh`.
pub(super) const WARP: usize = 32;
pub(super) const THREADS: usize = 256;
/// Enough to fill any GPU several times over; past it, threads take several items.
const MOST_BLOCKS: usize = 1 << 14;

/// Queues the kernel named by `parts` with threads for `count` items, unless there are none.
///
/// # Safety
/// As for [`CudaDevice::launch`].
pub(super) unsafe fn launch_each(
    stream: &Stream,
    source: &'static Source,
    parts: &[&str],
    count: usize,
    arguments: &[&dyn Argument],
) -> Result<()> {
    if count == 0 {
        return Ok(());
    }
    let blocks = count.div_ceil(THREADS).min(MOST_BLOCKS) as u32;
    let grid = Grid { blocks: (blocks, 1), threads: THREADS as u32, shared_bytes: 0 };
    // SAFETY: the caller vouches for the arguments.
    unsafe { CudaDevice::behind(stream)?.launch(stream, Kernel { source, parts }, grid, arguments) }
}

/// The end of the name of a kernel that moves words of `bytes`, a power of two up to 16.
pub(super) fn word_name(bytes: usize) -> &'static str {
    ["1", "2", "4", "8", "16"][bytes.ilog2() as usize]
}

/// `Untyped` in `numbers.cuh`.
pub(super) fn untyped(view: &TensorView<'_>) -> [u64; 2] {
    [view.address(), view.dtype() as u64]
}
