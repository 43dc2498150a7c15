//! Arithmetic on buffers. Nothing here communicates.
//!
//! Each file checks its views, then runs the kernel for the stream's place from `cpu/` or `cuda/`.

pub(crate) mod cpu;
pub(crate) mod cuda;
mod reduction;
pub(crate) mod sample;

pub use reduction::Reduction;
