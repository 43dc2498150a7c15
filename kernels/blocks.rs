//! Reduces equal blocks in their order, with the same bits on the CPU and on a GPU.

pub(crate) use super::arguments::blocks::Blocks;
use super::{Reduction, cpu, cuda};
use crate::device::{Place, Stream};
use crate::error::{Result, error};
use crate::tensor::DType;

impl Blocks {
    fn source(&self, index: usize) -> u64 {
        if index == self.own { self.input } else { self.first + (index * self.stride) as u64 }
    }
}

/// Checks that the place has the kernel, and loads it so that no launch waits behind a collective.
pub(crate) fn prepare(stream: &Stream) -> Result<()> {
    match stream.place() {
        Place::Cpu => Ok(()),
        Place::Cuda(_) => cuda::blocks::preload(stream),
        place => Err(error!(Unavailable, "there is no kernel that reduces in rank order on {place}")),
    }
}

/// Bools are reduced with max or min.
///
/// # Safety
/// There is a source, and on a GPU a second. The sources and the output are aligned, lie on the
/// stream's place and hold `count` elements. The output is the input, or overlaps no source.
pub(crate) unsafe fn reduce(
    stream: &Stream,
    blocks: &Blocks,
    dtype: DType,
    reduction: Reduction,
) -> Result<()> {
    if stream.place() != Place::Cpu {
        // SAFETY: the caller's.
        return unsafe { cuda::blocks::reduce(stream, blocks, dtype, reduction) };
    }
    let sources: Vec<_> = (0..blocks.sources).map(|index| blocks.source(index) as *const u8).collect();
    // SAFETY: the caller's.
    unsafe { cpu::reduce::select(dtype, reduction)(&sources, blocks.output as *mut u8, blocks.count) };
    Ok(())
}
