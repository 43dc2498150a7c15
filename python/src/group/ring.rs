//! A group's rings: those for its collectives, and its mailbox for sends and receives on the CPU.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use ringops::{Place, internal};

use super::call::{self, Call, OwnedSpan, Span};
use super::work::{Gate, Work};
use super::{CudaStream, Shared, keep_mismatch};
use crate::caller;
use crate::error::Outcome;
use crate::fork::Unforked;
use crate::waiting::detach;

/// A ring that its first call connects.
#[pyclass(frozen, module = "ringops._native")]
pub struct LazyRing {
    pub(super) ring: Unforked<Arc<internal::LazyRing>>,
    pub(super) shared: Arc<Shared>,
}

impl LazyRing {
    /// Notes what messages about these calls need.
    #[inline]
    fn enter(&self, py: Python<'_>, calls: &[Call]) -> Outcome<internal::SiteScope> {
        self.ring.get()?.note_data(|| calls.first()?.data());
        Ok(caller::enter(py))
    }
}

#[pymethods]
impl LazyRing {
    /// Makes calls on the CPU.
    fn run(&self, py: Python<'_>, label: &str, calls: Vec<Call>) -> Outcome<()> {
        let _site = self.enter(py, &calls)?;
        self.shared.detach(py, || {
            // SAFETY: the caller holds the tensors until this returns.
            self.ring.get()?.run(label, None, &|ring| unsafe { call::make_all(&calls, ring, Place::Cpu) })
        })
    }

    /// Has the ring's thread make calls on the CPU. `tensors` is held until it has.
    fn start(
        &self,
        py: Python<'_>,
        label: &str,
        calls: Vec<Call>,
        tensors: Py<PyAny>,
        gate: Option<Gate>,
    ) -> Outcome<Work> {
        let _site = self.enter(py, &calls)?;
        calls.iter().try_for_each(Call::check)?;
        let gate = gate.map(TryInto::try_into).transpose()?;
        let work = self.ring.get()?.start(label, gate, move |ring| {
            let _held = &tensors;
            // SAFETY: this closure holds the tensors.
            unsafe { call::make_all(&calls, ring, Place::Cpu) }
        })?;
        Ok(Work::new(work, &self.shared))
    }

    /// Queues calls on a GPU's stream, behind the work of `after` too.
    #[pyo3(signature = (label, calls, stream, after = None))]
    fn queue(
        &self,
        py: Python<'_>,
        label: &str,
        calls: Vec<Call>,
        stream: CudaStream,
        after: Option<CudaStream>,
    ) -> Outcome<()> {
        let _site = self.enter(py, &calls)?;
        self.shared.detach(py, || {
            let (place, stream) = (Place::Cuda(stream.0), self.shared.stream(stream)?);
            self.ring.get()?.run(label, Some(stream.clone()), &|ring| {
                if let Some(after) = after {
                    self.shared.runtime.get()?.order_streams(&stream, &self.shared.stream(after)?)?;
                }
                // SAFETY: the caller has told torch's allocator that this stream uses the tensors.
                unsafe { call::make_all(&calls, ring, place) }
            })
        })
    }

    /// Makes it the ring of operators with this id. `label` names the one that connects it, if one does.
    fn register(&self, py: Python<'_>, label: &str, ring_id: u32) -> Outcome<()> {
        let _site = caller::enter(py);
        self.shared.detach(py, || self.ring.get()?.register(label, ring_id))
    }

    fn mark(&self, stream: CudaStream) -> Outcome<Work> {
        Ok(Work::new(self.ring.get()?.mark(&self.shared.stream(stream)?)?, &self.shared))
    }

    fn set_timeout(&self, timeout: Duration) -> Outcome<()> {
        self.ring.get()?.set_timeout(timeout);
        Ok(())
    }

    fn synchronize(&self, py: Python<'_>) -> Outcome<()> {
        self.shared.detach(py, || self.ring.get()?.synchronize())
    }

    fn drain(&self, py: Python<'_>) -> Outcome<()> {
        self.shared.settle(py, || self.ring.get()?.drain())
    }

    /// As `Work.settle`, for all its calls on a GPU.
    fn settle(&self, py: Python<'_>, only_receives: bool) -> Outcome<()> {
        let ring = self.ring.get()?;
        self.shared.settle(py, || {
            if only_receives { keep_mismatch(ring.check_is_usable()) } else { ring.synchronize() }
        })
    }

    fn close(&self, py: Python<'_>) -> Outcome<()> {
        detach(py, || self.ring.get().map(|ring| ring.close()))
    }
}

/// A group's sends and receives on the CPU. Each holds `tensor`, which owns its span, until it has ended.
#[pyclass(frozen, module = "ringops._native")]
pub struct Mailbox {
    pub(super) mailbox: Unforked<Arc<internal::Mailbox>>,
    pub(super) shared: Arc<Shared>,
}

#[pymethods]
impl Mailbox {
    fn send(
        &self,
        py: Python<'_>,
        span: Span,
        tensor: Py<PyAny>,
        peer: usize,
        tag: i64,
        gate: Option<Gate>,
    ) -> Outcome<Work> {
        let _site = caller::enter(py);
        let gate = gate.map(TryInto::try_into).transpose()?;
        let work = self.mailbox.get()?.send(peer, tag, gate, Box::new(OwnedSpan(span, tensor)))?;
        Ok(Work::new(work, &self.shared))
    }

    fn recv(
        &self,
        py: Python<'_>,
        span: Span,
        tensor: Py<PyAny>,
        peer: Option<usize>,
        tag: i64,
    ) -> Outcome<Work> {
        let _site = caller::enter(py);
        let (work, sender) = self.mailbox.get()?.recv(peer, tag, Box::new(OwnedSpan(span, tensor)))?;
        Ok(Work::new(work, &self.shared).with_sender(sender))
    }

    fn set_timeout(&self, timeout: Duration) -> Outcome<()> {
        self.mailbox.get()?.set_timeout(timeout);
        Ok(())
    }

    /// Waits for the sends, and raises if a message has come that no receive has taken.
    fn settle(&self, py: Python<'_>) -> Outcome<()> {
        let mailbox = self.mailbox.get()?;
        self.shared.settle(py, || mailbox.drain().and_then(|()| mailbox.check_all_received()))
    }

    fn close(&self, py: Python<'_>) -> Outcome<()> {
        detach(py, || self.mailbox.get().map(|mailbox| mailbox.close()))
    }
}
