//! NCCL's functions, from whichever copy is found at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use lazy_static::lazy_static;

use crate::device::cuda::api::CUstream;
use crate::device::cuda::library::{Wanted, constants, function_table};
use crate::error::{Result, error};

/// A plain integer, since a newer NCCL may return one that no enum of ours lists.
pub(super) type Status = c_int;

pub(super) type Comm = *mut c_void;
pub(super) type DataType = c_int;
pub(super) type Operation = c_int;

#[repr(C)]
pub(super) struct UniqueId(pub(super) [u8; 128]);

#[cfg(test)]
const _: () = assert!(size_of::<UniqueId>() == size_of::<cudarc::nccl::sys::ncclUniqueId>());

constants! {
    cudarc::nccl::sys::ncclResult_t { ncclSuccess = 0, ncclInProgress = 7 }
    cudarc::nccl::sys::ncclDataType_t {
        ncclInt8 = 0, ncclUint8 = 1, ncclInt32 = 2, ncclUint32 = 3, ncclInt64 = 4, ncclUint64 = 5,
        ncclFloat16 = 6, ncclFloat32 = 7, ncclFloat64 = 8, ncclBfloat16 = 9
    }
    cudarc::nccl::sys::ncclRedOp_t { ncclSum = 0, ncclProd = 1, ncclMax = 2, ncclMin = 3, ncclAvg = 4 }
}

/// Older versions keep a call's state in the thread that made it. A communicator then cannot pass
/// between threads, nor can a watchdog abort it.
const OLDEST: c_int = 22700;

/// `ncclConfig_t` as of version 2.17. Newer versions give their added fields defaults.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cluster_size: c_int,
    min_blocks: c_int,
    max_blocks: c_int,
    network: *const c_char,
}

#[cfg(test)]
const _: () = {
    use std::mem::offset_of;

    use cudarc::nccl::sys::ncclConfig_t as Theirs;
    assert!(offset_of!(Config, magic) == offset_of!(Theirs, magic));
    assert!(offset_of!(Config, version) == offset_of!(Theirs, version));
    assert!(offset_of!(Config, blocking) == offset_of!(Theirs, blocking));
    assert!(offset_of!(Config, network) == offset_of!(Theirs, netName));
    assert!(size_of::<Config>() == offset_of!(Theirs, splitShare));
};

impl Config {
    pub(super) fn blocking() -> Self {
        const UNSET: c_int = c_int::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21700,
            blocking: 1,
            cluster_size: UNSET,
            min_blocks: UNSET,
            max_blocks: UNSET,
            network: std::ptr::null(),
        }
    }
}

type Input = *const c_void;
type Output = *mut c_void;

function_table!(pub(super) Nccl as in cudarc::nccl::sys {
    ncclGetVersion(*mut c_int) -> Status;
    ncclGetErrorString(Status) -> *const c_char;
    ncclGetLastError(Comm) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> Status;
    ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> Status;
    ncclCommGetAsyncError(Comm, *mut Status) -> Status;
    ncclCommFinalize(Comm) -> Status;
    ncclCommDestroy(Comm) -> Status;
    ncclCommAbort(Comm) -> Status;
    ncclAllReduce(Input, Output, usize, DataType, Operation, Comm, CUstream) -> Status;
    ncclReduce(Input, Output, usize, DataType, Operation, c_int, Comm, CUstream) -> Status;
    ncclReduceScatter(Input, Output, usize, DataType, Operation, Comm, CUstream) -> Status;
    ncclAllGather(Input, Output, usize, DataType, Comm, CUstream) -> Status;
    ncclBroadcast(Input, Output, usize, DataType, c_int, Comm, CUstream) -> Status;
    ncclSend(Input, usize, DataType, c_int, Comm, CUstream) -> Status;
    ncclRecv(Output, usize, DataType, c_int, Comm, CUstream) -> Status;
    ncclGroupStart() -> Status;
    ncclGroupEnd() -> Status;
});

const WANTED: Wanted = Wanted {
    title: "NCCL",
    variable: "RINGOPS_NCCL_LIBRARY",
    files: &["libnccl.so.2"],
    wheel: "nvidia-nccl-cu12",
};

lazy_static! {
    static ref NCCL: Result<Nccl> =
        WANTED.open().and_then(Nccl::load).map(Nccl::bypassing_exec).and_then(|nccl| match nccl.version() {
            OLDEST.. => Ok(nccl),
            _ => Err(error!(
                Unavailable,
                "NCCL {} is older than 2.27. Run `pip install --upgrade {}`, or set {} to a newer file",
                nccl.describe(),
                WANTED.wheel,
                WANTED.variable
            )),
        });
}

impl Nccl {
    pub(super) fn get() -> Result<&'static Self> {
        NCCL.as_ref().map_err(Clone::clone)
    }

    /// Makes communicators through the second name that NCCL gives each function for profilers. `ringops exec`
    /// does not redirect those, and so leaves alone our rings, which have their own checks.
    fn bypassing_exec(mut self) -> Self {
        // SAFETY: both names stand for one function.
        unsafe {
            self.ncclGetUniqueId = self.found.function("pncclGetUniqueId").unwrap_or(self.ncclGetUniqueId);
            self.ncclCommInitRankConfig =
                self.found.function("pncclCommInitRankConfig").unwrap_or(self.ncclCommInitRankConfig);
        }
        self
    }

    fn version(&self) -> c_int {
        let mut version = 0;
        // SAFETY: it writes the integer.
        unsafe { (self.ncclGetVersion)(&mut version) };
        version
    }

    /// The version and the file in use.
    pub(super) fn describe(&self) -> String {
        let version = self.version();
        format!(
            "{}.{}.{} ({})",
            version / 10000,
            version / 100 % 100,
            version % 100,
            self.found.path.display()
        )
    }

    /// Whether a call is done, as opposed to still in progress.
    pub(super) fn check(&self, status: Status) -> Result<bool> {
        if status == ncclSuccess || status == ncclInProgress {
            return Ok(status == ncclSuccess);
        }
        // SAFETY: both return static strings, and the second ignores its argument.
        let [summary, detail] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(std::ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let hint = match std::env::var_os("SLURM_STEP_ID") {
            Some(_) if detail.contains("invalid device ordinal") => {
                "; if srun hides a node's other GPUs from each task, as --gpus-per-task does, add \
                 --gres-flags=allow-task-sharing or --gpu-bind=none"
            }
            _ => "",
        };
        Err(error!(Device, "NCCL failed: {summary} (status {status}) {detail}{hint}"))
    }
}
