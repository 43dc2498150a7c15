//! The shared-memory engine, for ranks on one host's CPUs.
//!
//! Data is staged through a fixed set of slots, so memory does not grow with the message, and a
//! peer touches a caller's buffer only if it lies in the arena. Reductions run in rank order.

mod channels;
mod choice;
mod copy;
mod direct;
mod hints;
mod layout;
mod loans;
mod meeting;
mod pair;
mod reducer;
mod slot;
mod staged;

use std::sync::Arc;

use channels::Channels;
use direct::Direct;
use layout::Layout;
use loans::{Lent, Loans};
use meeting::Meeting;
use pair::Pair;
use reducer::Reducer;
use staged::Staged;

use super::{Backend, Buffers, Call, Engine, Transfer};
use crate::error::{Result, error};
use crate::kernels::Reduction;
use crate::shmem::{SharedFile, Steps};

pub(crate) struct ShmBackend(pub(crate) Arc<SharedFile>);

// SAFETY: it is chosen only for the CPU, and lays its slots out for the size.
unsafe impl Backend for ShmBackend {
    fn unique_id(&self, size: usize) -> Result<Vec<u8>> {
        Ok(self.0.reserve(Layout::bytes(size))?.to_le_bytes().to_vec())
    }

    fn is_shared_memory(&self) -> bool {
        true
    }

    fn connect(&self, _: &Call<'_>, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Engine>> {
        let offset = id.try_into().map_err(|_| error!(Invalid, "the ring's id is not the shm engine's"))?;
        let layout = Layout::open(&self.0, u64::from_le_bytes(offset), rank, size)?;
        let (steps, committed, loans, channels) = Default::default();
        Ok(Box::new(ShmEngine { layout, steps, committed, loans, channels }))
    }
}

struct ShmEngine {
    layout: Layout,
    steps: Steps,
    /// Whether the slots for collectives have memory.
    committed: bool,
    loans: Loans,
    channels: Channels,
}

/// The way that one call's data takes.
enum Route<'a> {
    Staged(Staged<'a>),
    Direct(Direct<'a>),
}

impl ShmEngine {
    #[inline]
    fn commit(&mut self) -> Result<()> {
        if !self.committed {
            self.layout.commit_collectives()?;
            self.committed = true;
        }
        Ok(())
    }

    #[inline(always)]
    fn pair<'a>(&'a mut self, call: &'a Call<'a>, buffers: &Buffers) -> Option<Pair<'a>> {
        let suits = self.committed && choice::is_small_pair(buffers.bytes(), self.layout.size);
        suits.then(|| Pair { step: self.steps.take(1), meeting: Meeting { layout: &self.layout, call } })
    }

    /// Runs `body` on the route that suits a call. Out of line, so that pairs do not pay for it.
    ///
    /// `blocks` is the length of the input and of the output, in units of [`Buffers::bytes`].
    /// Peers need the output only if they `push` into it.
    #[inline(never)]
    fn route(
        &mut self,
        call: &Call<'_>,
        buffers: &Buffers,
        blocks: [usize; 2],
        push: bool,
        body: impl FnOnce(Route<'_>) -> Result<()>,
    ) -> Result<()> {
        let [input_bytes, output_bytes] = blocks.map(|blocks| blocks * buffers.bytes());
        self.commit()?;
        let (steps, meeting) = (&mut self.steps, Meeting { layout: &self.layout, call });
        let own = Lent { input: buffers.input, output: buffers.output };
        let bytes = [input_bytes, if push { output_bytes } else { 0 }];
        let recall = |_: &_| loans::recall(meeting, own, bytes[1]);
        if choice::prefers_loans(input_bytes.max(output_bytes), self.layout.size)
            && let Some(lent) = self.loans.borrow(meeting, steps, own, bytes).inspect_err(recall)?
        {
            return body(Route::Direct(Direct { steps, meeting, lent })).inspect_err(recall);
        }
        body(Route::Staged(Staged { steps, meeting }))
    }
}

// SAFETY: it copies and reduces the described elements, and no peer writes them after a call.
unsafe impl Engine for ShmEngine {
    fn reduce(
        &mut self,
        call: &Call<'_>,
        buffers: &Buffers,
        reduction: Reduction,
        root: Option<usize>,
    ) -> Result<()> {
        let reducer = Reducer::new(buffers.dtype, reduction, self.layout.size);
        if root.is_none()
            && let Some(pair) = self.pair(call, buffers)
        {
            return pair.reduce(buffers, reducer, false);
        }
        self.route(call, buffers, [1, 1], true, |route| match route {
            Route::Staged(staged) => staged.reduce(buffers, reducer, root),
            Route::Direct(direct) => direct.reduce(buffers, reducer, root),
        })
    }

    fn reduce_scatter(&mut self, call: &Call<'_>, buffers: &Buffers, reduction: Reduction) -> Result<()> {
        let reducer = Reducer::new(buffers.dtype, reduction, self.layout.size);
        if let Some(pair) = self.pair(call, buffers) {
            return pair.reduce(buffers, reducer, true);
        }
        self.route(call, buffers, [self.layout.size, 1], false, |route| match route {
            Route::Staged(staged) => staged.reduce_scatter(buffers, reducer),
            Route::Direct(direct) => direct.reduce_scatter(buffers, reducer),
        })
    }

    fn all_gather(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<()> {
        if let Some(pair) = self.pair(call, buffers) {
            return pair.gather(buffers, false);
        }
        self.route(call, buffers, [1, self.layout.size], false, |route| match route {
            Route::Staged(staged) => staged.all_gather(buffers),
            Route::Direct(direct) => direct.gather(buffers, 0),
        })
    }

    fn all_to_all(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<bool> {
        let Layout { rank, size, .. } = self.layout;
        if let Some(pair) = self.pair(call, buffers) {
            return pair.gather(buffers, true).map(|()| true);
        }
        self.route(call, buffers, [size, size], false, |route| match route {
            Route::Staged(staged) => staged.all_to_all(buffers),
            Route::Direct(direct) => direct.gather(buffers, rank),
        })
        .map(|()| true)
    }

    fn broadcast(&mut self, call: &Call<'_>, buffers: &Buffers, root: usize) -> Result<()> {
        if let Some(pair) = self.pair(call, buffers) {
            return pair.broadcast(buffers, root);
        }
        self.route(call, buffers, [1, 1], true, |route| match route {
            Route::Staged(staged) => staged.broadcast(buffers, root),
            Route::Direct(direct) => direct.broadcast(buffers, root),
        })
    }

    fn exchange(&mut self, call: &Call<'_>, transfers: &[Transfer]) -> Result<()> {
        self.channels.exchange(&self.layout, call, transfers)
    }

    fn barrier(&mut self, call: &Call<'_>) -> Result<()> {
        self.commit()?;
        let (meeting, step) = (Meeting { layout: &self.layout, call }, self.steps.take(1));
        meeting.synchronize(step)?;
        meeting.claim_slot(step + 1, 0);
        Ok(())
    }

    /// Nothing runs in the background, and waiting peers see the ring's failure themselves.
    fn abort(&mut self) {}

    fn reduces_in_rank_order(&self) -> bool {
        true
    }

    fn compares_digests(&self) -> bool {
        true
    }
}
