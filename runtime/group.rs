//! Process groups: rings whose calls are asynchronous.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::manager::ContextState;
use super::{CommContext, RingSpec, Runtime};
use crate::comm::{Ring, Task};
use crate::device::AllocatorKind;
use crate::error::{Result, ensure, list};
use crate::kernels::Reduction;
use crate::tensor::{DType, InOut, Shape, Tensor, TensorSpec};

/// A ring whose calls take their tensor, run on the comm stream after the calc stream's earlier
/// work, and return a [`Task`]. It belongs to neither path, so the flag does not affect it.
///
/// A bad argument is refused before the call is queued, and leaves the group usable.
///
/// ```
/// use ringops::{Reduction, Runtime};
///
/// let runtime = Runtime::from_env()?;
/// let group = runtime.new_group(&Vec::from_iter(0..runtime.size()))?;
/// let task = group.all_reduce(runtime.upload(&[1_i32, 2])?, Reduction::Max)?;
/// // Other work overlaps the call here.
/// assert_eq!(task.wait()?.as_slice::<i32>()?, [1, 2]);
/// # Ok::<(), ringops::Error>(())
/// ```
#[derive(Clone)]
pub struct ProcessGroup<'rt>(CommContext<'rt>);

impl Runtime {
    /// Makes a process group of `members`, in that order. They all call this.
    pub fn new_group(&self, members: &[usize]) -> Result<ProcessGroup<'_>> {
        let spec = RingSpec::listed(&self.monitor, format!("the group of ranks {}", list(members)), members)?;
        let state = ContextState::create(self, self.store(), &format!("group/{}", list(members)), &spec)?;
        Ok(ProcessGroup(CommContext { state, runtime: self }))
    }

    /// Makes a group of the members of `ring` that pass the same `color`, ordered by `key` and then
    /// by their old position. All members call this; one that passes no color gets no group.
    pub fn split(&self, ring: &Ring<'_>, color: Option<u32>, key: i64) -> Result<Option<ProcessGroup<'_>>> {
        let own = [color.map_or(-1, i64::from), key];
        let mut all = vec![[0; 2]; ring.size()];
        ring.all_gather((&own, all.as_flattened_mut()))?;
        let mut chosen: Vec<_> =
            all.into_iter().zip(ring.members()).filter(|(choice, _)| choice[0] == own[0]).collect();
        chosen.sort_by_key(|(choice, _)| choice[1]);
        let members: Vec<_> = chosen.into_iter().map(|(_, rank)| rank).collect();
        color.map(|_| self.new_group(&members)).transpose()
    }
}

impl<'rt> ProcessGroup<'rt> {
    /// Its rank, its size, and calls that block.
    pub fn ring(&self) -> Ring<'rt> {
        self.0.ring()
    }

    /// Makes it serve `ring_id` for operators and [`Runtime::ring`], ahead of both paths.
    pub fn register(&self, ring_id: u32) {
        let _replaced = self.0.runtime.groups.borrow_mut().insert(ring_id, Arc::clone(&self.0.state));
    }

    /// As [`Ring::all_reduce`], in place.
    pub fn all_reduce(&self, data: Tensor, reduction: Reduction) -> Result<Task<'rt>> {
        reduction.applied_to(data.dtype())?;
        self.start(None, data, move |ring, data| ring.all_reduce(data, reduction))
    }

    /// As [`Ring::reduce`], in place.
    pub fn reduce(&self, data: Tensor, reduction: Reduction, root: usize) -> Result<Task<'rt>> {
        self.ring().check_member("the root", root)?;
        reduction.applied_to(data.dtype())?;
        self.start(None, data, move |ring, data| ring.reduce(data, reduction, root))
    }

    /// As [`Ring::broadcast`], in place.
    pub fn broadcast(&self, data: Tensor, root: usize) -> Result<Task<'rt>> {
        self.ring().check_member("the root", root)?;
        self.start(None, data, move |ring, data| ring.broadcast(data, root))
    }

    /// Joins all inputs along their first axis.
    pub fn all_gather(&self, input: Tensor) -> Result<Task<'rt>> {
        let shape = input.spec().shape.joined(0, self.ring().size())?;
        self.start_into(input, shape, |ring, data| ring.all_gather(data))
    }

    /// Cuts the reduction along its first axis, and gives each rank its block.
    pub fn reduce_scatter(&self, input: Tensor, reduction: Reduction) -> Result<Task<'rt>> {
        reduction.applied_to(input.dtype())?;
        let shape = input.spec().shape.divided(0, self.ring().size())?;
        self.start_into(input, shape, move |ring, data| {
            data.separate().and_then(|(input, output)| ring.reduce_scatter(input, output, reduction))
        })
    }

    /// As [`Ring::all_to_all`], with blocks along the first axis.
    pub fn all_to_all(&self, input: Tensor) -> Result<Task<'rt>> {
        let shape = input.spec().shape;
        shape.divided(0, self.ring().size())?;
        self.start_into(input, shape, |ring, data| {
            data.separate().and_then(|(input, output)| ring.all_to_all(input, output))
        })
    }

    /// As [`Ring::send`]. The task gives the tensor back.
    pub fn send(&self, data: Tensor, peer: usize) -> Result<Task<'rt>> {
        self.check_peer(peer)?;
        self.start(None, data, move |ring, data| ring.send(*data.input(), peer))
    }

    /// As [`Ring::recv`], into a new tensor.
    pub fn recv(&self, dtype: DType, dims: &[usize], peer: usize) -> Result<Task<'rt>> {
        self.check_peer(peer)?;
        self.start(None, self.allocate(TensorSpec::sized(dtype, dims)?)?, move |ring, data| {
            ring.recv(data.split().1, peer)
        })
    }

    fn check_peer(&self, peer: usize) -> Result<()> {
        ensure!(peer != self.ring().rank(), "the peer, {peer}, is this rank");
        self.ring().check_member("the peer", peer)
    }

    fn allocate(&self, spec: TensorSpec) -> Result<Tensor> {
        Tensor::allocate(self.0.device_context().allocator(AllocatorKind::Device), spec)
    }

    fn start_into(
        &self,
        input: Tensor,
        shape: Shape,
        work: impl Fn(&Ring<'_>, InOut<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Task<'rt>> {
        let output = self.allocate(TensorSpec::new(input.dtype(), shape))?;
        self.start(Some(input), output, work)
    }

    fn start(
        &self,
        input: Option<Tensor>,
        output: Tensor,
        work: impl Fn(&Ring<'_>, InOut<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Task<'rt>> {
        let home = self.0.home();
        home.wait_compute()?;
        Task::start(home, true, input, output, work)
    }
}
