//! Chooses a call's algorithm. Each rule depends only on what all ranks agree on.

use super::layout::SLOT_BYTES;
use super::slot::LINE;
use crate::shmem::Arena;

/// Up to this many bytes from all peers together, reading everything beats a second step.
const READ_ALL_BYTES: usize = 16 << 10;
/// Below this output, staging stays in the caches, and a peer's direct read costs the owner's next write too much.
const KERNEL_COPY_BYTES: usize = 1 << 20;
/// An output this large leaves the caches before it is read.
const STREAMED_BYTES: usize = 8 << 20;

/// Whether a call on two ranks is small enough for its instructions to count.
#[inline]
pub(super) fn is_small_pair(bytes: usize, size: usize) -> bool {
    size == 2 && bytes < READ_ALL_BYTES
}

/// Whether every rank should reduce all the data, instead of a share that it then sends to the others.
#[inline]
pub(super) fn reduces_everything(bytes: usize, size: usize) -> bool {
    size <= 2 || bytes <= LINE || bytes * (size - 1) <= READ_ALL_BYTES
}

/// Whether working on the peers' own buffers is worth its extra step. `bytes` is the larger buffer.
#[inline]
pub(super) fn prefers_direct(bytes: usize, size: usize) -> bool {
    bytes >= Arena::WORTHWHILE && size > 1
}

/// Whether a gather of private blocks is long enough to be timed, and to repay the kernel's work on each block.
#[inline]
pub(super) fn tries_kernel_copy(block_bytes: usize, size: usize) -> bool {
    block_bytes >= SLOT_BYTES && block_bytes * size >= KERNEL_COPY_BYTES && size > 1
}

/// Whether an output is written past the caches, which spares reading it first.
#[inline]
pub(super) fn streams_output(bytes: usize) -> bool {
    bytes >= STREAMED_BYTES
}

/// The same for a rank's own block beside the kernel's copy. `bytes` is the input and the output together.
#[inline]
pub(super) fn streams_own_block(bytes: usize) -> bool {
    bytes >= STREAMED_BYTES * 3 / 2
}

/// A broadcast moves half the data of the other calls, so the caches keep up for longer.
#[inline]
pub(super) fn streams_broadcast(bytes: usize) -> bool {
    streams_output(bytes / 4)
}

/// Only the root stages, so the others need several pieces to work at the same time.
#[inline]
pub(super) fn broadcast_stride(bytes: usize) -> usize {
    (bytes / 4).next_multiple_of(LINE).clamp(16 << 10, SLOT_BYTES)
}
