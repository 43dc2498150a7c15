//! Process groups: rings whose calls are asynchronous.

#![forbid(unsafe_code)]

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, Weak};

use super::Runtime;
use super::manager::Context;
use super::resolver::RingStores;
use crate::comm::{Ring, RingSpec, Task};
use crate::device::{AllocatorKind, lock};
use crate::error::{Result, ensure, list};
use crate::kernels::Reduction;
use crate::monitor::Site;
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
pub struct ProcessGroup<'rt> {
    context: Arc<Context>,
    /// Where it registers itself. The group may outlive the runtime that owns them.
    stores: Weak<Mutex<RingStores>>,
    lifetime: PhantomData<&'rt ()>,
}

impl Runtime {
    /// Makes a process group of `members`, in that order. They all call this.
    #[track_caller]
    pub fn new_group(&self, members: &[usize]) -> Result<ProcessGroup<'static>> {
        let _site = Site::here().enter();
        let spec = RingSpec::listed(&self.monitor, format!("the group of ranks {}", list(members)), members)?;
        let context = Context::create(self, self.store(), &format!("group/{}", list(members)), &spec)?;
        Ok(ProcessGroup::new(self, context))
    }

    /// Makes a group of the members of `ring` that pass the same `color`, ordered by `key` and then
    /// by their old position. All members call this; one that passes no color gets no group.
    ///
    /// ```
    /// use ringops::{Reduction, Runtime};
    ///
    /// let runtime = Runtime::from_env()?;
    /// let color = Some(runtime.rank() as u32 % 2);
    /// let group = runtime.split(&runtime.world()?, color, 0)?.unwrap();
    /// let task = group.all_reduce(runtime.upload(&[1_i64])?, Reduction::Sum)?;
    /// assert_eq!(task.wait()?.as_slice::<i64>()?, [group.ring().size() as i64]);
    ///
    /// group.register(5);
    /// assert_eq!(runtime.ring(5)?.members(), group.ring().members());
    /// # Ok::<(), ringops::Error>(())
    /// ```
    #[track_caller]
    pub fn split(
        &self,
        ring: &Ring<'_>,
        color: Option<u32>,
        key: i64,
    ) -> Result<Option<ProcessGroup<'static>>> {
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

impl ProcessGroup<'_> {
    pub(super) fn new(runtime: &Runtime, context: Arc<Context>) -> Self {
        Self { context, stores: Arc::downgrade(&runtime.rings), lifetime: PhantomData }
    }

    /// Its rank, its size, and calls that block.
    pub fn ring(&self) -> Ring<'static> {
        Ring::blocking(self.context.handle.clone())
    }

    /// Makes it serve `ring_id` for operators and [`Runtime::ring`], ahead of both paths, until
    /// [`Runtime::destroy_ring`].
    pub fn register(&self, ring_id: u32) {
        if let Some(stores) = self.stores.upgrade() {
            let _replaced = lock(&stores).groups.insert(ring_id, self.context.handle.clone());
        }
    }

    /// As [`Ring::all_reduce`], in place.
    #[track_caller]
    pub fn all_reduce(&self, data: Tensor, reduction: Reduction) -> Result<Task<'static>> {
        reduction.applied_to(data.dtype())?;
        self.start(None, data, move |ring, data| ring.all_reduce(data, reduction))
    }

    /// As [`Ring::reduce`], in place.
    #[track_caller]
    pub fn reduce(&self, data: Tensor, reduction: Reduction, root: usize) -> Result<Task<'static>> {
        self.ring().check_member("the root", root)?;
        reduction.applied_to(data.dtype())?;
        self.start(None, data, move |ring, data| ring.reduce(data, reduction, root))
    }

    /// As [`Ring::broadcast`], in place.
    #[track_caller]
    pub fn broadcast(&self, data: Tensor, root: usize) -> Result<Task<'static>> {
        self.ring().check_member("the root", root)?;
        self.start(None, data, move |ring, data| ring.broadcast(data, root))
    }

    /// Joins all inputs along their first axis.
    #[track_caller]
    pub fn all_gather(&self, input: Tensor) -> Result<Task<'static>> {
        let shape = input.spec().shape.joined(0, self.ring().size())?;
        self.start_into(input, shape, |ring, data| ring.all_gather(data))
    }

    /// Cuts the reduction along its first axis, and gives each rank its block.
    #[track_caller]
    pub fn reduce_scatter(&self, input: Tensor, reduction: Reduction) -> Result<Task<'static>> {
        reduction.applied_to(input.dtype())?;
        let shape = input.spec().shape.divided(0, self.ring().size())?;
        self.start_into(input, shape, move |ring, data| {
            data.separate().and_then(|(input, output)| ring.reduce_scatter(input, output, reduction))
        })
    }

    /// As [`Ring::all_to_all`], with blocks along the first axis.
    #[track_caller]
    pub fn all_to_all(&self, input: Tensor) -> Result<Task<'static>> {
        let shape = input.spec().shape;
        shape.divided(0, self.ring().size())?;
        self.start_into(input, shape, |ring, data| {
            data.separate().and_then(|(input, output)| ring.all_to_all(input, output))
        })
    }

    /// As [`Ring::all_to_all_ragged`].
    #[track_caller]
    pub fn all_to_all_ragged(
        &self,
        input: Tensor,
        send_rows: &[usize],
        recv_rows: &[usize],
    ) -> Result<Task<'static>> {
        self.ring().cut(&input.view(), send_rows)?;
        ensure!(recv_rows.len() == send_rows.len(), "{recv_rows:?} is not one row count for each rank");
        let (own, rows) = (self.ring().rank(), [send_rows.to_vec(), recv_rows.to_vec()]);
        ensure!(
            rows[0][own] == rows[1][own],
            "this rank sends itself {} rows, but receives {}",
            rows[0][own],
            rows[1][own]
        );
        let total = recv_rows
            .iter()
            .fold(0_usize, |total, &rows| total.saturating_add(rows).min(Shape::MAX_NUMEL + 1));
        let shape = input.spec().shape.with_dim(0, total)?;
        self.start_into(input, shape, move |ring, data| {
            data.separate()
                .and_then(|(input, output)| ring.all_to_all_ragged(input, &rows[0], output, &rows[1]))
        })
    }

    /// Joins all inputs along their first axis on `root`. The other ranks get an empty tensor.
    #[track_caller]
    pub fn gather(&self, input: Tensor, root: usize) -> Result<Task<'static>> {
        let ring = self.ring();
        ring.check_member("the root", root)?;
        let shape = input.spec().shape.joined(0, if ring.rank() == root { ring.size() } else { 0 })?;
        self.start_into(input, shape, move |ring, data| {
            data.separate().and_then(|(input, output)| ring.gather(input, output, root))
        })
    }

    /// Cuts the input of `root` along its first axis, and gives each rank its block. The other ranks'
    /// inputs only give the dtype and the shape.
    #[track_caller]
    pub fn scatter(&self, input: Tensor, root: usize) -> Result<Task<'static>> {
        self.ring().check_member("the root", root)?;
        let shape = input.spec().shape.divided(0, self.ring().size())?;
        self.start_into(input, shape, move |ring, data| {
            data.separate().and_then(|(input, output)| ring.scatter(input, output, root))
        })
    }

    /// As [`Ring::send`]. The task gives the tensor back.
    #[track_caller]
    pub fn send(&self, data: Tensor, peer: usize) -> Result<Task<'static>> {
        self.check_peer(peer)?;
        self.start(None, data, move |ring, data| ring.send(*data.input(), peer))
    }

    /// As [`Ring::recv`], into a new tensor.
    #[track_caller]
    pub fn recv(&self, dtype: DType, dims: &[usize], peer: usize) -> Result<Task<'static>> {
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
        Tensor::allocate(self.context.device_context.allocator(AllocatorKind::Device), spec)
    }

    #[track_caller]
    fn start_into(
        &self,
        input: Tensor,
        shape: Shape,
        call: impl FnOnce(&Ring<'_>, InOut<'_>) -> Result<()> + Send + 'static,
    ) -> Result<Task<'static>> {
        let output = self.allocate(TensorSpec::new(input.dtype(), shape))?;
        self.start(Some(input), output, call)
    }

    #[track_caller]
    fn start(
        &self,
        input: Option<Tensor>,
        output: Tensor,
        call: impl FnOnce(&Ring<'_>, InOut<'_>) -> Result<()> + Send + 'static,
    ) -> Result<Task<'static>> {
        let handle = self.context.handle.clone();
        handle.wait_compute()?;
        Task::start(handle, true, input, output, call)
    }
}
