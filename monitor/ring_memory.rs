//! Where a ring's first failure, its members and their lanes lie in the job's file.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::cells::{ErrorCell, SharedText};
use super::history::History;
use super::lanes::Log;
use super::{LANE_DEPTH, Lane, RankTable};
use crate::error::{Result, error};
use crate::shmem::{Region, Shareable};

#[repr(C, align(128))]
struct Head {
    failure: ErrorCell,
    /// In a job on several hosts: whether the relay has the ring on its list, and its name for messages.
    is_listed: AtomicU32,
    name: SharedText<180>,
    /// How many of the members' lanes of collectives have memory on this host, and of their histories.
    committed: [AtomicU64; 2],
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
    /// The index of the lane that it last opened, plus one. Each lane names the one opened before.
    newest_lane: AtomicU32,
    /// Grows while a long transfer of its moves bytes.
    pub(super) data_progress: AtomicU64,
}
// SAFETY: only atomics.
unsafe impl Shareable for Member {}

/// What is needed to map a ring's memory.
#[derive(Clone, Copy)]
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
    /// They follow from the shape, and every call needs them.
    logs_offset: usize,
    histories_offset: usize,
}

impl RingShape {
    const MEMBERS: usize = Region::HEAD + size_of::<Head>();

    fn logs_offset(size: usize) -> usize {
        (Self::MEMBERS + size * size_of::<Member>()).next_multiple_of(align_of::<Log>())
    }

    /// As one word. An offset's low 16 bits are 0.
    pub(super) fn pack(self) -> u64 {
        self.offset | (self.size as u64) << 1 | u64::from(self.queued)
    }

    pub(super) fn unpack(packed: u64) -> Self {
        Self { offset: packed & !0xffff, size: usize::from(packed as u16 >> 1), queued: packed & 1 == 1 }
    }

    /// What to reserve for a ring. Only the lanes in use take memory.
    pub(crate) fn bytes(size: usize) -> usize {
        Self::histories_offset(size) + size * size_of::<History>()
    }

    fn histories_offset(size: usize) -> usize {
        Self::logs_offset(size) + size * Lane::count(size) * size_of::<Log>()
    }
}

impl RingMemory {
    pub(super) fn open(table: &RankTable, shape: RingShape) -> Result<Self> {
        let RingShape { offset, size, .. } = shape;
        // The relay's list holds it too.
        let holders = size + usize::from(table.spans_hosts());
        let (logs_offset, histories_offset) =
            (RingShape::logs_offset(size), RingShape::histories_offset(size));
        let region = Region::open(&table.file, offset, RingShape::bytes(size), logs_offset, holders)?;
        Ok(Self { shape, region, logs_offset, histories_offset })
    }

    /// For the relay, which is no member.
    pub(super) fn observe(table: &RankTable, shape: RingShape) -> Result<Self> {
        let mut memory = Self::open(table, shape)?;
        memory.region.set_observer();
        Ok(memory)
    }

    /// Has the relay send the claim that this rank has made, and from then on its lanes.
    pub(super) fn replicate(&self, table: &RankTable, name: &str) -> Result<()> {
        if table.spans_hosts() {
            let head = self.region.at::<Head>(Region::HEAD);
            if head.is_listed.swap(1, Relaxed) == 0 {
                head.name.write(name);
                table.list_ring(self.shape)?;
            }
            table.announce_member();
        }
        Ok(())
    }

    pub(super) fn name(&self) -> String {
        self.region.at::<Head>(Region::HEAD).name.read()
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
        // The lanes of collectives lie together, since a member reads them all.
        self.logs_offset + (lane.index() * self.shape.size + position) * size_of::<Log>()
    }

    #[inline]
    pub(super) fn log(&self, position: usize, lane: Lane) -> &Log {
        self.region.at(self.log_offset(position, lane))
    }

    #[inline]
    pub(super) fn history(&self, position: usize) -> &History {
        self.region.at(self.history_offset(position))
    }

    #[inline]
    fn history_offset(&self, position: usize) -> usize {
        self.histories_offset + position * size_of::<History>()
    }

    /// The history that goes with a lane.
    pub(super) fn history_of(&self, position: usize, lane: Lane) -> Option<&History> {
        (lane == Lane::Collective).then(|| self.history(position))
    }

    /// Backs a member's history with memory, before its first use.
    pub(super) fn commit_history(&self, position: usize) -> Result<()> {
        self.region.commit(self.history_offset(position), size_of::<History>())
    }

    /// Backs all members' lanes of collectives and their histories with memory, before their first use.
    pub(super) fn commit_collectives(&self) -> Result<()> {
        let ([lanes, histories], size) = (&self.region.at::<Head>(Region::HEAD).committed, self.shape.size);
        let bytes = Log::bytes(self.depth(Lane::Collective));
        self.region
            .commit_together(lanes, size, |position| (self.log_offset(position, Lane::Collective), bytes))?;
        self.region.commit_together(histories, size, |position| {
            (self.history_offset(position), size_of::<History>())
        })
    }

    /// Backs a lane with memory, before its first use.
    pub(super) fn commit(&self, position: usize, lane: Lane) -> Result<()> {
        self.region.commit(self.log_offset(position, lane), Log::bytes(self.depth(lane)))
    }

    /// Adds a committed lane to the member's [open ones](Self::open_lanes). Call it once for each.
    pub(super) fn list_lane(&self, position: usize, lane: Lane) {
        let _always = self.member(position).newest_lane.fetch_update(Release, Relaxed, |previous| {
            self.log(position, lane).previous_lane.store(previous, Relaxed);
            Some(lane.index() as u32 + 1)
        });
    }

    /// The lanes that a member on this host has used, newest first.
    pub(super) fn open_lanes(&self, position: usize) -> impl Iterator<Item = Lane> {
        let lane = |word: &AtomicU32| (word.load(Acquire) as usize).checked_sub(1).map(Lane::from_index);
        let previous = move |&newer: &Lane| lane(&self.log(position, newer).previous_lane);
        std::iter::successors(lane(&self.member(position).newest_lane), previous)
    }

    /// A blocking collective finishes before the next is posted, so it can stay in one cache line.
    #[inline]
    pub(super) fn depth(&self, lane: Lane) -> usize {
        if self.shape.queued || lane != Lane::Collective { LANE_DEPTH } else { 1 }
    }
}
