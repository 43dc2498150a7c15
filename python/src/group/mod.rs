//! The native half of the torch.distributed backend, which `ringops/torch` builds its groups on.
//!
//! Tensors arrive as bare addresses, which spares a small call the cost of DLPack and lets any
//! dtype travel. So these classes are unsafe to use, and only that package does.

mod call;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use call::Call;
use pyo3::prelude::*;
use ringops::internal::{self, Launched, LinkOptions};
use ringops::{Error, ErrorKind, Place, Result, Stream};

use crate::error::Outcome;
use crate::fork::Unforked;
use crate::job::flags;
use crate::torch_store::TorchStore;
use crate::waiting::detach;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Hub>()?;
    module.add_class::<Link>()?;
    module.add_class::<Ticket>()?;
    module.add_class::<ExtraIssuer>()
}

/// A GPU's index, and the handle of one of torch's streams on it.
type CudaStream = (u32, usize);

/// What a hub shares with its links and tickets.
struct Shared {
    hub: Unforked<Arc<internal::Hub>>,
    has_raised: AtomicBool,
}

impl Shared {
    /// Runs something that may wait, without the GIL.
    fn detach<T: Send>(&self, py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> Outcome<T> {
        detach(py, work).inspect_err(|_| self.has_raised.store(true, Relaxed))
    }

    fn stream(&self, (gpu, handle): CudaStream) -> Result<Stream> {
        // SAFETY: torch never destroys its streams.
        unsafe { self.hub.get()?.cuda_stream(gpu, handle) }
    }
}

/// One rank of a job.
#[pyclass(frozen, module = "ringops._native")]
struct Hub(Arc<Shared>);

#[pymethods]
impl Hub {
    /// Joins the ranks that share torch's `store`, which `host` serves.
    #[new]
    fn new(
        py: Python<'_>,
        store: Py<PyAny>,
        host: Option<String>,
        rank: usize,
        size: usize,
        timeout: Duration,
        nccl_only: bool,
    ) -> Outcome<Self> {
        let config = Launched::from_store(Arc::new(TorchStore(store)), host, rank, size)?;
        let options = config.options().flags(flags()?).timeout(timeout);
        let hub = detach(py, || internal::Hub::new(options.start()?, nccl_only))?;
        Ok(Self(Arc::new(Shared { hub: Unforked::new(hub), has_raised: AtomicBool::new(false) })))
    }

    /// The variables with which NCCL accepts a rank that shares its GPU.
    #[staticmethod]
    fn shared_gpu_environment(job: &str, rank: usize) -> Vec<(&'static str, String)> {
        internal::shared_gpu_environment(job, rank).into()
    }

    /// Whether a call or a wait has raised an exception, other than for that wait's own limit.
    #[getter]
    fn has_raised(&self) -> bool {
        self.0.has_raised.load(Relaxed)
    }

    fn serves_on_cpu(&self, members: Vec<usize>) -> Outcome<bool> {
        Ok(self.0.hub.get()?.serves_on_cpu(&members))
    }

    fn link(
        &self,
        name: String,
        key: String,
        members: Vec<usize>,
        gpu: Option<u32>,
        timeout: Duration,
    ) -> Outcome<Link> {
        let link = internal::Link::new(self.0.hub.get()?, LinkOptions { name, key, members, gpu, timeout })?;
        Ok(Link { link: Unforked::new(link), shared: Arc::clone(&self.0) })
    }

    fn await_offer(
        &self,
        py: Python<'_>,
        links: Vec<Py<Link>>,
        what: &str,
        timeout: Duration,
    ) -> Outcome<usize> {
        let links: Vec<_> = links.iter().map(|link| Ok(&**link.get().link.get()?)).collect::<Result<_>>()?;
        self.0.detach(py, || internal::Link::await_offer(&links, what, timeout))
    }

    fn synchronize(&self, py: Python<'_>, stream: CudaStream) -> Outcome<()> {
        self.0.detach(py, || self.0.hub.get()?.synchronize(&self.0.stream(stream)?))
    }

    fn extra_issuer(&self) -> Outcome<ExtraIssuer> {
        Ok(ExtraIssuer { _announced: Unforked::new(self.0.hub.get()?.extra_issuer()) })
    }

    /// Ranks that wait for this one get `reason` as their error.
    fn abort(&self, reason: &str) -> Outcome<()> {
        self.0.hub.get()?.abort(&Error::new(ErrorKind::PeerLost, reason));
        Ok(())
    }

    fn close(&self, py: Python<'_>) -> Outcome<()> {
        detach(py, || self.0.hub.get().map(|hub| hub.close()))
    }
}

/// Marks a thread as making calls beside another, until it is dropped.
#[pyclass(frozen, module = "ringops._native")]
struct ExtraIssuer {
    _announced: Unforked<internal::ExtraIssuer>,
}

/// A ring that its first call makes.
#[pyclass(frozen, module = "ringops._native")]
struct Link {
    link: Unforked<Arc<internal::Link>>,
    shared: Arc<Shared>,
}

#[pymethods]
impl Link {
    /// Makes calls on the CPU.
    fn run(&self, py: Python<'_>, label: &str, calls: Vec<Call>) -> Outcome<()> {
        self.shared.detach(py, || {
            // SAFETY: the caller holds the tensors until this returns.
            self.link.get()?.run(label, None, &|ring| unsafe { call::make_all(&calls, ring, Place::Cpu) })
        })
    }

    /// Has the link's thread make calls on the CPU. `tensors` is held until it has.
    fn start(&self, label: &str, calls: Vec<Call>, tensors: Py<PyAny>) -> Outcome<Ticket> {
        Ok(self.ticket(self.link.get()?.start(label, move |ring| {
            let _held = &tensors;
            // SAFETY: this closure holds the tensors.
            unsafe { call::make_all(&calls, ring, Place::Cpu) }
        })?))
    }

    /// Queues calls on a GPU's stream, behind the work of `after` too.
    #[pyo3(signature = (label, calls, stream, after = None))]
    fn queue(
        &self,
        py: Python<'_>,
        label: &str,
        calls: Vec<Call>,
        stream: CudaStream,
        after: Option<CudaStream>,
    ) -> Outcome<()> {
        self.shared.detach(py, || {
            let (place, stream) = (Place::Cuda(stream.0), self.shared.stream(stream)?);
            self.link.get()?.run(label, Some(stream.clone()), &|ring| {
                if let Some(after) = after {
                    self.shared.hub.get()?.follow(&stream, &self.shared.stream(after)?)?;
                }
                // SAFETY: the caller has told torch's allocator that this stream uses the tensors.
                unsafe { call::make_all(&calls, ring, place) }
            })
        })
    }

    fn mark(&self, stream: CudaStream) -> Outcome<Ticket> {
        Ok(self.ticket(self.link.get()?.mark(&self.shared.stream(stream)?)?))
    }

    fn set_timeout(&self, timeout: Duration) -> Outcome<()> {
        self.link.get()?.set_timeout(timeout);
        Ok(())
    }

    fn settle(&self, py: Python<'_>) -> Outcome<()> {
        self.shared.detach(py, || self.link.get()?.settle())
    }

    fn close(&self, py: Python<'_>) -> Outcome<()> {
        detach(py, || self.link.get().map(|link| link.close()))
    }
}

impl Link {
    fn ticket(&self, ticket: internal::Ticket) -> Ticket {
        Ticket { ticket: Unforked::new(ticket), shared: Arc::clone(&self.shared) }
    }
}

/// Calls that may not have ended.
#[pyclass(frozen, module = "ringops._native")]
struct Ticket {
    ticket: Unforked<internal::Ticket>,
    shared: Arc<Shared>,
}

#[pymethods]
impl Ticket {
    /// Whether they are done, or have failed.
    fn has_ended(&self) -> Outcome<bool> {
        Ok(self.ticket.get()?.is_done().unwrap_or(true))
    }

    fn wait(&self, py: Python<'_>, limit: Option<Duration>) -> Outcome<()> {
        let (start, mut goes_on) = (Instant::now(), false);
        let outcome = detach(py, || {
            self.ticket.get()?.wait(limit).inspect_err(|cause| {
                goes_on = cause.kind() == ErrorKind::Timeout && limit.is_some_and(|it| start.elapsed() > it);
            })
        });
        if outcome.is_err() && !goes_on {
            self.shared.has_raised.store(true, Relaxed);
        }
        outcome
    }

    /// Returns whether they have succeeded, once they have ended.
    fn sleep(&self, py: Python<'_>) -> Outcome<bool> {
        let ticket = self.ticket.get()?;
        py.detach(|| ticket.sleep());
        Ok(ticket.is_done().is_ok())
    }

    fn precede(&self, py: Python<'_>, stream: CudaStream) -> Outcome<()> {
        self.shared.detach(py, || self.ticket.get()?.precede(&self.shared.stream(stream)?))
    }
}
