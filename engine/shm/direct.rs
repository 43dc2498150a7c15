//! The collectives on buffers that all ranks have lent, which need no staging.
//!
//! Safety, throughout: the buffers hold what [`Buffers`] says, on every rank, since the digests
//! agree. Inputs change only in a rank's own share, which no other rank reads or writes.

use super::choice::{streams_broadcast, streams_output};
use super::copy::{deliver, finish_deliveries, start_delivery};
use super::layout::Layout;
use super::loans::{self, Lent};
use super::meeting::{Meeting, Piece, block};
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
    pub(super) meeting: Meeting<'a>,
    pub(super) lent: &'a [Lent],
}

impl Direct<'_> {
    /// The part of every rank's output that this rank writes.
    fn share(&self, total: usize) -> Piece {
        let Layout { rank, size, .. } = *self.meeting.layout;
        Piece::nth(rank, total.div_ceil(size).next_multiple_of(LINE), total)
    }

    fn own_first(&self) -> impl Iterator<Item = usize> + Clone {
        std::iter::once(self.meeting.layout.rank).chain(self.meeting.peers())
    }

    fn end_loans(self) -> Result<()> {
        loans::end(self.meeting, self.steps)
    }

    pub(super) fn reduce(self, buffers: &Buffers, reducer: Reducer, root: Option<usize>) -> Result<()> {
        let (share, lent) = (self.share(buffers.bytes()), self.lent);
        let takers = self.own_first().filter(|&rank| root.is_none_or(|root| root == rank));
        let (source, targets) =
            (|rank: usize| share.of(lent[rank].input), takers.map(|rank| share.of(lent[rank].output)));
        // SAFETY: see the module.
        unsafe { reducer.reduce_to_each(&source, targets, share.bytes, streams_output(buffers.bytes())) };
        self.end_loans()
    }

    pub(super) fn broadcast(self, buffers: &Buffers, root: usize) -> Result<()> {
        let (share, streams) = (self.share(buffers.bytes()), streams_broadcast(buffers.bytes()));
        for index in 0..share.bytes.div_ceil(SPREAD_BYTES) {
            let piece = Piece::nth(index, SPREAD_BYTES, share.bytes);
            let part = |address| piece.of(share.of(address) as u64);
            for rank in self.own_first() {
                let (from, to) = (part(self.lent[root].input), part(self.lent[rank].output));
                // SAFETY: see the module.
                unsafe { start_delivery(from, to, piece.bytes, streams) }
            }
        }
        finish_deliveries(streams);
        self.end_loans()
    }

    pub(super) fn reduce_scatter(self, buffers: &Buffers, reducer: Reducer) -> Result<()> {
        let bytes = buffers.bytes();
        let source = |rank: usize| block(self.lent[rank].input, self.meeting.layout.rank, buffers);
        // SAFETY: see the module.
        unsafe { reducer.reduce(source, buffers.output as *mut u8, bytes, streams_output(bytes)) };
        self.end_loans()
    }

    /// Joins the `index`-th block of every rank's input: an all-gather or an all-to-all.
    pub(super) fn gather(self, buffers: &Buffers, index: usize) -> Result<()> {
        let bytes = buffers.bytes();
        for rank in self.own_first() {
            let (from, to) =
                (block(self.lent[rank].input, index, buffers), block(buffers.output, rank, buffers));
            // SAFETY: see the module.
            unsafe { deliver(from, to, bytes, streams_output(bytes * self.lent.len())) }
        }
        self.end_loans()
    }
}
