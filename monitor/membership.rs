//! A rank's stay in its job, which its runtime and its rings share.

use std::sync::{Arc, Once};
use std::time::Duration;

use super::Monitor;
use crate::device::lock;
use crate::error::error;

/// How long leaving waits for device engines to end.
const TEARDOWN: Duration = Duration::from_secs(20);
const TEARDOWN_AFTER_FAILURE: Duration = Duration::from_secs(2);

/// The rank leaves the job when this is dropped.
pub(crate) struct Membership {
    pub(crate) monitor: Arc<Monitor>,
    left: Once,
}

impl Membership {
    pub(crate) fn new(monitor: Arc<Monitor>) -> Arc<Self> {
        Arc::new(Self { monitor, left: Once::new() })
    }

    /// Aborts the rank if one of its rings has failed or this thread is panicking, so that ranks
    /// that wait for it get the cause.
    pub(crate) fn abort_if_failed(&self) {
        let monitor = &self.monitor;
        let panic =
            std::thread::panicking().then(|| error!(PeerLost, "rank {} panicked", monitor.table.rank));
        monitor.first_failure().or(panic).iter().for_each(|cause| monitor.abort(cause));
    }

    /// Only the first call does anything.
    pub(crate) fn leave(&self) {
        self.left.call_once(|| {
            drop(lock(&self.monitor.reporter).take());
            self.abort_if_failed();
            self.monitor.table.leave();
            let has_failed = self.monitor.first_failure().is_some();
            self.monitor.shut_down(if has_failed { TEARDOWN_AFTER_FAILURE } else { TEARDOWN });
        });
    }

    pub(crate) fn has_left(&self) -> bool {
        self.left.is_completed()
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.leave();
    }
}
