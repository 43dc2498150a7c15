//! Calls that may not have ended.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pyo3::prelude::*;
use ringops::{Error, ErrorKind, Result, internal};

use super::{CudaStream, Shared, keep_mismatch};
use crate::error::{Outcome, Raised, invalid};
use crate::fork::Unforked;
use crate::waiting::detach;

#[pyclass(frozen, module = "ringops._native")]
pub struct Work {
    work: Unforked<internal::Work>,
    sender: Option<Arc<OnceLock<usize>>>,
    /// Whether a wait for it has reached its own limit.
    was_given_up: AtomicBool,
    shared: Arc<Shared>,
}

impl Work {
    pub(super) fn new(work: internal::Work, shared: &Arc<Shared>) -> Self {
        Self {
            work: Unforked::new(work),
            sender: None,
            was_given_up: false.into(),
            shared: Arc::clone(shared),
        }
    }

    pub(super) fn with_sender(self, sender: Arc<OnceLock<usize>>) -> Self {
        Self { sender: Some(sender), ..self }
    }
}

/// The works that must succeed before a call starts, and a function that then prepares its inputs.
#[derive(FromPyObject)]
pub struct Gate(Vec<Py<Work>>, Option<Py<PyAny>>);

impl TryFrom<Gate> for internal::Gate {
    type Error = Error;

    fn try_from(Gate(works, prepare): Gate) -> Result<Self> {
        let earlier = works.iter().map(|work| work.get().work.get().cloned()).collect::<Result<_>>()?;
        let call = |prepare: Py<PyAny>| {
            Python::attach(|py| {
                prepare.call0(py).map(drop).map_err(|raised| invalid(raised.value(py).to_string()))
            })
        };
        Ok(Self { earlier, prepare: Box::new(move || prepare.map_or(Ok(()), call)) })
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
        let work = self.work.get()?;
        detach(py, || {
            work.wait(limit).inspect_err(|cause| match work.outcome() {
                Some(Err(failure)) => _ = [cause, &failure].map(|error| self.shared.mark_reported(error)),
                _ if cause.kind() == ErrorKind::Timeout => self.was_given_up.store(true, Relaxed),
                _ => _ = self.shared.mark_reported(cause),
            })
        })
    }

    /// On the CPU, waits for them, and returns whether they have succeeded.
    fn wait_for_end(&self, py: Python<'_>, limit: Option<Duration>) -> Outcome<bool> {
        let work = self.work.get()?;
        self.shared.detach(py, || {
            let waited = work.wait(limit);
            work.outcome().map_or(waited.map(|()| false), |outcome| Ok(outcome.is_ok()))
        })
    }

    /// On the CPU, the exception that they have failed with. The program does not count as having seen it.
    fn failure(&self) -> Outcome<Option<PyErr>> {
        Ok(self.work.get()?.outcome().and_then(Result::err).map(|cause| Raised::from(cause).into()))
    }

    /// Waits for them unless they are a receive, and raises a failure that is new to the program.
    fn settle(&self, py: Python<'_>, is_receive: bool) -> Outcome<()> {
        let work = self.work.get()?;
        self.shared.settle(py, || match is_receive {
            true => keep_mismatch(work.outcome().unwrap_or(Ok(()))),
            // The program knows that the peers may never come.
            false if self.was_given_up.load(Relaxed) => keep_mismatch(work.wait(None)),
            false => work.wait(None),
        })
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
