//! Calls that have been issued and may not have ended.

#![forbid(unsafe_code)]

use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::task::{Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use crate::device::{HostCallback, Stream, lock};
use crate::error::{Error, Result};
use crate::monitor::{Marker, Monitor, WaitKind};

/// The longest pause between two looks at a device, for a future.
const LONGEST_POLL: Duration = Duration::from_millis(1);

/// The ring that work was issued on.
pub(crate) trait WorkSource: Send + Sync {
    fn monitor(&self) -> &Monitor;

    /// Returns the ring's error. On a device an aborted call ends too, and only its ring says so.
    fn check(&self) -> Result<()>;

    /// The error for a caller who has waited `timeout` for the ring's calls.
    fn overdue(&self, timeout: Duration) -> Error;
}

/// The outcome of some work, which is set once, and those who wait for it.
#[derive(Default)]
pub(crate) struct Completion {
    outcome: OnceLock<Result<()>>,
    waiters: Mutex<Waiters>,
    changed: Condvar,
}

#[derive(Default)]
struct Waiters {
    has_sleepers: bool,
    waker: Option<Waker>,
    /// For work that has no fixed place in a stream, the callback that serves it at present.
    callback: Option<Arc<Marker>>,
    is_awaited: bool,
}

impl Completion {
    /// The first outcome stays.
    pub(crate) fn complete(&self, outcome: Result<()>) {
        self.outcome.get_or_init(|| outcome);
        let Waiters { has_sleepers, waker, .. } = std::mem::take(&mut *lock(&self.waiters));
        if has_sleepers {
            self.changed.notify_all();
        }
        waker.into_iter().for_each(Waker::wake);
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Hands the work to another callback, whose deadline runs if someone waits for the work.
    pub(crate) fn serve_by(&self, callback: &Arc<Marker>) {
        let mut waiters = lock(&self.waiters);
        if waiters.is_awaited {
            callback.mark_awaited();
        }
        waiters.callback = Some(Arc::clone(callback));
    }

    /// Starts the deadline of the callback that serves the work, and of any that takes over.
    pub(crate) fn start_deadline(&self) {
        let mut waiters = lock(&self.waiters);
        waiters.is_awaited = true;
        waiters.callback.iter().for_each(|callback| callback.mark_awaited());
    }

    pub(crate) fn is_awaited(&self) -> bool {
        lock(&self.waiters).is_awaited
    }

    /// Sleeps until it is complete or for `limit`, and says whether it is.
    fn sleep(&self, limit: Duration) -> bool {
        if !limit.is_zero() {
            let mut waiters = lock(&self.waiters);
            waiters.has_sleepers = true;
            drop(self.changed.wait_timeout_while(waiters, limit, |_| !self.is_complete()));
        }
        self.is_complete()
    }
}

/// A closure for a CPU comm stream. What it holds is dropped as soon as it has run.
pub(crate) fn host_callback(run: impl FnOnce() + Send + 'static) -> Arc<dyn HostCallback> {
    struct Once<F>(Mutex<Option<F>>);

    impl<F: FnOnce() + Send> HostCallback for Once<F> {
        fn run(&self) {
            lock(&self.0).take().into_iter().for_each(|run| run());
        }
    }

    Arc::new(Once(Mutex::new(Some(run))))
}

/// Calls in flight on one ring, on the CPU or a device. Dropping it does not wait for them.
///
/// On the CPU their deadline starts when someone waits or polls; until then a call may stay posted.
#[derive(Clone)]
pub struct Work {
    source: Arc<dyn WorkSource>,
    /// On the CPU, whoever runs the calls completes it. On a device, whoever finds them done.
    completion: Arc<Completion>,
    /// Their place in a stream. It is absent for calls that ended before they returned, and for those that
    /// move from one callback to the next; see [`Completion::serve_by`].
    marker: Option<Arc<Marker>>,
}

impl Work {
    pub(crate) fn new(
        source: Arc<dyn WorkSource>,
        completion: Arc<Completion>,
        marker: Option<Marker>,
    ) -> Self {
        Self { source, completion, marker: marker.map(Arc::new) }
    }

    /// Has a CPU comm stream's thread run `calls`.
    pub(crate) fn submit(
        source: Arc<dyn WorkSource>,
        stream: &Stream,
        calls: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let completion = Arc::<Completion>::default();
        let shared = Arc::clone(&completion);
        let marker = source.monitor().submit(stream, host_callback(move || shared.complete(calls())))?;
        Ok(Self::new(source, completion, Some(marker)))
    }

    /// Stands for what has been issued on a device's stream, or on the CPU's calc stream.
    pub(crate) fn issued_on(source: Arc<dyn WorkSource>, stream: &Stream) -> Result<Self> {
        let marker = stream.device().map(|_| source.monitor().mark(stream)).transpose()?;
        let work = Self::new(source, Arc::default(), marker);
        if work.marker.is_none() {
            work.completion.complete(Ok(()));
        }
        Ok(work)
    }

    fn device_marker(&self) -> Option<&Marker> {
        self.marker.as_deref().filter(|marker| marker.is_on_device())
    }

    /// The outcome, once the calls are done and all ranks agree on them, or they have failed.
    pub fn outcome(&self) -> Option<Result<()>> {
        if let Some(marker) = self.device_marker().filter(|_| !self.completion.is_complete()) {
            let reached = self.source.monitor().has_reached(marker);
            match reached.and_then(|reached| self.source.check().map(|()| reached)) {
                Ok(false) => {}
                Ok(true) => self.completion.complete(Ok(())),
                Err(cause) => {
                    self.source.monitor().hand_over_failure(marker, &cause);
                    self.completion.complete(Err(cause));
                }
            }
        }
        self.completion.outcome.get().cloned()
    }

    /// For a caller who waits in some other way than [`Work::wait`].
    pub fn start_deadline(&self) {
        match &self.marker {
            Some(marker) => marker.mark_awaited(),
            None => self.completion.start_deadline(),
        }
    }

    /// Blocks until there is an outcome. A `limit` replaces the ring's timeout on the CPU; if it
    /// passes, that is an error but the calls go on.
    pub fn wait(&self, limit: Option<Duration>) -> Result<()> {
        let (monitor, start) = (self.source.monitor(), Instant::now());
        let is_over = || self.outcome().is_some() || limit.is_some_and(|limit| start.elapsed() > limit);
        let rest = || limit.map_or(Duration::MAX, |limit| limit.saturating_sub(start.elapsed()));
        match (self.device_marker(), limit) {
            _ if self.completion.is_complete() => {}
            (Some(marker), None) => {
                self.completion.complete(monitor.wait_for(marker).and(self.source.check()))
            }
            (Some(_), Some(_)) => monitor.wait_polling(WaitKind::WorkWithLimit, || Ok(is_over()))?,
            (None, _) => {
                let kind = if limit.is_some() { WaitKind::WorkWithLimit } else { WaitKind::Work };
                if limit.is_none() {
                    self.start_deadline();
                }
                // After a failure the calls end soon, and until then they use the caller's tensors.
                monitor
                    .wait(kind, &mut |nap| Ok(self.completion.sleep(nap.min(rest())) || is_over()))
                    .inspect_err(|_| _ = self.completion.sleep(monitor.timeout))?;
            }
        }
        self.outcome().unwrap_or_else(|| Err(self.source.overdue(limit.unwrap_or_default())))
    }

    /// On the CPU, sleeps until there is an outcome, without starting the deadline or counting as a stall.
    pub fn sleep(&self) {
        self.completion.sleep(Duration::MAX);
    }

    /// As [`Work::sleep`], for at most `limit`. Returns whether there is an outcome.
    pub(crate) fn sleep_for(&self, limit: Duration) -> bool {
        self.completion.sleep(limit)
    }

    /// Makes `stream`'s later work wait for the calls. On a device the host does not wait, and only
    /// a failure that is known by now is the result.
    pub fn precede(&self, stream: &Stream) -> Result<()> {
        let Some(marker) = self.device_marker() else { return self.wait(None) };
        self.source.monitor().order(stream, marker)?;
        self.source.check()
    }

    /// As [`Future::poll`].
    pub(super) fn poll(&self, waker: &Waker) -> Poll<Result<()>> {
        self.start_deadline();
        let is_first = lock(&self.completion.waiters).waker.replace(waker.clone()).is_none();
        if let Some(outcome) = self.outcome() {
            return Poll::Ready(outcome);
        }
        // A device tells nobody when it is done.
        if is_first && self.device_marker().is_some() {
            let (work, start) = (self.clone(), Instant::now());
            let poller = thread::Builder::new().name("ringops-future".into()).spawn(move || {
                while work.outcome().is_none() {
                    thread::sleep(LONGEST_POLL.min(start.elapsed() / 8));
                }
            });
            if let Err(cause) = poller {
                return Poll::Ready(Err(Error::io("start a thread to watch a task", cause)));
            }
        }
        Poll::Pending
    }
}
