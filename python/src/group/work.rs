//! Calls that may not have ended.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pyo3::prelude::*;
use ringops::{ErrorKind, internal};

use super::{CudaStream, Shared};
use crate::error::Outcome;
use crate::fork::Unforked;
use crate::waiting::detach;

#[pyclass(frozen, module = "ringops._native")]
pub struct Work {
    work: Unforked<internal::Work>,
    sender: Option<Arc<OnceLock<usize>>>,
    shared: Arc<Shared>,
}

impl Work {
    pub(super) fn new(work: internal::Work, shared: &Arc<Shared>) -> Self {
        Self { work: Unforked::new(work), sender: None, shared: Arc::clone(shared) }
    }

    pub(super) fn with_sender(self, sender: Arc<OnceLock<usize>>) -> Self {
        Self { sender: Some(sender), ..self }
    }
}

#[pymethods]
impl Work {
    /// Whether they are done, or have failed.
    fn has_ended(&self) -> Outcome<bool> {
        Ok(self.work.get()?.outcome().is_some())
    }

    /// For a receive, the rank in the group that it is from, once that is known.
    fn sender(&self) -> Option<usize> {
        self.sender.as_ref()?.get().copied()
    }

    fn start_deadline(&self) -> Outcome<()> {
        self.work.get()?.start_deadline();
        Ok(())
    }

    fn wait(&self, py: Python<'_>, limit: Option<Duration>) -> Outcome<()> {
        let (work, mut goes_on) = (self.work.get()?, false);
        let outcome = detach(py, || {
            work.wait(limit).inspect_err(|cause| {
                goes_on = cause.kind() == ErrorKind::Timeout && !matches!(work.outcome(), Some(Err(_)));
                if !goes_on {
                    self.shared.mark_reported(cause);
                }
            })
        });
        outcome.inspect_err(|_| _ = self.shared.has_raised.fetch_or(!goes_on, Relaxed))
    }

    /// On the CPU, returns whether they have succeeded, once they have ended.
    fn sleep(&self, py: Python<'_>) -> Outcome<bool> {
        let work = self.work.get()?;
        py.detach(|| work.sleep());
        Ok(matches!(work.outcome(), Some(Ok(()))))
    }

    fn precede(&self, py: Python<'_>, stream: CudaStream) -> Outcome<()> {
        self.shared.detach(py, || {
            self.work
                .get()?
                .precede(&self.shared.stream(stream)?)
                .and(self.shared.runtime.get()?.take_device_error())
        })
    }
}
