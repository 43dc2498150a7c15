//! What `signal.rs` and the monitor's records are built from. The model checker in `tests/loom` swaps this file out.

use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

pub(crate) use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, fence};

/// Sleeps while `word` holds `expected`, for at most `limit`. May return early.
pub(super) fn sleep(word: &AtomicU32, expected: u32, limit: Duration) {
    let _ = futex::wait(word, Flags::empty(), expected, Timespec::try_from(limit).ok().as_ref());
}

/// Wakes all who sleep on `word`, in any process.
pub(super) fn wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
}
