//! `FLAGS_deterministic_reduce`: an engine's own reductions give way to a [`Team`] of all members.

use super::team::{Staging, Team};
use super::{Buffers, Call, Engine, Transfer};
use crate::error::Result;
use crate::flags::Flag;
use crate::kernels::{Reduction, blocks};

pub(crate) struct RankOrder {
    engine: Box<dyn Engine>,
    members: Vec<usize>,
    position: usize,
    staging: Staging,
}

impl RankOrder {
    /// Returns `engine` itself if it already reduces in rank order.
    pub(crate) fn impose(
        mut engine: Box<dyn Engine>,
        call: &Call<'_>,
        position: usize,
        size: usize,
    ) -> Result<Box<dyn Engine>> {
        if size == 1 || engine.reduces_in_rank_order() {
            return Ok(engine);
        }
        if let Err(cause) = blocks::prepare(call.stream) {
            call.monitor.spawn_cleanup(move || engine.abort());
            return Err(cause.within(Flag::DeterministicReduce.name()));
        }
        Ok(Box::new(Self { engine, members: (0..size).collect(), position, staging: Staging::default() }))
    }
}

// SAFETY: it passes on parts of the call's buffers, or of temporaries that outlive the work.
unsafe impl Engine for RankOrder {
    fn reduce(
        &mut self,
        call: &Call<'_>,
        buffers: &Buffers,
        reduction: Reduction,
        root: Option<usize>,
    ) -> Result<()> {
        let exchange = &mut |transfers: &[Transfer]| self.engine.exchange(call, transfers);
        let team = Team::new(call.stream, &self.members, self.position, exchange);
        team.reduce(&mut self.staging, buffers, reduction, root)
    }

    fn reduce_scatter(&mut self, call: &Call<'_>, buffers: &Buffers, reduction: Reduction) -> Result<()> {
        let exchange = &mut |transfers: &[Transfer]| self.engine.exchange(call, transfers);
        let team = Team::new(call.stream, &self.members, self.position, exchange);
        team.reduce_scatter(&mut self.staging, buffers, reduction)
    }

    fn all_gather(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<()> {
        self.engine.all_gather(call, buffers)
    }

    fn broadcast(&mut self, call: &Call<'_>, buffers: &Buffers, root: usize) -> Result<()> {
        self.engine.broadcast(call, buffers, root)
    }

    fn exchange(&mut self, call: &Call<'_>, transfers: &[Transfer]) -> Result<()> {
        self.engine.exchange(call, transfers)
    }

    fn all_to_all(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<bool> {
        self.engine.all_to_all(call, buffers)
    }

    fn barrier(&mut self, call: &Call<'_>) -> Result<()> {
        self.engine.barrier(call)
    }

    fn poll(&mut self) -> Result<()> {
        self.engine.poll()
    }

    fn abort(&mut self) {
        self.engine.abort();
    }

    fn compares_digests(&self) -> bool {
        self.engine.compares_digests()
    }
}
