//! The part of the CUDA driver's C interface that is used here, under `cuda.h`'s names.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::Path;

use lazy_static::lazy_static;

use super::library::{Found, constants, function_table, reason};
use crate::error::{Result, error};

/// A `CUresult`. It is a plain integer, since a newer driver may return one that is new.
pub(crate) type Status = c_int;
/// A `CUdeviceptr`.
type Address = u64;
/// A `CUdevice`.
type Ordinal = c_int;

macro_rules! handles {
    ($($name:ident),+) => {$(
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub(crate) struct $name(pub(crate) usize);
    )+};
}
handles!(CUcontext, CUevent, CUfunction, CUgraph, CUgraphExec, CUmemoryPool, CUmodule, CUstream);

/// Lets another process open an allocation.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct CUipcMemHandle(pub(super) [u64; 8]);

#[derive(Default)]
#[repr(C)]
pub(crate) struct CUmemPoolProps {
    pub(super) allocation_type: c_int,
    pub(super) handle_types: c_int,
    pub(super) location_type: c_int,
    pub(super) location: Ordinal,
    pub(super) unused: [u64; 9],
}

#[cfg(test)]
const _: () = assert!(size_of::<CUmemPoolProps>() == size_of::<cudarc::driver::sys::CUmemPoolProps>());

constants! {
    cudarc::driver::sys { CU_MEMHOSTALLOC_DEVICEMAP = 2, CU_MEMHOSTREGISTER_DEVICEMAP = 2 }
    cudarc::driver::sys::CUdevice_attribute {
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    }
    cudarc::driver::sys::CUevent_flags { CU_EVENT_DEFAULT = 0, CU_EVENT_DISABLE_TIMING = 2 }
    cudarc::driver::sys::CUipcMem_flags { CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1 }
    cudarc::driver::sys::CUmemAllocationType { CU_MEM_ALLOCATION_TYPE_PINNED = 1 }
    cudarc::driver::sys::CUmemLocationType { CU_MEM_LOCATION_TYPE_DEVICE = 1 }
    cudarc::driver::sys::CUmemPool_attribute { CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4 }
    cudarc::driver::sys::CUresult {
        CUDA_SUCCESS = 0, CUDA_ERROR_OUT_OF_MEMORY = 2, CUDA_ERROR_NOT_INITIALIZED = 3, CUDA_ERROR_NOT_READY = 600
    }
    cudarc::driver::sys::CUstreamBatchMemOpType {
        CU_STREAM_MEM_OP_WRITE_VALUE_32 = 2, CU_STREAM_MEM_OP_WAIT_VALUE_64 = 4
    }
    cudarc::driver::sys::CUstreamCaptureMode { CU_STREAM_CAPTURE_MODE_RELAXED = 2 }
    cudarc::driver::sys::CUstreamWaitValue_flags { CU_STREAM_WAIT_VALUE_AND = 2 }
    cudarc::driver::sys::CUstream_flags { CU_STREAM_NON_BLOCKING = 1 }
}

/// Declares [`Driver`]. The tests do not compile unless each function's name, and the number and
/// sizes of its parameters, are those of bindings that were generated from the header.
macro_rules! driver_functions {
    ($($name:ident($($argument:ty),*);)+) => {
        function_table!(pub(crate) Driver { $($name($($argument),*) -> Status;)+ });

        $(
            #[cfg(test)]
            #[allow(unnecessary_transmutes, clippy::missing_transmute_annotations, clippy::useless_transmute)]
            // SAFETY: it is never called.
            const _: fn() = || unsafe {
                cudarc::driver::sys::$name($(std::mem::transmute(std::mem::zeroed::<$argument>())),*);
            };
        )+
    };
}

driver_functions! {
    cuInit(c_int);
    cuGetErrorName(Status, *mut *const c_char);
    cuGetErrorString(Status, *mut *const c_char);

    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut Ordinal, c_int);
    cuDeviceGetName(*mut u8, c_int, Ordinal);
    cuDeviceGetAttribute(*mut c_int, c_int, Ordinal);
    cuDeviceGetUuid_v2(*mut [u8; 16], Ordinal);
    cuDevicePrimaryCtxRetain(*mut CUcontext, Ordinal);
    cuDevicePrimaryCtxRelease_v2(Ordinal);
    cuCtxSetCurrent(CUcontext);
    cuCtxSynchronize();

    cuMemAlloc_v2(*mut Address, usize);
    cuMemFree_v2(Address);
    cuMemPoolCreate(*mut CUmemoryPool, *const CUmemPoolProps);
    cuMemPoolSetAttribute(CUmemoryPool, c_int, *mut c_void);
    cuMemPoolDestroy(CUmemoryPool);
    cuMemAllocFromPoolAsync(*mut Address, usize, CUmemoryPool, CUstream);
    cuMemFreeAsync(Address, CUstream);
    cuMemcpyAsync(Address, Address, usize, CUstream);
    cuMemsetD8Async(Address, u8, usize, CUstream);

    cuMemHostAlloc(*mut *mut u8, usize, c_int);
    cuMemFreeHost(*mut u8);
    cuMemHostRegister_v2(*mut u8, usize, c_int);
    cuMemHostUnregister(*mut u8);
    cuMemHostGetDevicePointer_v2(*mut Address, *mut u8, c_int);
    cuMemHostGetFlags(*mut c_uint, *mut u8);

    cuIpcGetMemHandle(*mut CUipcMemHandle, Address);
    cuIpcOpenMemHandle_v2(*mut Address, CUipcMemHandle, c_int);
    cuIpcCloseMemHandle(Address);

    cuStreamCreate(*mut CUstream, c_int);
    cuStreamDestroy_v2(CUstream);
    cuStreamQuery(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_int);
    cuStreamBatchMemOp_v2(CUstream, c_uint, *mut c_void, c_int);

    cuEventCreate(*mut CUevent, c_int);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventElapsedTime(*mut f32, CUevent, CUevent);

    cuModuleLoadData(*mut CUmodule, *const u8);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );

    cuStreamBeginCapture_v2(CUstream, c_int);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphDestroy(CUgraph);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuGraphExecDestroy(CUgraphExec);
}

lazy_static! {
    pub(crate) static ref DRIVER: Result<Driver> = open().and_then(Driver::load);
}

fn open() -> Result<Found> {
    Found::at(Path::new("libcuda.so.1")).map_err(|cause| {
        error!(
            Unavailable,
            "no CUDA driver: looked for libcuda.so.1 on LD_LIBRARY_PATH and in the system's \
             library folders ({})",
            reason(&cause)
        )
    })
}

/// Calls one of the driver's functions, and gives its [`Status`].
macro_rules! cuda {
    ($name:ident, $($argument:expr),*) => {
        match &*$crate::device::cuda::api::DRIVER {
            Ok(driver) => (driver.$name)($($argument),*),
            Err(_) => $crate::device::cuda::api::CUDA_ERROR_NOT_INITIALIZED,
        }
    };
}
pub(crate) use cuda;
