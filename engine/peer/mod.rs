//! The peer engine, for processes that share one GPU.
//!
//! Data goes through slots in GPU memory that the ranks share over CUDA IPC, and streams order each
//! other through words in the job's shared memory. The GPU runs one process at a time, and a switch
//! costs more than moving 100 MB. So no kernel waits, and each piece of data needs one switch.

mod channels;
mod choice;
mod collectives;
mod counters;
mod ipc_buffers;

use std::sync::Arc;

use channels::Channels;
pub(crate) use choice::PeerBackend;
use collectives::Rounds;
use counters::{Count, Counters};
use ipc_buffers::IpcBuffers;

use super::{Buffers, Call, Engine, Interrupter, Transfer};
use crate::device::{CopyDirection, Stream};
use crate::error::Result;
use crate::kernels::Reduction;
use crate::tensor::DType;

/// The slots that a rank fills in turn, so that it can fill one while the other is read.
const SLOTS: usize = 2;
const SLOT_BYTES: usize = 4 << 20;

struct PeerEngine {
    counters: Arc<Counters>,
    ipc_buffers: IpcBuffers,
    /// The rounds that the ring's collectives have had.
    rounds: usize,
    channels: Channels,
}

impl PeerEngine {
    /// Runs a collective, unless it is empty or only a copy.
    fn collective(
        &mut self,
        call: &Call<'_>,
        buffers: &Buffers,
        body: impl FnOnce(Rounds<'_>) -> Result<()>,
    ) -> Result<()> {
        let counters = &*self.counters;
        if buffers.count == 0 {
            return Ok(());
        } else if counters.size == 1 {
            return copy(call.stream, buffers.output, buffers.input, buffers.bytes());
        }
        let slots = self.ipc_buffers.obtain(call, None, counters.size * SLOTS * SLOT_BYTES)?;
        // When the hosts wait for each call, the rank that read last still has the GPU. If that
        // is always the first, and it fills first, a pair needs two switches a call instead of three.
        if (counters.position, counters.size) == (1, 2) && call.monitor.calls_in_flight() == 1 {
            Counters::queue(call.stream, &mut [counters.wait(0, Count::Rounds, self.rounds + 1)])?;
        }
        body(Rounds { stream: call.stream, counters, slots, done: &mut self.rounds })
    }
}

// SAFETY: all copies and kernels cover the described elements, on the call's stream.
unsafe impl Engine for PeerEngine {
    fn reduce(
        &mut self,
        call: &Call<'_>,
        buffers: &Buffers,
        reduction: Reduction,
        root: Option<usize>,
    ) -> Result<()> {
        self.collective(call, buffers, |rounds| rounds.reduce(buffers, reduction, root))
    }

    fn reduce_scatter(&mut self, call: &Call<'_>, buffers: &Buffers, reduction: Reduction) -> Result<()> {
        self.collective(call, buffers, |rounds| rounds.reduce_scatter(buffers, reduction))
    }

    fn all_gather(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<()> {
        self.collective(call, buffers, |rounds| rounds.all_gather(buffers))
    }

    fn broadcast(&mut self, call: &Call<'_>, buffers: &Buffers, root: usize) -> Result<()> {
        self.collective(call, buffers, |rounds| rounds.broadcast(buffers, root))
    }

    fn all_to_all(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<bool> {
        self.collective(call, buffers, |rounds| rounds.all_to_all(buffers)).map(|()| true)
    }

    fn exchange(&mut self, call: &Call<'_>, transfers: &[Transfer]) -> Result<()> {
        self.channels.exchange(call, &self.counters, &mut self.ipc_buffers, transfers)
    }

    fn abort(&mut self) {
        self.counters.abort_waits();
    }

    fn interrupter(&self) -> Option<Interrupter> {
        let counters = Arc::clone(&self.counters);
        Some(Box::new(move || counters.abort_waits()))
    }

    fn supports(&self, _: DType, _: Reduction) -> bool {
        true
    }

    fn reduces_in_rank_order(&self) -> bool {
        true
    }
}

fn copy(stream: &Stream, to: u64, from: u64, bytes: usize) -> Result<()> {
    if to == from {
        return Ok(());
    }
    // SAFETY: each side is in a checked buffer or a slot. Pieces are cut by this rank's own counts
    // to the size of a slot, whatever its peers call.
    unsafe { stream.queue()?.copy(to, from, bytes, CopyDirection::Within) }
}
