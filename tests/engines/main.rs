//! The engines other than shm, which is their reference, and `FLAGS_deterministic_reduce`.

#[path = "../support/mod.rs"]
mod support;

mod choice;
mod collectives;
#[cfg(feature = "gloo")]
mod gloo;
#[cfg(feature = "gloo")]
mod gloo_failures;
mod nccl;

use ringops::{RuntimeOptions, internal};

/// Runs `body` on a thread for each rank. The engines take `hosts` for the ranks' hosts.
fn on_hosts<T: Send>(hosts: &[u16], body: impl Fn(RuntimeOptions) -> T + Sync) -> Vec<T> {
    support::on_threads(hosts.len(), |options| {
        body(internal::pretend_hosts(support::with_flag(options, true), hosts))
    })
}
