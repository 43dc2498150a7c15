//! Start-up: launchers' environments, the rendezvous and its errors, and the real launchers.

#![cfg(feature = "cli")]

mod command_line;
mod environments;
mod errors;
mod namespaces;
mod real;
mod rendezvous;
mod rig;
mod stores;
mod strangers;
#[path = "../support/mod.rs"]
mod support;
