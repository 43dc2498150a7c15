//! Kernels for the host, with the widest SIMD that the processor has.

mod level;
pub(super) mod permutation;
pub(crate) mod reduce;
pub(super) mod sample;
mod simd;

pub(crate) use level::Level;
