//! Where a message lies in its slot.

use crate::shmem::Stamp;

pub(super) const LINE: usize = 64;

/// A stamp and the room after it.
#[derive(Clone, Copy)]
pub(super) struct Slot<'a> {
    pub(super) stamp: &'a Stamp,
    pub(super) start: *mut u8,
}

impl Slot<'_> {
    /// Whether data of this total size fits the stamp's own cache line.
    #[inline]
    pub(super) fn is_one_line(bytes: usize) -> bool {
        bytes <= LINE - size_of::<Stamp>()
    }

    /// Where data of this total size lies.
    #[inline]
    pub(super) fn data(self, bytes: usize) -> *mut u8 {
        self.start.wrapping_add(if Self::is_one_line(bytes) { size_of::<Stamp>() } else { LINE })
    }
}
