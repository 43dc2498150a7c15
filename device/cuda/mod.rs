//! NVIDIA GPUs. Every library is opened at run time, so one binary serves hosts with and without.

pub(crate) mod api;
mod cache;
pub(crate) mod cublas;
mod driver;
mod gpu;
mod graph;
pub(crate) mod library;
mod modules;
pub(crate) mod nvrtc;
mod sharing;
mod status;
mod stream;

pub(crate) use driver::{Pinned, checked, gpu_count, gpu_name};
pub(crate) use gpu::CudaDevice;
pub(crate) use graph::{Graph, Recording};
pub(crate) use modules::{Argument, Grid, Kernel};
pub(crate) use nvrtc::Source;
pub(crate) use sharing::{Registered, SharedMemory, WordOperation};
pub(crate) use status::{Describe, Fault};
pub(crate) use stream::{CudaEvent, CudaStream};
