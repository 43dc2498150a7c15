//! The CUDA driver: finding it, its errors, and a GPU's primary context.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use cudarc::driver::{DriverError, result, sys};

use crate::error::{Error, ErrorKind, Result, error};

/// Turns a driver status into an error; `action` completes "CUDA cannot ...".
pub(super) fn checked<T>(action: &str, outcome: Result<T, DriverError>) -> Result<T> {
    outcome.map_err(|cause| {
        let kind = match cause.0 {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            _ => ErrorKind::Device,
        };
        let reason = cause.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
        Error::new(kind, format!("CUDA cannot {action}: {reason} ({:?})", cause.0))
    })
}

/// The number of GPUs, which is at least 1; without any, the error says what is missing.
pub(crate) fn gpu_count() -> Result<u32> {
    // SAFETY: opening the driver runs only its own initialisers. cudarc would panic without it.
    if let Err(cause) = unsafe { libloading::Library::new("libcuda.so.1") } {
        let reason = super::library::reason(&cause);
        return Err(error!(
            Unavailable,
            "no CUDA driver: looked for libcuda.so.1 on LD_LIBRARY_PATH and in the system's \
             library folders ({reason})"
        ));
    }
    let found = result::init().and_then(|()| result::device::get_count());
    match checked("list the GPUs", found) {
        Ok(count @ 1..) => Ok(count as u32),
        Ok(_) => Err(error!(Unavailable, "no GPU: the CUDA driver lists none; check CUDA_VISIBLE_DEVICES")),
        Err(cause) => Err(error!(Unavailable, "no usable GPU: {cause}; check CUDA_VISIBLE_DEVICES")),
    }
}

/// The model name of a GPU that [`gpu_count`] has counted.
pub(crate) fn gpu_name(index: u32) -> Result<String> {
    checked("name a GPU", result::device::get(index as i32).and_then(result::device::get_name))
}

/// A reference to a GPU's primary context, the one that other CUDA libraries use too.
pub(super) struct Context {
    pub(super) device: sys::CUdevice,
    handle: sys::CUcontext,
    /// See [`CudaDevice::host_steps`](super::CudaDevice::host_steps).
    pub(super) host_steps: AtomicU64,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(super) fn retain(index: u32) -> Result<Arc<Self>> {
        let count = gpu_count()?;
        if index >= count {
            return Err(error!(Unavailable, "no GPU {index}: the CUDA driver lists {count}"));
        }
        let device = checked("find the GPU", result::device::get(index as i32))?;
        // SAFETY: `device` came from the driver.
        let handle = checked("open the GPU", unsafe { result::primary_ctx::retain(device) })?;
        Ok(Arc::new(Self { device, handle, host_steps: AtomicU64::new(0) }))
    }

    /// Makes the context current on this thread.
    pub(super) fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained while `self` lives.
        checked("select the GPU", unsafe { result::ctx::set_current(self.handle) })
    }

    pub(super) fn attribute(&self, attribute: sys::CUdevice_attribute) -> Result<u32> {
        // SAFETY: `device` came from the driver.
        let value = unsafe { result::device::get_attribute(self.device, attribute) };
        Ok(checked("describe the GPU", value)? as u32)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: pairs with the one `retain`.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}

/// Zeroed, page-locked host memory. Kernels reach it at the same address.
pub(crate) struct Pinned {
    address: usize,
    context: Arc<Context>,
}

impl Pinned {
    pub(super) fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        context.bind()?;
        // SAFETY: the new memory is `bytes` long, and is zeroed before anything reads it.
        let start = unsafe {
            let start = checked("pin memory", result::malloc_host(bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            start.write_bytes(0, bytes);
            start
        };
        Ok(Self { address: start as usize, context: Arc::clone(context) })
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.address as *mut u8
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = self.context.bind();
        // SAFETY: allocated in `new`. The call waits for kernels that may use the memory.
        let _ = unsafe { result::free_host(self.start().cast()) };
    }
}
