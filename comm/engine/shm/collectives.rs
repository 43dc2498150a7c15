//! The collectives, as steps in which every rank posts one slot and reads the others'.
//!
//! Safety, throughout: the ring layer has checked that the buffers hold what [`Buffers`] says; a
//! [`Piece`] lies within its buffer and fits its slot; and [`Steps`] gives a slot one writer
//! before its stamp and only readers after.

use std::mem::MaybeUninit;

use super::copy::{deliver, stage};
use super::layout::{LINE, Layout, SLOT_BYTES, Slot};
use crate::comm::control::{MAX_RANKS, Steps};
use crate::comm::engine::{Buffers, Call};
use crate::error::Result;
use crate::kernels::Reduction;
use crate::kernels::cpu::reduce;
use crate::tensor::DType;

/// Up to this many bytes from all peers together, reading everything beats a second step.
const READ_ALL_BYTES: usize = 16 << 10;

/// Whether every rank should reduce all the data, instead of a share that it then hands round.
fn reduces_everything(bytes: usize, size: usize) -> bool {
    size <= 2 || bytes <= LINE || bytes * (size - 1) <= READ_ALL_BYTES
}

#[derive(Default)]
pub(super) struct Collectives {
    steps: Steps,
    committed: bool,
}

impl Collectives {
    #[inline]
    pub(super) fn begin<'a>(&'a mut self, layout: &'a Layout, call: &'a Call<'a>) -> Result<Collective<'a>> {
        if !self.committed {
            layout.commit_collectives()?;
            self.committed = true;
        }
        Ok(Collective {
            steps: &mut self.steps,
            ring: Ring { layout, call, digest: call.digest.unwrap_or(0) },
        })
    }
}

/// One call in progress.
pub(super) struct Collective<'a> {
    steps: &'a mut Steps,
    ring: Ring<'a>,
}

#[derive(Clone, Copy)]
struct Ring<'a> {
    layout: &'a Layout,
    call: &'a Call<'a>,
    digest: u64,
}

/// A range of bytes in a buffer.
#[derive(Clone, Copy)]
struct Piece {
    offset: usize,
    bytes: usize,
}

impl Piece {
    /// The `index`-th piece when `total` bytes are cut every `stride`; empty past the end.
    #[inline]
    fn nth(index: usize, stride: usize, total: usize) -> Self {
        let offset = total.min(index * stride);
        Self { offset, bytes: stride.min(total - offset) }
    }

    #[inline]
    fn of(self, address: u64) -> *mut u8 {
        (address as *mut u8).wrapping_add(self.offset)
    }
}

/// A reduction's kernel, bound to its dtype.
#[derive(Clone, Copy)]
struct Reducer(reduce::Reduce, DType);

impl<'a> Ring<'a> {
    #[inline]
    fn slot(self, rank: usize, step: u64) -> Slot<'a> {
        self.layout.collective_slot(rank, Steps::slot(step))
    }

    #[inline]
    fn peers(self) -> impl Iterator<Item = usize> {
        let Layout { rank, size, .. } = *self.layout;
        (rank + 1..size).chain(0..rank)
    }

    #[inline]
    fn publish(self, step: u64) {
        self.slot(self.layout.rank, step).stamp.publish(step, self.digest);
    }

    /// Waits for every peer's slot. Waking sleepers only now keeps a fence off the critical path.
    #[inline]
    fn await_all(self, step: u64) -> Result<()> {
        let bell = self.layout.bell();
        for peer in self.peers() {
            let stamp = self.slot(peer, step).stamp;
            self.call.wait_at(bell, || stamp.shows(step, self.digest))?;
        }
        bell.ring();
        Ok(())
    }

    /// Reduces `bytes` from each rank's `source`, in rank order.
    #[inline]
    unsafe fn combine(
        self,
        Reducer(kernel, dtype): Reducer,
        target: *mut u8,
        bytes: usize,
        source: impl Fn(usize) -> *mut u8,
    ) {
        let mut sources = [MaybeUninit::<*const u8>::uninit(); MAX_RANKS];
        let sources = &mut sources[..self.layout.size];
        for (rank, entry) in sources.iter_mut().enumerate() {
            entry.write(source(rank));
        }
        // SAFETY: every entry was just written, and the caller vouches for the pointers.
        unsafe {
            kernel(
                std::slice::from_raw_parts(sources.as_ptr().cast(), sources.len()),
                target,
                bytes >> dtype.size().trailing_zeros(),
            )
        }
    }
}

impl Collective<'_> {
    /// Cuts `total` bytes every `stride`. For each piece, `fill` writes this rank's slot, and
    /// `drain` runs once all ranks' slots are there.
    #[inline]
    fn each_piece(
        self,
        total: usize,
        stride: usize,
        fill: impl Fn(Piece, u64),
        drain: impl Fn(Piece, u64),
    ) -> Result<()> {
        let ring = self.ring;
        let post = |index, step| {
            fill(Piece::nth(index, stride, total), step);
            ring.publish(step);
        };
        let collect =
            |index, step| ring.await_all(step).map(|()| drain(Piece::nth(index, stride, total), step));
        self.steps.pipeline(if total <= stride { 1 } else { total.div_ceil(stride) }, post, collect)
    }

    pub(super) fn barrier(self) -> Result<()> {
        self.each_piece(0, SLOT_BYTES, |_, _| {}, |_, _| {})
    }

    pub(super) fn broadcast(self, buffers: &Buffers, root: usize) -> Result<()> {
        let (ring, total) = (self.ring, buffers.bytes());
        let is_root = ring.layout.rank == root;
        let staged = |step| ring.slot(root, step).data(total);
        let fill = |piece: Piece, step| {
            if is_root {
                // SAFETY: see the module.
                unsafe { stage(piece.of(buffers.input), staged(step), piece.bytes) }
            }
        };
        self.each_piece(total, SLOT_BYTES, fill, |piece, step| {
            let from = if is_root { piece.of(buffers.input) } else { staged(step) };
            // SAFETY: see the module.
            unsafe { deliver(from, piece.of(buffers.output), piece.bytes, total) }
        })
    }

    pub(super) fn all_gather(self, buffers: &Buffers) -> Result<()> {
        let (ring, block) = (self.ring, buffers.bytes());
        let Layout { rank, size, .. } = *ring.layout;
        let staged = |rank, step| ring.slot(rank, step).data(block);
        // SAFETY: see the module.
        let fill =
            |piece: Piece, step| unsafe { stage(piece.of(buffers.input), staged(rank, step), piece.bytes) };
        self.each_piece(block, SLOT_BYTES, fill, |piece, step| {
            for owner in [rank].into_iter().chain(ring.peers()) {
                let from = if owner == rank { piece.of(buffers.input) } else { staged(owner, step) };
                // SAFETY: see the module.
                unsafe {
                    deliver(from, piece.of(buffers.output).add(owner * block), piece.bytes, block * size)
                }
            }
        })
    }

    pub(super) fn reduce_scatter(self, buffers: &Buffers, reduction: Reduction) -> Result<()> {
        let (ring, block) = (self.ring, buffers.bytes());
        let Layout { rank, size, .. } = *ring.layout;
        let reducer = Reducer(reduce::select(buffers.dtype, reduction), buffers.dtype);
        // A slot holds a piece for each peer.
        let peers = (size - 1).max(1);
        let stride = block.min(SLOT_BYTES / peers / LINE * LINE);
        let staged = |from: usize, to: usize, step| {
            ring.slot(from, step).data(stride * peers).wrapping_add((to - usize::from(to > from)) * stride)
        };
        let input = |piece: Piece, owner: usize| piece.of(buffers.input).wrapping_add(owner * block);
        let fill = |piece: Piece, step| {
            // SAFETY: see the module.
            ring.peers()
                .for_each(|peer| unsafe { stage(input(piece, peer), staged(rank, peer, step), piece.bytes) });
        };
        self.each_piece(block, stride, fill, |piece, step| {
            let source = |from| if from == rank { input(piece, rank) } else { staged(from, rank, step) };
            // SAFETY: see the module.
            unsafe { ring.combine(reducer, piece.of(buffers.output), piece.bytes, source) }
        })
    }

    pub(super) fn reduce(self, buffers: &Buffers, reduction: Reduction, root: Option<usize>) -> Result<()> {
        let (ring, total) = (self.ring, buffers.bytes());
        let Layout { rank, size, .. } = *ring.layout;
        let reducer = Reducer(reduce::select(buffers.dtype, reduction), buffers.dtype);
        let wants_result = root.is_none_or(|root| root == rank);
        if !reduces_everything(total, size) {
            return self.reduce_shares(buffers, reducer, wants_result);
        }
        let staged = |rank, step| ring.slot(rank, step).data(total);
        let fill = |piece: Piece, step| {
            if root != Some(rank) && size > 1 {
                // SAFETY: see the module.
                unsafe { stage(piece.of(buffers.input), staged(rank, step), piece.bytes) }
            }
        };
        self.each_piece(total, SLOT_BYTES, fill, |piece, step| {
            let source = |from| if from == rank { piece.of(buffers.input) } else { staged(from, step) };
            if wants_result {
                // SAFETY: see the module.
                unsafe { ring.combine(reducer, piece.of(buffers.output), piece.bytes, source) }
            }
        })
    }

    /// The data is cut into rounds, and each round into a share for each rank. In one step a slot
    /// carries a rank's input for the peers' shares of this round and, in the place of its own
    /// share, its result of the round before. So a rank moves about twice the data, on any ring.
    fn reduce_shares(self, buffers: &Buffers, reducer: Reducer, wants_result: bool) -> Result<()> {
        let (ring, total) = (self.ring, buffers.bytes());
        let Layout { rank, size, .. } = *ring.layout;
        let stride = total.div_ceil(size).next_multiple_of(LINE).min(SLOT_BYTES / size / LINE * LINE);
        let rounds = total.div_ceil(stride * size);
        let share = |round: usize, owner: usize| Piece::nth(round * size + owner, stride, total);
        let staged =
            |from, owner: usize, step| ring.slot(from, step).data(SLOT_BYTES).wrapping_add(owner * stride);
        for (round, step) in (0..=rounds).zip(self.steps.take(rounds + 1)..) {
            for peer in ring.peers() {
                let piece = share(round, peer);
                // SAFETY: see the module.
                unsafe { stage(piece.of(buffers.input), staged(rank, peer, step), piece.bytes) }
            }
            if let Some(own) = round.checked_sub(1).map(|round| share(round, rank)) {
                let source =
                    |from| if from == rank { own.of(buffers.input) } else { staged(from, rank, step - 1) };
                // SAFETY: see the module.
                unsafe { ring.combine(reducer, staged(rank, rank, step), own.bytes, source) }
            }
            ring.publish(step);
            ring.await_all(step)?;
            for owner in (0..size).filter(|_| round > 0 && wants_result) {
                let piece = share(round - 1, owner);
                // SAFETY: see the module.
                unsafe { deliver(staged(owner, owner, step), piece.of(buffers.output), piece.bytes, total) }
            }
        }
        Ok(())
    }
}
