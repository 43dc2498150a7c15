//! Programs: their files, their verifier, and the plans that run them.

#![forbid(unsafe_code)]

mod program;

pub use program::Program;
