//! The typed calls on a ring. They check their arguments, and are the same whichever store holds it.

#![forbid(unsafe_code)]

use std::marker::PhantomData;
use std::time::Duration;

use super::communicator::Posted;
use super::{CommHandle, Exchange};
use crate::device::{AllocatorKind, Place, Stream, lock};
use crate::engine::{Buffers, Call, Engine};
use crate::error::{Result, count_of_ranks, ensure};
use crate::kernels::Reduction;
use crate::monitor::{CallKind, Label, Signature, TypeInfo};
use crate::tensor::{DType, Flat, InOut, ShapeCode, Tensor, TensorView, TensorViewMut};

/// How a [`Ring`]'s calls are issued.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Issue {
    /// On the calc stream, and finished on return.
    Blocking,
    /// On the calc stream; on a device only queued.
    Calc,
    /// Queued on a device's comm stream.
    Comm,
    /// By the thread of a CPU comm stream.
    Background,
}

/// A group of ranks, and the calls that they make together.
///
/// Calls run in the order issued, and all members must make the same collectives. A ring from
/// [`Runtime::ring`](crate::Runtime::ring) finishes each call before it returns; the one that an operator gets queues
/// it, on a device. Host tensors can be used on any place, at the cost of copies and a wait.
///
/// A ring from the runtime is a `Ring<'static>`: it can move to another thread and outlive the
/// runtime, and the rank stays in the job until the last of them is dropped.
///
/// Ranks' tensors must have one dtype, and shapes that are equal up to axes of length 1 and merged
/// adjacent axes: `[6]` meets `[2, 3]`, but `[3, 2]` does not. Shapes whose lengths take more than 64 bits,
/// at 6 bits for each axis plus the length's own, are compared only with shapes that have as many axes.
///
/// After an error that involves other ranks, the ring stays failed and returns that error.
///
/// A call takes slices, arrays, vectors, [`Tensor`]s and views, and works on their memory. Where it
/// takes an [`InOut`], one `&mut` means in place, and a pair is the input and the output.
///
/// ```
/// use ringops::{Reduction, Runtime};
///
/// let runtime = Runtime::from_env()?;
/// let ring = runtime.world()?;
/// let (own, mut all) = ([ring.rank() as i64], vec![0_i64; ring.size()]);
/// ring.all_gather((&own, &mut all))?;
/// ring.all_reduce(&mut all, Reduction::Max)?;
/// ring.broadcast(&mut all[..1], 0)?;
/// assert!(all.into_iter().eq(0..ring.size() as i64));
/// # Ok::<(), ringops::Error>(())
/// ```
#[derive(Clone)]
pub struct Ring<'a> {
    pub(super) handle: CommHandle,
    issue: Issue,
    label: Label,
    /// See [`TypeInfo::opaque_dtype`].
    opaque_dtype: u16,
    /// An operator's ring only queues its calls on a device, so it must not outlive the operator's run.
    lifetime: PhantomData<&'a ()>,
}

impl Ring<'_> {
    #[inline]
    pub(crate) fn new(handle: CommHandle, issue: Issue, label: Label) -> Self {
        Self { handle, issue, label, opaque_dtype: 0, lifetime: PhantomData }
    }

    #[inline]
    pub(crate) fn blocking(handle: CommHandle) -> Self {
        Self::new(handle, Issue::Blocking, Label::default())
    }

    pub(crate) fn handle(&self) -> &CommHandle {
        &self.handle
    }

    /// This rank's position in the ring.
    #[inline]
    pub fn rank(&self) -> usize {
        self.handle.communicator().control.position
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.handle.communicator().control.size
    }

    /// The members' ranks in the job, in ring order.
    pub fn members(&self) -> Vec<usize> {
        self.handle.communicator().control.joined().collect()
    }

    /// Changes how long this rank's calls on the ring may wait without progress.
    pub fn set_timeout(&self, timeout: Duration) {
        *lock(&self.handle.communicator().control.timeout) = Some(timeout);
    }

    /// A ring whose calls on bytes stand for elements of a type that has no [`DType`]. Ranks compare
    /// `tag`, a hash of that type's name.
    #[doc(hidden)]
    #[must_use]
    pub fn with_opaque_dtype(&self, tag: u16) -> Self {
        Self { opaque_dtype: tag % 0x7fff + 1, ..self.clone() }
    }

    /// The stream that the calls run on.
    #[inline]
    pub fn stream(&self) -> &Stream {
        match self.issue {
            Issue::Blocking | Issue::Calc => self.handle.calc_stream(),
            Issue::Comm | Issue::Background => self.handle.comm_stream(),
        }
    }

    /// Gives every rank the elementwise reduction of all inputs.
    #[inline]
    #[track_caller]
    pub fn all_reduce<'t>(&self, data: impl Into<InOut<'t>>, reduction: Reduction) -> Result<()> {
        self.collective::<{ CallKind::AllReduce as usize }>(&mut Flat::new(data), Some(reduction), None)
    }

    /// Gives `root` the reduction. Other ranks' outputs are unspecified.
    #[track_caller]
    pub fn reduce<'t>(&self, data: impl Into<InOut<'t>>, reduction: Reduction, root: usize) -> Result<()> {
        self.collective::<{ CallKind::Reduce as usize }>(&mut Flat::new(data), Some(reduction), Some(root))
    }

    /// Gives every rank the input of `root`.
    #[inline]
    #[track_caller]
    pub fn broadcast<'t>(&self, data: impl Into<InOut<'t>>, root: usize) -> Result<()> {
        self.collective::<{ CallKind::Broadcast as usize }>(&mut Flat::new(data), None, Some(root))
    }

    /// Joins all inputs in ring order. In place, a rank's input is its own block of the tensor.
    #[inline]
    #[track_caller]
    pub fn all_gather<'t>(&self, data: impl Into<InOut<'t>>) -> Result<()> {
        self.collective::<{ CallKind::AllGather as usize }>(&mut Flat::new(data), None, None)
    }

    /// Cuts the reduction into equal blocks, and gives each rank its own.
    #[inline]
    #[track_caller]
    pub fn reduce_scatter<'t>(
        &self,
        input: impl Into<TensorView<'t>>,
        output: impl Into<TensorViewMut<'t>>,
        reduction: Reduction,
    ) -> Result<()> {
        self.collective::<{ CallKind::ReduceScatter as usize }>(
            &mut Flat::new((input, output)),
            Some(reduction),
            None,
        )
    }

    /// Cuts the input of `root` into equal blocks, and gives each rank its own. The other ranks'
    /// inputs are not read: they are empty or of the same size.
    #[track_caller]
    pub fn scatter<'t>(
        &self,
        input: impl Into<TensorView<'t>>,
        output: impl Into<TensorViewMut<'t>>,
        root: usize,
    ) -> Result<()> {
        self.collective::<{ CallKind::Scatter as usize }>(&mut Flat::new((input, output)), None, Some(root))
    }

    /// Cuts each input into equal blocks. Block `j` of the output is rank `j`'s block for this rank.
    #[inline]
    #[track_caller]
    pub fn all_to_all<'t>(
        &self,
        input: impl Into<TensorView<'t>>,
        output: impl Into<TensorViewMut<'t>>,
    ) -> Result<()> {
        self.collective::<{ CallKind::AllToAll as usize }>(&mut Flat::new((input, output)), None, None)
    }

    /// Sends to the member at position `peer`. It ends when the peer has received.
    #[track_caller]
    pub fn send<'t>(&self, data: impl Into<TensorView<'t>>, peer: usize) -> Result<()> {
        self.exchange().send(data, peer)?.run()
    }

    /// Receives what the member at position `peer` sends next. Dtype and count must be the
    /// same, and the shapes agree.
    #[track_caller]
    pub fn recv<'t>(&self, data: impl Into<TensorViewMut<'t>>, peer: usize) -> Result<()> {
        self.exchange().recv(data, peer)?.run()
    }

    /// Starts a group of sends and receives that progress together.
    #[inline]
    pub fn exchange<'t>(&self) -> Exchange<'_, 't> {
        Exchange::new(self)
    }

    /// Blocks the host until every rank has finished its earlier work and called this.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        let on_device = self.place() != Place::Cpu;
        if on_device {
            self.handle.wait_comm()?;
            self.handle.monitor().synchronize(self.handle.calc_stream())?;
        }
        let signature = Signature::new(CallKind::Barrier, DType::U8, 0);
        self.submit(Posted { collective: Some(&signature), transfers: &[] }, |engine, call| {
            engine.barrier(call)
        })?;
        if on_device { self.synchronize() } else { Ok(()) }
    }

    #[inline]
    pub(super) fn place(&self) -> Place {
        self.handle.calc_stream().place()
    }

    pub(super) fn synchronize(&self) -> Result<()> {
        self.handle.monitor().synchronize(self.stream())
    }

    /// Ends a call whose work has been submitted.
    #[inline]
    pub(super) fn complete(&self) -> Result<()> {
        if self.issue == Issue::Blocking && self.stream().device().is_some() {
            self.synchronize()
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(crate) fn check_member(&self, role: &str, position: usize) -> Result<()> {
        ensure!(
            position < self.size(),
            "{role} is {position}, but {} has {}",
            self.handle.communicator().control.name,
            count_of_ranks(self.size())
        );
        Ok(())
    }

    #[inline(always)]
    #[track_caller]
    pub(super) fn submit(
        &self,
        posted: Posted<'_>,
        run: impl FnOnce(&mut dyn Engine, &Call<'_>) -> Result<()>,
    ) -> Result<()> {
        if self.issue != Issue::Background && self.handle.comm_stream().has_host_work() {
            self.handle.synchronize_comm()?;
        }
        self.handle.communicator().submit(self.stream(), &self.label, self.label.site(), posted, run)
    }

    #[inline(always)]
    pub(super) fn type_info(&self, dtype: DType, shape: ShapeCode) -> TypeInfo {
        TypeInfo { shape, opaque_dtype: if dtype == DType::U8 { self.opaque_dtype } else { 0 } }
    }

    /// A copy on the ring's place of a tensor on the host.
    pub(super) fn stage(&self, tensor: &TensorView<'_>) -> Result<Tensor> {
        let mut staged = Tensor::allocate(&self.stream().allocator(AllocatorKind::Device), *tensor.spec())?;
        // On the calc stream, which frees it too if the call is refused.
        self.handle.calc_stream().copy(*tensor, staged.view_mut())?;
        self.stream().after_allocation()?;
        Ok(staged)
    }

    /// Compiled for each kind: a small call takes about as long as a few hundred instructions.
    #[inline(never)]
    #[track_caller]
    fn collective<const KIND: usize>(
        &self,
        data: &mut Flat<'_>,
        reduction: Option<Reduction>,
        root: Option<usize>,
    ) -> Result<()> {
        let (kind, (input, output)) = (const { CallKind::ALL[KIND].0 }, data.sides());
        if input.place != self.place() || output.place != self.place() {
            let _site = self.label.site().enter();
            return self.through_copies(data, &|staged| self.collective::<KIND>(staged, reduction, root));
        }
        root.map_or(Ok(()), |root| self.check_member("the root", root))?;
        let buffers = self.buffers(kind, data, root)?;
        let (count, shape) = match kind {
            CallKind::AllGather if data.is_in_place() => {
                (buffers.count, input.shape.block(input.count, self.size()))
            }
            CallKind::Scatter => {
                (buffers.count * self.size(), output.shape.joined(output.count, self.size()))
            }
            _ => (input.count, input.shape),
        };
        let info = self.type_info(buffers.dtype, shape);
        let signature = Signature { reduction, root, info, ..Signature::new(kind, buffers.dtype, count) };
        let posted = Posted { collective: Some(&signature), transfers: &[] };
        let applied =
            reduction.map_or(Ok(Reduction::Sum), |reduction| reduction.applied_to(buffers.dtype))?;
        self.submit(
            posted,
            #[inline(always)]
            |engine, call| match kind {
                CallKind::AllGather => engine.all_gather(call, &buffers),
                CallKind::ReduceScatter => engine.reduce_scatter(call, &buffers, applied),
                CallKind::Broadcast => engine.broadcast(call, &buffers, root.unwrap_or(0)),
                CallKind::AllToAll if engine.all_to_all(call, &buffers)? => Ok(()),
                CallKind::AllToAll => self.exchange().all_to_all(engine, call, data.views()),
                CallKind::Scatter => self.exchange().scatter(engine, call, data.views(), root.unwrap_or(0)),
                _ => engine.reduce(call, &buffers, applied, root),
            },
        )?;
        self.complete()
    }

    /// Checks that the output suits the input.
    #[inline(always)]
    fn buffers(&self, kind: CallKind, data: &Flat<'_>, root: Option<usize>) -> Result<Buffers> {
        let ((input, output), size) = (data.sides(), self.size());
        let mut buffers =
            Buffers { input: input.address, output: output.address, dtype: input.dtype, count: input.count };
        if kind == CallKind::Scatter && input.count == 0 && root != Some(self.rank()) {
            return Ok(Buffers { dtype: output.dtype, count: output.count, ..buffers });
        }
        let gathers_in_place = kind == CallKind::AllGather && data.is_in_place();
        let splits = gathers_in_place
            || matches!(kind, CallKind::ReduceScatter | CallKind::Scatter | CallKind::AllToAll);
        if splits {
            ensure!(buffers.count.is_multiple_of(size), "{kind} cannot cut {input} into {size} equal blocks");
            buffers.count /= size;
        }
        if gathers_in_place {
            buffers.input += (self.rank() * buffers.bytes()) as u64;
        }
        let needed =
            buffers.count * if matches!(kind, CallKind::AllGather | CallKind::AllToAll) { size } else { 1 };
        ensure!(
            output.dtype == input.dtype && output.count == needed,
            "{kind} of {input} on {} needs an output of {needed} {}, not {output}",
            count_of_ranks(size),
            input.dtype
        );
        Ok(buffers)
    }

    #[cold]
    fn through_copies(&self, data: &mut Flat<'_>, call: &dyn Fn(&mut Flat<'_>) -> Result<()>) -> Result<()> {
        let shapes = [data.sides().0.shape, data.sides().1.shape];
        let (input, output) = data.views().split();
        let staged_input = input.map(|input| self.stage(&input)).transpose()?;
        let mut staged_output = self.stage(output.view())?;
        let staged = match &staged_input {
            Some(input) => Flat::new((input, &mut staged_output)),
            None => Flat::new(&mut staged_output),
        };
        call(&mut staged.shaped_like(shapes))?;
        self.synchronize()?;
        self.stream().copy(staged_output.view(), output)?;
        self.synchronize()
    }
}
