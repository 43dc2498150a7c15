//! Launches `blocks.cu`.

use super::each::launch_each;
use super::sources::BLOCKS;
use crate::device::Stream;
use crate::device::cuda::CudaDevice;
use crate::error::Result;
use crate::kernels::Reduction;
use crate::kernels::arguments::blocks::Blocks;
use crate::tensor::DType;

pub(in crate::kernels) fn preload(stream: &Stream) -> Result<()> {
    CudaDevice::behind(stream)?.preload(&[&BLOCKS])
}

/// # Safety
/// As for its namesake in `kernels::blocks`.
pub(in crate::kernels) unsafe fn reduce(
    stream: &Stream,
    blocks: &Blocks,
    dtype: DType,
    reduction: Reduction,
) -> Result<()> {
    let name = ["reduce_blocks", if dtype == DType::Bool { "uint8" } else { dtype.name() }];
    // SAFETY: the caller's.
    unsafe { launch_each(stream, &BLOCKS, &name, blocks.count, &[blocks, &(reduction as i32)]) }
}
