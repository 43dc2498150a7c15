//! Sends and receives. Each direction between two members is a channel with slots of its own.
//!
//! A stream that waits for a peer takes one of its process's 8 hardware queues. Further streams queue behind those.

use std::collections::{BTreeMap, HashMap};
use std::iter;

use super::counters::{Count, Counters};
use super::{IpcBuffers, SLOT_BYTES, SLOTS, copy};
use crate::device::Stream;
use crate::engine::{Call, Transfer};
use crate::error::Result;

/// Two such slots are the least that CUDA shares.
const SMALLEST_SLOT: usize = 1 << 20;

/// This member's end of a channel. Sends sort first.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Endpoint {
    receives: bool,
    peer: usize,
}

#[derive(Default)]
pub(super) struct Channels {
    /// How many pieces have been queued on each.
    moved: HashMap<Endpoint, usize>,
    /// For an exchange's channels after the first, which takes the call's own stream.
    streams: Vec<Stream>,
}

/// What one exchange moves through one channel.
struct ChannelWork<'a> {
    end: Endpoint,
    stream: &'a Stream,
    slots: u64,
    /// How many pieces earlier exchanges have had.
    before: usize,
    /// Each one's address and size.
    pieces: Vec<(u64, usize)>,
}

/// A member's channels to all its peers share the memory that its collectives would take.
fn slot_bytes(size: usize) -> usize {
    (SLOT_BYTES / (size - 1).next_power_of_two()).max(SMALLEST_SLOT)
}

impl Channels {
    /// Each channel gets a stream, since peers may make their sides in any order, one at a time.
    ///
    /// Streams can share a hardware queue, which runs their work in the order queued. So pieces are
    /// queued in turn, sends first: ranks that all make one exchange then get through even so.
    pub(super) fn exchange(
        &mut self,
        call: &Call<'_>,
        counters: &Counters,
        ipc_buffers: &mut IpcBuffers,
        transfers: &[Transfer],
    ) -> Result<()> {
        let ends = cut(transfers, counters.size);
        let Some(others) = ends.len().checked_sub(1) else { return Ok(()) };
        self.streams.resize_with(self.streams.len().max(others), || call.stream.sibling());
        let others = &self.streams[..others];
        let mut channels = Vec::new();
        for ((end, pieces), stream) in ends.into_iter().zip(iter::once(call.stream).chain(others)) {
            let own = counters.position;
            let direction = if end.receives { (end.peer, own) } else { (own, end.peer) };
            let slots = ipc_buffers.obtain(call, Some(direction), SLOTS * slot_bytes(counters.size))?;
            let moved = self.moved.entry(end).or_default();
            let before = std::mem::replace(moved, *moved + pieces.len());
            channels.push(ChannelWork { end, stream, slots, before, pieces });
        }

        others.iter().try_for_each(|other| other.wait(&call.stream.mark()?))?;
        let most_pieces = channels.iter().map(|work| work.pieces.len()).max().unwrap_or(0);
        let queued = (0..most_pieces)
            .try_for_each(|index| channels.iter().try_for_each(|work| work.queue_piece(counters, index)));
        // After a failure too, the call's stream stands for all the work that was queued.
        queued.and(others.iter().try_for_each(|other| call.stream.wait(&other.mark()?)))?;
        // A send ends when it is received, so the next finds the slots free, and its rank may exit.
        let sends = channels.iter().filter(|work| !work.end.receives);
        let receipts =
            sends.map(|work| counters.wait(work.end.peer, Count::Received, work.before + work.pieces.len()));
        Counters::queue(call.stream, &mut Vec::from_iter(receipts))
    }
}

/// Each channel's pieces, in their order.
fn cut(transfers: &[Transfer], size: usize) -> BTreeMap<Endpoint, Vec<(u64, usize)>> {
    let mut ends = BTreeMap::<_, Vec<_>>::new();
    for transfer in transfers.iter().filter(|transfer| transfer.count > 0) {
        let (bytes, most) = (transfer.bytes(), slot_bytes(size));
        let piece = |offset| (transfer.address + offset as u64, most.min(bytes - offset));
        let end = Endpoint { receives: !transfer.sends, peer: transfer.peer };
        ends.entry(end).or_default().extend((0..bytes).step_by(most).map(piece));
    }
    ends
}

impl ChannelWork<'_> {
    fn queue_piece(&self, counters: &Counters, index: usize) -> Result<()> {
        let Some(&(address, bytes)) = self.pieces.get(index) else { return Ok(()) };
        let (stream, peer, number) = (self.stream, self.end.peer, self.before + index + 1);
        let slot = self.slots + (number % SLOTS * slot_bytes(counters.size)) as u64;
        let queue = |operation| Counters::queue(stream, &mut [operation]);
        if self.end.receives {
            queue(counters.wait(peer, Count::Sent, number))?;
            copy(stream, address, slot, bytes)?;
            return queue(counters.signal(peer, Count::Received, number));
        }
        if index >= SLOTS {
            queue(counters.wait(peer, Count::Received, number - SLOTS))?;
        }
        copy(stream, slot, address, bytes)?;
        queue(counters.signal(peer, Count::Sent, number))
    }
}
