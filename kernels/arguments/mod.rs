//! What each family's kernels take, on the CPU and on a GPU alike.

pub(super) mod blocks;
pub(super) mod broadcast;
pub(super) mod centres;
pub(super) mod elementwise;
pub(super) mod functions;
pub(super) mod loss;
pub(super) mod matmul;
pub(super) mod optimizers;
pub(super) mod picks;
pub(super) mod random;
pub(super) mod rows;
pub(super) mod sample;
pub(super) mod sums;
pub(super) mod walk;
