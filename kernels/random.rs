//! Random fills. Element `i` is a function of the seed and `i` alone: the `i`-th output of
//! SplitMix64, whose state is a counter.
//!
//! Uniform and integer values are the same on the CPU and the GPU. Normal ones go through each
//! side's f64 logarithm and sine, which may differ in the last place.

use super::operands::{dispatch, expect_float, expect_place};
use crate::device::Stream;
use crate::error::{Result, ensure};
use crate::tensor::{DType, TensorViewMut};

/// What a fill draws from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Distribution {
    /// Floats in `[min, max)`. A value that the dtype rounds up to `max` becomes `min`.
    Uniform {
        min: f64,
        max: f64,
    },
    Normal {
        mean: f64,
        deviation: f64,
    },
    /// i32 or i64 in `[low, high)`.
    Integers {
        low: i64,
        high: i64,
    },
}

pub(crate) fn fill(
    stream: &Stream,
    distribution: Distribution,
    seed: u64,
    output: TensorViewMut<'_>,
) -> Result<()> {
    let view = output.view();
    expect_place(stream, view)?;
    if let Distribution::Integers { .. } = distribution {
        ensure!(
            matches!(view.dtype(), DType::I32 | DType::I64),
            "expected int32 or int64, got {}",
            view.spec()
        );
    } else {
        expect_float(view)?;
    }
    // Scrambled, so that related seeds start far apart.
    let key = draw(seed, 0);
    dispatch!(stream, random::fill(distribution, key, output))
}

/// The 64 bits at `index` in the sequence that `key` starts.
#[inline(always)]
pub(super) fn draw(key: u64, index: usize) -> u64 {
    let state = key.wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ state >> 31
}
