//! Ranks lend each other buffers that lie in their arenas, for the length of one call.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use super::layout::Layout;
use super::meeting::Meeting;
use crate::error::Result;
use crate::shmem::{Location, Mapping, Steps};

/// How many chunks of each peer's arena stay mapped, on average.
const MAPPED_PER_RANK: usize = 8;

/// The addresses of one rank's buffers in this process.
#[derive(Clone, Copy)]
pub(super) struct Lent {
    pub(super) input: u64,
    pub(super) output: u64,
}

#[derive(Default)]
pub(super) struct Loans {
    lent: Vec<Lent>,
    /// Peers' chunks, by their offsets in the job's file.
    chunks: Vec<(u64, Mapping)>,
}

impl Loans {
    /// Every rank's buffers, if all can lend theirs. The input has `bytes[0]`, the output
    /// `bytes[1]`, and a size of 0 keeps a buffer private. A call then finishes with [`end`].
    ///
    /// Finding out takes a step, which a ring is spared until after a rank has first had such buffers.
    pub(super) fn borrow(
        &mut self,
        meeting: Meeting<'_>,
        steps: &mut Steps,
        own: Lent,
        bytes: [usize; 2],
    ) -> Result<Option<&[Lent]>> {
        let (Layout { rank, size, .. }, monitor) = (meeting.layout, meeting.call.monitor);
        let locate = |address, bytes| match bytes {
            0 => Some(Location::default()),
            _ => monitor.arena.locate(address, bytes),
        };
        let offer =
            locate(own.input, bytes[0]).and_then(|input| Some([input, locate(own.output, bytes[1])?]));
        // Whoever starts a later call has awaited the step that is noted here, and so sees the note.
        let (first_offer, step) = (meeting.layout.first_offer(), steps.take(0));
        if !(1..step).contains(&first_offer.load(Relaxed)) {
            if offer.is_some() {
                first_offer.store(step, Relaxed);
                self.lent.reserve(*size);
                self.chunks.reserve((MAPPED_PER_RANK + 2) * size);
            }
            return Ok(None);
        }
        let offer_of =
            |rank| meeting.slot(rank, step).data(size_of::<[Location; 2]>()).cast::<[Location; 2]>();
        // SAFETY: the slot is ours until its stamp, and its data is aligned for words.
        unsafe { offer_of(*rank).write(offer.unwrap_or_default()) };
        meeting.synchronize(steps.take(1))?;
        // SAFETY: every slot of the step has been released.
        let offers = (0..*size).map(|rank| unsafe { offer_of(rank).read() });
        if offers.clone().any(|[input, _]| input == Location::default()) {
            return Ok(None);
        }
        if self.chunks.len() > MAPPED_PER_RANK * size {
            self.chunks.clear();
        }
        self.lent.clear();
        for (owner, [input, output]) in offers.enumerate() {
            let mut reach = |location, bytes| self.reach(meeting, location, bytes);
            let lent = match owner == *rank {
                true => own,
                false => Lent { input: reach(input, bytes[0])?, output: reach(output, bytes[1])? },
            };
            self.lent.push(lent);
        }
        Ok(Some(&self.lent))
    }

    fn reach(&mut self, meeting: Meeting<'_>, location: Location, bytes: usize) -> Result<u64> {
        if bytes == 0 {
            return Ok(0);
        }
        let known = self.chunks.iter().position(|(offset, _)| *offset == location.chunk);
        let index = known.unwrap_or(self.chunks.len());
        if known.is_none() {
            let mapping = meeting.call.monitor.table.file.map(location.chunk, location.chunk_bytes)?;
            self.chunks.push((location.chunk, mapping));
        }
        Ok(self.chunks[index].1.range(location.offset, bytes) as u64)
    }
}

/// Returns once no rank uses another's buffers any more, if all stayed lent for that long.
pub(super) fn end(meeting: Meeting<'_>, steps: &mut Steps) -> Result<()> {
    // With the fence in `recall`: if we worked on buffers that had been taken back, we see that.
    fence(SeqCst);
    if meeting.layout.recalled().load(Relaxed) != 0 {
        // The lender is failing the ring, and this wait ends with its error.
        return meeting.call.wait(|| Ok(false));
    }
    meeting.synchronize(steps.take(1))
}

/// Takes this rank's buffers back after a failure, while a slow peer may still be working on them.
/// `output_bytes` is 0 unless the output was lent.
#[cold]
pub(super) fn recall(meeting: Meeting<'_>, own: Lent, output_bytes: usize) {
    meeting.layout.recalled().store(1, Relaxed);
    fence(SeqCst);
    meeting.call.monitor.arena.withdraw(own.output, output_bytes);
}
