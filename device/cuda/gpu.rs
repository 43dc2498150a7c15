//! One GPU, as a [`Device`].

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::api::{self, CUmemPoolProps, CUmemoryPool, cuda};
use super::cublas::Blas;
use super::driver::{Context, Pinned, checked, obtain};
use super::modules::Modules;
use super::status::Status;
use super::{CudaEvent, CudaStream};
use crate::device::{Device, DeviceEvent, DeviceStream, Stream};
use crate::error::{Result, error};

pub(crate) struct CudaDevice {
    pub(super) modules: Modules,
    pub(crate) status: Status,
    /// Made at the first matrix product.
    pub(super) blas: Mutex<Option<Blas>>,
    /// The stream that graphs are recorded on, made for the first.
    pub(super) recorder: Mutex<Option<CudaStream>>,
    calc: Arc<CudaStream>,
    pool: CUmemoryPool,
    pub(super) context: Arc<Context>,
}

impl CudaDevice {
    pub(crate) fn open(index: u32) -> Result<Self> {
        let context = Context::retain(index)?;
        Ok(Self {
            modules: Modules::new(&context)?,
            status: Status::new(&context)?,
            blas: Mutex::default(),
            recorder: Mutex::default(),
            calc: Arc::new(CudaStream::new(&context)?),
            pool: create_pool(&context)?,
            context,
        })
    }

    pub(crate) fn of(device: &Arc<dyn Device>) -> Option<&Self> {
        (&**device as &dyn Any).downcast_ref()
    }

    /// The GPU that `stream` runs on.
    pub(crate) fn behind(stream: &Stream) -> Result<&Self> {
        stream.device().and_then(Self::of).ok_or_else(|| error!(Invalid, "{} is not a GPU", stream.place()))
    }

    /// Selects this GPU on this thread.
    pub(crate) fn bind(&self) -> Result<()> {
        self.context.bind()
    }

    /// Blocks until all of this process's streams on the GPU are idle, other libraries' too.
    pub(crate) fn wait_for_all_streams(&self) -> Result<()> {
        self.bind()?;
        // SAFETY: the GPU is selected.
        checked("finish queued work", unsafe { cuda!(cuCtxSynchronize,) })
    }

    /// The allocations and the copies to or from the host so far. A graph can repeat neither.
    pub(crate) fn host_steps(&self) -> u64 {
        self.context.host_steps.load(Relaxed)
    }

    pub(crate) fn allocate_pinned(&self, bytes: usize) -> Result<Pinned> {
        Pinned::new(&self.context, bytes)
    }

    pub(crate) fn timed_event(&self) -> Result<CudaEvent> {
        CudaEvent::new(&self.context, api::CU_EVENT_DEFAULT)
    }
}

/// A pool of our own, so that keeping freed memory does not change other libraries' settings.
fn create_pool(context: &Context) -> Result<CUmemoryPool> {
    context.bind()?;
    let mut keep_everything = u64::MAX;
    let properties = CUmemPoolProps {
        allocation_type: api::CU_MEM_ALLOCATION_TYPE_PINNED,
        location_type: api::CU_MEM_LOCATION_TYPE_DEVICE,
        location: context.device,
        ..CUmemPoolProps::default()
    };
    // SAFETY: the other properties may be zero, and the threshold attribute takes one u64.
    unsafe {
        let pool = obtain("make a memory pool", |pool| cuda!(cuMemPoolCreate, pool, &properties))?;
        let threshold = api::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let outcome = cuda!(cuMemPoolSetAttribute, pool, threshold, (&raw mut keep_everything).cast());
        checked("set up a memory pool", outcome).map(|()| pool)
    }
}

// SAFETY: CUDA's allocations are aligned to 256 bytes, and a GPU has one address space.
unsafe impl Device for CudaDevice {
    fn calc_stream(&self) -> Arc<dyn DeviceStream> {
        self.calc.clone()
    }

    fn create_stream(&self) -> Result<Arc<dyn DeviceStream>> {
        Ok(Arc::new(CudaStream::new(&self.context)?))
    }

    fn create_event(&self) -> Result<Box<dyn DeviceEvent>> {
        Ok(Box::new(CudaEvent::new(&self.context, api::CU_EVENT_DISABLE_TIMING)?))
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        self.context.host_steps.fetch_add(1, Relaxed);
        let stream = self.calc.bind()?;
        // SAFETY: the pool and the stream live.
        obtain("allocate", |address| unsafe {
            cuda!(cuMemAllocFromPoolAsync, address, bytes, self.pool, stream)
        })
        .map_err(|cause| cause.within(format_args!("{bytes} bytes")))
    }

    unsafe fn free(&self, address: u64, _bytes: usize) {
        // SAFETY: the caller vouches for the address; the free is ordered after the calc stream.
        let _ = self.calc.bind().map(|stream| unsafe { cuda!(cuMemFreeAsync, address, stream) });
    }

    fn take_error(&self) -> Result<()> {
        self.status.take()
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        let _ = self.context.bind();
        // SAFETY: made in `open`. The driver keeps the pool until its pending frees are done.
        unsafe { cuda!(cuMemPoolDestroy, self.pool) };
    }
}
