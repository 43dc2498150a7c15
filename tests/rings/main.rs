//! The communication layer: both paths, streams, groups, and other vendors' devices.

#[path = "../support/mod.rs"]
mod support;

mod calls;
mod families;
mod groups;
mod lean;
mod manager;
mod ownership;
mod parallel;
mod paths;
mod ragged;
mod streams;
mod vendor;
