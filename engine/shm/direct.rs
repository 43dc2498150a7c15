//! The collectives on buffers in the arena, which peers read and write without staging.
//!
//! Safety, throughout: the buffers hold what [`Buffers`] says, on every rank, since the digests
//! agree. Inputs change only in a rank's own share, which no other rank reads or writes.

use super::call_slots::{CallSlots, Piece, block};
use super::choice::{streams_broadcast, streams_output};
use super::copy::{copy_to_output, fence_output_copies, start_output_copy};
use super::layout::Layout;
use super::peer_buffers::{self, RankBuffers};
use super::reducer::Reducer;
use super::slot::LINE;
use crate::engine::Buffers;
use crate::error::Result;
use crate::shmem::Steps;

/// A broadcast copies this much to every rank while the nearest cache holds it.
const SPREAD_BYTES: usize = 16 << 10;

/// One call in progress.
pub(super) struct Direct<'a> {
    pub(super) steps: &'a mut Steps,
    pub(super) slots: CallSlots<'a>,
    /// Every rank's buffers, by position.
    pub(super) ranks: &'a [RankBuffers],
}

impl Direct<'_> {
    /// The part of every rank's output that this rank writes.
    fn share(&self, total: usize) -> Piece {
        let Layout { rank, size, .. } = *self.slots.layout;
        Piece::nth(rank, total.div_ceil(size).next_multiple_of(LINE), total)
    }

    fn own_first(&self) -> impl Iterator<Item = usize> + Clone {
        std::iter::once(self.slots.layout.rank).chain(self.slots.peers())
    }

    fn finish(self) -> Result<()> {
        peer_buffers::finish(self.slots, self.steps, || {})
    }

    pub(super) fn reduce(self, buffers: &Buffers, reducer: Reducer, root: Option<usize>) -> Result<()> {
        let (share, ranks) = (self.share(buffers.bytes()), self.ranks);
        let receivers = self.own_first().filter(|&rank| root.is_none_or(|root| root == rank));
        let (source, targets) =
            (|rank: usize| share.of(ranks[rank].input), receivers.map(|rank| share.of(ranks[rank].output)));
        // SAFETY: see the module.
        unsafe { reducer.reduce_to_each(&source, targets, share.bytes, streams_output(buffers.bytes())) };
        self.finish()
    }

    pub(super) fn broadcast(self, buffers: &Buffers, root: usize) -> Result<()> {
        let (share, streams) = (self.share(buffers.bytes()), streams_broadcast(buffers.bytes()));
        for index in 0..share.bytes.div_ceil(SPREAD_BYTES) {
            let piece = Piece::nth(index, SPREAD_BYTES, share.bytes);
            let part = |address| piece.of(share.of(address) as u64);
            for rank in self.own_first() {
                let (from, to) = (part(self.ranks[root].input), part(self.ranks[rank].output));
                // SAFETY: see the module.
                unsafe { start_output_copy(from, to, piece.bytes, streams) }
            }
        }
        fence_output_copies(streams);
        self.finish()
    }

    pub(super) fn reduce_scatter(self, buffers: &Buffers, reducer: Reducer) -> Result<()> {
        let bytes = buffers.bytes();
        let source = |rank: usize| block(self.ranks[rank].input, self.slots.layout.rank, buffers);
        // SAFETY: see the module.
        unsafe { reducer.reduce(source, buffers.output as *mut u8, bytes, streams_output(bytes)) };
        self.finish()
    }

    /// Joins the `index`-th block of every rank's input: an all-gather or an all-to-all.
    pub(super) fn gather(self, buffers: &Buffers, index: usize) -> Result<()> {
        let bytes = buffers.bytes();
        for rank in self.own_first() {
            let (from, to) =
                (block(self.ranks[rank].input, index, buffers), block(buffers.output, rank, buffers));
            // SAFETY: see the module.
            unsafe { copy_to_output(from, to, bytes, streams_output(bytes * self.ranks.len())) }
        }
        self.finish()
    }
}
