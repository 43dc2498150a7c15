//! Work that owns its tensors, and hands the result back.

#![forbid(unsafe_code)]

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use super::{CommHandle, Issue, Ring, Work};
use crate::device::lock;
use crate::error::{Result, ensure, error};
use crate::monitor::{Label, Site};
use crate::tensor::{InOut, Tensor};

struct Tensors {
    /// Absent for a call in place.
    input: Option<Tensor>,
    /// Absent once it has been handed back.
    output: Option<Tensor>,
}

/// A call in flight. It holds the call's tensors; dropping it waits for the call.
///
/// It is also a [`Future`] of the call's output, under any executor.
#[must_use = "the result comes back through `wait` or `await`"]
pub struct Task<'rt> {
    /// Absent once waited for.
    work: Option<Work>,
    tensors: Arc<Mutex<Tensors>>,
    handle: CommHandle,
    lifetime: PhantomData<&'rt ()>,
}

impl Task<'_> {
    /// Starts `call` on the ring's comm stream or its calc stream, and orders it after nothing.
    #[track_caller]
    pub(crate) fn start(
        handle: CommHandle,
        on_comm_stream: bool,
        input: Option<Tensor>,
        output: Tensor,
        call: impl FnOnce(&Ring<'_>, InOut<'_>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let place = handle.calc_stream().place();
        for tensor in input.iter().chain([&output]) {
            ensure!(tensor.place() == place, "a task on {place} cannot take a tensor on {}", tensor.place());
        }
        let tensors = Arc::new(Mutex::new(Tensors { input, output: Some(output) }));
        let (stream, issue) = match handle.comm_stream() {
            _ if !on_comm_stream => (handle.calc_stream(), Issue::Calc),
            comm if comm.device().is_some() => (comm, Issue::Comm),
            comm => (comm, Issue::Background),
        };
        let (ring, shared) =
            (Ring::new(handle.clone(), issue, Label::default().at(Site::here())), Arc::clone(&tensors));
        let issue_call = move |ring: &Ring<'_>| match &mut *lock(&shared) {
            Tensors { input: Some(input), output: Some(output) } => call(ring, (&*input, output).into()),
            Tensors { output, .. } => output.as_mut().map_or(Ok(()), |data| call(ring, data.into())),
        };
        let source = handle.communicator().clone();
        let work = if issue == Issue::Background {
            Work::submit(source, stream, move || ring.handle.in_background(|| issue_call(&ring)))?
        } else {
            // A call that fails may have queued some of its work.
            issue_call(&ring)
                .and_then(|()| Work::issued_on(source, stream))
                .inspect_err(|_| handle.monitor().quarantine(place, stream.mark()))?
        };
        Ok(Self { work: Some(work), tensors, handle, lifetime: PhantomData })
    }

    /// Whether the call has ended, so that [`Task::wait`] will not block.
    pub fn is_done(&self) -> Result<bool> {
        let Some(work) = &self.work else { return Ok(true) };
        work.start_deadline();
        match work.outcome() {
            Some(Err(cause)) if self.is_on_device() => Err(cause),
            outcome => Ok(outcome.is_some()),
        }
    }

    /// Blocks until the call is done and all ranks agree on it, and returns its output.
    /// A call that has failed gives no tensor back.
    pub fn wait(mut self) -> Result<Tensor> {
        self.finish(|work| work.wait(None))
    }

    /// Returns the output for use on the calc stream, which waits for the call. On a device this
    /// does not block the host, and a failure surfaces at a later wait.
    pub fn join_calc_stream(mut self) -> Result<Tensor> {
        let calc = self.handle.calc_stream().clone();
        self.finish(|work| work.precede(&calc))
    }

    fn finish(&mut self, wait: impl FnOnce(Work) -> Result<()>) -> Result<Tensor> {
        self.work.take().map_or(Ok(()), wait)?;
        lock(&self.tensors)
            .output
            .take()
            .ok_or_else(|| error!(Invalid, "the task's output was already taken"))
    }

    fn is_on_device(&self) -> bool {
        self.handle.calc_stream().device().is_some()
    }
}

impl Future for Task<'_> {
    type Output = Result<Tensor>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Tensor>> {
        let polled = self.work.as_ref().map_or(Poll::Ready(Ok(())), |work| work.poll(context.waker()));
        polled.map(|outcome| self.finish(|work| outcome.and(work.wait(None))))
    }
}

impl Drop for Task<'_> {
    fn drop(&mut self) {
        // The ring keeps the error for its next call. On a device, other calls failed with it.
        if let Some(work) = self.work.take()
            && let Err(cause) = work.wait(None)
            && self.is_on_device()
        {
            self.handle.monitor().report_later(&cause);
        }
    }
}
