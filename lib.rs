//! Collective operators for static ML graphs, with PaddlePaddle's names and meanings, and the
//! executor that runs them.

// Some of the crate's own items serve only the command.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod comm;
mod device;
mod error;
mod flags;
mod graph;
#[doc(hidden)]
pub mod internal;
mod kernels;
mod ops;
mod tensor;

pub use comm::{
    Backend, Buffers, Call, CallKind, CommContext, CommContextManager, Engine, Exchange, LegacyTable,
    ParallelContext, ParallelStrategy, PrefixStore, ProcessGroup, Ring, Runtime, RuntimeOptions, Store, Task,
    Transfer,
};
pub use device::{
    Allocator, AllocatorKind, CopyDirection, Device, DeviceContext, DeviceEvent, DeviceStream, Place, Stream,
};
pub use error::{Error, ErrorKind, Result};
pub use flags::{Flag, Flags};
pub use graph::{Executor, Plan, PlanOptions, Program, Report, Verifier};
pub use half::{bf16, f16};
pub use kernels::Reduction;
pub use ops::{
    Args, Attr, Attrs, Inference, Invocation, Op, OpContext, OpDef, OpDesc, Operator, Output, OutputShapes,
    Registry, RingUse, Traffic,
};
pub use tensor::file::{load_tensors, save_tensors};
pub use tensor::{DType, Element, InOut, Shape, Tensor, TensorSpec, TensorView, TensorViewMut};

#[cfg(doctest)]
#[doc = include_str!("docs/library.md")]
struct Manual;
