//! Elementwise reduction of several buffers, in their order and in one pass.
//!
//! Every level gives the same bits, wherever an element lies in its buffer. Floats of 8 and 16
//! bits accumulate in f32 and round once. Max and min keep the earlier of -0 and +0. Every NaN
//! result is [`Float::NAN`](super::simd::Float::NAN). A single source is copied as it is.

mod partial;
mod table;
#[cfg(test)]
mod tests;
mod widened;

use self::partial::Partial;
use self::table::select_at;
use super::Level;
use super::simd::{Isa, prefetch_ahead};
use crate::kernels::Reduction;
use crate::tensor::{DType, Element};

/// Writes `((sources[0] op sources[1]) op ...)` for `count` elements to `target`.
///
/// # Safety
/// There is at least one source. Every pointer is aligned for `dtype` and valid for `count`
/// elements. `target` is exactly one of the sources, or overlaps none.
pub(crate) type Reduce = unsafe fn(sources: &[*const u8], target: *mut u8, count: usize);

/// The kernel for this processor. `reduction` is a result of [`Reduction::applied_to`].
#[inline]
pub(crate) fn select(dtype: DType, reduction: Reduction) -> Reduce {
    select_at(Level::detect(), dtype, reduction)
}

/// Reduces slices of one length into `target`.
pub fn reduce_slices<T: Element, const N: usize>(sources: [&[T]; N], target: &mut [T], reduction: Reduction) {
    assert!(N > 0 && sources.iter().all(|source| source.len() == target.len()));
    let (kernel, sources) = (select(T::DTYPE, reduction), sources.map(|source| source.as_ptr().cast()));
    // SAFETY: the slices are aligned and of this length, and a unique one overlaps no other.
    unsafe { kernel(&sources, target.as_mut_ptr().cast(), target.len()) }
}

/// A [`Reduce`] for `Reduction::ALL[OP]`, on a processor that has `I`. `Block` serves the body of
/// the buffers, and `Single` their tail.
#[inline(never)]
unsafe fn kernel<I: Isa, T, Block: Partial<T>, Single: Partial<T>, const OP: usize>(
    sources: &[*const u8],
    target: *mut u8,
    count: usize,
) {
    let target = target.cast::<T>();
    // SAFETY: the caller vouches for the instruction set and the pointers.
    unsafe {
        match *sources {
            [only] if only.cast() == target => {}
            [only] => target.copy_from_nonoverlapping(only.cast(), count),
            _ => I::enable(
                #[inline(always)]
                || {
                    // A known length compiles the loop over further sources away.
                    let done = match *sources {
                        [first, second] => fold::<T, Block, OP>(&[first, second], target, 0, count),
                        _ => fold::<T, Block, OP>(sources, target, 0, count),
                    };
                    fold::<T, Single, OP>(sources, target, done, count);
                },
            ),
        }
    }
}

/// Reduces whole `P`s from element `start` on, and returns where the last one ends.
///
/// # Safety
/// As for [`Reduce`], and the processor has the instructions of `P`.
#[inline(always)]
unsafe fn fold<T, P: Partial<T>, const OP: usize>(
    sources: &[*const u8],
    target: *mut T,
    mut start: usize,
    count: usize,
) -> usize {
    let reduction = const { Reduction::ALL[OP] };
    let [first, second, ref rest @ ..] = *sources else { return start };
    while count - start >= P::WIDTH {
        // Only f16 and bf16 on AVX-512 gain from this. With narrower vectors it costs time.
        if size_of::<T>() == 2 && size_of::<P>() >= 128 && P::WIDTH >= 32 {
            for buffer in sources.iter().copied().chain([target.cast_const().cast()]) {
                prefetch_ahead(buffer.cast::<T>().wrapping_add(start), P::WIDTH);
            }
        }
        // SAFETY: the block lies within `count`, and is written after every source's was read.
        unsafe {
            let mut total = P::load(first.cast::<T>().add(start));
            total = total.combine(P::load(second.cast::<T>().add(start)), reduction);
            for source in rest {
                total = total.combine(P::load(source.cast::<T>().add(start)), reduction);
            }
            if matches!(reduction, Reduction::Avg) {
                total = total.divide(sources.len());
            }
            total.store(target.add(start));
        }
        start += P::WIDTH;
    }
    start
}
