//! The collectives on private buffers, whose data passes through the slots piece by piece.
//!
//! Safety, throughout: the ring layer has checked that the buffers hold what [`Buffers`] says; a
//! [`Piece`] lies within its buffer and fits its slot; and [`Steps`] gives a slot one writer
//! before its stamp and only readers after. What [`Helpers`] run only reads the layout, and touches the
//! bytes of its own part.

use super::call_slots::{CallSlots, Piece};
use super::choice::{broadcast_stride, reduces_everything, streams_broadcast, streams_output};
use super::copy::{Stager, copy_to_output};
use super::helpers::{Helpers, Part};
use super::layout::{Layout, SLOT_BYTES};
use super::reducer::Reducer;
use super::slot::LINE;
use crate::engine::Buffers;
use crate::error::Result;
use crate::shmem::Steps;

/// Which block of every rank's input a rank gets.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gather {
    All,
    AllToAll,
}

impl Gather {
    /// The length of the input on a ring of `size`, in blocks.
    pub(super) fn input_blocks(self, size: usize) -> usize {
        if self == Self::All { 1 } else { size }
    }

    /// The index of the input's block that `rank` gets.
    pub(super) fn block_for(self, rank: usize) -> usize {
        if self == Self::All { 0 } else { rank }
    }
}

/// For a call that has nothing to do before its peers have come.
const NOTHING: Option<fn(Piece)> = None;

/// One call in progress.
pub(super) struct Staged<'a> {
    pub(super) steps: &'a mut Steps,
    pub(super) slots: CallSlots<'a>,
    pub(super) helpers: &'a Helpers<'a>,
}

/// How a slot is divided when a rank has a different block for each peer.
#[derive(Clone, Copy)]
struct Blocks<'a> {
    slots: CallSlots<'a>,
    input: u64,
    block: usize,
    stride: usize,
}

impl<'a> Blocks<'a> {
    #[inline]
    fn new(slots: CallSlots<'a>, buffers: &Buffers) -> Self {
        let (block, peers) = (buffers.bytes(), slots.layout.size - 1);
        let stride = if block * peers <= SLOT_BYTES { block } else { SLOT_BYTES / peers / LINE * LINE };
        Self { slots, input: buffers.input, block, stride }
    }

    #[inline]
    fn input(self, piece: Piece, owner: usize) -> *mut u8 {
        piece.of(self.input).wrapping_add(owner * self.block)
    }

    #[inline]
    fn staged(self, piece: Piece, from: usize, to: usize, step: u64) -> *mut u8 {
        let start = self.slots.slot(from, step).data(self.stride * (self.slots.layout.size - 1));
        piece.in_slot(start).wrapping_add((to - usize::from(to > from)) * self.stride)
    }

    #[inline]
    fn fill(self, piece: Piece, step: u64, stager: &Stager) {
        let rank = self.slots.layout.rank;
        for peer in self.slots.peers() {
            // SAFETY: see the module.
            unsafe {
                stager.stage(self.input(piece, peer), self.staged(piece, rank, peer, step), piece.bytes)
            }
        }
    }
}

impl Staged<'_> {
    /// Cuts `total` bytes every `stride`. For each piece, `fill` writes this rank's slot,
    /// `meanwhile` does what needs no peer, and `drain` runs once all ranks' slots are there.
    #[inline]
    fn each_piece(
        self,
        (total, stride): (usize, usize),
        fill: impl Fn(Piece, u64, &Stager),
        meanwhile: Option<impl Fn(Piece)>,
        drain: impl Fn(Piece, u64),
    ) -> Result<()> {
        let Self { slots, helpers, .. } = self;
        let (fill, meanwhile, drain) = (&fill, meanwhile.as_ref(), &drain);
        let post = |piece, step| {
            // SAFETY: see the module.
            unsafe { helpers.split(move |part| fill(part.of(piece), step, part.stager)) };
            slots.publish(step);
        };
        // SAFETY: see the module.
        let collect = |piece, step| unsafe {
            if let Some(meanwhile) = meanwhile {
                helpers.split(move |part| meanwhile(part.of(piece)));
            }
            slots.wait_for_peers(step).map(|()| helpers.split(move |part| drain(part.of(piece), step)))
        };
        let piece = |index| Piece::nth(index, stride, total);
        let pieces = total.div_ceil(stride.max(1)).max(1);
        self.steps.pipeline(
            pieces,
            |index, step| post(piece(index), step),
            |index, step| collect(piece(index), step),
        )
    }

    #[inline]
    pub(super) fn broadcast(self, buffers: &Buffers, root: usize) -> Result<()> {
        let (slots, total) = (self.slots, buffers.bytes());
        let is_root = slots.layout.rank == root;
        let staged = |piece: Piece, step| piece.in_slot(slots.slot(root, step).data(total));
        let fill = |piece: Piece, step, stager: &Stager| {
            if is_root {
                // SAFETY: see the module.
                unsafe { stager.stage(piece.of(buffers.input), staged(piece, step), piece.bytes) }
            }
        };
        let drain = |piece: Piece, step| {
            let from = if is_root { piece.of(buffers.input) } else { staged(piece, step) };
            // SAFETY: see the module.
            unsafe { copy_to_output(from, piece.of(buffers.output), piece.bytes, streams_broadcast(total)) }
        };
        self.each_piece((total, broadcast_stride(total)), fill, NOTHING, drain)
    }

    #[inline]
    pub(super) fn gather(self, buffers: &Buffers, gather: Gather) -> Result<()> {
        match gather {
            Gather::All => self.all_gather(buffers),
            Gather::AllToAll => self.all_to_all(buffers),
        }
    }

    #[inline]
    fn all_gather(self, buffers: &Buffers) -> Result<()> {
        let (slots, block) = (self.slots, buffers.bytes());
        let rank = slots.layout.rank;
        let staged = |piece: Piece, rank, step| piece.in_slot(slots.slot(rank, step).data(block));
        let place = placer(slots, buffers);
        self.each_piece(
            (block, SLOT_BYTES),
            // SAFETY: see the module.
            |piece, step, stager| unsafe {
                stager.stage(piece.of(buffers.input), staged(piece, rank, step), piece.bytes)
            },
            Some(|piece: Piece| place(piece.of(buffers.input), piece, rank)),
            |piece, step| slots.peers().for_each(|peer| place(staged(piece, peer, step), piece, peer)),
        )
    }

    #[inline]
    fn all_to_all(self, buffers: &Buffers) -> Result<()> {
        let slots = self.slots;
        let (blocks, place, rank) = (Blocks::new(slots, buffers), placer(slots, buffers), slots.layout.rank);
        self.each_piece(
            (blocks.block, blocks.stride),
            |piece, step, stager| blocks.fill(piece, step, stager),
            Some(|piece| place(blocks.input(piece, rank), piece, rank)),
            |piece, step| {
                slots.peers().for_each(|peer| place(blocks.staged(piece, peer, rank, step), piece, peer))
            },
        )
    }

    #[inline]
    pub(super) fn reduce_scatter(self, buffers: &Buffers, reducer: Reducer) -> Result<()> {
        let (blocks, rank) = (Blocks::new(self.slots, buffers), self.slots.layout.rank);
        let drain = |piece: Piece, step| {
            let source = |from| {
                if from == rank { blocks.input(piece, rank) } else { blocks.staged(piece, from, rank, step) }
            };
            // SAFETY: see the module.
            unsafe {
                reducer.reduce(source, piece.of(buffers.output), piece.bytes, streams_output(blocks.block))
            }
        };
        self.each_piece(
            (blocks.block, blocks.stride),
            |piece, step, stager| blocks.fill(piece, step, stager),
            NOTHING,
            drain,
        )
    }

    #[inline]
    pub(super) fn reduce(self, buffers: &Buffers, reducer: Reducer, root: Option<usize>) -> Result<()> {
        let (slots, total) = (self.slots, buffers.bytes());
        let Layout { rank, size, .. } = *slots.layout;
        let wants_result = root.is_none_or(|root| root == rank);
        if !reduces_everything(total, size) {
            return self.reduce_shares(buffers, reducer, wants_result);
        }
        let staged = |piece: Piece, rank, step| piece.in_slot(slots.slot(rank, step).data(total));
        let fill = |piece: Piece, step, stager: &Stager| {
            if root != Some(rank) && size > 1 {
                // SAFETY: see the module.
                unsafe { stager.stage(piece.of(buffers.input), staged(piece, rank, step), piece.bytes) }
            }
        };
        // In place, the output's lines have just been read.
        let streams = streams_output(total) && buffers.input != buffers.output;
        let drain = |piece: Piece, step| {
            let source =
                |from| if from == rank { piece.of(buffers.input) } else { staged(piece, from, step) };
            if wants_result {
                // SAFETY: see the module.
                unsafe { reducer.reduce(source, piece.of(buffers.output), piece.bytes, streams) }
            }
        };
        self.each_piece((total, SLOT_BYTES), fill, NOTHING, drain)
    }

    /// The data is cut into rounds, and each round into a share for each rank. In one step a slot
    /// carries a rank's input for the peers' shares of this round and, in the place of its own
    /// share, its result of the round before. So a rank moves about twice the data, on any ring.
    #[inline(never)]
    fn reduce_shares(self, buffers: &Buffers, reducer: Reducer, wants_result: bool) -> Result<()> {
        let (slots, total) = (self.slots, buffers.bytes());
        let Layout { rank, size, .. } = *slots.layout;
        let stride = total.div_ceil(size).next_multiple_of(LINE).min(SLOT_BYTES / size / LINE * LINE);
        let (rounds, streams) = (total.div_ceil(stride * size), streams_output(total));
        let share = |round: usize, owner: usize| Piece::nth(round * size + owner, stride, total);
        let staged = |piece: Piece, from, owner: usize, step| {
            piece.in_slot(slots.slot(from, step).data(SLOT_BYTES)).wrapping_add(owner * stride)
        };
        // SAFETY: see the module.
        let fill = |part: Part<'_>, round: usize, step| unsafe {
            for peer in slots.peers() {
                let piece = part.of(share(round, peer));
                part.stager.stage(piece.of(buffers.input), staged(piece, rank, peer, step), piece.bytes);
            }
            if let Some(own) = round.checked_sub(1).map(|round| part.of(share(round, rank))) {
                let source = |from| {
                    if from == rank { own.of(buffers.input) } else { staged(own, from, rank, step - 1) }
                };
                reducer.reduce(source, staged(own, rank, rank, step), own.bytes, false);
            }
        };
        let drain = |part: Part<'_>, round, step| {
            for owner in 0..size {
                let piece = part.of(share(round, owner));
                // SAFETY: see the module.
                unsafe {
                    copy_to_output(
                        staged(piece, owner, owner, step),
                        piece.of(buffers.output),
                        piece.bytes,
                        streams,
                    )
                }
            }
        };
        for (round, step) in (0..=rounds).zip(self.steps.take(rounds + 1)..) {
            // SAFETY: see the module.
            unsafe { self.helpers.split(|part| fill(part, round, step)) };
            slots.synchronize(step)?;
            if round > 0 && wants_result {
                // SAFETY: see the module.
                unsafe { self.helpers.split(|part| drain(part, round - 1, step)) };
            }
        }
        Ok(())
    }
}

/// Copies a piece into one rank's block of an output that has a block for each.
#[inline]
fn placer(slots: CallSlots<'_>, buffers: &Buffers) -> impl Fn(*mut u8, Piece, usize) + use<> {
    let (output, block) = (buffers.output, buffers.bytes());
    let streams = streams_output(block * slots.layout.size);
    // SAFETY: see the module.
    move |from, piece, owner| unsafe {
        copy_to_output(from, piece.of(output).add(owner * block), piece.bytes, streams)
    }
}
