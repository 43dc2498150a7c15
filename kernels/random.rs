//! Random fills. Element `i` is a function of the seed and `i` alone: the `i`-th output of
//! SplitMix64, whose state is a counter.
//!
//! Uniform and integer values are the same on the CPU and the GPU. Normal ones go through each
//! side's f64 logarithm and sine, which may differ in the last place.

use rustix::rand::{GetRandomFlags, getrandom};

use super::operands::{expect_float, expect_place};
use super::{cpu, cuda};
use crate::device::{Place, Stream};
use crate::error::{Error, Result, ensure};
use crate::tensor::{DType, TensorViewMut};

/// Bytes from the operating system's generator.
pub(crate) fn entropy<const BYTES: usize>() -> Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    getrandom(&mut bytes, GetRandomFlags::empty()).map_err(|cause| Error::io("get random bytes", cause))?;
    Ok(bytes)
}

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

/// Starts a sequence of [`draw`]s; `Key` in `cuda/random.cuh`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Key {
    pub(super) value: u64,
    /// Unless 0, the address of a count that kernels mix into the value. A CUDA graph keeps its
    /// kernels' parameters, so this is what makes each launch of it draw anew.
    counter: u64,
}

impl Key {
    /// Without a seed, no two runs of the work queued next on `stream` draw alike.
    pub(super) fn new(stream: &Stream, seed: Option<u64>) -> Result<Self> {
        if let Some(seed) = seed {
            // Scrambled, so that related seeds start far apart.
            return Ok(Self { value: draw(seed, 0), counter: 0 });
        }
        Ok(Self {
            value: u64::from_le_bytes(entropy()?),
            counter: cuda::random::count_draw(stream)?.unwrap_or(0),
        })
    }

    /// A key of its own for each `index`.
    pub(super) fn branch(self, index: usize) -> Self {
        Self { value: draw(self.value, index), ..self }
    }
}

pub(crate) fn fill(
    stream: &Stream,
    distribution: Distribution,
    seed: Option<u64>,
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
    let key = Key::new(stream, seed)?;
    match stream.place() {
        Place::Cpu => cpu::random::fill(distribution, key.value, output),
        // SAFETY: checked above.
        _ => unsafe { cuda::random::fill(stream, distribution, key, output) },
    }
}

/// The 64 bits at `index` in the sequence that `key` starts.
#[inline(always)]
pub(super) fn draw(key: u64, index: usize) -> u64 {
    let state = key.wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ state >> 31
}
