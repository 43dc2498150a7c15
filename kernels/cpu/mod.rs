//! Kernels for the host, with the widest SIMD that the processor has.

mod level;
pub(crate) mod reduce;
mod simd;

pub(crate) use level::Level;
