//! The NCCL functions that are redirected. The auditor and the checks are built apart, and share this file.

use core::ffi::{c_int, c_void};

pub type Status = c_int;
pub type Comm = *mut c_void;
pub type Stream = *mut c_void;
pub type Buffer = *mut c_void;
/// A structure that only NCCL reads.
pub type Opaque = *mut c_void;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

/// Passes every function, as in nccl.h, to another macro. All return a [`Status`].
macro_rules! with_functions {
    ($consumer:ident) => {
        $consumer! {
            ncclGetUniqueId(id: *mut UniqueId);
            ncclCommInitRank(new: *mut Comm, size: c_int, id: UniqueId, rank: c_int);
            ncclCommInitRankConfig(new: *mut Comm, size: c_int, id: UniqueId, rank: c_int, config: Opaque);
            ncclCommInitRankScalable(new: *mut Comm, size: c_int, rank: c_int, id_count: c_int, ids: *mut UniqueId, config: Opaque);
            ncclCommInitAll(new: *mut Comm, size: c_int, gpus: *const c_int);
            ncclCommSplit(comm: Comm, color: c_int, key: c_int, new: *mut Comm, config: Opaque);
            ncclCommShrink(comm: Comm, excluded: *mut c_int, count: c_int, new: *mut Comm, config: Opaque, flags: c_int);
            ncclCommGrow(comm: Comm, size: c_int, id: *const UniqueId, rank: c_int, new: *mut Comm, config: Opaque);
            ncclCommRevoke(comm: Comm, flags: c_int);
            ncclCommAbort(comm: Comm);
            ncclCommDestroy(comm: Comm);
            ncclCommGetAsyncError(comm: Comm, state: *mut Status);
            ncclCommCuDevice(comm: Comm, gpu: *mut c_int);
            ncclGroupStart();
            ncclGroupEnd();
            ncclGroupSimulateEnd(estimate: Opaque);
            ncclSend(data: Buffer, count: usize, dtype: c_int, peer: c_int, comm: Comm, stream: Stream);
            ncclRecv(data: Buffer, count: usize, dtype: c_int, peer: c_int, comm: Comm, stream: Stream);
            ncclBcast(data: Buffer, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Stream);
            ncclAllReduce(input: Buffer, output: Buffer, count: usize, dtype: c_int, op: c_int, comm: Comm, stream: Stream);
            ncclAllReduceConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, op: c_int, comm: Comm, stream: Stream, config: Opaque);
            ncclReduce(input: Buffer, output: Buffer, count: usize, dtype: c_int, op: c_int, root: c_int, comm: Comm, stream: Stream);
            ncclReduceConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, op: c_int, root: c_int, comm: Comm, stream: Stream, config: Opaque);
            ncclReduceScatter(input: Buffer, output: Buffer, count: usize, dtype: c_int, op: c_int, comm: Comm, stream: Stream);
            ncclReduceScatterConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, op: c_int, comm: Comm, stream: Stream, config: Opaque);
            ncclAllGather(input: Buffer, output: Buffer, count: usize, dtype: c_int, comm: Comm, stream: Stream);
            ncclAllGatherConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, comm: Comm, stream: Stream, config: Opaque);
            ncclAlltoAll(input: Buffer, output: Buffer, count: usize, dtype: c_int, comm: Comm, stream: Stream);
            ncclAlltoAllConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, comm: Comm, stream: Stream, config: Opaque);
            ncclBroadcast(input: Buffer, output: Buffer, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Stream);
            ncclBroadcastConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Stream, config: Opaque);
            ncclGather(input: Buffer, output: Buffer, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Stream);
            ncclGatherConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Stream, config: Opaque);
            ncclScatter(input: Buffer, output: Buffer, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Stream);
            ncclScatterConfig(input: Buffer, output: Buffer, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Stream, config: Opaque);
        }
    };
}
#[allow(unused_imports, reason = "only the auditor has another use for the list")]
pub(crate) use with_functions;

macro_rules! declare_table {
    ($($name:ident($($argument:ident: $type:ty),*);)+) => {
        /// An implementation of each function. One that NCCL's release lacks is never called.
        #[repr(C)]
        #[derive(Clone, Copy)]
        #[allow(non_snake_case)]
        pub struct Functions {
            $(pub(crate) $name: unsafe extern "C" fn($($argument: $type),*) -> Status,)+
        }
    };
}
with_functions!(declare_table);
