//! What processes on one GPU can share: its memory, and words in host memory that order streams.
//!
//! Dropping either kind of memory waits for all of the process's work on the GPU, and holds up
//! every other thread's launches meanwhile.

use std::sync::Arc;

use super::api::{self, CUipcMemHandle, cuda};
use super::driver::{Context, checked, obtain};
use super::{CudaDevice, CudaStream};
use crate::error::Result;

/// Lets another process open a [`SharedMemory`].
type MemoryHandle = [u64; 8];

/// GPU memory that this process has allocated for others too, or has opened.
pub(crate) struct SharedMemory {
    pub(crate) address: u64,
    pub(crate) is_own: bool,
    context: Arc<Context>,
}

impl SharedMemory {
    /// Leaves memory that other processes may still have open to the end of the GPU's context.
    pub(crate) fn abandon(mut self) {
        self.address = 0;
    }
}

/// Host memory that streams can write and wait for.
pub(crate) struct Registered {
    /// Where streams find it.
    pub(crate) address: u64,
    start: usize,
    context: Arc<Context>,
}

impl CudaDevice {
    /// The same in every process, whichever GPUs it sees. It tells MIG instances apart.
    pub(crate) fn uuid(&self) -> Result<[u8; 16]> {
        // SAFETY: it writes the id.
        obtain("identify the GPU", |uuid| unsafe { cuda!(cuDeviceGetUuid_v2, uuid, self.context.device) })
    }

    /// The memory must outlive the other processes' use of it.
    pub(crate) fn allocate_shared(&self, bytes: usize) -> Result<(SharedMemory, MemoryHandle)> {
        self.bind()?;
        // SAFETY: the GPU is selected.
        let address = obtain("allocate", |address| unsafe { cuda!(cuMemAlloc_v2, address, bytes) })
            .map_err(|cause| cause.within(format_args!("{bytes} bytes")))?;
        let memory = SharedMemory { address, is_own: true, context: Arc::clone(&self.context) };
        // SAFETY: the address starts an allocation, and the call writes the handle.
        let handle = obtain("share memory", |handle| unsafe { cuda!(cuIpcGetMemHandle, handle, address) })?;
        Ok((memory, handle.0))
    }

    pub(crate) fn open_shared(&self, handle: MemoryHandle) -> Result<SharedMemory> {
        self.bind()?;
        let (handle, flags) = (CUipcMemHandle(handle), api::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        // SAFETY: the driver checks the handle, and writes the address.
        let address = obtain("open another process's memory", |address| unsafe {
            cuda!(cuIpcOpenMemHandle_v2, address, handle, flags)
        })?;
        Ok(SharedMemory { address, is_own: false, context: Arc::clone(&self.context) })
    }

    /// # Safety
    /// The range stays mapped until the result is dropped.
    pub(crate) unsafe fn register(&self, start: *mut u8, bytes: usize) -> Result<Registered> {
        self.bind()?;
        // SAFETY: the caller's.
        let outcome = unsafe { cuda!(cuMemHostRegister_v2, start, bytes, api::CU_MEMHOSTREGISTER_DEVICEMAP) };
        checked("pin shared memory", outcome)?;
        let mut pages = Registered { address: 0, start: start as usize, context: Arc::clone(&self.context) };
        // SAFETY: the range is registered, and the call writes the address.
        let outcome = unsafe { cuda!(cuMemHostGetDevicePointer_v2, &mut pages.address, start, 0) };
        checked("map shared memory", outcome).map(|()| pages)
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        if self.address == 0 {
            return;
        }
        let _ = self.context.bind();
        // SAFETY: it undoes the call that gave the address, after the work that may use it.
        unsafe {
            if self.is_own {
                cuda!(cuMemFree_v2, self.address)
            } else {
                cuda!(cuIpcCloseMemHandle, self.address)
            }
        };
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let _ = self.context.bind();
        // SAFETY: registered in `register`. The call waits for work that may use the memory.
        unsafe { cuda!(cuMemHostUnregister, self.start as _) };
    }
}

/// A stream's write of a word, or its wait for one: a `CUstreamBatchMemOpParams`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct WordOperation {
    kind: u32,
    address: u64,
    value: u64,
    flags: u32,
    reserved: [u64; 2],
}

#[cfg(test)]
const _: () =
    assert!(size_of::<WordOperation>() == size_of::<cudarc::driver::sys::CUstreamBatchMemOpParams>());

impl WordOperation {
    /// Writes 32 bits, once all that the stream has written before is visible.
    pub(crate) fn write(address: u64, value: u32) -> Self {
        let kind = api::CU_STREAM_MEM_OP_WRITE_VALUE_32 as u32;
        Self { kind, address, value: value.into(), flags: 0, reserved: [0; 2] }
    }

    /// Waits until a word of 64 bits has any of `bits` set. The GPU serves others meanwhile.
    pub(crate) fn wait_for_any(address: u64, bits: u64) -> Self {
        let kind = api::CU_STREAM_MEM_OP_WAIT_VALUE_64 as u32;
        let flags = api::CU_STREAM_WAIT_VALUE_AND as u32;
        Self { kind, address, value: bits, flags, reserved: [0; 2] }
    }
}

impl CudaStream {
    /// Queues the operations in their order.
    ///
    /// # Safety
    /// Their words are aligned and lie in [`Registered`] memory.
    pub(crate) unsafe fn operate(&self, operations: &mut [WordOperation]) -> Result<()> {
        const MOST_AT_ONCE: usize = 255;
        let stream = self.bind()?;
        operations.chunks_mut(MOST_AT_ONCE).try_for_each(|batch| {
            // SAFETY: the caller's; the driver copies the batch.
            let outcome = unsafe {
                cuda!(cuStreamBatchMemOp_v2, stream, batch.len() as u32, batch.as_mut_ptr().cast(), 0)
            };
            checked("order a stream with another process's", outcome)
        })
    }
}
