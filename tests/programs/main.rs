//! Whole programs: checked, planned and run, through the library and through the command.

#[path = "../support/mod.rs"]
mod support;

#[cfg(feature = "cli")]
mod command;
mod control_flow;
mod edges;
mod findings;
mod generator;
mod job;
mod optimizer;
mod pipelines;
mod properties;
mod replay;
mod silent_faults;
mod stale;
mod streams;
#[cfg(feature = "cli")]
mod training;
mod views;
