//! Arithmetic on buffers. Nothing here communicates.
//!
//! Each file checks its views, then runs the kernel for the stream's place from `cpu/` or `cuda/`.
//! Those two depend only on `arguments/` and `reduction.rs`.

mod arguments;
pub(crate) mod blocks;
pub(crate) mod broadcast;
pub(crate) mod centres;
pub(crate) mod copies;
pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod elementwise;
pub(crate) mod functions;
pub(crate) mod loss;
pub(crate) mod matmul;
mod operands;
pub(crate) mod optimizers;
pub(crate) mod picks;
pub(crate) mod random;
mod reduction;
pub(crate) mod rows;
pub(crate) mod sample;
pub(crate) mod sums;

pub use reduction::Reduction;
pub(crate) use rows::{Columns, copy_columns};
