//! Elementwise reduction of several buffers, in their order.

use crate::kernels::Reduction;
use crate::tensor::{Convert, DType, with_element};

/// Writes `((sources[0] op sources[1]) op ...)` for `count` elements to `target`.
///
/// # Safety
/// There is at least one source. Every pointer is aligned for `dtype` and valid for `count`
/// elements. `target` is exactly one of the sources, or overlaps none.
pub(crate) type Reduce = unsafe fn(sources: &[*const u8], target: *mut u8, count: usize);

/// The kernel for this processor. Bools are reduced as `u8`, with max or min.
pub(crate) fn select(dtype: DType, reduction: Reduction) -> Reduce {
    with_element!(dtype, T => match reduction {
        Reduction::Sum => plain::<T, 0>,
        Reduction::Max => plain::<T, 1>,
        Reduction::Min => plain::<T, 2>,
        Reduction::Prod => plain::<T, 3>,
        Reduction::Avg => plain::<T, 4>,
    })
}

unsafe fn plain<T: Convert + Copy, const OP: usize>(sources: &[*const u8], target: *mut u8, count: usize) {
    for index in 0..count {
        // SAFETY: the caller vouches for the pointers.
        let values = sources.iter().map(|source| unsafe { source.cast::<T>().add(index).read() }.to_f64());
        let total = values.reduce(|a, b| [a + b, a.max(b), a.min(b), a * b, a + b][OP]).unwrap_or(0.0);
        let divisor = if OP == 4 { sources.len() as f64 } else { 1.0 };
        // SAFETY: as above.
        unsafe { target.cast::<T>().add(index).write(T::from_f64(total / divisor)) };
    }
}
