//! Jobs that span hosts.
//!
//! Most tests pretend the hosts on loopback, with an engine that moves nothing, and so watch the
//! control channel alone. Those with `root` in their names run Gloo between network namespaces.

#[path = "../support/mod.rs"]
mod support;

#[path = "../failures/puppets.rs"]
#[expect(dead_code, reason = "these tests use only a part of it")]
mod puppets;

mod cable;
mod costs;
mod losses;
mod mistakes;
mod nccl;
#[cfg(feature = "gloo")]
mod network;
#[cfg(feature = "gloo")]
mod operators;
mod outsiders;
#[cfg(feature = "cli")]
mod reports;
mod rig;
mod sharing;
mod shrink;
