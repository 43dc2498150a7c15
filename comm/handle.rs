//! A communicator with a comm stream, and the ordering of that stream and the calc stream.

#![forbid(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::Communicator;
use crate::device::{Event, Stream};
use crate::error::{Result, error};
use crate::monitor::Monitor;

/// Indices of [`Parts::events`], named after the stream that records each.
const COMPUTE_EVENT: usize = 0;
const COMM_EVENT: usize = 1;

/// What the legacy table, the context manager and process groups keep for a ring.
#[derive(Clone)]
pub(crate) struct CommHandle(Arc<Parts>);

struct Parts {
    communicator: Arc<Communicator>,
    comm_stream: Stream,
    /// Only a context of the context manager has events of its own.
    events: Option<[Event; 2]>,
}

impl CommHandle {
    /// Without `events`, each wait between the streams takes one from the device's pool.
    pub(crate) fn new(communicator: Communicator, comm_stream: Stream, events: Option<[Event; 2]>) -> Self {
        communicator.control.comm_stream.get_or_init(|| comm_stream.clone());
        Self(Arc::new(Parts { communicator: Arc::new(communicator), comm_stream, events }))
    }

    /// The same communicator, with a framework's device stream as its comm stream.
    pub(crate) fn on_stream(&self, comm_stream: Stream) -> Self {
        Self(Arc::new(Parts { communicator: Arc::clone(&self.0.communicator), comm_stream, events: None }))
    }

    #[inline]
    pub(crate) fn communicator(&self) -> &Arc<Communicator> {
        &self.0.communicator
    }

    #[inline]
    pub(crate) fn comm_stream(&self) -> &Stream {
        &self.0.comm_stream
    }

    #[inline]
    pub(crate) fn calc_stream(&self) -> &Stream {
        &self.communicator().calc
    }

    #[inline]
    pub(crate) fn monitor(&self) -> &Monitor {
        &self.communicator().monitor
    }

    /// This rank's position in the ring, and the ring's size.
    #[inline]
    pub(crate) fn geometry(&self) -> (usize, usize) {
        let control = &self.communicator().control;
        (control.position, control.size)
    }

    /// The comm stream waits for the calc stream. On the CPU, that work is already done.
    pub(crate) fn wait_compute(&self) -> Result<()> {
        let (comm, calc) = (self.comm_stream(), self.calc_stream());
        if calc.device().is_some() { self.follow(comm, calc, COMPUTE_EVENT) } else { Ok(()) }
    }

    /// The calc stream waits for the comm stream. On the CPU, that blocks the calling thread.
    pub(crate) fn wait_comm(&self) -> Result<()> {
        let (comm, calc) = (self.comm_stream(), self.calc_stream());
        if comm.is_started() { self.follow(calc, comm, COMM_EVENT) } else { self.synchronize_comm() }
    }

    /// Blocks the host until the comm stream is idle.
    pub(crate) fn synchronize_comm(&self) -> Result<()> {
        self.monitor().synchronize(self.comm_stream())
    }

    fn follow(&self, stream: &Stream, other: &Stream, event: usize) -> Result<()> {
        match &self.0.events {
            Some(events) => self.monitor().follow(stream, other, &events[event]),
            None => self.monitor().follow(stream, other, &other.event()?),
        }
    }

    /// Ends the ring for a shrink, though others may still hold it. Calls that have not ended fail, and
    /// so do those of peers that wait for this member.
    pub(crate) fn abandon(&self) {
        let (control, monitor) = (&self.communicator().control, self.monitor());
        let is_queued = self.comm_stream().has_host_work();
        if is_queued || monitor.is_in_flight(control) {
            let (rank, name) = (monitor.table.rank, &control.name);
            let cause = error!(PeerLost, "rank {rank} began to shrink {name} before its calls had ended");
            monitor.abort_in_flight(&control.fail(monitor.table.after_first_error(rank, cause)));
        }
        control.abandon();
        if is_queued {
            let _ended_anyway = self.synchronize_comm();
        }
        // Whoever shrinks has seen the failure. Taking it lets a device's failed work end, as a new ring needs.
        let _ = monitor.take_unreported();
        control.close();
    }

    /// Runs calls on the CPU comm stream's thread. A failure fails the ring, since later calls are
    /// already queued.
    pub(crate) fn in_background(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        catch_unwind(AssertUnwindSafe(calls))
            .unwrap_or_else(|_| Err(error!(Invalid, "a call on the comm stream panicked")))
            .map_err(|cause| self.communicator().control.fail(cause))
    }
}
