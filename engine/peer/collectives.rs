//! Collectives, as rounds: each member fills its slot, all pass a barrier, and each reads what it needs.
//!
//! Rounds take two sets of slots in turn. A member that fills a slot has passed the last round's
//! barrier, which the others entered after reading that slot. So one barrier a round is enough.

use super::counters::{Count, Counters};
use super::{SLOT_BYTES, SLOTS, copy};
use crate::device::Stream;
use crate::engine::Buffers;
use crate::error::Result;
use crate::kernels::Reduction;
use crate::kernels::blocks::{self, Blocks};

/// The rounds of one collective.
pub(super) struct Rounds<'a> {
    pub(super) stream: &'a Stream,
    pub(super) counters: &'a Counters,
    pub(super) slots: u64,
    pub(super) done: &'a mut usize,
}

/// One round's part of the buffers, and its slots.
struct Round<'a> {
    stream: &'a Stream,
    piece: Buffers,
    first: u64,
}

impl Round<'_> {
    fn slot(&self, member: usize) -> u64 {
        self.first + (member * SLOT_BYTES) as u64
    }

    fn copy(&self, to: u64, from: u64) -> Result<()> {
        copy(self.stream, to, from, self.piece.bytes())
    }
}

impl Rounds<'_> {
    /// Cuts the buffers into pieces of up to `bytes`, and runs a round for each.
    fn run(
        self,
        buffers: &Buffers,
        bytes: usize,
        fill: &dyn Fn(&Round<'_>) -> Result<()>,
        read: &dyn Fn(&Round<'_>) -> Result<()>,
    ) -> Result<()> {
        let Self { stream, counters, slots, done } = self;
        buffers.pieces(bytes / buffers.dtype.size()).try_for_each(|piece| {
            *done += 1;
            let first = slots + (*done % SLOTS * counters.size * SLOT_BYTES) as u64;
            let round = Round { stream, piece, first };
            fill(&round)?;
            let signals = counters.peers().map(|peer| counters.signal(peer, Count::Rounds, *done));
            let waits = counters.peers().map(|peer| counters.wait(peer, Count::Rounds, *done));
            Counters::queue(stream, &mut Vec::from_iter(signals.chain(waits)))?;
            read(&round)
        })
    }

    /// Runs rounds in which a slot holds a part for each member, from its block of the input.
    /// `read` also gets the offset of this member's part.
    fn run_per_member(self, buffers: &Buffers, read: &dyn Fn(&Round<'_>, u64) -> Result<()>) -> Result<()> {
        let counters = self.counters;
        let part_bytes = SLOT_BYTES / counters.size.next_power_of_two();
        let part = |member| (member * part_bytes) as u64;
        let fill = |round: &Round<'_>| {
            counters.peers().try_for_each(|peer| {
                round
                    .copy(round.slot(counters.position) + part(peer), round.piece.input + buffers.block(peer))
            })
        };
        self.run(buffers, part_bytes, &fill, &|round| read(round, part(counters.position)))
    }

    pub(super) fn reduce(self, buffers: &Buffers, reduction: Reduction, root: Option<usize>) -> Result<()> {
        let (counters, own) = (self.counters, self.counters.position);
        let fill = |round: &Round<'_>| match root {
            Some(root) if root == own => Ok(()),
            _ => round.copy(round.slot(own), round.piece.input),
        };
        self.run(buffers, SLOT_BYTES, &fill, &|round| match root {
            Some(root) if root != own => Ok(()),
            _ => reduce_slots(round, counters, 0, round.piece.input, reduction),
        })
    }

    pub(super) fn reduce_scatter(self, buffers: &Buffers, reduction: Reduction) -> Result<()> {
        let counters = self.counters;
        self.run_per_member(buffers, &|round, part| {
            reduce_slots(
                round,
                counters,
                part,
                round.piece.input + buffers.block(counters.position),
                reduction,
            )
        })
    }

    pub(super) fn all_gather(self, buffers: &Buffers) -> Result<()> {
        let (own, size) = (self.counters.position, self.counters.size);
        self.run(buffers, SLOT_BYTES, &|round| round.copy(round.slot(own), round.piece.input), &|round| {
            (0..size).try_for_each(|member| {
                round.copy(round.piece.output + buffers.block(member), round.slot(member))
            })
        })
    }

    pub(super) fn all_to_all(self, buffers: &Buffers) -> Result<()> {
        let (own, size) = (self.counters.position, self.counters.size);
        self.run_per_member(buffers, &|round, part| {
            (0..size).try_for_each(|member| {
                let block = buffers.block(member);
                let from = if member == own { round.piece.input + block } else { round.slot(member) + part };
                round.copy(round.piece.output + block, from)
            })
        })
    }

    pub(super) fn broadcast(self, buffers: &Buffers, root: usize) -> Result<()> {
        let is_root = self.counters.position == root;
        let fill = |round: &Round<'_>| {
            if is_root { round.copy(round.slot(root), round.piece.input) } else { Ok(()) }
        };
        self.run(buffers, SLOT_BYTES, &fill, &|round| {
            round.copy(round.piece.output, if is_root { round.piece.input } else { round.slot(root) })
        })
    }
}

/// Reduces what lies at `offset` in the peers' slots, and this member's `input`, to the output.
fn reduce_slots(
    round: &Round<'_>,
    counters: &Counters,
    offset: u64,
    input: u64,
    reduction: Reduction,
) -> Result<()> {
    let Buffers { output, dtype, count, .. } = round.piece;
    let (first, sources, own) = (round.first + offset, counters.size, counters.position);
    let blocks = Blocks { first, stride: SLOT_BYTES, sources, own, input, output, count };
    // SAFETY: a piece lies within checked buffers and fits its part of a slot, whatever peers call.
    unsafe { blocks::reduce(round.stream, &blocks, dtype, reduction) }
}
