//! Runs a reduction's kernel over one source for each rank.

use std::mem::MaybeUninit;

use super::copy::{favours_string_copies, fence_output_copies, start_output_copy};
use super::slot::LINE;
use crate::kernels::Reduction;
use crate::kernels::cpu::reduce;
use crate::monitor::MAX_HOST_RANKS;
use crate::tensor::DType;

/// What is reduced at a time when the result is copied on, from the nearest cache.
const BLOCK_BYTES: usize = 2 << 10;
/// Long enough for glibc to copy it with `rep movsb`, which does not first fetch a peer's lines.
const LONG_BLOCK_BYTES: usize = 8 << 10;

#[repr(align(64))]
struct Block(MaybeUninit<[u8; LONG_BLOCK_BYTES]>);

#[derive(Clone, Copy)]
pub(super) struct Reducer {
    dtype: DType,
    reduction: Reduction,
    ranks: usize,
}

impl Reducer {
    #[inline]
    pub(super) fn new(dtype: DType, reduction: Reduction, ranks: usize) -> Self {
        Self { dtype, reduction, ranks }
    }

    #[inline]
    pub(super) fn kernel(self) -> reduce::Reduce {
        reduce::select(self.dtype, self.reduction)
    }

    /// Reduces `bytes` from each rank's `source` to `target`, in rank order.
    ///
    /// # Safety
    /// As for [`reduce::Reduce`].
    #[inline]
    pub(super) unsafe fn reduce(
        self,
        source: impl Fn(usize) -> *mut u8,
        target: *mut u8,
        bytes: usize,
        streams: bool,
    ) {
        // SAFETY: the caller's.
        unsafe {
            if streams {
                self.reduce_to_each(&source, std::iter::once(target), bytes, true);
            } else {
                self.run(self.kernel(), source, target, bytes);
            }
        }
    }

    /// The same, to several targets.
    ///
    /// # Safety
    /// As for [`reduce::Reduce`], for each target.
    // Inlined, its block would cost every small call a probe of the stack.
    #[inline(never)]
    pub(super) unsafe fn reduce_to_each(
        self,
        source: &impl Fn(usize) -> *mut u8,
        targets: impl Iterator<Item = *mut u8> + Clone,
        bytes: usize,
        streams: bool,
    ) {
        let Some(first) = targets.clone().next() else { return };
        let (kernel, mut block) = (self.kernel(), Block(MaybeUninit::uninit()));
        let block_bytes = if favours_string_copies() { LONG_BLOCK_BYTES } else { BLOCK_BYTES };
        let mut offset = 0;
        while offset < bytes {
            // Blocks end on the first target's cache lines, so that whole lines are streamed, unless
            // that would cut a complex number.
            let excess = ((first.addr() + offset) % LINE) & !(self.dtype.size() - 1);
            let len = (block_bytes - excess).min(bytes - offset);
            // SAFETY: a block is whole elements within `bytes`, and is read before it is written.
            unsafe {
                let result = if streams { block.0.as_mut_ptr().cast() } else { first.add(offset) };
                self.run(kernel, |rank| source(rank).add(offset), result, len);
                targets
                    .clone()
                    .for_each(|target| start_output_copy(result, target.add(offset), len, streams));
            }
            offset += len;
        }
        fence_output_copies(streams);
    }

    #[inline]
    unsafe fn run(
        self,
        kernel: reduce::Reduce,
        source: impl Fn(usize) -> *mut u8,
        to: *mut u8,
        bytes: usize,
    ) {
        let count = bytes >> self.dtype.size().trailing_zeros();
        let mut sources = arrayvec::ArrayVec::<*const u8, MAX_HOST_RANKS>::new();
        sources.extend((0..self.ranks).map(|rank| source(rank).cast_const()));
        // SAFETY: the caller's.
        unsafe { kernel(&sources, to, count) }
    }
}
