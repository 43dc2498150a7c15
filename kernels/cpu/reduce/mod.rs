//! Elementwise reduction of several buffers, in their order and in one pass.
//!
//! Every level gives the same bits, wherever an element lies in its buffer. f16 and bf16
//! accumulate in f32 and round once. Max and min keep the earlier of -0 and +0. Every NaN result
//! is [`Float::NAN`](super::simd::Float::NAN). A single source is copied as it is.

mod partial;
#[cfg(test)]
mod tests;

use self::partial::{Partial, Reducible};
use super::Level;
use super::simd::{Isa, prefetch_ahead, with_isa};
use crate::kernels::Reduction;
use crate::tensor::{DType, Element, with_element};

/// Writes `((sources[0] op sources[1]) op ...)` for `count` elements to `target`.
///
/// # Safety
/// There is at least one source. Every pointer is aligned for `dtype` and valid for `count`
/// elements. `target` is exactly one of the sources, or overlaps none.
pub(crate) type Reduce = unsafe fn(sources: &[*const u8], target: *mut u8, count: usize);

/// The kernel for this processor. Bools are reduced as `u8`, with max or min.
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

/// The kernel for a level that this processor runs.
fn select_at(level: Level, dtype: DType, reduction: Reduction) -> Reduce {
    with_isa!(level, I => with_element!(dtype, T => {
        const KERNELS: [Reduce; Reduction::ALL.len()] =
            [kernel::<I, T, 0>, kernel::<I, T, 1>, kernel::<I, T, 2>, kernel::<I, T, 3>, kernel::<I, T, 4>];
        KERNELS[reduction as usize]
    }))
}

/// A [`Reduce`] for `Reduction::ALL[OP]`, on a processor that has `I`.
unsafe fn kernel<I: Isa, T: Reducible, const OP: usize>(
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
                        [first, second] => fold::<T, T::Block<I>, OP>(&[first, second], target, 0, count),
                        _ => fold::<T, T::Block<I>, OP>(sources, target, 0, count),
                    };
                    fold::<T, T::Single, OP>(sources, target, done, count);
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
        if size_of::<T>() == 2 && P::WIDTH >= 32 {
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
