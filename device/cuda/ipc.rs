//! What processes on one GPU can share: GPU memory over CUDA IPC, and host memory whose words their
//! streams write and wait for.
//!
//! Dropping either kind of memory waits for all of the process's work on the GPU, and holds up
//! every other thread's launches meanwhile.

use std::sync::Arc;

use super::api::{
    self, CUipcMem_flags, CUipcMemHandle, CUstreamBatchMemOpParams, CUstreamBatchMemOpType,
    CUstreamWaitValue_flags,
};
use super::driver::{Context, checked, obtain};
use super::{CudaDevice, CudaStream};
use crate::error::Result;

/// Lets another process open an [`IpcMemory`].
type IpcHandle = [u64; 8];

/// GPU memory that this process has allocated and exported, or has opened.
pub(crate) struct IpcMemory {
    pub(crate) address: u64,
    /// Whether this process allocated it.
    pub(crate) is_owned: bool,
    context: Arc<Context>,
}

impl IpcMemory {
    /// For memory that other processes may still have open. It lasts as long as the GPU's context.
    pub(crate) fn leak(mut self) {
        self.address = 0;
    }
}

/// Host memory that streams can write and wait for.
pub(crate) struct RegisteredMemory {
    pub(crate) device_address: u64,
    host_address: usize,
    context: Arc<Context>,
}

impl CudaDevice {
    /// The same in every process, whichever GPUs it sees. It tells MIG instances apart.
    pub(crate) fn uuid(&self) -> Result<[u8; 16]> {
        // SAFETY: it writes the id.
        let uuid =
            unsafe { obtain("identify the GPU", |uuid| api::cuDeviceGetUuid_v2(uuid, self.context.device)) }?;
        Ok(bytemuck::cast(uuid.bytes))
    }

    /// The memory must outlive the other processes' use of it.
    pub(crate) fn allocate_ipc(&self, bytes: usize) -> Result<(IpcMemory, IpcHandle)> {
        let _current = self.make_current()?;
        // SAFETY: the context is current, and the call writes the address.
        let address = unsafe { obtain("allocate", |address| api::cuMemAlloc_v2(address, bytes)) }
            .map_err(|cause| cause.within(format_args!("{bytes} bytes")))?;
        let (memory, mut handle) = (
            IpcMemory { address, is_owned: true, context: Arc::clone(&self.context) },
            CUipcMemHandle { reserved: [0; _] },
        );
        // SAFETY: the address starts an allocation.
        checked("share memory", unsafe { api::cuIpcGetMemHandle(&mut handle, address) })?;
        Ok((memory, bytemuck::cast(handle.reserved)))
    }

    pub(crate) fn open_ipc(&self, handle: IpcHandle) -> Result<IpcMemory> {
        let _current = self.make_current()?;
        let handle = CUipcMemHandle { reserved: bytemuck::cast(handle) };
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the driver checks the handle, and writes the address.
        let address = unsafe {
            obtain("open another process's memory", |address| {
                api::cuIpcOpenMemHandle_v2(address, handle, flags)
            })
        }?;
        Ok(IpcMemory { address, is_owned: false, context: Arc::clone(&self.context) })
    }

    /// # Safety
    /// The range stays mapped until the result is dropped.
    pub(crate) unsafe fn register(&self, start: *mut u8, bytes: usize) -> Result<RegisteredMemory> {
        let (_current, start) = (self.make_current()?, start.cast());
        // SAFETY: the caller's.
        let status = unsafe { api::cuMemHostRegister_v2(start, bytes, api::CU_MEMHOSTREGISTER_DEVICEMAP) };
        checked("pin shared memory", status)?;
        let context = Arc::clone(&self.context);
        let mut pages = RegisteredMemory { device_address: 0, host_address: start as usize, context };
        // SAFETY: the range is registered, and the call writes the address.
        let status = unsafe { api::cuMemHostGetDevicePointer_v2(&mut pages.device_address, start, 0) };
        checked("map shared memory", status).map(|()| pages)
    }
}

impl Drop for IpcMemory {
    fn drop(&mut self) {
        if self.address != 0 {
            let _current = self.context.make_current();
            let release = if self.is_owned { api::cuMemFree_v2 } else { api::cuIpcCloseMemHandle };
            // SAFETY: it undoes the call that gave the address, after the work that may use it.
            unsafe { release(self.address) };
        }
    }
}

impl Drop for RegisteredMemory {
    fn drop(&mut self) {
        let _current = self.context.make_current();
        // SAFETY: registered in `register`. The call waits for work that may use the memory.
        unsafe { api::cuMemHostUnregister(self.host_address as _) };
    }
}

/// A stream memory operation: a write of a word, or a wait for one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct MemOp(CUstreamBatchMemOpParams);

impl MemOp {
    /// Writes 32 bits, once all that the stream has written before is visible.
    pub(crate) fn write(address: u64, value: u32) -> Self {
        let mut parameters = CUstreamBatchMemOpParams { pad: [0; _] };
        parameters.writeValue.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_32;
        parameters.writeValue.address = address;
        parameters.writeValue.__bindgen_anon_1.value = value;
        Self(parameters)
    }

    /// Waits until a word of 64 bits has any of `bits` set. The GPU serves other processes meanwhile.
    pub(crate) fn wait_for_any(address: u64, bits: u64) -> Self {
        let mut parameters = CUstreamBatchMemOpParams { pad: [0; _] };
        parameters.waitValue.operation = CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WAIT_VALUE_64;
        parameters.waitValue.address = address;
        parameters.waitValue.__bindgen_anon_1.value64 = bits;
        parameters.waitValue.flags = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_AND as u32;
        Self(parameters)
    }
}

impl CudaStream {
    /// Queues the operations in their order.
    ///
    /// # Safety
    /// Their words are aligned and lie in [`RegisteredMemory`].
    pub(crate) unsafe fn queue_mem_ops(&self, operations: &mut [MemOp]) -> Result<()> {
        const MOST_AT_ONCE: usize = 255;
        let (launch, queue) = (self.begin_launch()?, api::driver()?.cuStreamBatchMemOp_v2);
        operations.chunks_mut(MOST_AT_ONCE).try_for_each(|batch| {
            // SAFETY: the caller's; the driver copies the batch.
            let status = unsafe { queue(launch.stream, batch.len() as u32, batch.as_mut_ptr().cast(), 0) };
            checked("order a stream with another process's", status)
        })
    }
}
