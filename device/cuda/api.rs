//! The part of the CUDA driver's interface that is used here, from cudarc's `sys` layer.
//!
//! cudarc panics when it cannot find the driver or a function. So every function that is used is
//! imported through this file, and [`driver`] has found them all before the first is called.

use std::ffi::c_uint;
use std::path::Path;
use std::sync::OnceLock;

pub(crate) use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTREGISTER_DEVICEMAP, CUcontext, CUdevice, CUdevice_attribute,
    CUevent, CUevent_flags, CUfunction, CUgraph, CUgraphExec, CUipcMem_flags, CUipcMemHandle,
    CUmemAllocationType, CUmemLocation, CUmemLocationType, CUmemPool_attribute, CUmemPoolProps, CUmemoryPool,
    CUmodule, CUresult, CUstream, CUstream_flags, CUstreamBatchMemOpParams, CUstreamBatchMemOpType,
    CUstreamCaptureMode, CUstreamCaptureStatus, CUstreamWaitValue_flags,
};

use super::library::{Found, function_table, reason};
use crate::error::{Result, error};

macro_rules! import_functions {
    ($($name:ident),+) => {
        pub(crate) use cudarc::driver::sys::{$($name),+};
        const IMPORTED: &[&str] = &[$(stringify!($name)),+];
    };
}

import_functions! {
    cuInit, cuGetErrorName, cuGetErrorString,
    cuDeviceGetCount, cuDeviceGet, cuDeviceGetName, cuDeviceGetAttribute, cuDeviceGetUuid_v2,
    cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRelease_v2, cuCtxGetCurrent, cuCtxSetCurrent, cuCtxSynchronize,
    cuMemAlloc_v2, cuMemFree_v2, cuMemPoolCreate, cuMemPoolSetAttribute, cuMemPoolDestroy,
    cuMemAllocFromPoolAsync, cuMemFreeAsync, cuMemcpyAsync, cuMemsetD8Async,
    cuMemHostAlloc, cuMemFreeHost, cuMemHostRegister_v2, cuMemHostUnregister, cuMemHostGetDevicePointer_v2,
    cuMemHostGetFlags, cuIpcGetMemHandle, cuIpcOpenMemHandle_v2, cuIpcCloseMemHandle,
    cuStreamCreate, cuStreamDestroy_v2, cuStreamQuery, cuStreamSynchronize, cuStreamWaitEvent,
    cuEventCreate, cuEventDestroy_v2, cuEventRecord, cuEventQuery,
    cuModuleLoadData, cuModuleUnload, cuModuleGetFunction, cuLaunchKernel,
    cuStreamBeginCapture_v2, cuStreamEndCapture, cuStreamIsCapturing, cuThreadExchangeStreamCaptureMode,
    cuGraphInstantiateWithFlags, cuGraphDestroy, cuGraphLaunch, cuGraphExecDestroy
}

// cudarc leaves the first out of its bindings for CUDA 13, and the second out of those before 11.7.
// Which bindings it compiles is not ours to choose, so these two are looked up here.
function_table!(pub(super) Driver {
    cuEventElapsedTime(*mut f32, CUevent, CUevent) -> CUresult;
    cuStreamBatchMemOp_v2(CUstream, c_uint, *mut CUstreamBatchMemOpParams, c_uint) -> CUresult;
});

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

/// Opens the driver, or says why it cannot be used.
pub(super) fn driver() -> Result<&'static Driver> {
    DRIVER.get_or_init(open).as_ref().map_err(Clone::clone)
}

/// Whether [`driver`] has succeeded.
pub(super) fn is_open() -> bool {
    matches!(DRIVER.get(), Some(Ok(_)))
}

fn open() -> Result<Driver> {
    // cudarc tries these names in this order.
    let found = Found::at(Path::new("libcuda.so")).or_else(|_| Found::at(Path::new("libcuda.so.1")));
    let found = found.map_err(|cause| {
        error!(
            Unavailable,
            "no CUDA driver: looked for libcuda.so.1 on LD_LIBRARY_PATH and in the system's \
             library folders ({})",
            reason(&cause)
        )
    })?;
    // SAFETY: the functions are not called through these pointers.
    IMPORTED.iter().try_for_each(|name| unsafe { found.function::<*const ()>(name) }.map(drop))?;
    Driver::load(found)
}

/// One of the driver's or a library's handles, which are opaque pointers.
#[derive(Clone, Copy)]
pub(crate) struct Handle<T>(pub(crate) T);

// SAFETY: only the driver or the library reads through it, and they take it on any thread.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}
