//! Collective operators for static ML graphs, with PaddlePaddle's names and meanings, and the
//! executor that runs them.
//!
//! This sums a vector over the ranks that torchrun, `mpiexec`, `srun` or Paddle's launcher has
//! started. Without a launcher, it is a job of one.
//!
//! ```
//! use ringops::{Reduction, Runtime};
//!
//! let runtime = Runtime::from_env()?;
//! let mut gradients = vec![0.5_f32; 1024];
//! runtime.world()?.all_reduce(&mut gradients, Reduction::Sum)?;
//! assert_eq!(gradients[0], 0.5 * runtime.size() as f32);
//! # Ok::<(), ringops::Error>(())
//! ```
//!
//! When ranks disagree on a call, wait for each other or die, the call returns an [`Error`] that
//! names them.
//!
//! | To | Start at |
//! |---|---|
//! | Join a job, on the CPU or a GPU | [`Runtime`], [`RuntimeOptions`] |
//! | Communicate, and wait for it | [`Ring`], [`TensorView`] |
//! | Communicate in the background | [`ProcessGroup`], [`Task`], [`Tensor`] |
//! | Use Paddle's communication layer | [`CommContextManager`], [`LegacyTable`], [`ParallelContext`], [`Flag`] |
//! | Call an operator by name | [`Registry`], [`Invocation`] |
//! | Load, check and run a program | [`Program`], [`Verifier`], [`Executor`] |
//! | Add an operator, or hardware | [`operator`], [`vendor`] |

// Some of the crate's own items serve only the command.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

mod bootstrap;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod comm;
mod debug;
mod device;
mod engine;
mod error;
#[cfg(feature = "cli")]
mod exec;
mod flags;
mod graph;
#[doc(hidden)]
pub mod internal;
mod kernels;
mod monitor;
#[cfg(feature = "cli")]
mod nccl;
mod ops;
mod runtime;
mod shmem;
mod tensor;

pub use bootstrap::{PrefixStore, RingId, Store};
pub use comm::{Exchange, Ring, Task};
pub use device::{Allocator, AllocatorKind, DeviceContext, Place, Stream};
pub use error::{Error, ErrorKind, Result};
pub use flags::{Flag, Flags};
pub use graph::{Executor, Plan, PlanOptions, Program, Verifier, VerifierReport};
#[doc(no_inline)]
pub use half::{bf16, f16};
pub use kernels::Reduction;
#[doc(no_inline)]
pub use num_complex::Complex;
pub use ops::{Attr, Invocation, Op, OpDesc, Output, OutputShapes, Registry};
pub use runtime::{
    CommContext, CommContextManager, LegacyTable, ParallelContext, ParallelStrategy, ProcessGroup, Runtime,
    RuntimeOptions,
};
pub use tensor::file::{load_tensors, save_tensors};
pub use tensor::{DType, Element, InOut, Shape, Tensor, TensorSpec, TensorView, TensorViewMut};

/// What it takes to write an operator: an [`Operator`](operator::Operator), and an
/// [`OpDef`](operator::OpDef) for [`Registry::register`].
///
/// ```
/// use ringops::operator::{Args, Inference, OpContext, OpDef, Operator};
/// use ringops::{DType, OpDesc, Registry, Result, Runtime};
///
/// struct Negate;
///
/// impl Operator for Negate {
///     fn infer(&self, cx: &mut Inference<'_>) -> Result<()> {
///         cx.set_output(0, cx.input_of(0, &[DType::F32])?)
///     }
///
///     fn run(&self, _: &OpContext<'_>, args: &mut Args<'_>) -> Result<()> {
///         let (x, out) = (args.input(0)?.as_slice::<f32>()?, args.output(0)?.into_slice::<f32>()?);
///         out.iter_mut().zip(x).for_each(|(out, x)| *out = -x);
///         Ok(())
///     }
/// }
///
/// let mut registry = Registry::builtin().clone();
/// registry.register(OpDef::new("negate", "Minus X", |_| Ok(Negate)).inputs(&["X"]).outputs(&["Out"]))?;
/// let negate = registry.create(&OpDesc::new("negate"))?;
/// let largest = registry.create(&OpDesc::new("c_allreduce_max").attr("ring_id", 0))?;
///
/// let runtime = Runtime::from_env()?;
/// runtime.world()?;
/// let mut out = [0.0_f32; 2];
/// negate.call(&runtime).input("X", &[1.0_f32, 2.0]).output("Out", &mut out).run()?;
/// largest.call(&runtime).in_place(&mut out).run()?;
/// assert_eq!(out, [-1.0, -2.0]);
/// # Ok::<(), ringops::Error>(())
/// ```
pub mod operator {
    pub use crate::monitor::CallKind;
    pub use crate::ops::{Args, Attrs, Inference, OpContext, OpDef, Operator, RingUse, Traffic};
}

/// What it takes to add hardware: a [`Device`](vendor::Device) for [`RuntimeOptions::register_device`],
/// and a [`Backend`](vendor::Backend) for [`RuntimeOptions::register_engine`].
///
/// Both paths, groups and the checks between ranks work unchanged. Operators that only communicate run on the
/// device. The others, and the reductions that [`Engine::supports`](vendor::Engine::supports) denies, run their
/// CPU kernel on copies, which blocks the host.
pub mod vendor {
    pub use crate::device::{CopyDirection, Device, DeviceEvent, DeviceStream};
    pub use crate::engine::{Backend, Buffers, Call, Engine, Transfer};
}

#[cfg(doctest)]
#[doc = include_str!("docs/library.md")]
struct Manual;
