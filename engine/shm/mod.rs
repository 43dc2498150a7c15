//! The shared-memory engine, for ranks on one host's CPUs.
//!
//! A collective is a series of *steps*. In each, every rank fills one of its *slots* in shared
//! memory, stamps it with the step's number and the call's digest, and reads its peers' slots. So
//! memory does not grow with the message. If all ranks' buffers lie in the shared-memory arena,
//! peers read and write those directly instead. Large gathers may take the kernel's copy. Reductions run in rank order.

mod call_slots;
mod channels;
mod choice;
mod copy;
mod direct;
mod handover;
mod helpers;
mod hints;
mod idle_cores;
mod kernel_copy;
mod layout;
mod pair;
mod peer_buffers;
mod reducer;
mod slot;
mod staged;
mod trials;

use std::sync::Arc;

use call_slots::CallSlots;
use channels::Channels;
use direct::Direct;
use helpers::Helpers;
use idle_cores::HelperChoice;
use kernel_copy::KernelCopy;
use layout::Layout;
use pair::Pair;
use peer_buffers::{PeerBuffers, RankBuffers};
use reducer::Reducer;
use staged::{Gather, Staged};

use super::{Backend, Buffers, Call, Engine, Transfer};
use crate::error::{Result, error};
use crate::kernels::Reduction;
use crate::shmem::{SharedFile, Steps};
use crate::tensor::DType;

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
        let helpers = HelperChoice::from_env()?;
        let (steps, committed, peer_buffers, kernel_copy, channels) = Default::default();
        Ok(Box::new(ShmEngine { layout, steps, committed, helpers, peer_buffers, kernel_copy, channels }))
    }
}

struct ShmEngine {
    layout: Layout,
    steps: Steps,
    /// Whether the pages of the collectives' slots have been allocated.
    committed: bool,
    helpers: HelperChoice,
    peer_buffers: PeerBuffers,
    kernel_copy: Box<KernelCopy>,
    channels: Channels,
}

/// How one call's data moves: through the slots, or straight between the ranks' buffers.
enum Route<'a> {
    Staged(Staged<'a>, &'a mut KernelCopy),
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
        suits.then(|| Pair { step: self.steps.take(1), slots: CallSlots { layout: &self.layout, call } })
    }

    /// Runs `body` on the route that suits a call. Not inlined, to keep the [`Pair`] path short.
    ///
    /// `blocks` is the length of the input and of the output, in units of [`Buffers::bytes`].
    /// With `peers_write`, the direct route has peers write into this rank's output.
    #[inline(never)]
    fn route(
        &mut self,
        call: &Call<'_>,
        buffers: &Buffers,
        blocks: [usize; 2],
        peers_write: bool,
        body: impl FnOnce(Route<'_>) -> Result<()>,
    ) -> Result<()> {
        let [input_bytes, output_bytes] = blocks.map(|blocks| blocks * buffers.bytes());
        self.commit()?;
        let (steps, slots) = (&mut self.steps, CallSlots { layout: &self.layout, call });
        let larger = input_bytes.max(output_bytes);
        let helpers = &Helpers::for_call(larger, &self.layout.stager, &self.helpers, &call.monitor.table);
        let own = RankBuffers { input: buffers.input, output: buffers.output };
        let bytes = [input_bytes, if peers_write { output_bytes } else { 0 }];
        let revoke = |_: &_| peer_buffers::revoke(slots, own, bytes[1]);
        if choice::prefers_direct(larger, self.layout.size)
            && let Some(ranks) = self.peer_buffers.map_all(slots, steps, own, bytes).inspect_err(revoke)?
        {
            return body(Route::Direct(Direct { steps, slots, helpers, ranks })).inspect_err(revoke);
        }
        body(Route::Staged(Staged { steps, slots, helpers }, &mut self.kernel_copy))
    }

    #[inline(always)]
    fn gather(&mut self, call: &Call<'_>, buffers: &Buffers, gather: Gather) -> Result<()> {
        let Layout { rank, size, .. } = self.layout;
        if let Some(pair) = self.pair(call, buffers) {
            return pair.gather(buffers, gather == Gather::AllToAll);
        }
        self.route(call, buffers, [gather.input_blocks(size), size], false, |route| match route {
            Route::Staged(staged, kernel_copy) if choice::tries_kernel_copy(buffers.bytes(), size) => {
                kernel_copy.gather(staged, buffers, gather)
            }
            Route::Staged(staged, _) => staged.gather(buffers, gather),
            Route::Direct(direct) => direct.gather(buffers, gather.block_for(rank)),
        })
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
            Route::Staged(staged, _) => staged.reduce(buffers, reducer, root),
            Route::Direct(direct) => direct.reduce(buffers, reducer, root),
        })
    }

    fn reduce_scatter(&mut self, call: &Call<'_>, buffers: &Buffers, reduction: Reduction) -> Result<()> {
        let reducer = Reducer::new(buffers.dtype, reduction, self.layout.size);
        if let Some(pair) = self.pair(call, buffers) {
            return pair.reduce(buffers, reducer, true);
        }
        self.route(call, buffers, [self.layout.size, 1], false, |route| match route {
            Route::Staged(staged, _) => staged.reduce_scatter(buffers, reducer),
            Route::Direct(direct) => direct.reduce_scatter(buffers, reducer),
        })
    }

    fn all_gather(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<()> {
        self.gather(call, buffers, Gather::All)
    }

    fn all_to_all(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<bool> {
        self.gather(call, buffers, Gather::AllToAll).map(|()| true)
    }

    fn broadcast(&mut self, call: &Call<'_>, buffers: &Buffers, root: usize) -> Result<()> {
        if let Some(pair) = self.pair(call, buffers) {
            return pair.broadcast(buffers, root);
        }
        self.route(call, buffers, [1, 1], true, |route| match route {
            Route::Staged(staged, _) => staged.broadcast(buffers, root),
            Route::Direct(direct) => direct.broadcast(buffers, root),
        })
    }

    fn exchange(&mut self, call: &Call<'_>, transfers: &[Transfer]) -> Result<()> {
        self.channels.exchange(&self.layout, call, transfers)
    }

    fn barrier(&mut self, call: &Call<'_>) -> Result<()> {
        self.commit()?;
        let (slots, step) = (CallSlots { layout: &self.layout, call }, self.steps.take(1));
        slots.synchronize(step)?;
        slots.prefetch_slot(step + 1, 0);
        Ok(())
    }

    /// Nothing runs in the background, and waiting peers see the ring's failure themselves.
    fn abort(&mut self) {}

    fn supports(&self, _: DType, _: Reduction) -> bool {
        true
    }

    fn reduces_in_rank_order(&self) -> bool {
        true
    }

    fn compares_digests(&self) -> bool {
        true
    }
}
