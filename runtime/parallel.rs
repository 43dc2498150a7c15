//! Paddle's `ParallelContext`: rings for eager data-parallel code.

#![forbid(unsafe_code)]

use super::Runtime;
use crate::comm::RingSpec;
use crate::comm::check_position;
use crate::comm::{CommHandle, Task};
use crate::device::{DeviceContext, Place};
use crate::error::{Result, count_of_ranks, ensure};
use crate::kernels::Reduction;
use crate::monitor::Label;
use crate::tensor::Tensor;

/// Who takes part in a [`ParallelContext`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ParallelStrategy {
    /// The number of ranks.
    pub nranks: usize,
    /// This rank's position among them.
    pub local_rank: usize,
    /// A label for each, in order. Nothing listens on them; they tell disjoint contexts apart, and
    /// may be left empty when there is only one.
    pub trainer_endpoints: Vec<String>,
    /// How many rings [`ParallelContext::init`] makes.
    pub nrings: u32,
}

impl ParallelStrategy {
    /// A strategy with one ring and no endpoints.
    pub fn new(nranks: usize, local_rank: usize) -> Self {
        Self { nranks, local_rank, trainer_endpoints: Vec::new(), nrings: 1 }
    }
}

/// Rings over one set of ranks, with explicit control of their streams. They live where the flag
/// points, so operators can use them too.
///
/// ```
/// use ringops::{ParallelContext, ParallelStrategy, Runtime};
///
/// let runtime = Runtime::from_env()?;
/// let strategy = ParallelStrategy::new(runtime.size(), runtime.rank());
/// let context = ParallelContext::new(&runtime, strategy, runtime.place())?;
/// context.init()?;
///
/// let gradients = runtime.upload(&[0.5_f32; 1024])?;
/// context.wait_compute(0)?; // ring 0's comm stream waits for the work that makes the gradients
/// let task = context.all_reduce_by_stream(gradients, 0, false)?;
/// // The rest of the backward pass overlaps the sum here.
/// let gradients = task.join_calc_stream()?;
/// assert_eq!(runtime.download(&gradients)?.as_slice::<f32>()?[0], 0.5 * runtime.size() as f32);
/// # Ok::<(), ringops::Error>(())
/// ```
pub struct ParallelContext<'rt> {
    runtime: &'rt Runtime,
    strategy: ParallelStrategy,
}

impl<'rt> ParallelContext<'rt> {
    /// Makes `place`, which must be of the runtime's kind, the runtime's place.
    pub fn new(runtime: &'rt Runtime, strategy: ParallelStrategy, place: Place) -> Result<Self> {
        let (endpoints, nranks) = (strategy.trainer_endpoints.len(), strategy.nranks);
        check_position(&runtime.monitor, strategy.local_rank, nranks)?;
        ensure!(strategy.nrings > 0, "the strategy has no rings");
        ensure!(
            endpoints == 0 || endpoints == nranks,
            "the strategy has {endpoints} endpoints for {}",
            count_of_ranks(nranks)
        );
        ensure!(
            runtime.place().with_index(place.index()) == place,
            "a runtime on {} cannot use {place}",
            runtime.place()
        );
        runtime.select_device(place.index())?;
        Ok(Self { runtime, strategy })
    }

    /// Makes rings 0 to `nrings - 1`. All ranks call this.
    pub fn init(&self) -> Result<()> {
        (0..self.strategy.nrings).try_for_each(|ring_id| self.init_with_ring_id(ring_id))
    }

    /// Makes one ring; the first rank broadcasts its id through the job's store.
    pub fn init_with_ring_id(&self, ring_id: u32) -> Result<()> {
        let spec =
            RingSpec::unlisted(format!("ring {ring_id}"), self.strategy.local_rank, self.strategy.nranks);
        self.runtime.make_ring(ring_id, &self.strategy.trainer_endpoints.join(","), &spec)
    }

    fn handle(&self, ring_id: u32) -> Result<CommHandle> {
        self.runtime.resolve(ring_id, &Label::default())
    }

    /// Sums `data` over the ring, in place. On the comm stream it waits for nothing: call
    /// [`ParallelContext::wait_compute`] first if the calc stream is still producing the data.
    #[track_caller]
    pub fn all_reduce_by_stream(
        &self,
        data: Tensor,
        ring_id: u32,
        use_calc_stream: bool,
    ) -> Result<Task<'static>> {
        Task::start(self.handle(ring_id)?, !use_calc_stream, None, data, |ring, data| {
            ring.all_reduce(data, Reduction::Sum)
        })
    }

    /// Gives every rank the first rank's `data`, on the comm stream, after the calc stream's work.
    #[track_caller]
    pub fn broadcast(&self, data: Tensor, ring_id: u32) -> Result<Task<'static>> {
        self.wait_compute(ring_id)?;
        Task::start(self.handle(ring_id)?, true, None, data, |ring, data| ring.broadcast(data, 0))
    }

    /// The ring's comm stream, with the allocators of its place.
    pub fn device_context(&self, ring_id: u32) -> Result<DeviceContext> {
        Ok(DeviceContext::new(self.handle(ring_id)?.comm_stream().clone()))
    }

    /// Makes the ring's comm stream wait for the calc stream. Does not block the host.
    pub fn wait_compute(&self, ring_id: u32) -> Result<()> {
        self.handle(ring_id)?.wait_compute()
    }

    /// Makes the calc stream wait for the ring's comm stream. It blocks the host only on the CPU,
    /// where the host is the calc stream.
    pub fn wait_comm(&self, ring_id: u32) -> Result<()> {
        self.handle(ring_id)?.wait_comm()
    }

    /// Blocks the host until the calc stream is idle.
    pub fn synchronize_compute(&self) -> Result<()> {
        self.runtime.synchronize()
    }
}
