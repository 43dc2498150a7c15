//! How a part of a call passes to a helper thread, and back. `tests/loom` model-checks this file.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::shmem::sync::AtomicU8;

const IDLE: u8 = 0;
const POSTED: u8 = 1;
const TAKEN: u8 = 2;

/// Between one caller and one helper. Exactly one of them does a part that is posted.
#[derive(Default)]
pub(crate) struct Handover(AtomicU8);

impl Handover {
    /// Releases what the part reads. The handover is idle.
    pub(crate) fn post(&self) {
        self.0.store(POSTED, Release);
    }

    /// For the caller: says whether the helper has not begun, and now never will.
    pub(crate) fn take_back(&self) -> bool {
        self.claim(IDLE)
    }

    /// For the helper: says whether it has got a part, which it must then [`Self::finish`].
    pub(crate) fn take(&self) -> bool {
        self.claim(TAKEN)
    }

    /// Releases what the part has written.
    pub(crate) fn finish(&self) {
        self.0.store(IDLE, Release);
    }

    /// If true, acquires what the helper has written.
    pub(crate) fn is_idle(&self) -> bool {
        self.0.load(Acquire) == IDLE
    }

    fn claim(&self, state: u8) -> bool {
        self.0.load(Relaxed) == POSTED && self.0.compare_exchange(POSTED, state, Acquire, Relaxed).is_ok()
    }
}
