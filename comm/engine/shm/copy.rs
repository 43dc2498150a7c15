//! Copies into and out of slots.

use std::ptr;

/// Fills a slot.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline]
pub(super) unsafe fn stage(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller's.
    unsafe { ptr::copy_nonoverlapping(from, to, bytes) }
}

/// Fills part of an output of `total` bytes. Does nothing if `from` is `to`.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`], unless the two are equal.
#[inline]
pub(super) unsafe fn deliver(from: *const u8, to: *mut u8, bytes: usize, total: usize) {
    let _ = total;
    if !ptr::eq(from, to) {
        // SAFETY: the caller's.
        unsafe { ptr::copy_nonoverlapping(from, to, bytes) }
    }
}
