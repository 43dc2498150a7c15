//! Calls of a link that may not have ended.

#![forbid(unsafe_code)]

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::Link;
use crate::device::{HostCallback, Stream, lock};
use crate::error::{Error, Result};
use crate::monitor::Marker;

type Work = Box<dyn FnOnce() -> Result<()> + Send>;

/// Work on a link's thread. What it holds is dropped as soon as it has run.
pub(super) struct Job {
    work: Mutex<Option<Work>>,
    failure: OnceLock<Error>,
}

impl Job {
    pub(super) fn new(work: impl FnOnce() -> Result<()> + Send + 'static) -> Arc<Self> {
        Arc::new(Self { work: Mutex::new(Some(Box::new(work))), failure: OnceLock::new() })
    }
}

impl HostCallback for Job {
    fn run(&self) {
        if let Some(Err(cause)) = lock(&self.work).take().map(|work| work()) {
            self.failure.get_or_init(|| cause);
        }
    }
}

/// Stands for calls on a link. Dropping it does not wait for them.
pub struct Ticket {
    pub(super) link: Arc<Link>,
    pub(super) marker: Marker,
    /// Absent on a GPU.
    pub(super) job: Option<Arc<Job>>,
}

impl Ticket {
    /// Whether the calls are done and agreed. If they have failed, that is the result.
    pub fn is_done(&self) -> Result<bool> {
        let done = self.link.hub.monitor.has_reached(&self.marker)?;
        match &self.job {
            Some(job) if done => job.failure.get().cloned().map_or(Ok(true), Err),
            Some(_) => Ok(false),
            None => self.link.check_device().map(|()| done),
        }
    }

    /// Blocks until they are. If `limit` passes first that is an error, but the calls go on.
    pub fn wait(&self, limit: Option<Duration>) -> Result<()> {
        let (start, limit) = (Instant::now(), limit.unwrap_or(Duration::MAX));
        self.link.hub.monitor.wait_for_unless(&self.marker, &|| start.elapsed() > limit)?;
        if self.is_done()? { Ok(()) } else { Err(self.link.overdue(limit)) }
    }

    /// On the CPU, sleeps until they have ended, for a thread that issues no calls.
    pub fn sleep(&self) {
        self.marker.sleep();
    }

    /// Makes a GPU stream's later work wait for them. A failure that is known by now is the result.
    pub fn precede(&self, stream: &Stream) -> Result<()> {
        let monitor = &self.link.hub.monitor;
        monitor.order(stream, &self.marker)?;
        monitor.take_unreported()?;
        self.link.check_device()
    }
}
