//! Waits for other ranks that hold up calls, whichever thread does the waiting.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Monitor, RankSet};
use crate::device::lock;
use crate::error::Error;

/// Something that calls cannot begin without. While it exists, it is part of the rank's stall.
pub(crate) struct Errand {
    /// Completes "waits for rank 1 ...".
    pub(crate) what: String,
    /// The ranks that have yet to do their part. With none, it gets further by itself.
    pub(crate) lacks: Box<dyn Fn() -> RankSet + Send + Sync>,
    /// False if any one of them will do, so that the others may leave.
    pub(crate) all_needed: bool,
    pub(crate) timeout: Duration,
}

impl Monitor {
    pub(crate) fn start_errand(&self, errand: Errand) -> Arc<Errand> {
        let (errand, mut errands) = (Arc::new(errand), lock(&self.errands));
        errands.retain(|errand| errand.strong_count() > 0);
        errands.push(Arc::downgrade(&errand));
        errand
    }

    pub(super) fn errand_waits(&self) -> Vec<(String, RankSet)> {
        let errands: Vec<_> = lock(&self.errands).iter().filter_map(Weak::upgrade).collect();
        errands.iter().map(|errand| (errand.what.clone(), (errand.lacks)())).collect()
    }

    /// The error for a caller who has waited `timeout` for the errand.
    pub(crate) fn errand_overdue(&self, errand: &Errand, timeout: Duration) -> Error {
        self.timed_out(timeout, (errand.lacks)(), &errand.what, &[])
    }
}
