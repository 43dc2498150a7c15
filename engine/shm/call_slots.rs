//! The slots as one collective call uses them: in each step, a rank publishes one and reads its peers'.

use super::layout::Layout;
use super::slot::{LINE, Slot};
use crate::engine::{Buffers, Call};
use crate::error::Result;
use crate::shmem::Steps;
use crate::tensor::ShapeCode;

#[derive(Clone, Copy)]
pub(super) struct CallSlots<'a> {
    pub(super) layout: &'a Layout,
    pub(super) call: &'a Call<'a>,
}

impl<'a> CallSlots<'a> {
    #[inline]
    pub(super) fn slot(self, rank: usize, step: u64) -> Slot<'a> {
        self.layout.collective_slot(rank, Steps::slot(step))
    }

    /// The other ranks, from the next one on, so that not all ranks start with the same peer.
    #[inline]
    pub(super) fn peers(self) -> impl Iterator<Item = usize> + Clone {
        let Layout { rank, size, .. } = *self.layout;
        (rank + 1..rank + size).map(move |peer| if peer < size { peer } else { peer - size })
    }

    #[inline]
    pub(super) fn digest(self) -> u64 {
        self.call.digest.unwrap_or(0)
    }

    #[inline]
    pub(super) fn publish(self, step: u64) {
        self.slot(self.layout.rank, step).stamp.publish(step, self.digest(), self.call.shapes.get().0);
    }

    /// Writes `own` to this rank's slot of a step that it has yet to publish. Returns a reader of each rank's
    /// value, for use once that step is over and until this rank publishes the one after next.
    pub(super) fn post<T: Copy>(self, step: u64, own: T) -> impl Fn(usize) -> T + use<'a, T> {
        let place = move |rank| self.slot(rank, step).data(size_of::<T>()).cast::<T>();
        // SAFETY: the slot is ours until its stamp, and its data is aligned for words.
        unsafe { place(self.layout.rank).write(own) };
        // SAFETY: as the contract above says, the slot has been released and is not yet reused.
        move |rank| unsafe { place(rank).read() }
    }

    pub(super) fn have_all_published(self, step: u64) -> bool {
        self.peers().all(|peer| self.slot(peer, step).stamp.shows(step, self.digest()))
    }

    /// Waits for every peer's slot. Waking sleepers only now keeps a fence off the critical path.
    #[inline(always)]
    pub(super) fn wait_for_peers(self, step: u64) -> Result<()> {
        let (digest, mut peers) = (self.digest(), self.peers());
        let mut awaited = peers.next().map(|peer| self.slot(peer, step).stamp);
        self.call.wait_for_all_at(self.layout.wakeup(), || {
            while let Some(stamp) = awaited.filter(|stamp| stamp.shows(step, digest)) {
                self.call.add_shape(ShapeCode(stamp.extra()));
                awaited = peers.next().map(|peer| self.slot(peer, step).stamp);
            }
            awaited.is_none()
        })
    }

    #[inline(always)]
    pub(super) fn wait_for_slot(self, Slot { stamp, .. }: Slot<'_>, step: u64) -> Result<()> {
        let digest = self.digest();
        self.call.wait_at(self.layout.wakeup(), move || stamp.shows(step, digest))?;
        self.call.add_shape(ShapeCode(stamp.extra()));
        Ok(())
    }

    /// Prefetches this rank's slot for `step`, expecting another call of `bytes`.
    #[inline(always)]
    pub(super) fn prefetch_slot(self, step: u64, bytes: usize) {
        self.layout.hints.prefetch(|| self.slot(self.layout.rank, step), bytes);
    }

    /// Publishes this rank's slot and waits for all peers' slots.
    #[inline]
    pub(super) fn synchronize(self, step: u64) -> Result<()> {
        self.publish(step);
        self.wait_for_peers(step)
    }
}

/// A range of bytes in a buffer, and its place in a slot.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    offset: usize,
    slot_offset: usize,
    pub(super) bytes: usize,
}

impl Piece {
    #[inline]
    pub(super) fn whole(bytes: usize) -> Self {
        Self { offset: 0, slot_offset: 0, bytes }
    }

    /// The `index`-th piece when `total` bytes are cut every `stride`; empty past the end.
    #[inline]
    pub(super) fn nth(index: usize, stride: usize, total: usize) -> Self {
        Self { slot_offset: 0, ..Self::whole(total).part(index, stride) }
    }

    /// The same for this piece's bytes, which stay where they are in the slot.
    #[inline]
    pub(super) fn part(self, index: usize, stride: usize) -> Self {
        let skipped = self.bytes.min(index * stride);
        let bytes = stride.min(self.bytes - skipped);
        Self { offset: self.offset + skipped, slot_offset: self.slot_offset + skipped, bytes }
    }

    /// The `index`-th of `count` parts, which meet on cache lines.
    #[inline]
    pub(super) fn share(self, index: usize, count: usize) -> Self {
        self.part(index, self.bytes.div_ceil(count).next_multiple_of(LINE))
    }

    #[inline]
    pub(super) fn of(self, address: u64) -> *mut u8 {
        (address as *mut u8).wrapping_add(self.offset)
    }

    /// Its address in a slot whose data starts at `start`.
    #[inline]
    pub(super) fn in_slot(self, start: *mut u8) -> *mut u8 {
        start.wrapping_add(self.slot_offset)
    }
}

/// The address of a buffer's `index`-th block.
#[inline(always)]
pub(super) fn block(address: u64, index: usize, buffers: &Buffers) -> *mut u8 {
    (address as *mut u8).wrapping_add(index * buffers.bytes())
}
