//! Where a ring's slots lie in its shared region.
//!
//! After the event count and three words of state come each rank's slots for collectives, then a
//! channel for each ordered pair of ranks: a receipt and its slots. Pages are allocated at first use.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::copy::Stager;
use super::hints::Hints;
use super::slot::{LINE, Slot};
use crate::error::Result;
use crate::shmem::{CHANNEL_SLOTS, COLLECTIVE_SLOTS, EventCount, Receipt, Region, SharedFile};

/// The data that a collective's slot holds.
pub(super) const SLOT_BYTES: usize = 128 << 10;
/// Processors fetch cache lines in pairs, so slots are kept two lines apart.
const SLOT_OVERHEAD: usize = 2 * LINE;
const RANK_SLOTS_BYTES: usize = COLLECTIVE_SLOTS * (SLOT_OVERHEAD + SLOT_BYTES);
const FIRST_ARENA_STEP_OFFSET: usize = Region::HEAD + size_of::<EventCount>();
const SLOTS_OFFSET: usize = FIRST_ARENA_STEP_OFFSET + 2 * LINE;

pub(super) struct Layout {
    region: Region,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// The data that a channel's slot holds.
    pub(super) message_bytes: usize,
    pub(super) stager: Stager,
    pub(super) hints: Hints,
}

/// Smaller on large rings, since a rank may use a channel to every peer.
fn message_bytes(size: usize) -> usize {
    (SLOT_BYTES / (size - 1).next_power_of_two()).max(16 << 10)
}

fn channel_bytes(message_bytes: usize) -> usize {
    size_of::<Receipt>() + CHANNEL_SLOTS * (SLOT_OVERHEAD + message_bytes)
}

fn channels_offset(size: usize) -> usize {
    SLOTS_OFFSET + size * RANK_SLOTS_BYTES
}

impl Layout {
    pub(super) fn bytes(size: usize) -> usize {
        channels_offset(size) + size * size * channel_bytes(message_bytes(size))
    }

    pub(super) fn open(file: &Arc<SharedFile>, offset: u64, rank: usize, size: usize) -> Result<Self> {
        let region = Region::open(file, offset, Self::bytes(size), SLOTS_OFFSET, size)?;
        let (stager, hints) = (Stager::default(), Hints::detect());
        Ok(Self { region, rank, size, message_bytes: message_bytes(size), stager, hints })
    }

    #[inline]
    pub(super) fn wakeup(&self) -> &EventCount {
        self.region.at(Region::HEAD)
    }

    /// The step at which a rank first had its buffers in the arena, or 0.
    pub(super) fn first_arena_step(&self) -> &AtomicU64 {
        self.region.at(FIRST_ARENA_STEP_OFFSET)
    }

    /// Not 0 once a rank has revoked its buffers before the end of a call.
    pub(super) fn revoked(&self) -> &AtomicU64 {
        self.region.at(FIRST_ARENA_STEP_OFFSET + size_of::<u64>())
    }

    #[inline]
    fn slot_at(&self, offset: usize, bytes: usize) -> Slot<'_> {
        Slot { stamp: self.region.at(offset), start: self.region.range(offset, SLOT_OVERHEAD + bytes) }
    }

    #[inline]
    pub(super) fn collective_slot(&self, rank: usize, slot: usize) -> Slot<'_> {
        self.slot_at(
            SLOTS_OFFSET + (rank * COLLECTIVE_SLOTS + slot) * (SLOT_OVERHEAD + SLOT_BYTES),
            SLOT_BYTES,
        )
    }

    pub(super) fn commit_collectives(&self) -> Result<()> {
        let done = self.region.at(FIRST_ARENA_STEP_OFFSET + 2 * size_of::<u64>());
        self.region.commit_together(done, self.size, |rank| {
            (SLOTS_OFFSET + rank * RANK_SLOTS_BYTES, RANK_SLOTS_BYTES)
        })
    }

    #[inline]
    fn channel_offset(&self, from: usize, to: usize) -> usize {
        channels_offset(self.size) + (from * self.size + to) * channel_bytes(self.message_bytes)
    }

    #[inline]
    pub(super) fn receipt(&self, from: usize, to: usize) -> &Receipt {
        self.region.at(self.channel_offset(from, to))
    }

    #[inline]
    pub(super) fn channel_slot(&self, from: usize, to: usize, slot: usize) -> Slot<'_> {
        let first = self.channel_offset(from, to) + size_of::<Receipt>();
        self.slot_at(first + slot * (SLOT_OVERHEAD + self.message_bytes), self.message_bytes)
    }

    pub(super) fn commit_channel(&self, from: usize, to: usize) -> Result<()> {
        self.region.commit(self.channel_offset(from, to), channel_bytes(self.message_bytes))
    }
}
