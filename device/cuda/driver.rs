//! The CUDA driver: its errors, its GPUs, and a GPU's primary context.

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::api::{self, CUcontext, CUdevice, CUdevice_attribute, CUresult, CUstreamCaptureMode, Handle};
use crate::error::{Error, ErrorKind, Result, error};

/// Turns a driver status into an error; `action` completes "CUDA cannot ...".
#[inline]
pub(crate) fn checked(action: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(action, status)) }
}

/// As [`checked`], for a call that writes its result through a pointer.
///
/// # Safety
/// `call` has written a valid value if it succeeds.
pub(super) unsafe fn obtain<T>(action: &str, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    checked(action, call(value.as_mut_ptr()))?;
    // SAFETY: the caller's.
    Ok(unsafe { value.assume_init() })
}

#[cold]
fn failure(action: &str, status: CUresult) -> Error {
    let (mut reason, mut name) = (std::ptr::null(), std::ptr::null());
    // SAFETY: each call writes the address of a static string, or null for an unknown status.
    let [reason, name] = unsafe {
        api::cuGetErrorString(status, &mut reason);
        api::cuGetErrorName(status, &mut name);
        [reason, name].map(|text| match text.is_null() {
            true => format!("status {}", status as u32).into(),
            false => CStr::from_ptr(text).to_string_lossy(),
        })
    };
    let is_memory = status == CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    let kind = if is_memory { ErrorKind::OutOfMemory } else { ErrorKind::Device };
    Error::new(kind, format!("CUDA cannot {action}: {reason} ({name})"))
}

/// The number of GPUs, which is at least 1; without any, the error says what is missing.
pub(crate) fn gpu_count() -> Result<u32> {
    api::driver()?;
    // SAFETY: the driver may be started any number of times, and then writes the count.
    let found = unsafe {
        checked("list the GPUs", api::cuInit(0))
            .and_then(|()| obtain("list the GPUs", |count| api::cuDeviceGetCount(count)))
    };
    match found {
        Ok(count @ 1..) => Ok(count as u32),
        Ok(_) => Err(error!(Unavailable, "no GPU: the CUDA driver lists none; check CUDA_VISIBLE_DEVICES")),
        Err(cause) => Err(error!(Unavailable, "no usable GPU: {cause}; check CUDA_VISIBLE_DEVICES")),
    }
}

fn find_gpu(index: u32) -> Result<CUdevice> {
    let count = gpu_count()?;
    if index >= count {
        return Err(error!(Unavailable, "no GPU {index}: the CUDA driver lists {count}"));
    }
    // SAFETY: it writes the device.
    unsafe { obtain("find the GPU", |device| api::cuDeviceGet(device, index as c_int)) }
}

/// A GPU's model name.
pub(crate) fn gpu_name(index: u32) -> Result<String> {
    let (device, mut name) = (find_gpu(index)?, [0_u8; 128]);
    // SAFETY: it writes no more than the length given.
    let status = unsafe { api::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device) };
    checked("name a GPU", status)?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
}

/// While it lives, this thread may allocate and query events, which by default would ruin a graph that
/// any thread is capturing.
#[must_use]
pub(crate) struct RelaxedCapture {
    previous: Option<CUstreamCaptureMode>,
}

impl RelaxedCapture {
    pub(crate) fn begin() -> Self {
        let relaxed = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        Self { previous: api::is_open().then(|| Self::exchange(relaxed)) }
    }

    fn exchange(mut mode: CUstreamCaptureMode) -> CUstreamCaptureMode {
        // SAFETY: the driver is open. It swaps the value with this thread's mode.
        unsafe { api::cuThreadExchangeStreamCaptureMode(&mut mode) };
        mode
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        self.previous.map(Self::exchange);
    }
}

/// A reference to a GPU's primary context, the one that other CUDA libraries use too.
pub(super) struct Context {
    pub(super) device: CUdevice,
    handle: Handle<CUcontext>,
    /// See [`CudaDevice::host_steps`](super::CudaDevice::host_steps).
    pub(super) host_steps: AtomicU64,
}

/// Keeps a context current on this thread, and restores the caller's when it is dropped. Other
/// libraries take the current context for the current GPU.
#[must_use]
pub(crate) struct ContextGuard {
    /// Absent if the context was already current. Null stands for no context.
    previous: Option<CUcontext>,
}

impl Context {
    pub(super) fn retain(index: u32) -> Result<Arc<Self>> {
        let device = find_gpu(index)?;
        // SAFETY: `device` came from the driver, which writes the handle.
        let handle =
            unsafe { obtain("open the GPU", |handle| api::cuDevicePrimaryCtxRetain(handle, device)) }?;
        Ok(Arc::new(Self { device, handle: Handle(handle), host_steps: AtomicU64::new(0) }))
    }

    #[inline]
    pub(super) fn make_current(&self) -> Result<ContextGuard> {
        // SAFETY: it writes the handle.
        let previous = unsafe { obtain("select the GPU", |current| api::cuCtxGetCurrent(current)) }?;
        if previous == self.handle.0 {
            return Ok(ContextGuard { previous: None });
        }
        // SAFETY: the context is retained while `self` lives.
        checked("select the GPU", unsafe { api::cuCtxSetCurrent(self.handle.0) })?;
        Ok(ContextGuard { previous: Some(previous) })
    }

    pub(super) fn attribute(&self, attribute: CUdevice_attribute) -> Result<u32> {
        // SAFETY: `device` came from the driver, which writes the value.
        unsafe {
            obtain("describe the GPU", |value| api::cuDeviceGetAttribute(value, attribute, self.device))
        }
        .map(|value| value as u32)
    }
}

impl Drop for ContextGuard {
    #[inline]
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: it was current on this thread.
            unsafe { api::cuCtxSetCurrent(previous) };
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: pairs with the one `retain`.
        unsafe { api::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// Zeroed, page-locked host memory. Kernels reach it at the same address.
pub(crate) struct Pinned {
    address: usize,
    context: Arc<Context>,
}

impl Pinned {
    pub(super) fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let _current = context.make_current()?;
        // SAFETY: the new memory is `bytes` long, and is zeroed before anything reads it.
        let start = unsafe {
            let flags = api::CU_MEMHOSTALLOC_DEVICEMAP;
            let start = obtain("pin memory", |start| api::cuMemHostAlloc(start, bytes, flags))?.cast::<u8>();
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
        let _current = self.context.make_current();
        // SAFETY: allocated in `new`. The call waits for kernels that may use the memory.
        unsafe { api::cuMemFreeHost(self.start().cast()) };
    }
}
