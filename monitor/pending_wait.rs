//! Waits for other ranks that queued calls depend on, such as for a ring that is not yet made.

use std::sync::{Arc, Weak};

use super::report::WaitingCall;
use super::{Monitor, RankSet, SiteId};
use crate::device::lock;

/// While it exists, it is part of the rank's stall, whichever thread does the waiting.
pub(crate) struct PendingWait {
    /// Completes "waits for rank 1 ...".
    pub(crate) what: String,
    pub(crate) site: SiteId,
    /// The ranks that have yet to do their part. With none, the rank is not stalled.
    pub(crate) waiting_for: Box<dyn Fn() -> RankSet + Send + Sync>,
}

impl PendingWait {
    pub(super) fn call(&self) -> WaitingCall {
        let late = (self.waiting_for)();
        WaitingCall { what: self.what.clone(), site: self.site, late, unfinished: late }
    }
}

impl Monitor {
    pub(crate) fn register_wait(&self, pending: PendingWait) -> Arc<PendingWait> {
        let (pending, mut all) = (Arc::new(pending), lock(&self.pending));
        all.retain(|wait| wait.strong_count() > 0);
        all.push(Arc::downgrade(&pending));
        pending
    }

    pub(super) fn pending_waits(&self) -> Vec<WaitingCall> {
        let pending: Vec<_> = lock(&self.pending).iter().filter_map(Weak::upgrade).collect();
        pending.iter().map(|pending| pending.call()).collect()
    }
}
