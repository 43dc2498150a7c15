//! NVIDIA GPUs. Every library is opened at run time, so one binary serves hosts with and without.

pub(crate) mod api;
mod cache;
pub(crate) mod cublas;
mod driver;
mod faults;
mod foreign;
mod gpu;
mod graph;
mod ipc;
pub(crate) mod library;
mod modules;
pub(crate) mod nvrtc;
mod stream;

pub(crate) use cache::cache_folder;
pub(crate) use driver::{ContextGuard, Pinned, RelaxedCapture, checked, gpu_count, gpu_name};
pub(crate) use faults::{Describe, Fault};
pub(crate) use foreign::ForeignGpu;
pub(crate) use gpu::CudaDevice;
pub(crate) use graph::{Graph, Recording};
pub(crate) use ipc::{IpcMemory, MemOp, RegisteredMemory};
pub(crate) use modules::{Argument, Grid, Kernel};
pub(crate) use nvrtc::Source;
pub(crate) use stream::{CudaEvent, CudaStream};
