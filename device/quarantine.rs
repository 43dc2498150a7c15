//! Keeps memory from being freed while the work of a failed call may still use it.
//!
//! A call that succeeds has been waited for, or the calc stream has been ordered after it, before
//! its buffers are dropped. A call that fails may return while its work is still queued. So it
//! starts a [`Quarantine`], and the owners of device memory free it through [`release`].
//!
//! The list is the process's, since tensors can pass between runtimes.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::{Place, lock};

static ACTIVE: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
/// The length of [`ACTIVE`], so that a healthy process takes no lock.
static ACTIVE_COUNT: AtomicUsize = AtomicUsize::new(0);
static NEXT_EPOCH: AtomicU64 = AtomicU64::new(0);

/// Tells which quarantines began after some moment. The default is before all of them.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(crate) struct Epoch(u64);

impl Epoch {
    pub(super) fn now() -> Self {
        Self(NEXT_EPOCH.load(SeqCst))
    }
}

struct Entry {
    place: Place,
    began: Epoch,
    /// Each is dropped when the last quarantine that holds it ends.
    held: Vec<Arc<dyn Send + Sync>>,
}

/// Until it is ended, no memory that existed on a place when it began is freed. Dropping it does
/// not end it, so that such memory is leaked if nobody can tell that the work is over.
#[must_use]
pub(crate) struct Quarantine(Epoch);

impl Quarantine {
    pub(crate) fn begin(place: Place) -> Self {
        let mut active = lock(&ACTIVE);
        let began = Epoch(NEXT_EPOCH.fetch_add(1, SeqCst));
        active.push(Entry { place, began, held: Vec::new() });
        ACTIVE_COUNT.store(active.len(), SeqCst);
        Self(began)
    }

    pub(crate) fn end(self) {
        let mut active = lock(&ACTIVE);
        let ended = active.extract_if(.., |entry| entry.began == self.0).next();
        ACTIVE_COUNT.store(active.len(), SeqCst);
        // Freeing can block, or come back here.
        drop(active);
        drop(ended);
    }

    pub(crate) fn is_active(place: Place) -> bool {
        ACTIVE_COUNT.load(SeqCst) > 0 && lock(&ACTIVE).iter().any(|entry| entry.place == place)
    }
}

/// Drops `owner`, which frees memory on `place`: now, or when the quarantines that began since the
/// memory was `allocated` have ended.
pub(crate) fn release(place: Place, allocated: Epoch, owner: impl Send + Sync + 'static) {
    if ACTIVE_COUNT.load(SeqCst) == 0 {
        return;
    }
    let owner = Arc::new(owner);
    for entry in lock(&ACTIVE).iter_mut().filter(|entry| entry.place == place && entry.began >= allocated) {
        entry.held.push(owner.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_waits_for_the_quarantines_of_its_place_that_began_after_its_allocation() {
        let [place, elsewhere] = [0, 1].map(|index| Place::Custom("quarantine test", index));
        let released = |place, allocated| {
            let owner = Arc::new(());
            let watcher = Arc::downgrade(&owner);
            release(place, allocated, owner);
            move || watcher.strong_count() == 0
        };
        let before = Epoch::now();
        let first = Quarantine::begin(place);
        let between = Epoch::now();
        let second = Quarantine::begin(place);
        assert!(released(elsewhere, before)() && released(place, Epoch::now())());

        let (old, newer) = (released(place, before), released(place, between));
        assert!(!old() && !newer());
        second.end();
        assert!(!old() && newer());
        first.end();
        assert!(old() && released(place, before)() && !Quarantine::is_active(place));
    }
}
