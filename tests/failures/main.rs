//! What happens when ranks disagree, die or run short, and that nothing outlives a job.

#[path = "../support/mod.rs"]
mod support;

mod cycles;
mod deadlines;
mod deaths;
mod devices;
mod hold;
#[cfg(feature = "cli")]
mod launcher;
mod load;
mod memory;
mod mismatches;
mod puppets;
mod recovery;
mod reports;
mod scope;
mod shapes;
mod shrink;
mod signals;
mod start_up;
mod threads;

use ringops::{ErrorKind, Result, RuntimeOptions};

/// Runs `body` on `size` threads under each value of the flag, and returns all their results.
fn under_both_flags<T: Send>(size: usize, body: impl Fn(RuntimeOptions) -> T + Sync) -> Vec<T> {
    let job = |unified| support::on_threads(size, |options| body(support::with_flag(options, unified)));
    [true, false].into_iter().flat_map(job).collect()
}

/// Asserts an error of this kind whose message holds every one of `parts`.
#[track_caller]
fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let Err(error) = outcome else { panic!("it succeeded, instead of failing with {parts:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    support::assert_mentions(error, parts);
}
