//! The native half of the backends, which `ringops/torch` and `ringops/paddle` build their groups on.
//!
//! Tensors arrive as bare addresses, which spares a small call the cost of DLPack and lets any
//! dtype travel. So these classes are unsafe to use, and only those packages do.

mod call;
mod exit;
mod operator;
mod ring;
mod work;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use call::Span;
use pyo3::prelude::*;
use ring::{LazyRing, Mailbox};
use ringops::internal::{self, Launched, LazyRingOptions, ShrinkOptions};
use ringops::{Error, ErrorKind, Place, Result, Stream};

use crate::caller;
use crate::error::Outcome;
use crate::fork::Unforked;
use crate::job::flags;
use crate::op::Operator;
use crate::torch_store::TorchStore;
use crate::waiting::detach;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Runtime>()?;
    module.add_class::<LazyRing>()?;
    module.add_class::<Mailbox>()?;
    module.add_class::<work::Work>()
}

/// A GPU's index, and the handle of one of torch's streams on it.
type CudaStream = (u32, usize);

/// What a runtime shares with its rings and their work.
struct Shared {
    runtime: Unforked<Arc<ringops::Runtime>>,
    /// The messages of the errors that the program has been given.
    reported: Mutex<HashSet<String>>,
}

impl Shared {
    /// Runs something that may wait, without the GIL.
    fn detach<T: Send>(&self, py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> Outcome<T> {
        detach(py, || work().inspect_err(|cause| _ = self.mark_reported(cause)))
    }

    /// Returns whether the error is new to the program.
    fn mark_reported(&self, cause: &Error) -> bool {
        let Ok(runtime) = self.runtime.get() else { return true };
        runtime.mark_reported(cause);
        self.reported.lock().unwrap_or_else(PoisonError::into_inner).insert(cause.to_string())
    }

    /// As `detach`, but an error that the program has been given before is dropped.
    fn settle(&self, py: Python<'_>, work: impl FnOnce() -> Result<()> + Send) -> Outcome<()> {
        detach(py, || work().or_else(|cause| if self.mark_reported(&cause) { Err(cause) } else { Ok(()) }))
    }

    fn stream(&self, (gpu, handle): CudaStream) -> Result<Stream> {
        // SAFETY: torch never destroys its streams.
        unsafe { self.runtime.get()?.cuda_stream(gpu, handle) }
    }
}

/// A receive that nobody has waited for may never be met. It has failed only if the wrong message met it.
fn keep_mismatch(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|cause| if cause.kind() == ErrorKind::Mismatch { Err(cause) } else { Ok(()) })
}

/// One rank of a job.
#[pyclass(frozen, module = "ringops._native")]
struct Runtime(Arc<Shared>);

#[pymethods]
impl Runtime {
    /// Joins the ranks that share torch's `store`, which `host` serves.
    #[new]
    fn new(
        py: Python<'_>,
        store: Py<PyAny>,
        host: Option<String>,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> Outcome<Self> {
        let config = Launched::from_store(Arc::new(TorchStore(store)), host, rank, size)?;
        let options = config.options().flags(flags()?).timeout(timeout);
        let runtime = detach(py, || options.start())?;
        runtime.hold_failed_calls();
        let runtime = Unforked::new(Arc::new(runtime));
        Ok(Self(Arc::new(Shared { runtime, reported: Mutex::default() })))
    }

    /// Joins the job that these environment variables describe.
    #[staticmethod]
    fn launched(py: Python<'_>, variables: Vec<(String, String)>, timeout: Duration) -> Outcome<Self> {
        let variables: Vec<_> = variables.iter().map(|(name, text)| (&**name, text.clone())).collect();
        let options = Launched::new(&variables)?.options().flags(flags()?).timeout(timeout);
        let runtime = Unforked::new(Arc::new(detach(py, || options.start())?));
        Ok(Self(Arc::new(Shared { runtime, reported: Mutex::default() })))
    }

    /// Makes a ring for operators, on the path that the flag selects.
    fn create_ring(&self, py: Python<'_>, ring_id: u32, members: Vec<usize>) -> Outcome<()> {
        let _site = caller::enter(py);
        self.0.detach(py, || self.0.runtime.get()?.create_ring(ring_id, &members))
    }

    /// Runs an operator on the CPU. Returns the dimensions and the bytes of each output that has no span.
    fn run(
        &self,
        py: Python<'_>,
        operator: &Operator,
        inputs: Vec<(String, Span)>,
        outputs: Vec<(String, Option<Span>)>,
    ) -> Outcome<Vec<(Vec<usize>, Vec<u8>)>> {
        let _site = caller::enter(py);
        // SAFETY: the caller holds the tensors until this returns.
        self.0.detach(py, || unsafe { operator::run(&operator.0, self.0.runtime.get()?, &inputs, &outputs) })
    }

    /// The variables with which NCCL accepts a rank that shares its GPU.
    #[staticmethod]
    fn shared_gpu_environment(job: &str, rank: usize) -> Vec<(&'static str, String)> {
        internal::shared_gpu_environment(job, rank).into()
    }

    /// Makes the process end with status 1 if it would end with 0. Python's exit handlers cannot.
    #[staticmethod]
    fn fail_at_exit() {
        exit::fail_at_exit();
    }

    fn serves_on_cpu(&self, members: Vec<usize>) -> Outcome<bool> {
        Ok(self.0.runtime.get()?.serves_on_cpu(&members))
    }

    fn ring(
        &self,
        name: String,
        key: String,
        members: Vec<usize>,
        timeout: Duration,
        gpu: Option<u32>,
        engine: Option<String>,
    ) -> Outcome<LazyRing> {
        let options = LazyRingOptions {
            name,
            key,
            members,
            place: gpu.map_or(Place::Cpu, Place::Cuda),
            engine,
            timeout,
        };
        let ring = Unforked::new(internal::LazyRing::new(self.0.runtime.get()?, options)?);
        Ok(LazyRing { ring, shared: Arc::clone(&self.0) })
    }

    fn mailbox(&self, name: String, key: String, members: Vec<usize>, timeout: Duration) -> Outcome<Mailbox> {
        let options = LazyRingOptions { name, key, members, place: Place::Cpu, engine: None, timeout };
        let mailbox = Unforked::new(internal::Mailbox::new(
            self.0.runtime.get()?,
            options,
            ["dist.send", "dist.recv"],
        )?);
        Ok(Mailbox { mailbox, shared: Arc::clone(&self.0) })
    }

    /// Returns the ranks that are left of a group. `closed` has what the keys of its rings begin with.
    #[expect(clippy::too_many_arguments)]
    fn agree_on_survivors(
        &self,
        py: Python<'_>,
        name: String,
        key: String,
        members: Vec<usize>,
        excluded: Vec<usize>,
        timeout: Duration,
        closed: Vec<String>,
    ) -> Outcome<Vec<usize>> {
        let _site = caller::enter(py);
        let options = ShrinkOptions { name, key, members, excluded, timeout };
        self.0.detach(py, || self.0.runtime.get()?.agree_on_survivors(&options, &closed))
    }

    fn synchronize(&self, py: Python<'_>, stream: CudaStream) -> Outcome<()> {
        self.0.detach(py, || self.0.runtime.get()?.synchronize_stream(&self.0.stream(stream)?))
    }

    /// Ranks that wait for this one get `reason` as their error.
    fn abort(&self, reason: &str) -> Outcome<()> {
        self.0.runtime.get()?.abort(&Error::new(ErrorKind::PeerLost, reason));
        Ok(())
    }

    fn close(&self, py: Python<'_>) -> Outcome<()> {
        detach(py, || self.0.runtime.get().map(|runtime| runtime.leave()))
    }
}
