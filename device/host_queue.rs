//! The CPU's comm stream: an in-order queue whose thread starts on first use.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::lock;
use crate::error::{Error, Result};

thread_local! {
    /// The queue that this thread serves.
    static SERVED: OnceCell<Arc<Shared>> = const { OnceCell::new() };
}

/// Work for a [`HostQueue`]. It keeps its own result, and must not panic.
pub(crate) trait HostCallback: Send + Sync {
    fn run(&self);
}

#[derive(Default)]
pub(crate) struct HostQueue {
    shared: Arc<Shared>,
    submitted: AtomicU64,
    worker: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Shared {
    backlog: Mutex<Backlog>,
    changed: Condvar,
    finished: AtomicU64,
    /// The last sequence number that a caller has begun to wait for.
    awaited: AtomicU64,
}

#[derive(Default)]
struct Backlog {
    callbacks: VecDeque<Arc<dyn HostCallback>>,
    closed: bool,
}

impl HostQueue {
    /// Queues a callback and returns its sequence number: the number of callbacks queued so far.
    pub(crate) fn submit(&self, callback: Arc<dyn HostCallback>) -> Result<u64> {
        let mut worker = lock(&self.worker);
        if worker.is_none() {
            let shared = Arc::clone(&self.shared);
            let started = thread::Builder::new().name("ringops-comm".into()).spawn(move || shared.serve());
            *worker = Some(started.map_err(|cause| Error::io("start a comm stream", cause))?);
        }
        let sequence = self.submitted.fetch_add(1, Ordering::AcqRel) + 1;
        lock(&self.shared.backlog).callbacks.push_back(callback);
        self.shared.changed.notify_all();
        Ok(sequence)
    }

    /// Makes room for `callbacks`, so that queueing them allocates nothing however far the thread lags.
    pub(crate) fn reserve(&self, callbacks: usize) {
        let queued = &mut lock(&self.shared.backlog).callbacks;
        queued.reserve(callbacks.saturating_sub(queued.len()));
    }

    pub(crate) fn last_sequence(&self) -> u64 {
        self.submitted.load(Ordering::Acquire)
    }

    pub(crate) fn has_finished(&self, sequence: u64) -> bool {
        self.shared.finished.load(Ordering::Acquire) >= sequence
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.has_finished(self.last_sequence())
    }

    /// Notes that a caller waits for `sequence`, which starts the deadlines of the callbacks up to it.
    pub(crate) fn mark_awaited(&self, sequence: u64) {
        self.shared.awaited.fetch_max(sequence, Ordering::AcqRel);
    }

    /// On a queue's thread, whether a caller waits for the callback that is running.
    pub(crate) fn is_current_awaited() -> Option<bool> {
        let is_awaited = |queue: &Arc<Shared>| {
            queue.awaited.load(Ordering::Acquire) > queue.finished.load(Ordering::Acquire)
        };
        SERVED.with(|served| served.get().map(is_awaited))
    }

    /// Sleeps until the callback with `sequence` has finished, or for `limit`.
    pub(crate) fn sleep_until(&self, sequence: u64, limit: Duration) {
        let backlog = lock(&self.shared.backlog);
        drop(self.shared.changed.wait_timeout_while(backlog, limit, |_| !self.has_finished(sequence)));
    }
}

impl Shared {
    fn serve(self: Arc<Self>) {
        SERVED.with(|served| drop(served.set(Arc::clone(&self))));
        let mut backlog = lock(&self.backlog);
        loop {
            if let Some(callback) = backlog.callbacks.pop_front() {
                drop(backlog);
                callback.run();
                drop(callback);
                backlog = lock(&self.backlog);
                self.finished.fetch_add(1, Ordering::Release);
                self.changed.notify_all();
            } else if backlog.closed {
                return;
            } else {
                backlog = self.changed.wait(backlog).unwrap_or_else(PoisonError::into_inner);
            }
        }
    }
}

impl Drop for HostQueue {
    fn drop(&mut self) {
        let Some(worker) = lock(&self.worker).take() else { return };
        lock(&self.shared.backlog).closed = true;
        self.shared.changed.notify_all();
        // A callback can hold the last reference to its own queue.
        if worker.thread().id() != thread::current().id() {
            let _ = worker.join();
        }
    }
}
