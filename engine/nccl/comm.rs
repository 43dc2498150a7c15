//! An `ncclComm_t` that one thread makes calls on, and that any thread can abort.

use std::ffi::c_int;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Mutex, Once, TryLockError};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use super::api::{Comm, Config, Nccl, Status, UniqueId, ncclSuccess};
use crate::device::cuda::{ContextGuard, CudaDevice};
use crate::device::{Stream, lock};
use crate::error::{Result, error};

/// How long a communicator gets to flush its last sends before it is aborted.
const FLUSH_LIMIT: Duration = Duration::from_secs(10);
/// How long an abort waits for another thread to come out of NCCL.
const RETURN_LIMIT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub(super) struct NcclComm {
    nccl: &'static Nccl,
    /// Null once it is being aborted or destroyed.
    handle: AtomicPtr<std::ffi::c_void>,
    /// Held for the length of one call into NCCL, and never while waiting for the GPU or a peer.
    in_call: Mutex<()>,
    aborted: Once,
    /// Any stream of its GPU. It keeps the context alive.
    stream: Stream,
}

impl NcclComm {
    /// Starts to connect. With peers it is non-blocking, so poll [`NcclComm::is_ready`] next.
    pub(super) fn init(
        nccl: &'static Nccl,
        stream: &Stream,
        id: UniqueId,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        let _current = CudaDevice::behind(stream)?.make_current()?;
        let (mut handle, mut config) = (ptr::null_mut(), Config::new(size == 1));
        // SAFETY: the context is current, and NCCL copies the configuration.
        nccl.check(unsafe {
            (nccl.ncclCommInitRankConfig)(&mut handle, size as c_int, id, rank as c_int, &mut config)
        })?;
        Ok(Self {
            nccl,
            handle: AtomicPtr::new(handle),
            in_call: Mutex::default(),
            aborted: Once::new(),
            stream: stream.clone(),
        })
    }

    /// Makes calls on the communicator. Returns whether they are complete, as opposed to in progress.
    pub(super) fn call(&self, calls: impl FnOnce(&Nccl, Comm) -> Status) -> Result<bool> {
        let _in_call = lock(&self.in_call);
        match self.handle.load(Acquire) {
            handle if handle.is_null() => Err(error!(Device, "NCCL's communicator has been aborted")),
            handle => self.nccl.check(calls(self.nccl, handle)),
        }
    }

    /// Whether the last call is complete. A launch is complete when its work is on its stream.
    pub(super) fn is_ready(&self) -> Result<bool> {
        let mut state = ncclSuccess;
        // SAFETY: the communicator lives, and the call writes the state.
        self.call(|nccl, comm| unsafe { (nccl.ncclCommGetAsyncError)(comm, &mut state) })?;
        self.nccl.check(state)
    }

    /// Ends its kernels and frees it, or waits for the thread that does. This can block for long.
    pub(super) fn abort(&self) {
        self.aborted.call_once(|| self.abort_once());
    }

    fn abort_once(&self) {
        let handle = self.handle.swap(ptr::null_mut(), AcqRel);
        if handle.is_null() {
            return;
        }
        // NCCL wants no thread inside it during an abort. But one that stays there is stuck, as
        // under NCCL_COMM_BLOCKING=1, and nothing else would free it.
        let start = Instant::now();
        while matches!(self.in_call.try_lock(), Err(TryLockError::WouldBlock))
            && start.elapsed() < RETURN_LIMIT
        {
            thread::sleep(POLL_INTERVAL);
        }
        let _current = self.make_current();
        // SAFETY: the communicator lives until this call, and no later call can get its handle.
        unsafe { (self.nccl.ncclCommAbort)(handle) };
    }

    /// Lets its last sends reach the peers, and frees it.
    pub(super) fn destroy(&self) {
        let (_current, start) = (self.make_current(), Instant::now());
        // SAFETY: the communicator lives.
        let mut flushed = self.call(|nccl, comm| unsafe { (nccl.ncclCommFinalize)(comm) });
        while matches!(flushed, Ok(false)) && start.elapsed() < FLUSH_LIMIT {
            thread::sleep(POLL_INTERVAL);
            flushed = self.is_ready();
        }
        if !matches!(flushed, Ok(true)) {
            return self.abort();
        }
        let handle = self.handle.swap(ptr::null_mut(), AcqRel);
        if !handle.is_null() {
            // SAFETY: it is finalized, and no later call can get its handle.
            unsafe { (self.nccl.ncclCommDestroy)(handle) };
        }
    }

    fn make_current(&self) -> Result<ContextGuard> {
        CudaDevice::behind(&self.stream)?.make_current()
    }
}
