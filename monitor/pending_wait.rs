//! Waits for other ranks that queued calls depend on, such as for a ring that is not yet made.

use std::sync::{Arc, Weak};

use super::{Monitor, RankSet};
use crate::device::lock;

/// While it exists, it is part of the rank's stall, whichever thread does the waiting.
pub(crate) struct PendingWait {
    /// Completes "waits for rank 1 ...".
    pub(crate) what: String,
    /// The ranks that have yet to do their part. With none, the rank is not stalled.
    pub(crate) waiting_for: Box<dyn Fn() -> RankSet + Send + Sync>,
}

impl Monitor {
    pub(crate) fn register_wait(&self, pending: PendingWait) -> Arc<PendingWait> {
        let (pending, mut all) = (Arc::new(pending), lock(&self.pending));
        all.retain(|wait| wait.strong_count() > 0);
        all.push(Arc::downgrade(&pending));
        pending
    }

    pub(super) fn pending_waits(&self) -> Vec<(String, RankSet)> {
        let pending: Vec<_> = lock(&self.pending).iter().filter_map(Weak::upgrade).collect();
        pending.iter().map(|pending| (pending.what.clone(), (pending.waiting_for)())).collect()
    }
}
