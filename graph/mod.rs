//! Programs: their files, their verifier, and the plans that run them.

#![forbid(unsafe_code)]

pub(crate) mod format;
mod program;

pub use program::Program;
