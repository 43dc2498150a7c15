//! Kernels for the host, with the widest SIMD that the processor has.

pub(super) mod broadcast;
pub(super) mod centres;
pub(super) mod elementwise;
pub(super) mod functions;
mod label;
mod level;
pub(super) mod loss;
mod math;
pub(super) mod matmul;
mod number;
pub(super) mod optimizers;
mod permutation;
pub(super) mod picks;
pub(super) mod random;
pub(crate) mod reduce;
pub(super) mod rows;
pub(super) mod sample;
mod simd;
mod small_matmul;
pub(super) mod sums;
mod tiles;
mod vectorised;

pub(crate) use level::Level;
pub(crate) use vectorised::vectorised;
