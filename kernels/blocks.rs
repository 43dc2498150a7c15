//! Reduces equal blocks in their order, with the same bits on the CPU and on a GPU.

pub(crate) use super::arguments::blocks::Blocks;
use super::{Reduction, cpu, cuda};
use crate::device::{Allocator, CopyDirection, Place, Stream};
use crate::error::Result;
use crate::tensor::{DType, Tensor, TensorSpec};

impl Blocks {
    fn source(&self, index: usize) -> u64 {
        if index == self.own { self.input } else { self.first + (index * self.stride) as u64 }
    }
}

/// Whether [`reduce`] runs there. Other places need [`reduce_on_host`].
pub(crate) fn has_kernel(place: Place) -> bool {
    matches!(place, Place::Cpu | Place::Cuda(_))
}

/// Loads a GPU's kernels now, so that no launch waits behind a collective.
pub(crate) fn prepare(stream: &Stream) -> Result<()> {
    if matches!(stream.place(), Place::Cuda(_)) { cuda::blocks::preload(stream) } else { Ok(()) }
}

/// `reduction` is a result of [`Reduction::applied_to`].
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

/// As [`reduce`] for blocks on a device, with the CPU's kernel on copies. It blocks the host until
/// the stream's earlier work is done.
///
/// # Safety
/// As for [`reduce`].
pub(crate) unsafe fn reduce_on_host(
    stream: &Stream,
    blocks: &Blocks,
    dtype: DType,
    reduction: Reduction,
) -> Result<()> {
    let (queue, bytes) = (stream.queue()?, blocks.count * dtype.size());
    if bytes == 0 {
        return Ok(());
    }
    let spec = TensorSpec::sized(dtype, &[blocks.sources, blocks.count])?;
    let mut copies = Tensor::allocate(&Allocator::HOST, spec)?;
    let first = copies.view_mut().into_bytes()?.as_mut_ptr() as u64;
    let on_host = Blocks { first, stride: bytes, own: 0, input: first, output: first, ..*blocks };
    // SAFETY: the caller vouches for the device's side, and `copies` has room for every source.
    unsafe {
        for index in 0..blocks.sources {
            queue.copy(on_host.source(index), blocks.source(index), bytes, CopyDirection::Download)?;
        }
        reduce(&Stream::cpu(), &on_host, dtype, reduction)?;
        queue.copy(blocks.output, first, bytes, CopyDirection::Upload)
    }
}
