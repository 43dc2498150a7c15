//! Where a ring's first failure, its members and their lanes lie in the job's file.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::cells::ErrorCell;
use super::lanes::Log;
use super::{LANE_DEPTH, Lane, RankTable};
use crate::error::{Result, error};
use crate::shmem::{Region, Shareable};

#[repr(C, align(128))]
struct Head {
    failure: ErrorCell,
}
// SAFETY: only atomics.
unsafe impl Shareable for Head {}

#[repr(C, align(64))]
pub(super) struct Member {
    /// Its rank in the job plus one, once it has joined.
    rank: AtomicU32,
    pub(super) closed: AtomicU32,
    /// The index of the lane that it last posted to, plus one.
    pub(super) last_lane: AtomicU32,
}
// SAFETY: only atomics.
unsafe impl Shareable for Member {}

/// What is needed to map a ring's memory.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct RingShape {
    /// In the job's file. It is the same on every host, so it also identifies the ring.
    pub(crate) offset: u64,
    pub(crate) size: usize,
    /// Whether calls return before they are done, as on a device.
    pub(crate) queued: bool,
}

pub(super) struct RingMemory {
    pub(super) shape: RingShape,
    pub(super) region: Region,
}

impl RingShape {
    const MEMBERS: usize = Region::HEAD + size_of::<Head>();

    #[inline]
    fn logs_offset(size: usize) -> usize {
        (Self::MEMBERS + size * size_of::<Member>()).next_multiple_of(align_of::<Log>())
    }

    /// What to reserve for a ring. Only the lanes in use take memory.
    pub(crate) fn bytes(size: usize) -> usize {
        Self::logs_offset(size) + size * Lane::count(size) * size_of::<Log>()
    }
}

impl RingMemory {
    pub(super) fn open(table: &RankTable, shape: RingShape) -> Result<Self> {
        let RingShape { offset, size, .. } = shape;
        let holders = size + usize::from(table.spans_hosts());
        let region =
            Region::open(&table.file, offset, RingShape::bytes(size), RingShape::logs_offset(size), holders)?;
        Ok(Self { shape, region })
    }

    #[inline]
    pub(super) fn failure(&self) -> &ErrorCell {
        &self.region.at::<Head>(Region::HEAD).failure
    }

    #[inline]
    pub(super) fn member(&self, position: usize) -> &Member {
        self.region.at(RingShape::MEMBERS + position * size_of::<Member>())
    }

    /// Gives `position` in the ring called `name` to `rank`, unless another has it.
    pub(super) fn claim(&self, name: &str, position: usize, rank: usize) -> Result<()> {
        let claimed = self.member(position).rank.compare_exchange(0, rank as u32 + 1, AcqRel, Acquire);
        claimed.map(drop).map_err(|holder| {
            error!(Mismatch, "rank {} and rank {rank} both claim position {position} in {name}", holder - 1)
        })
    }

    pub(super) fn rank_at(&self, position: usize) -> Option<usize> {
        (self.member(position).rank.load(Acquire) as usize).checked_sub(1)
    }

    #[inline]
    fn log_offset(&self, position: usize, lane: Lane) -> usize {
        let size = self.shape.size;
        RingShape::logs_offset(size) + (position * Lane::count(size) + lane.index()) * size_of::<Log>()
    }

    #[inline]
    pub(super) fn log(&self, position: usize, lane: Lane) -> &Log {
        self.region.at(self.log_offset(position, lane))
    }

    /// Backs a lane with memory, before its first use.
    pub(super) fn commit(&self, position: usize, lane: Lane) -> Result<()> {
        self.region.commit(self.log_offset(position, lane), Log::bytes(self.depth(lane)))
    }

    /// A blocking collective finishes before the next is posted, so it can stay in one cache line.
    #[inline]
    pub(super) fn depth(&self, lane: Lane) -> usize {
        if self.shape.queued || lane != Lane::Collective { LANE_DEPTH } else { 1 }
    }
}
