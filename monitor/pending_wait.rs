//! Waits for other ranks that hold up calls, whichever thread does the waiting.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Monitor, RankSet};
use crate::device::lock;
use crate::error::Error;

/// Something that calls cannot begin without. While it exists, it is part of the rank's stall.
pub(crate) struct PendingWait {
    /// Completes "waits for rank 1 ...".
    pub(crate) what: String,
    /// The ranks that have yet to do their part. With none, it gets further by itself.
    pub(crate) waiting_for: Box<dyn Fn() -> RankSet + Send + Sync>,
    /// False if any one of them will do, so that the others may leave.
    pub(crate) all_needed: bool,
    pub(crate) timeout: Duration,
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

    /// The error for a caller who has waited `timeout` for the pending wait.
    pub(crate) fn wait_overdue(&self, pending: &PendingWait, timeout: Duration) -> Error {
        self.timed_out(timeout, (pending.waiting_for)(), &pending.what, &[])
    }
}
