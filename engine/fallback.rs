//! Supplies the dtypes and reductions that an engine lacks or gets wrong.
//!
//! Such a reduction runs as a [`Pairwise`] exchange with our own kernels, as all do under
//! `FLAGS_deterministic_reduce`. Calls that only move data pass unfamiliar dtypes on as bytes.

use super::pairwise::{Pairwise, Staging};
use super::{Buffers, Call, Engine, Interrupter, Transfer};
use crate::error::Result;
use crate::kernels::{Reduction, blocks};
use crate::tensor::DType;

pub(crate) struct FallbackEngine {
    engine: Box<dyn Engine>,
    members: Vec<usize>,
    position: usize,
    /// Whether every reduction is done here, for the sake of rank order.
    replaces_all: bool,
    /// A kernel that cannot be loaded is an error only for the calls that need it.
    kernels_loaded: Result<()>,
    staging: Staging,
    /// A graph's replay is not ordered after the ring's other calls, so it cannot share their buffer.
    graph_staging: Staging,
}

impl FallbackEngine {
    /// Returns `engine` itself if it needs no help.
    pub(crate) fn wrap(
        engine: Box<dyn Engine>,
        call: &Call<'_>,
        position: usize,
        size: usize,
        in_rank_order: bool,
    ) -> Box<dyn Engine> {
        let replaces_all = in_rank_order && size > 1 && !engine.reduces_in_rank_order();
        let is_complete =
            |dtype| Reduction::ALL.into_iter().all(|reduction| engine.supports(dtype, reduction));
        if !replaces_all && DType::ALL.into_iter().all(is_complete) {
            return engine;
        }
        let kernels_loaded = if size > 1 { blocks::prepare(call.stream) } else { Ok(()) };
        let (members, (staging, graph_staging)) = ((0..size).collect(), Default::default());
        Box::new(Self { engine, members, position, replaces_all, kernels_loaded, staging, graph_staging })
    }

    fn delegates(&self, dtype: DType, reduction: Reduction) -> bool {
        !self.replaces_all && self.engine.supports(dtype, reduction)
    }

    fn reduce_pairwise(
        &mut self,
        call: &Call<'_>,
        buffers: &Buffers,
        reduction: Reduction,
        run: impl FnOnce(Pairwise<'_>, &mut Staging) -> Result<()>,
    ) -> Result<()> {
        if self.members.len() == 1 {
            return self.broadcast(call, buffers, 0);
        }
        if let Err(cause) = &self.kernels_loaded {
            return Err(cause
                .clone()
                .within(format_args!("the {reduction} of {} needs a kernel", buffers.dtype)));
        }
        let exchange = &mut |transfers: &[Transfer]| exchange(&mut *self.engine, call, transfers);
        let staging = if call.stream.is_capturing() { &mut self.graph_staging } else { &mut self.staging };
        run(Pairwise::new(call, &self.members, self.position, exchange), staging)
    }
}

/// An engine that compares digests is one of ours, and needs the real dtype for them.
fn knows(engine: &dyn Engine, dtype: DType) -> bool {
    dtype.is_basic() || engine.compares_digests()
}

/// The buffers of a call that only moves data, as `engine` can take them.
fn movable(engine: &dyn Engine, buffers: &Buffers) -> Buffers {
    if knows(engine, buffers.dtype) {
        *buffers
    } else {
        Buffers { dtype: DType::U8, count: buffers.bytes(), ..*buffers }
    }
}

fn exchange(engine: &mut dyn Engine, call: &Call<'_>, transfers: &[Transfer]) -> Result<()> {
    if transfers.iter().all(|transfer| knows(engine, transfer.dtype)) {
        return engine.exchange(call, transfers);
    }
    let mut transfers = transfers.to_vec();
    for transfer in transfers.iter_mut().filter(|transfer| !knows(engine, transfer.dtype)) {
        (transfer.dtype, transfer.count) = (DType::U8, transfer.bytes());
    }
    engine.exchange(call, &transfers)
}

// SAFETY: it passes on parts of the call's buffers, or of staging memory that outlives the work.
unsafe impl Engine for FallbackEngine {
    fn reduce(
        &mut self,
        call: &Call<'_>,
        buffers: &Buffers,
        reduction: Reduction,
        root: Option<usize>,
    ) -> Result<()> {
        if self.delegates(buffers.dtype, reduction) {
            return self.engine.reduce(call, buffers, reduction, root);
        }
        self.reduce_pairwise(call, buffers, reduction, |pairwise, staging| {
            pairwise.reduce(staging, buffers, reduction, root)
        })
    }

    fn reduce_scatter(&mut self, call: &Call<'_>, buffers: &Buffers, reduction: Reduction) -> Result<()> {
        if self.delegates(buffers.dtype, reduction) {
            return self.engine.reduce_scatter(call, buffers, reduction);
        }
        self.reduce_pairwise(call, buffers, reduction, |pairwise, staging| {
            pairwise.reduce_scatter(staging, buffers, reduction)
        })
    }

    fn all_gather(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<()> {
        self.engine.all_gather(call, &movable(&*self.engine, buffers))
    }

    fn broadcast(&mut self, call: &Call<'_>, buffers: &Buffers, root: usize) -> Result<()> {
        self.engine.broadcast(call, &movable(&*self.engine, buffers), root)
    }

    fn exchange(&mut self, call: &Call<'_>, transfers: &[Transfer]) -> Result<()> {
        exchange(&mut *self.engine, call, transfers)
    }

    fn all_to_all(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<bool> {
        self.engine.all_to_all(call, &movable(&*self.engine, buffers))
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

    fn interrupter(&self) -> Option<Interrupter> {
        self.engine.interrupter()
    }

    fn is_capturable(&self) -> bool {
        self.engine.is_capturable()
    }

    fn compares_digests(&self) -> bool {
        self.engine.compares_digests()
    }
}
