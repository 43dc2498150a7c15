//! Descriptors that a launcher leaves open in its ranks.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

/// Copies the descriptor that an environment variable gives the number of.
pub(crate) fn copy_inherited(number: RawFd) -> io::Result<OwnedFd> {
    std::fs::symlink_metadata(format!("/proc/self/fd/{number}"))?;
    // SAFETY: it is open, the launcher gave it to the whole process for life, and it is only copied.
    unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned()
}
