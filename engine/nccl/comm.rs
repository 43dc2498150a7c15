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

/// A thread that has been inside NCCL for this long is taken to be waiting for a peer.
pub(super) const STUCK_AFTER: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub(super) struct NcclComm {
    nccl: &'static Nccl,
    /// Null once it is being aborted or destroyed.
    handle: AtomicPtr<std::ffi::c_void>,
    /// Held for the length of one call into NCCL.
    in_call: Mutex<()>,
    /// When the last call into NCCL began.
    entered: Mutex<Instant>,
    aborted: Once,
    /// Any stream of its GPU. It keeps the context alive.
    stream: Stream,
}

impl NcclComm {
    /// Blocks until all ranks have connected.
    pub(super) fn init(
        nccl: &'static Nccl,
        stream: &Stream,
        id: UniqueId,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        let _current = CudaDevice::behind(stream)?.make_current()?;
        let (mut handle, mut config) = (ptr::null_mut(), Config::blocking());
        // SAFETY: the context is current, and NCCL copies the configuration.
        let is_complete = nccl.check(unsafe {
            (nccl.ncclCommInitRankConfig)(&mut handle, size as c_int, id, rank as c_int, &mut config)
        })?;
        let comm = Self {
            nccl,
            handle: AtomicPtr::new(handle),
            in_call: Mutex::default(),
            entered: Mutex::new(Instant::now()),
            aborted: Once::new(),
            stream: stream.clone(),
        };
        comm.complete(is_complete).map(|()| comm)
    }

    /// Makes calls on the communicator, and returns once their work is on its stream. That waits for
    /// the peers if NCCL has to open connections for it.
    pub(super) fn call(&self, calls: impl FnOnce(&Nccl, Comm) -> Status) -> Result<()> {
        self.complete(self.start(calls)?)
    }

    /// Returns whether the calls are complete, as opposed to in progress.
    fn start(&self, calls: impl FnOnce(&Nccl, Comm) -> Status) -> Result<bool> {
        let _in_call = lock(&self.in_call);
        *lock(&self.entered) = Instant::now();
        match self.handle.load(Acquire) {
            handle if handle.is_null() => Err(error!(Device, "NCCL's communicator has been aborted")),
            handle => self.nccl.check(calls(self.nccl, handle)),
        }
    }

    /// `NCCL_COMM_BLOCKING=0` overrides our setting, and calls then return before they are complete.
    fn complete(&self, mut is_complete: bool) -> Result<()> {
        while !is_complete {
            thread::sleep(POLL_INTERVAL / 32);
            is_complete = self.poll()?;
        }
        Ok(())
    }

    /// Returns an error that NCCL's threads have met, or else whether the last call is complete.
    pub(super) fn poll(&self) -> Result<bool> {
        let mut state = ncclSuccess;
        // SAFETY: the communicator lives, and the call writes the state.
        self.start(|nccl, comm| unsafe { (nccl.ncclCommGetAsyncError)(comm, &mut state) })?;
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
        // An abort frees what a thread inside NCCL uses, and crashes one that is opening connections.
        // One that only waits for a peer leaves in time, and nothing else would free it.
        while matches!(self.in_call.try_lock(), Err(TryLockError::WouldBlock))
            && lock(&self.entered).elapsed() < STUCK_AFTER
        {
            thread::sleep(POLL_INTERVAL);
        }
        let _current = self.make_current();
        // SAFETY: the communicator lives until this call, and no later call can get its handle.
        unsafe { (self.nccl.ncclCommAbort)(handle) };
    }

    /// Blocks until its last sends have reached the peers, and frees it.
    pub(super) fn destroy(&self) {
        let _current = self.make_current();
        // SAFETY: the communicator lives.
        if self.call(|nccl, comm| unsafe { (nccl.ncclCommFinalize)(comm) }).is_err() {
            return self.abort();
        }
        let handle = self.handle.swap(ptr::null_mut(), AcqRel);
        if !handle.is_null() {
            // SAFETY: it is finalized, and no later call can get its handle.
            unsafe { (self.nccl.ncclCommDestroy)(handle) };
        }
    }

    pub(super) fn make_current(&self) -> Result<ContextGuard> {
        CudaDevice::behind(&self.stream)?.make_current()
    }
}

impl Drop for NcclComm {
    /// For one that has connected after its ring gave up on it.
    fn drop(&mut self) {
        self.abort();
    }
}
