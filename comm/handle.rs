//! A ring as one of the two stores keeps it, and the ordering of its streams.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::communicator::Communicator;
use crate::device::Stream;
use crate::error::Result;
use crate::monitor::Monitor;
use crate::runtime::legacy::LegacyComm;
use crate::runtime::manager::ContextState;

#[derive(Clone)]
pub(crate) enum CommHandle {
    Legacy(Arc<LegacyComm>),
    Context(Arc<ContextState>),
    /// In neither store: a hub's link, with the stream that stands as its comm stream for a call.
    Linked(Arc<Communicator>, Stream),
}

impl CommHandle {
    #[inline]
    pub(crate) fn communicator(&self) -> &Communicator {
        match self {
            Self::Legacy(comm) => &comm.communicator,
            Self::Context(context) => &context.communicator,
            Self::Linked(communicator, _) => communicator,
        }
    }

    #[inline]
    pub(crate) fn comm_stream(&self) -> &Stream {
        match self {
            Self::Legacy(comm) => &comm.stream,
            Self::Context(context) => context.device_context.stream(),
            Self::Linked(_, stream) => stream,
        }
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
        match self {
            _ if calc.device().is_none() => Ok(()),
            Self::Legacy(_) | Self::Linked(..) => self.monitor().follow(comm, calc, &calc.event()?),
            Self::Context(context) => self.monitor().follow(comm, calc, &context.compute_event),
        }
    }

    /// The calc stream waits for the comm stream. On the CPU, that blocks the calling thread.
    pub(crate) fn wait_comm(&self) -> Result<()> {
        let (comm, calc) = (self.comm_stream(), self.calc_stream());
        match self {
            _ if !comm.is_started() => self.monitor().synchronize(comm),
            Self::Legacy(_) | Self::Linked(..) => self.monitor().follow(calc, comm, &comm.event()?),
            Self::Context(context) => self.monitor().follow(calc, comm, &context.comm_event),
        }
    }
}
