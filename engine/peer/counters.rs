//! A ring's part of the job's shared memory: how far each stream has come, and where the slots are.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::SLOTS;
use crate::device::Stream;
use crate::device::cuda::{CudaDevice, CudaStream, MemOp, RegisteredMemory};
use crate::error::Result;
use crate::shmem::{Region, Shareable, SharedFile};

/// One member's stream writes it, and another's waits for it, as one word of 64 bits.
///
/// The number `n` is stored as bit `n % 32` of `count`. That is enough, since the writer is never
/// [`SLOTS`] ahead of a wait. A wait for any of several bits can then include `aborted`, which only
/// the waiter's host sets, so that no write that is still queued can undo it.
#[repr(C, align(8))]
struct Counter {
    count: AtomicU32,
    aborted: AtomicU32,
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

/// The IPC handle of some slots. The member that sets `claimed` allocates them, and then sets `ready`.
#[repr(C)]
pub(super) struct IpcExport {
    pub(super) claimed: AtomicU32,
    pub(super) ready: AtomicU32,
    pub(super) handle: [AtomicU64; 8],
}

#[repr(C)]
pub(super) struct Header {
    collectives: IpcExport,
    /// How many members have closed the others' memory for good.
    pub(super) closed: AtomicU32,
}
// SAFETY: only atomics.
unsafe impl Shareable for Header {}

/// The counters that one member writes for another, and the slots of its sends to that member.
#[repr(C)]
struct DirectionState {
    counters: [Counter; 3],
    channel: IpcExport,
}
// SAFETY: only atomics.
unsafe impl Shareable for DirectionState {}

/// The positions of a sender and its receiver.
pub(super) type Direction = (usize, usize);

pub(super) struct Counters {
    pub(super) position: usize,
    pub(super) size: usize,
    /// Before `region`, which must outlive it.
    pages: RegisteredMemory,
    region: Region,
}

impl Counters {
    const DIRECTIONS: usize = Region::HEAD + size_of::<Header>();

    pub(super) fn bytes(size: usize) -> usize {
        (Self::DIRECTIONS + size * size * size_of::<DirectionState>())
            .next_multiple_of(rustix::param::page_size())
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

    pub(super) fn header(&self) -> &Header {
        self.region.at(Region::HEAD)
    }

    fn state_offset(&self, (from, to): Direction) -> usize {
        assert!(from < self.size && to < self.size);
        Self::DIRECTIONS + (to * self.size + from) * size_of::<DirectionState>()
    }

    fn state(&self, direction: Direction) -> &DirectionState {
        self.region.at(self.state_offset(direction))
    }

    /// The handle of a channel's slots. Without a channel, that of the collectives' slots.
    pub(super) fn export(&self, channel: Option<Direction>) -> &IpcExport {
        channel.map_or(&self.header().collectives, |direction| &self.state(direction).channel)
    }

    fn address(&self, direction: Direction, count: Count) -> u64 {
        let counter = offset_of!(DirectionState, counters) + count as usize * size_of::<Counter>();
        self.pages.device_address + (self.state_offset(direction) + counter) as u64
    }

    /// Signals to `peer` that our `count` has reached `number`.
    pub(super) fn signal(&self, peer: usize, count: Count, number: usize) -> MemOp {
        MemOp::write(self.address((self.position, peer), count), bit(number))
    }

    /// Waits until the `count` of `peer` has reached `number`, or the ring is aborted.
    pub(super) fn wait(&self, peer: usize, count: Count, number: usize) -> MemOp {
        let reached = (number..number + SLOTS).fold(0, |bits, number| bits | bit(number));
        MemOp::wait_for_any(self.address((peer, self.position), count), 1 << 32 | u64::from(reached))
    }

    /// Queues what [`Self::signal`] and [`Self::wait`] have made.
    pub(super) fn queue(stream: &Stream, operations: &mut [MemOp]) -> Result<()> {
        // SAFETY: their addresses are those of counters.
        unsafe { stream.native::<CudaStream>()?.queue_mem_ops(operations) }
    }

    /// Lets this member's streams pass all their waits, now and later. It makes no CUDA call.
    pub(super) fn abort_waits(&self) {
        for counter in self.peers().flat_map(|peer| &self.state((peer, self.position)).counters) {
            counter.aborted.store(1, Release);
        }
    }
}

fn bit(number: usize) -> u32 {
    1 << (number % 32)
}
