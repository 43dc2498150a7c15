//! Compiles one plain loop for each SIMD level.

use super::Level;
use super::simd::{Isa, with_isa};

/// Below this many elements, choosing a level costs more than it saves.
const WORTH_CHOOSING: usize = 32;

/// Runs `body`, which works on `len` elements, with the widest instructions of this processor.
///
/// Mark the closure, and what it calls, `#[inline(always)]`: only inlined code gets them.
#[inline(always)]
pub(crate) fn vectorised<R>(len: usize, body: impl FnOnce() -> R) -> R {
    if len < WORTH_CHOOSING {
        return body();
    }
    // SAFETY: the processor has the level that it reports.
    with_isa!(Level::detect(), I => unsafe { I::enable(body) })
}
