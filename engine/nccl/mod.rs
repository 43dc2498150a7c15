//! The NCCL engine, for ranks on NVIDIA GPUs.
//!
//! Communicators with peers are non-blocking, since NCCL allows an abort only on those, and only
//! while no thread is inside it.

mod api;
#[cfg(feature = "cli")]
pub(crate) mod bare;
mod reductions;

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use api::{Comm, Config, DataType, IN_PROGRESS, Nccl, SUCCESS, Status, UniqueId};

use super::{Backend, Buffers, Call, Engine, Transfer};
use crate::device::Device;
use crate::device::cuda::api::CUstream;
use crate::device::cuda::{CudaDevice, CudaStream};
use crate::error::{Result, error};
use crate::kernels::Reduction;
use crate::tensor::DType;

/// What only moves data is sent as bytes, since NCCL lacks some of our dtypes.
const BYTES: DataType = api::ncclUint8;
/// How long a communicator gets to flush its last sends before it is aborted.
const FLUSH: Duration = Duration::from_secs(10);

/// The version and the file in use.
pub(crate) fn describe() -> Result<String> {
    Nccl::get().map(Nccl::describe)
}

/// The environment with which NCCL accepts a rank that shares its GPU: it takes each rank for a
/// host of its own, and connects them over loopback.
pub fn shared_gpu_environment(job: &str, rank: usize) -> [(&'static str, String); 4] {
    [
        ("NCCL_HOSTID", format!("{job}-{rank}")),
        ("NCCL_SOCKET_IFNAME", "lo".into()),
        ("NCCL_IB_DISABLE", "1".into()),
        ("NCCL_RAS_ENABLE", "0".into()),
    ]
}

pub(crate) struct NcclBackend(&'static Nccl);

impl NcclBackend {
    pub(crate) fn open() -> Result<Self> {
        Nccl::get().map(Self)
    }
}

// SAFETY: `connect` refuses any place but a GPU, and gives NCCL the size.
unsafe impl Backend for NcclBackend {
    fn unique_id(&self, _size: usize) -> Result<Vec<u8>> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: it writes the id.
        self.0.check(unsafe { (self.0.ncclGetUniqueId)(&mut id) })?;
        Ok(id.0.to_vec())
    }

    fn connect(&self, call: &Call<'_>, id: &[u8], rank: usize, size: usize) -> Result<Box<dyn Engine>> {
        let id = id.try_into().map_err(|_| error!(Invalid, "the ring's id is not NCCL's"))?;
        CudaDevice::behind(call.stream())?.bind()?;
        let (mut comm, mut config) = (ptr::null_mut(), Config::new(size == 1));
        // SAFETY: the GPU is selected, and NCCL copies the configuration.
        let status = unsafe {
            (self.0.ncclCommInitRankConfig)(
                &mut comm,
                size as c_int,
                UniqueId(id),
                rank as c_int,
                &mut config,
            )
        };
        let mut engine =
            NcclEngine { nccl: self.0, comm: comm as usize, size, gpu: call.stream().device().cloned() };
        if let Err(cause) = engine.settle(call, status) {
            // Aborting a communicator that is still connecting can block.
            call.monitor.spawn_cleanup(move || engine.abort());
            return Err(cause);
        }
        Ok(Box::new(engine))
    }
}

struct NcclEngine {
    nccl: &'static Nccl,
    /// 0 once aborted.
    comm: usize,
    size: usize,
    /// Keeps the GPU's context alive.
    gpu: Option<Arc<dyn Device>>,
}

impl NcclEngine {
    fn is_settled(&self) -> Result<bool> {
        let mut status = SUCCESS;
        // SAFETY: the communicator lives.
        let asked = unsafe { (self.nccl.ncclCommGetAsyncError)(self.comm as Comm, &mut status) };
        self.nccl.check(asked)?;
        self.nccl.check(status)
    }

    /// Waits until a call that returned `status` has reached its stream.
    fn settle(&self, call: &Call<'_>, status: Status) -> Result<()> {
        if self.nccl.check(status)? { Ok(()) } else { call.wait(|| self.is_settled()) }
    }

    /// NCCL drops an empty collective by itself, but not an empty send, so none is passed on.
    fn launch(
        &self,
        call: &Call<'_>,
        count: usize,
        launch: impl FnOnce(&Nccl, Comm, CUstream) -> Status,
    ) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let stream = call.stream().native::<CudaStream>()?.bind()?;
        self.settle(call, launch(self.nccl, self.comm as Comm, stream))
    }

    fn select_gpu(&self) {
        let _ = self.gpu.as_ref().and_then(CudaDevice::of).map(CudaDevice::bind);
    }
}

// SAFETY: NCCL touches the described elements, in the order of the call's stream.
unsafe impl Engine for NcclEngine {
    fn reduce(
        &mut self,
        call: &Call<'_>,
        buffers: &Buffers,
        reduction: Reduction,
        root: Option<usize>,
    ) -> Result<()> {
        let &Buffers { input, output, .. } = buffers;
        let (count, dtype, reduction) = reductions::arguments(buffers.count, buffers.dtype, reduction)?;
        // SAFETY: the ring layer has checked the buffers.
        self.launch(call, count, |nccl, comm, stream| unsafe {
            match root {
                None => (nccl.ncclAllReduce)(input as _, output as _, count, dtype, reduction, comm, stream),
                Some(root) => (nccl.ncclReduce)(
                    input as _,
                    output as _,
                    count,
                    dtype,
                    reduction,
                    root as c_int,
                    comm,
                    stream,
                ),
            }
        })
    }

    fn reduce_scatter(&mut self, call: &Call<'_>, buffers: &Buffers, reduction: Reduction) -> Result<()> {
        let &Buffers { input, output, .. } = buffers;
        let (count, dtype, reduction) = reductions::arguments(buffers.count, buffers.dtype, reduction)?;
        // SAFETY: the ring layer has checked the buffers.
        self.launch(call, count, |nccl, comm, stream| unsafe {
            (nccl.ncclReduceScatter)(input as _, output as _, count, dtype, reduction, comm, stream)
        })
    }

    fn all_gather(&mut self, call: &Call<'_>, buffers: &Buffers) -> Result<()> {
        // SAFETY: the ring layer has checked the buffers.
        self.launch(call, buffers.count, |nccl, comm, stream| unsafe {
            (nccl.ncclAllGather)(
                buffers.input as _,
                buffers.output as _,
                buffers.bytes(),
                BYTES,
                comm,
                stream,
            )
        })
    }

    fn broadcast(&mut self, call: &Call<'_>, buffers: &Buffers, root: usize) -> Result<()> {
        // SAFETY: the ring layer has checked the buffers.
        self.launch(call, buffers.count, |nccl, comm, stream| unsafe {
            (nccl.ncclBroadcast)(
                buffers.input as _,
                buffers.output as _,
                buffers.bytes(),
                BYTES,
                root as c_int,
                comm,
                stream,
            )
        })
    }

    fn exchange(&mut self, call: &Call<'_>, transfers: &[Transfer]) -> Result<()> {
        let transfers = transfers.iter().filter(|transfer| transfer.count > 0);
        // SAFETY: the ring layer has checked the buffers. The group is closed even after an error.
        self.launch(call, transfers.clone().count(), |nccl, comm, stream| unsafe {
            (nccl.ncclGroupStart)();
            let mut statuses = transfers.map(|transfer| {
                let (address, bytes, peer) = (transfer.address, transfer.bytes(), transfer.peer as c_int);
                if transfer.sends {
                    (nccl.ncclSend)(address as _, bytes, BYTES, peer, comm, stream)
                } else {
                    (nccl.ncclRecv)(address as _, bytes, BYTES, peer, comm, stream)
                }
            });
            let failure = statuses.find(|status| !matches!(*status, SUCCESS | IN_PROGRESS));
            let status = (nccl.ncclGroupEnd)();
            failure.unwrap_or(status)
        })
    }

    fn supports(&self, dtype: DType, reduction: Reduction) -> bool {
        reductions::is_right(dtype, reduction, self.size)
    }

    fn poll(&mut self) -> Result<()> {
        if self.comm == 0 { Ok(()) } else { self.is_settled().map(drop) }
    }

    fn abort(&mut self) {
        let comm = mem::take(&mut self.comm);
        if comm != 0 {
            self.select_gpu();
            // SAFETY: the communicator lives until this call, and `&mut self` keeps others out.
            unsafe { (self.nccl.ncclCommAbort)(comm as Comm) };
        }
    }
}

impl Drop for NcclEngine {
    fn drop(&mut self) {
        if self.comm == 0 {
            return;
        }
        self.select_gpu();
        let start = Instant::now();
        // SAFETY: the communicator lives.
        let mut flushed = self.nccl.check(unsafe { (self.nccl.ncclCommFinalize)(self.comm as Comm) });
        while matches!(flushed, Ok(false)) && start.elapsed() < FLUSH {
            thread::sleep(Duration::from_millis(1));
            flushed = self.is_settled();
        }
        if let Ok(true) = flushed {
            // SAFETY: it is finalized, and not used again.
            unsafe { (self.nccl.ncclCommDestroy)(self.comm as Comm) };
        } else {
            self.abort();
        }
    }
}
