//! The CUDA driver: finding it, its errors, and a GPU's primary context.

use std::ffi::{CStr, c_int};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::api::{self, CUcontext, Status, cuda};
use crate::error::{Error, ErrorKind, Result, error};

/// Turns a driver status into an error; `action` completes "CUDA cannot ...".
#[inline]
pub(crate) fn checked(action: &str, status: Status) -> Result<()> {
    if status == api::CUDA_SUCCESS { Ok(()) } else { Err(failure(action, status)) }
}

/// As [`checked`], for a call that writes its result through a pointer.
pub(super) fn obtain<T: Default>(action: &str, call: impl FnOnce(*mut T) -> Status) -> Result<T> {
    let mut value = T::default();
    checked(action, call(&mut value)).map(|()| value)
}

#[cold]
fn failure(action: &str, status: Status) -> Error {
    let (mut reason, mut name) = (std::ptr::null(), std::ptr::null());
    // SAFETY: each call writes the address of a static string, or null for an unknown status.
    let [reason, name] = unsafe {
        cuda!(cuGetErrorString, status, &mut reason);
        cuda!(cuGetErrorName, status, &mut name);
        [reason, name].map(|text| match text.is_null() {
            true => format!("status {status}").into(),
            false => CStr::from_ptr(text).to_string_lossy(),
        })
    };
    let kind =
        if status == api::CUDA_ERROR_OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Device };
    Error::new(kind, format!("CUDA cannot {action}: {reason} ({name})"))
}

/// The number of GPUs, which is at least 1; without any, the error says what is missing.
pub(crate) fn gpu_count() -> Result<u32> {
    api::DRIVER.as_ref().map_err(Clone::clone)?;
    // SAFETY: the driver may be started any number of times, and then writes the count.
    let found = unsafe {
        checked("list the GPUs", cuda!(cuInit, 0))
            .and_then(|()| obtain("list the GPUs", |count| cuda!(cuDeviceGetCount, count)))
    };
    match found {
        Ok(count @ 1..) => Ok(count as u32),
        Ok(_) => Err(error!(Unavailable, "no GPU: the CUDA driver lists none; check CUDA_VISIBLE_DEVICES")),
        Err(cause) => Err(error!(Unavailable, "no usable GPU: {cause}; check CUDA_VISIBLE_DEVICES")),
    }
}

fn find_gpu(index: u32) -> Result<c_int> {
    // SAFETY: the driver checks the index, and writes the device.
    obtain("find the GPU", |device| unsafe { cuda!(cuDeviceGet, device, index as c_int) })
}

/// The model name of a GPU that [`gpu_count`] has counted.
pub(crate) fn gpu_name(index: u32) -> Result<String> {
    let (device, mut name) = (find_gpu(index)?, [0; 128]);
    // SAFETY: it writes no more than the length given.
    checked("name a GPU", unsafe { cuda!(cuDeviceGetName, name.as_mut_ptr(), name.len() as c_int, device) })?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
}

/// A reference to a GPU's primary context, the one that other CUDA libraries use too.
pub(super) struct Context {
    pub(super) device: c_int,
    handle: CUcontext,
    /// See [`CudaDevice::host_steps`](super::CudaDevice::host_steps).
    pub(super) host_steps: AtomicU64,
}

impl Context {
    pub(super) fn retain(index: u32) -> Result<Arc<Self>> {
        let count = gpu_count()?;
        if index >= count {
            return Err(error!(Unavailable, "no GPU {index}: the CUDA driver lists {count}"));
        }
        let device = find_gpu(index)?;
        // SAFETY: `device` came from the driver.
        let handle =
            obtain("open the GPU", |handle| unsafe { cuda!(cuDevicePrimaryCtxRetain, handle, device) })?;
        Ok(Arc::new(Self { device, handle, host_steps: AtomicU64::new(0) }))
    }

    /// Makes the context current on this thread.
    pub(super) fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained while `self` lives.
        checked("select the GPU", unsafe { cuda!(cuCtxSetCurrent, self.handle) })
    }

    pub(super) fn attribute(&self, attribute: c_int) -> Result<u32> {
        // SAFETY: `device` came from the driver.
        let value = obtain("describe the GPU", |value| unsafe {
            cuda!(cuDeviceGetAttribute, value, attribute, self.device)
        });
        Ok(value? as u32)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: pairs with the one `retain`.
        unsafe { cuda!(cuDevicePrimaryCtxRelease_v2, self.device) };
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
            let start = obtain("pin memory", |start| {
                cuda!(cuMemHostAlloc, start, bytes, api::CU_MEMHOSTALLOC_DEVICEMAP)
            })?;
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
        unsafe { cuda!(cuMemFreeHost, self.start()) };
    }
}
