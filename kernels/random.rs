//! Random fills. Element `i` is a function of the seed and `i` alone: the `i`-th output of
//! SplitMix64, whose state is a counter.
//!
//! Uniform and integer values are the same on the CPU and the GPU. Normal ones go through each
//! side's f64 logarithm and sine, which may differ in the last place.

use rustix::rand::{GetRandomFlags, getrandom};

pub(crate) use super::arguments::random::{Distribution, Truncated};
use super::arguments::random::{Key, draw};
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
