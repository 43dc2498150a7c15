//! The fast path for small collectives on two ranks.
//!
//! They take one step, and the general loop over pieces would cost as much again.
//! Safety, throughout: the buffers hold what [`Buffers`] says, and a block fits a slot.

use super::call_slots::{CallSlots, block};
use super::copy::copy_to_output;
use super::reducer::Reducer;
use crate::engine::Buffers;
use crate::error::Result;

/// One call in progress.
pub(super) struct Pair<'a> {
    pub(super) slots: CallSlots<'a>,
    pub(super) step: u64,
}

impl Pair<'_> {
    /// Sends the input's block at index `sent`, if any, and runs `meanwhile` before it waits.
    /// Returns the address of the peer's block, and the result of `meanwhile`.
    #[inline(always)]
    fn swap<T>(
        &self,
        buffers: &Buffers,
        sent: Option<usize>,
        meanwhile: impl FnOnce() -> T,
    ) -> Result<(*mut u8, T)> {
        let (Self { slots, step }, bytes) = (self, buffers.bytes());
        let (own, theirs) = (slots.slot(self.rank(), *step), slots.slot(self.rank() ^ 1, *step));
        if let Some(index) = sent {
            // SAFETY: see the module.
            unsafe {
                slots.layout.stager.stage(block(buffers.input, index, buffers), own.data(bytes), bytes)
            };
        }
        own.stamp.publish(*step, slots.digest(), slots.call.shapes.get().0);
        slots.layout.hints.demote(own, if sent.is_some() { bytes } else { 0 });
        let made = meanwhile();
        slots.wait_for_slot(theirs, *step)?;
        slots.layout.wakeup().notify_all();
        Ok((theirs.data(bytes), made))
    }

    #[inline(always)]
    fn finish(self, buffers: &Buffers) -> Result<()> {
        self.slots.prefetch_slot(self.step + 1, buffers.bytes());
        Ok(())
    }

    #[inline(always)]
    fn rank(&self) -> usize {
        self.slots.layout.rank
    }

    /// The indices of the input's blocks for this rank and for the peer: one block, unless it `splits`.
    #[inline(always)]
    fn blocks(&self, splits: bool) -> (usize, usize) {
        if splits { (self.rank(), self.rank() ^ 1) } else { (0, 0) }
    }

    /// An all-reduce or, if it `splits`, a reduce-scatter.
    #[inline(always)]
    pub(super) fn reduce(self, buffers: &Buffers, reducer: Reducer, splits: bool) -> Result<()> {
        let (kept, sent) = self.blocks(splits);
        let (theirs, kernel) = self.swap(buffers, Some(sent), || reducer.kernel())?;
        let own = block(buffers.input, kept, buffers);
        let sources = if self.rank() == 0 { [own, theirs] } else { [theirs, own] }.map(<*mut u8>::cast_const);
        // SAFETY: see the module.
        unsafe { kernel(&sources, buffers.output as *mut u8, buffers.count) };
        self.finish(buffers)
    }

    /// An all-gather or, if it `splits`, an all-to-all.
    #[inline(always)]
    pub(super) fn gather(self, buffers: &Buffers, splits: bool) -> Result<()> {
        // SAFETY: see the module.
        let place = |from, owner| unsafe {
            copy_to_output(from, block(buffers.output, owner, buffers), buffers.bytes(), false)
        };
        let (kept, sent) = self.blocks(splits);
        let (theirs, ()) =
            self.swap(buffers, Some(sent), || place(block(buffers.input, kept, buffers), self.rank()))?;
        place(theirs, self.rank() ^ 1);
        self.finish(buffers)
    }

    #[inline(always)]
    pub(super) fn broadcast(self, buffers: &Buffers, root: usize) -> Result<()> {
        let is_root = self.rank() == root;
        let (theirs, ()) = self.swap(buffers, is_root.then_some(0), || {})?;
        let from = if is_root { buffers.input as *mut u8 } else { theirs };
        // SAFETY: see the module.
        unsafe { copy_to_output(from, buffers.output as *mut u8, buffers.bytes(), false) };
        self.finish(buffers)
    }
}
