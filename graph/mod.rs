//! Programs: their files, their verifier, and the plans that run them.

#![forbid(unsafe_code)]

mod executor;
pub(crate) mod format;
mod lower;
mod passes;
mod plan;
mod program;
mod replay;
mod schedule;
mod shapes;
mod site;
mod step;
mod support;
pub(crate) mod trace;
mod verify;
mod views;

pub use executor::Executor;
pub use plan::{Plan, PlanOptions};
pub use program::Program;
pub use verify::{Verifier, VerifierReport};
