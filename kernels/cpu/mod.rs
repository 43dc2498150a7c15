//! Kernels for the host, with the widest SIMD that the processor has.

pub(super) mod centres;
pub(super) mod elementwise;
mod label;
mod level;
pub(super) mod loss;
pub(super) mod matmul;
mod number;
mod permutation;
pub(super) mod random;
pub(crate) mod reduce;
pub(super) mod rows;
pub(super) mod sample;
mod simd;
pub(super) mod sums;
mod vectorised;

pub(crate) use level::Level;
pub(crate) use vectorised::vectorised;
