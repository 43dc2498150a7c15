//! A ring's part of the job's shared memory: how far each stream has come, and where the slots are.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::SLOTS;
use crate::device::Stream;
use crate::device::cuda::{CudaDevice, CudaStream, Registered, WordOperation};
use crate::error::Result;
use crate::shmem::{Region, Shareable, SharedFile};

/// One member's stream writes it, and another's waits for it, as one word of 64 bits.
///
/// A count is one bit of `count`, which goes round: the writer is never [`SLOTS`] ahead of a wait.
/// That leaves `ended` to the waiter's host, where no write that is still queued can undo it.
#[repr(C, align(8))]
struct Counter {
    count: AtomicU32,
    ended: AtomicU32,
}

/// What a counter counts, from 1.
#[derive(Clone, Copy)]
pub(super) enum Count {
    /// The rounds of collectives that the writer has filled its slot for.
    Rounds,
    /// The pieces that the writer has sent to the waiter.
    Sent,
    /// The pieces that the writer has received from the waiter.
    Received,
}

/// Where some members find their slots.
#[repr(C)]
pub(super) struct Posting {
    pub(super) claimed: AtomicU32,
    pub(super) ready: AtomicU32,
    pub(super) handle: [AtomicU64; 8],
}

#[repr(C)]
pub(super) struct Head {
    collectives: Posting,
    /// How many members have closed the others' memory for good.
    pub(super) closed: AtomicU32,
}
// SAFETY: only atomics.
unsafe impl Shareable for Head {}

/// What goes from one member to another.
#[repr(C)]
struct Link {
    counters: [Counter; 3],
    channel: Posting,
}
// SAFETY: only atomics.
unsafe impl Shareable for Link {}

/// The positions of a sender and its receiver.
pub(super) type Direction = (usize, usize);

pub(super) struct Counters {
    pub(super) position: usize,
    pub(super) size: usize,
    /// Before `region`, which must outlive it.
    pages: Registered,
    region: Region,
}

impl Counters {
    const LINKS: usize = Region::HEAD + size_of::<Head>();

    pub(super) fn bytes(size: usize) -> usize {
        (Self::LINKS + size * size * size_of::<Link>()).next_multiple_of(rustix::param::page_size())
    }

    pub(super) fn open(
        gpu: &CudaDevice,
        file: &Arc<SharedFile>,
        offset: u64,
        position: usize,
        size: usize,
    ) -> Result<Self> {
        let bytes = Self::bytes(size);
        let region = Region::open(file, offset, bytes, bytes, size)?;
        // SAFETY: the region is dropped later.
        let pages = unsafe { gpu.register(region.range(0, bytes), bytes) }?;
        Ok(Self { position, size, pages, region })
    }

    pub(super) fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.position).chain(self.position + 1..self.size)
    }

    pub(super) fn head(&self) -> &Head {
        self.region.at(Region::HEAD)
    }

    fn link_offset(&self, (from, to): Direction) -> usize {
        assert!(from < self.size && to < self.size);
        Self::LINKS + (to * self.size + from) * size_of::<Link>()
    }

    fn link(&self, direction: Direction) -> &Link {
        self.region.at(self.link_offset(direction))
    }

    /// That of a channel, or else of the collectives.
    pub(super) fn posting(&self, channel: Option<Direction>) -> &Posting {
        channel.map_or(&self.head().collectives, |direction| &self.link(direction).channel)
    }

    fn address(&self, direction: Direction, count: Count) -> u64 {
        let counter = offset_of!(Link, counters) + count as usize * size_of::<Counter>();
        self.pages.address + (self.link_offset(direction) + counter) as u64
    }

    /// Tells `peer` that our `count` has reached `number`.
    pub(super) fn tell(&self, peer: usize, count: Count, number: usize) -> WordOperation {
        WordOperation::write(self.address((self.position, peer), count), bit(number))
    }

    /// Waits until the `count` of `peer` has reached `number`, or waits have been ended.
    pub(super) fn hear(&self, peer: usize, count: Count, number: usize) -> WordOperation {
        let reached = (number..number + SLOTS).fold(0, |bits, number| bits | bit(number));
        WordOperation::wait_for_any(self.address((peer, self.position), count), 1 << 32 | u64::from(reached))
    }

    /// Queues what [`Self::tell`] and [`Self::hear`] have made.
    pub(super) fn queue(stream: &Stream, operations: &mut [WordOperation]) -> Result<()> {
        // SAFETY: their addresses are those of counters.
        unsafe { stream.native::<CudaStream>()?.operate(operations) }
    }

    /// Lets this member's streams pass all their waits, now and later. It makes no CUDA call.
    pub(super) fn end_waits(&self) {
        for counter in self.peers().flat_map(|peer| &self.link((peer, self.position)).counters) {
            counter.ended.store(1, Release);
        }
    }
}

fn bit(number: usize) -> u32 {
    1 << (number % 32)
}
