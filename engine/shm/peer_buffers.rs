//! Gives ranks access to each other's buffers for one call, if those lie in the shared-memory arena.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::call_slots::CallSlots;
use super::layout::Layout;
use crate::error::Result;
use crate::shmem::{Location, Mapping, Steps};

/// How many chunks of each peer's arena stay mapped, on average.
const MAPPED_PER_RANK: usize = 8;

/// The addresses of one rank's buffers in this process.
#[derive(Clone, Copy)]
pub(super) struct RankBuffers {
    pub(super) input: u64,
    pub(super) output: u64,
}

#[derive(Default)]
pub(super) struct PeerBuffers {
    ranks: Vec<RankBuffers>,
    /// Peers' chunks, by their offsets in the job's file.
    chunks: Vec<(u64, Mapping)>,
}

impl PeerBuffers {
    /// Maps every rank's buffers, if all lie in the arena. The input has `bytes[0]`, the output
    /// `bytes[1]`, and a size of 0 keeps a buffer private. The call must then end with [`finish`].
    ///
    /// Exchanging the locations takes a step. A ring skips it, and stages its data, up to and
    /// including the first call in which some rank's buffers lie in the arena.
    pub(super) fn map_all(
        &mut self,
        slots: CallSlots<'_>,
        steps: &mut Steps,
        own: RankBuffers,
        bytes: [usize; 2],
    ) -> Result<Option<&[RankBuffers]>> {
        let (Layout { rank, size, .. }, monitor) = (slots.layout, slots.call.monitor);
        let locate = |address, bytes| match bytes {
            0 => Some(Location::default()),
            _ => monitor.arena.locate(address, bytes),
        };
        let locations =
            locate(own.input, bytes[0]).and_then(|input| Some([input, locate(own.output, bytes[1])?]));
        // A rank that starts a later call has waited for this step, and so sees the store below.
        let (first_arena_step, step) = (slots.layout.first_arena_step(), steps.take(0));
        if !(1..step).contains(&first_arena_step.load(Relaxed)) {
            if locations.is_some() {
                first_arena_step.store(step, Relaxed);
                self.ranks.reserve(*size);
                self.chunks.reserve((MAPPED_PER_RANK + 2) * size);
            }
            return Ok(None);
        }
        let locations_of = slots.post(step, locations.unwrap_or_default());
        slots.synchronize(steps.take(1))?;
        let all_locations = (0..*size).map(&locations_of);
        if all_locations.clone().any(|[input, _]| input == Location::default()) {
            return Ok(None);
        }
        if self.chunks.len() > MAPPED_PER_RANK * size {
            self.chunks.clear();
        }
        self.ranks.clear();
        for (owner, [input, output]) in all_locations.enumerate() {
            let mut map = |location, bytes| self.map(slots, location, bytes);
            let buffers = match owner == *rank {
                true => own,
                false => RankBuffers { input: map(input, bytes[0])?, output: map(output, bytes[1])? },
            };
            self.ranks.push(buffers);
        }
        Ok(Some(&self.ranks))
    }

    fn map(&mut self, slots: CallSlots<'_>, location: Location, bytes: usize) -> Result<u64> {
        if bytes == 0 {
            return Ok(0);
        }
        let known = self.chunks.iter().position(|(offset, _)| *offset == location.chunk);
        let index = known.unwrap_or(self.chunks.len());
        if known.is_none() {
            let mapping = slots.call.monitor.table.file.map(location.chunk, location.chunk_bytes)?;
            self.chunks.push((location.chunk, mapping));
        }
        Ok(self.chunks[index].1.range(location.offset, bytes) as u64)
    }
}

/// Returns once no rank uses another's buffers any more. Fails if a rank has revoked its own.
/// `meanwhile` runs once this rank has said that it is done, and so must not use a peer's buffers.
pub(super) fn finish(slots: CallSlots<'_>, steps: &mut Steps, meanwhile: impl FnOnce()) -> Result<()> {
    // Pairs with the fence in `revoke`: if we worked on revoked buffers, we see the flag.
    fence(SeqCst);
    if slots.layout.revoked().load(Relaxed) != 0 {
        // Their owner is failing the ring, and this wait ends with its error.
        return slots.call.wait(|| Ok(false));
    }
    let step = steps.take(1);
    slots.publish(step);
    meanwhile();
    slots.wait_for_peers(step)
}

/// Ends peers' access to this rank's output after a failure, since a slow peer may still write it.
/// `output_bytes` is 0 unless peers write the output.
#[cold]
pub(super) fn revoke(slots: CallSlots<'_>, own: RankBuffers, output_bytes: usize) {
    slots.layout.revoked().store(1, Relaxed);
    fence(SeqCst);
    slots.call.monitor.arena.withdraw(own.output, output_bytes);
}
