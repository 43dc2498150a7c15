//! The communication layer: both paths, streams, groups, and other vendors' devices.

#[path = "../support/mod.rs"]
mod support;

mod calls;
mod families;
mod groups;
mod lean;
mod manager;
mod parallel;
mod paths;
mod streams;
mod vendor;
