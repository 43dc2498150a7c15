//! The collectives on buffers in the arena, which peers read and write without staging.
//!
//! Safety, throughout: the buffers hold what [`Buffers`] says, on every rank, since the digests
//! agree. Inputs change only in a rank's own share, which no other rank reads or writes. What [`Helpers`] run
//! only reads the layout, and touches the bytes of its own part.

use super::call_slots::{CallSlots, Piece, block};
use super::choice::{streams_broadcast, streams_output};
use super::copy::{copy_to_output, fence_output_copies, start_output_copy};
use super::helpers::Helpers;
use super::layout::Layout;
use super::peer_buffers::{self, RankBuffers};
use super::reducer::Reducer;
use crate::engine::Buffers;
use crate::error::Result;
use crate::shmem::Steps;

/// A broadcast copies this much to every rank while the nearest cache holds it.
const SPREAD_BYTES: usize = 16 << 10;

/// One call in progress.
pub(super) struct Direct<'a> {
    pub(super) steps: &'a mut Steps,
    pub(super) slots: CallSlots<'a>,
    pub(super) helpers: &'a Helpers<'a>,
    /// Every rank's buffers, by position.
    pub(super) ranks: &'a [RankBuffers],
}

impl Direct<'_> {
    /// The part of every rank's output that this rank writes.
    fn share(&self, total: usize) -> Piece {
        let Layout { rank, size, .. } = *self.slots.layout;
        Piece::whole(total).share(rank, size)
    }

    /// Does this rank's `work` on the parts of `piece`, and ends the call.
    fn run(self, piece: Piece, work: impl Fn(Piece)) -> Result<()> {
        // SAFETY: see the module.
        unsafe { self.helpers.split(|part| work(part.of(piece))) };
        peer_buffers::finish(self.slots, self.steps, || {})
    }

    pub(super) fn reduce(self, buffers: &Buffers, reducer: Reducer, root: Option<usize>) -> Result<()> {
        let (share, ranks) = (self.share(buffers.bytes()), self.ranks);
        let receivers = own_first(self.slots).filter(|&rank| root.is_none_or(|root| root == rank));
        self.run(share, |piece| {
            let source = |rank: usize| piece.of(ranks[rank].input);
            let targets = receivers.clone().map(|rank| piece.of(ranks[rank].output));
            // SAFETY: see the module.
            unsafe { reducer.reduce_to_each(&source, targets, piece.bytes, streams_output(buffers.bytes())) }
        })
    }

    pub(super) fn broadcast(self, buffers: &Buffers, root: usize) -> Result<()> {
        let (share, streams) = (self.share(buffers.bytes()), streams_broadcast(buffers.bytes()));
        let Self { slots, ranks, .. } = self;
        self.run(share, |whole| {
            for piece in (0..whole.bytes.div_ceil(SPREAD_BYTES)).map(|index| whole.part(index, SPREAD_BYTES))
            {
                for rank in own_first(slots) {
                    let (from, to) = (piece.of(ranks[root].input), piece.of(ranks[rank].output));
                    // SAFETY: see the module.
                    unsafe { start_output_copy(from, to, piece.bytes, streams) }
                }
            }
            fence_output_copies(streams);
        })
    }

    pub(super) fn reduce_scatter(self, buffers: &Buffers, reducer: Reducer) -> Result<()> {
        let (bytes, own, ranks) = (buffers.bytes(), self.slots.layout.rank, self.ranks);
        self.run(Piece::whole(bytes), |piece| {
            let source = |rank: usize| piece.of(block(ranks[rank].input, own, buffers) as u64);
            // SAFETY: see the module.
            unsafe { reducer.reduce(source, piece.of(buffers.output), piece.bytes, streams_output(bytes)) }
        })
    }

    /// Joins the `index`-th block of every rank's input: an all-gather or an all-to-all.
    pub(super) fn gather(self, buffers: &Buffers, index: usize) -> Result<()> {
        let Self { slots, ranks, .. } = self;
        let streams = streams_output(buffers.bytes() * ranks.len());
        self.run(Piece::whole(buffers.bytes()), |piece| {
            for rank in own_first(slots) {
                let (from, to) =
                    (block(ranks[rank].input, index, buffers), block(buffers.output, rank, buffers));
                // SAFETY: see the module.
                unsafe { copy_to_output(piece.of(from as u64), piece.of(to as u64), piece.bytes, streams) }
            }
        })
    }
}

fn own_first(slots: CallSlots<'_>) -> impl Iterator<Item = usize> + Clone {
    std::iter::once(slots.layout.rank).chain(slots.peers())
}
