//! Start-up: launchers' environments, the rendezvous and its errors, and the real launchers.

#![cfg(feature = "cli")]

mod access;
mod command_line;
mod environments;
mod errors;
mod namespaces;
mod real;
mod rendezvous;
mod rig;
mod ring_ids;
mod stores;
mod strangers;
#[path = "../support/mod.rs"]
mod support;
