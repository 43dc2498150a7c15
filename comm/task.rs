//! Work on a ring's comm stream, and the task through which its tensor comes back.

#![forbid(unsafe_code)]

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::{CommHandle, Issue, Ring};
use crate::device::{HostCallback, lock};
use crate::error::{Error, Result, ensure, error};
use crate::monitor::{Label, Marker};
use crate::runtime::Runtime;
use crate::tensor::{InOut, Tensor};

impl CommHandle {
    /// Queues a job on the ring's CPU comm stream. It must do its work in [`CommHandle::in_background`].
    pub(crate) fn offload(&self, job: Arc<dyn HostCallback>) -> Result<Marker> {
        let jobs = &self.communicator().control.jobs;
        jobs.fetch_add(1, Ordering::AcqRel);
        self.monitor().submit(self.comm_stream(), job).inspect_err(|_| {
            jobs.fetch_sub(1, Ordering::AcqRel);
        })
    }

    /// Runs an offloaded job's work. A failure fails the ring, since later jobs are already queued.
    pub(crate) fn in_background(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let control = &self.communicator().control;
        let outcome = catch_unwind(AssertUnwindSafe(work))
            .unwrap_or_else(|_| Err(error!(Invalid, "a job on the comm stream panicked")));
        let outcome = outcome.map_err(|cause| control.fail(cause));
        control.jobs.fetch_sub(1, Ordering::AcqRel);
        outcome
    }
}

type Work = dyn Fn(&Ring<'_>, InOut<'_>) -> Result<()> + Send + Sync;

struct Job {
    home: CommHandle,
    work: Box<Work>,
    tensors: Mutex<Tensors>,
}

struct Tensors {
    /// Absent for a call in place.
    input: Option<Tensor>,
    /// Absent once it has been handed back.
    output: Option<Tensor>,
    failure: Option<Error>,
}

impl Job {
    fn issue(&self, issue: Issue) -> Result<()> {
        let ring = Ring::new(self.home.clone(), issue, Label::default());
        match &mut *lock(&self.tensors) {
            Tensors { input: Some(input), output: Some(output), .. } => {
                (self.work)(&ring, (&*input, output).into())
            }
            Tensors { output, .. } => output.as_mut().map_or(Ok(()), |data| (self.work)(&ring, data.into())),
        }
    }
}

impl HostCallback for Job {
    fn run(&self) {
        let failure = self.home.in_background(|| self.issue(Issue::Background)).err();
        lock(&self.tensors).failure = failure;
    }
}

/// A call in flight. It holds the call's tensors; dropping it waits for the call.
#[must_use = "the result comes back through `wait`"]
pub struct Task<'rt> {
    job: Arc<Job>,
    /// Absent once waited for.
    marker: Option<Marker>,
    runtime: PhantomData<&'rt Runtime>,
}

impl Task<'_> {
    /// Starts `work` on the ring's comm stream or its calc stream, and orders it after nothing.
    pub(crate) fn start(
        home: CommHandle,
        on_comm_stream: bool,
        input: Option<Tensor>,
        output: Tensor,
        work: impl Fn(&Ring<'_>, InOut<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let place = home.calc_stream().place();
        for tensor in input.iter().chain([&output]) {
            ensure!(tensor.place() == place, "a task on {place} cannot take a tensor on {}", tensor.place());
        }
        let tensors = Mutex::new(Tensors { input, output: Some(output), failure: None });
        let job = Arc::new(Job { home, work: Box::new(work), tensors });
        let stream = if on_comm_stream { job.home.comm_stream() } else { job.home.calc_stream() };
        let marker = if stream.host_queue().is_some() {
            job.home.offload(job.clone())?
        } else {
            job.issue(if on_comm_stream { Issue::Comm } else { Issue::Calc })?;
            job.home.monitor().mark(stream)?
        };
        Ok(Self { job, marker: Some(marker), runtime: PhantomData })
    }

    /// Whether the call has ended, so that [`Task::wait`] will not block.
    pub fn is_done(&self) -> Result<bool> {
        self.marker.as_ref().map_or(Ok(true), |marker| self.job.home.monitor().has_reached(marker))
    }

    /// Blocks until the call is done and all ranks agree on it, and returns its output.
    pub fn wait(mut self) -> Result<Tensor> {
        self.block()?;
        self.output()
    }

    /// Returns the output for use on the calc stream, which waits for the call. On a device this
    /// does not block the host, and a failure surfaces at a later wait.
    pub fn join_calc_stream(mut self) -> Result<Tensor> {
        let home = &self.job.home;
        self.marker.take().map_or(Ok(()), |marker| home.monitor().order(home.calc_stream(), &marker))?;
        self.output()
    }

    fn block(&mut self) -> Result<()> {
        self.marker.take().map_or(Ok(()), |marker| self.job.home.monitor().wait_for(&marker))
    }

    fn output(&self) -> Result<Tensor> {
        // On a device, the call may have been abandoned while something else was waited for.
        if self.job.home.calc_stream().device().is_some() {
            self.job.home.communicator().control.check()?;
        }
        let mut tensors = lock(&self.job.tensors);
        tensors.failure.take().map_or(Ok(()), Err)?;
        tensors.output.take().ok_or_else(|| error!(Invalid, "the task's output was already taken"))
    }
}

impl Drop for Task<'_> {
    fn drop(&mut self) {
        // The ring keeps the error for its next call. On a device, other calls failed with it.
        if let Err(cause) = self.block()
            && self.job.home.calc_stream().device().is_some()
        {
            self.job.home.monitor().report_later(&cause);
        }
    }
}
