//! The engines other than shm, which is their reference, and `FLAGS_deterministic_reduce`.

#[path = "../support/mod.rs"]
mod support;

mod choice;
mod collectives;
#[cfg(feature = "gloo")]
mod gloo;
#[cfg(feature = "gloo")]
mod gloo_failures;
mod reductions;
mod shared_gpu;

use ringops::RuntimeOptions;
use support::hosts::Cluster;

/// Runs `body` on a thread for each rank. `hosts` has each rank's host.
fn on_hosts<T: Send>(hosts: &[usize], body: impl Fn(RuntimeOptions) -> T + Sync) -> Vec<T> {
    Cluster::pretend(hosts).run(|options| body(support::with_flag(options, true)))
}
