//! A rank for frameworks that bring their own threads, streams and tensors, such as PyTorch.
//!
//! Its rings, *links*, are made at their first call, on the CPU or on any GPU. They share one
//! control channel, so a cycle of waits is found whichever of them it passes through.

mod link;
mod ticket;

use std::collections::hash_map::{Entry, HashMap};
use std::sync::atomic::Ordering::AcqRel;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use link::{Link, LinkOptions};
pub use ticket::Ticket;

use super::Runtime;
use crate::bootstrap::JobStore;
use crate::device::cuda::CudaDevice;
use crate::device::{Place, Stream, lock};
use crate::engine::Backend;
use crate::engine::nccl::NcclBackend;
use crate::engine::peer::PeerBackend;
use crate::error::{Error, Result, ensure};
use crate::flags::Flag;
use crate::monitor::Monitor;

/// One rank of a job. Any thread can use it.
pub struct Hub {
    monitor: Arc<Monitor>,
    store: Arc<JobStore>,
    cpu: Arc<dyn Backend>,
    in_rank_order: bool,
    nccl_only: bool,
    gpus: Mutex<HashMap<u32, Gpu>>,
    /// Absent once closed.
    runtime: Mutex<Option<Runtime>>,
}

struct Gpu {
    calc: Stream,
    peer: Arc<PeerBackend>,
    /// The framework's streams, by handle.
    foreign: HashMap<usize, Stream>,
}

impl Hub {
    /// Takes over a runtime on the CPU. Unless `nccl_only`, members that share a GPU use the peer engine.
    pub fn new(runtime: Runtime, nccl_only: bool) -> Result<Arc<Self>> {
        ensure!(runtime.place() == Place::Cpu, "a hub needs a runtime on the CPU");
        Ok(Arc::new(Self {
            monitor: Arc::clone(&runtime.monitor),
            store: Arc::clone(&runtime.store),
            cpu: Arc::clone(&runtime.backend),
            in_rank_order: runtime.flag(Flag::DeterministicReduce),
            nccl_only,
            gpus: Mutex::default(),
            runtime: Mutex::new(Some(runtime)),
        }))
    }

    /// Whether this build has an engine for a link of `members` on the CPU.
    pub fn serves_on_cpu(&self, members: &[usize]) -> bool {
        cfg!(feature = "gloo") || self.are_local(members)
    }

    fn are_local(&self, members: &[usize]) -> bool {
        let table = &self.monitor.table;
        members.iter().all(|&rank| rank < table.size && table.is_local(rank))
    }

    /// The framework's stream with this handle.
    ///
    /// # Safety
    /// `handle` is 0 or a `CUstream` on that GPU, which lives until the hub is closed.
    pub unsafe fn cuda_stream(&self, gpu: u32, handle: usize) -> Result<Stream> {
        self.with_gpu(gpu, |Gpu { calc, foreign, .. }| match foreign.entry(handle) {
            Entry::Occupied(known) => Ok(known.get().clone()),
            Entry::Vacant(place) => {
                // SAFETY: the caller vouches for the handle.
                let native = unsafe { CudaDevice::behind(calc)?.borrow_stream(handle) };
                Ok(place.insert(calc.sibling_on(Arc::new(native))).clone())
            }
        })
    }

    /// Makes a GPU stream's later work wait for what `other` has queued.
    pub fn follow(&self, stream: &Stream, other: &Stream) -> Result<()> {
        self.monitor.follow(stream, other, &stream.event()?)
    }

    /// Blocks until a GPU stream is idle, and every call on it agreed.
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        self.monitor.synchronize(stream)
    }

    /// Announces a thread that makes calls at the same time as another. While the result lives,
    /// a cycle cannot be told from a slow thread, and is left to the deadline.
    pub fn extra_issuer(&self) -> ExtraIssuer {
        self.monitor.extra_issuers.fetch_add(1, AcqRel);
        ExtraIssuer(Arc::clone(&self.monitor))
    }

    /// As [`Runtime::abort`].
    pub fn abort(&self, cause: &Error) {
        self.monitor.abort(cause);
    }

    /// Leaves the job. Close its links first.
    pub fn close(&self) {
        drop(lock(&self.runtime).take());
        lock(&self.gpus).clear();
    }

    fn with_gpu<T>(&self, index: u32, work: impl FnOnce(&mut Gpu) -> Result<T>) -> Result<T> {
        match lock(&self.gpus).entry(index) {
            Entry::Occupied(known) => work(known.into_mut()),
            Entry::Vacant(place) => {
                ensure!(lock(&self.runtime).is_some(), "this rank has left its job");
                let calc = Stream::calc(Place::Cuda(index), Arc::new(CudaDevice::open(index)?));
                let peer = Arc::new(PeerBackend::new(&self.monitor, &calc)?);
                work(place.insert(Gpu { calc, peer, foreign: HashMap::new() }))
            }
        }
    }

    /// What a member tells the others, so that all choose the same engine.
    fn seat(&self, gpu: Option<u32>) -> Result<Vec<u8>> {
        let gpu = gpu.filter(|_| !self.nccl_only);
        gpu.map_or(Ok(Vec::new()), |index| self.with_gpu(index, |gpu| Ok(gpu.peer.seat())))
    }

    /// The engine for `members` with these seats, and the calc stream of its place.
    fn engine(
        &self,
        gpu: Option<u32>,
        members: &[usize],
        seats: &[Vec<u8>],
    ) -> Result<(Arc<dyn Backend>, Stream)> {
        let Some(index) = gpu else { return Ok((Arc::clone(&self.cpu), Stream::cpu())) };
        let (peer, calc) = self.with_gpu(index, |gpu| Ok((Arc::clone(&gpu.peer), gpu.calc.clone())))?;
        if !self.nccl_only && self.are_local(members) && PeerBackend::suits(seats) {
            return Ok((peer, calc));
        }
        Ok((Arc::new(NcclBackend::open(self.monitor.table.hosts.address)?), calc))
    }

    fn stored(&self, key: &str) -> Result<Option<Vec<u8>>> {
        crate::Store::get(&*self.store, key, Duration::ZERO)
    }
}

/// See [`Hub::extra_issuer`].
pub struct ExtraIssuer(Arc<Monitor>);

impl Drop for ExtraIssuer {
    fn drop(&mut self) {
        self.0.extra_issuers.fetch_sub(1, AcqRel);
    }
}
