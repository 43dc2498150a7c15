//! Sends and receives. Each direction between two members is a channel with slots of its own.

use std::collections::{BTreeMap, HashMap};
use std::iter;

use super::counters::{Count, Counters};
use super::{Holdings, SLOT_BYTES, SLOTS, copy};
use crate::device::Stream;
use crate::engine::{Call, Transfer};
use crate::error::Result;

/// Two such slots are the least that CUDA shares.
const SMALLEST_SLOT: usize = 1 << 20;

/// This member's end of a channel. Sends sort first.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct End {
    receives: bool,
    peer: usize,
}

#[derive(Default)]
pub(super) struct Channels {
    /// The pieces that have been queued.
    moved: HashMap<End, usize>,
    /// For an exchange's channels after the first, which takes the call's own stream.
    streams: Vec<Stream>,
}

/// What one exchange moves through one channel.
struct Flow<'a> {
    end: End,
    stream: &'a Stream,
    slots: u64,
    /// The pieces of earlier exchanges.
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
        holdings: &mut Holdings,
        transfers: &[Transfer],
    ) -> Result<()> {
        let ends = cut(transfers, counters.size);
        let Some(others) = ends.len().checked_sub(1) else { return Ok(()) };
        self.streams.resize_with(self.streams.len().max(others), || call.stream.sibling());
        let others = &self.streams[..others];
        let mut flows = Vec::new();
        for ((end, pieces), stream) in ends.into_iter().zip(iter::once(call.stream).chain(others)) {
            let own = counters.position;
            let direction = if end.receives { (end.peer, own) } else { (own, end.peer) };
            let slots = holdings.obtain(call, Some(direction), SLOTS * slot_bytes(counters.size))?;
            let moved = self.moved.entry(end).or_default();
            let before = std::mem::replace(moved, *moved + pieces.len());
            flows.push(Flow { end, stream, slots, before, pieces });
        }

        others.iter().try_for_each(|other| other.wait(&call.stream.mark()?))?;
        for index in 0..flows.iter().map(|flow| flow.pieces.len()).max().unwrap_or(0) {
            flows.iter().try_for_each(|flow| flow.queue_piece(counters, index))?;
        }
        others.iter().try_for_each(|other| call.stream.wait(&other.mark()?))?;
        // A send ends when it is received, so the next finds the slots free, and its rank may exit.
        let sends = flows.iter().filter(|flow| !flow.end.receives);
        let receipts =
            sends.map(|flow| counters.hear(flow.end.peer, Count::Received, flow.before + flow.pieces.len()));
        Counters::queue(call.stream, &mut Vec::from_iter(receipts))
    }
}

/// Each channel's pieces, in their order.
fn cut(transfers: &[Transfer], size: usize) -> BTreeMap<End, Vec<(u64, usize)>> {
    let mut ends = BTreeMap::<_, Vec<_>>::new();
    for transfer in transfers.iter().filter(|transfer| transfer.count > 0) {
        let (bytes, most) = (transfer.bytes(), slot_bytes(size));
        let piece = |offset| (transfer.address + offset as u64, most.min(bytes - offset));
        let end = End { receives: !transfer.sends, peer: transfer.peer };
        ends.entry(end).or_default().extend((0..bytes).step_by(most).map(piece));
    }
    ends
}

impl Flow<'_> {
    fn queue_piece(&self, counters: &Counters, index: usize) -> Result<()> {
        let Some(&(address, bytes)) = self.pieces.get(index) else { return Ok(()) };
        let (stream, peer, number) = (self.stream, self.end.peer, self.before + index + 1);
        let slot = self.slots + (number % SLOTS * slot_bytes(counters.size)) as u64;
        let queue = |operation| Counters::queue(stream, &mut [operation]);
        if self.end.receives {
            queue(counters.hear(peer, Count::Sent, number))?;
            copy(stream, address, slot, bytes)?;
            return queue(counters.tell(peer, Count::Received, number));
        }
        if index >= SLOTS {
            queue(counters.hear(peer, Count::Received, number - SLOTS))?;
        }
        copy(stream, slot, address, bytes)?;
        queue(counters.tell(peer, Count::Sent, number))
    }
}
