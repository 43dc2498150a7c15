//! The shared-memory engine, for ranks on one host's CPUs.
//!
//! Data is staged through a fixed set of slots, so memory does not grow with the message, and a
//! peer never touches a caller's buffer. Reductions run in rank order.

mod channels;
mod collectives;
mod copy;
mod layout;

use std::sync::Arc;

use channels::Channels;
use collectives::Collectives;
use layout::Layout;

use super::{Backend, Buffers, Call, Engine, Transfer};
use crate::comm::control::JobFile;
use crate::error::{Result, error};
use crate::kernels::Reduction;

pub(crate) struct ShmBackend(pub(crate) Arc<JobFile>);

impl Backend for ShmBackend {
    fn unique_id(&self, size: usize) -> Result<Vec<u8>> {
        Ok(self.0.reserve(Layout::bytes(size))?.to_le_bytes().to_vec())
    }

    fn connect(&self, _: &Call<'_>, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Engine>> {
        let offset = id.try_into().map_err(|_| error!(Invalid, "the ring's id is not the shm engine's"))?;
        let layout = Layout::open(&self.0, u64::from_le_bytes(offset), rank, size)?;
        Ok(Box::new(ShmEngine { layout, collectives: Collectives::default(), channels: Channels::default() }))
    }
}

struct ShmEngine {
    layout: Layout,
    collectives: Collectives,
    channels: Channels,
}

impl Engine for ShmEngine {
    fn reduce(
        &mut self,
        call: &Call<'_>,
        buffers: &Buffers,
        reduction: Reduction,
        root: Option<usize>,
    ) -> Result<()> {
        self.collectives.begin(&self.layout, call)?.reduce(buffers, reduction, root)
    }

    fn reduce_scatter(&mut self, call: &Call<'_>, buffers: &Buffers, reduction: Reduction) -> Result<()> {
        self.collectives.begin(&self.layout, call)?.reduce_scatter(buffers, reduction)
    }

    fn all_gather(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<()> {
        self.collectives.begin(&self.layout, call)?.all_gather(buffers)
    }

    fn broadcast(&mut self, call: &Call<'_>, buffers: &Buffers, root: usize) -> Result<()> {
        self.collectives.begin(&self.layout, call)?.broadcast(buffers, root)
    }

    fn exchange(&mut self, call: &Call<'_>, transfers: &[Transfer]) -> Result<()> {
        self.channels.exchange(&self.layout, call, transfers)
    }

    fn barrier(&mut self, call: &Call<'_>) -> Result<()> {
        self.collectives.begin(&self.layout, call)?.barrier()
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
