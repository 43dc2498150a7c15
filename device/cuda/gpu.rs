//! One GPU, as a [`Device`].

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::api::{
    self, CUevent_flags, CUmemAllocationType, CUmemLocationType, CUmemPool_attribute, CUmemPoolProps,
    CUmemoryPool, Handle,
};
use super::cublas::Blas;
use super::driver::{Context, ContextGuard, Pinned, checked, obtain};
use super::faults::KernelFaults;
use super::modules::Modules;
use super::{CudaEvent, CudaStream};
use crate::device::{Device, DeviceEvent, DeviceStream, Stream};
use crate::error::{Result, error};

pub(crate) struct CudaDevice {
    pub(super) modules: Modules,
    pub(crate) status: KernelFaults,
    /// Made at the first matrix product.
    pub(super) blas: Mutex<Option<Blas>>,
    /// The stream that graphs are recorded on, made for the first.
    pub(super) recorder: Mutex<Option<CudaStream>>,
    calc: Arc<CudaStream>,
    pool: Handle<CUmemoryPool>,
    pub(super) context: Arc<Context>,
}

impl CudaDevice {
    pub(crate) fn open(index: u32) -> Result<Self> {
        let context = Context::retain(index)?;
        Ok(Self {
            modules: Modules::new(&context)?,
            status: KernelFaults::new(&context)?,
            blas: Mutex::default(),
            recorder: Mutex::default(),
            calc: Arc::new(CudaStream::new(&context)?),
            pool: Handle(create_pool(&context)?),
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

    /// Makes this the thread's current GPU while the result lives.
    pub(crate) fn make_current(&self) -> Result<ContextGuard> {
        self.context.make_current()
    }

    /// Blocks until all of this process's streams on the GPU are idle, other libraries' too.
    pub(crate) fn wait_for_all_streams(&self) -> Result<()> {
        let _current = self.make_current()?;
        // SAFETY: the context is current.
        checked("finish queued work", unsafe { api::cuCtxSynchronize() })
    }

    /// The allocations and the copies to or from the host so far. A graph can repeat neither.
    pub(crate) fn host_steps(&self) -> u64 {
        self.context.host_steps.load(Relaxed)
    }

    pub(crate) fn allocate_pinned(&self, bytes: usize) -> Result<Pinned> {
        Pinned::new(&self.context, bytes)
    }

    pub(crate) fn timed_event(&self) -> Result<CudaEvent> {
        CudaEvent::new(&self.context, CUevent_flags::CU_EVENT_DEFAULT)
    }
}

/// A pool of our own, so that keeping freed memory does not change other libraries' settings.
fn create_pool(context: &Context) -> Result<CUmemoryPool> {
    let (_current, mut keep_everything) = (context.make_current()?, u64::MAX);
    // SAFETY: the other properties may be zero, and the threshold attribute takes one u64. A location
    // is a type and an index in all versions of the bindings, which name its fields differently.
    unsafe {
        let mut properties: CUmemPoolProps = std::mem::zeroed();
        properties.allocType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        let location = [CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, context.device];
        properties.location = std::mem::transmute::<[i32; 2], api::CUmemLocation>(location);
        let pool = obtain("make a memory pool", |pool| api::cuMemPoolCreate(pool, &properties))?;
        let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let status = api::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep_everything).cast());
        checked("set up a memory pool", status).map(|()| pool)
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
        Ok(Box::new(CudaEvent::new(&self.context, CUevent_flags::CU_EVENT_DISABLE_TIMING)?))
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        self.context.host_steps.fetch_add(1, Relaxed);
        let launch = self.calc.begin_launch()?;
        // SAFETY: the pool and the stream live, and the call writes the address.
        unsafe {
            obtain("allocate", |address| {
                api::cuMemAllocFromPoolAsync(address, bytes, self.pool.0, launch.stream)
            })
        }
        .map_err(|cause| cause.within(format_args!("{bytes} bytes")))
    }

    unsafe fn free(&self, address: u64, _bytes: usize) {
        // SAFETY: the caller vouches for the address; the free is ordered after the calc stream.
        let _ = self.calc.begin_launch().map(|launch| unsafe { api::cuMemFreeAsync(address, launch.stream) });
    }

    fn take_error(&self) -> Result<()> {
        self.status.take()
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        let _current = self.make_current();
        // SAFETY: made in `open`. The driver keeps the pool until its pending frees are done.
        unsafe { api::cuMemPoolDestroy(self.pool.0) };
    }
}
