//! What an operator runs in: a stream, and its way to a ring.

use crate::comm::{CommHandle, Issue, Ring};
use crate::device::{Place, Stream};
use crate::error::{Result, ensure, error};
use crate::monitor::{Label, Monitor};
use crate::runtime::Runtime;
use crate::tensor::{TensorView, TensorViewMut};

/// The surroundings of one run of an operator.
#[derive(Clone, Copy)]
pub struct OpContext<'a> {
    pub(super) stream: &'a Stream,
    label: &'a Label,
    rings: Rings<'a>,
}

#[derive(Clone, Copy)]
enum Rings<'a> {
    /// On the calc stream, the ring is looked up when the operator asks.
    Runtime(&'a Runtime),
    /// On a comm stream, it was looked up to find that stream.
    Resolved(u32, &'a CommHandle),
}

impl<'a> OpContext<'a> {
    #[inline]
    pub(crate) fn on_calc_stream(runtime: &'a Runtime, stream: &'a Stream, label: &'a Label) -> Self {
        Self { stream, label, rings: Rings::Runtime(runtime) }
    }

    pub(crate) fn on_comm_stream(ring_id: u32, handle: &'a CommHandle, label: &'a Label) -> Self {
        Self { stream: handle.comm_stream(), label, rings: Rings::Resolved(ring_id, handle) }
    }

    /// The stream that the operator's work goes on.
    #[inline]
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// Where the operator's tensors lie.
    #[inline]
    pub fn place(&self) -> Place {
        self.stream.place()
    }

    /// The ring that [`Operator::ring`](super::Operator::ring) names, on the operator's stream.
    #[inline]
    pub fn ring(&self, ring_id: u32) -> Result<Ring<'a>> {
        match self.rings {
            Rings::Runtime(runtime) => {
                Ok(Ring::new(runtime.resolve(ring_id, self.label)?, Issue::Calc, *self.label))
            }
            Rings::Resolved(own, handle) => {
                ensure!(
                    own == ring_id,
                    "an operator on the comm stream of ring {own} cannot use ring {ring_id}"
                );
                let issue =
                    if handle.comm_stream().device().is_some() { Issue::Comm } else { Issue::Background };
                Ok(Ring::new(handle.clone(), issue, *self.label))
            }
        }
    }

    /// Copies elements in the stream's order; each side is on the host or the operator's place.
    /// A copy from a device to the host waits for the stream.
    pub fn copy<'t>(&self, from: impl Into<TensorView<'t>>, to: impl Into<TensorViewMut<'t>>) -> Result<()> {
        let (from, to) = (from.into(), to.into());
        if from.place() != Place::Cpu && to.view().place() == Place::Cpu {
            self.synchronize()?;
        }
        self.stream.copy(from, to)
    }

    /// Blocks the host until a device has done the work queued on the stream.
    pub fn synchronize(&self) -> Result<()> {
        if self.stream.device().is_some() { self.monitor().synchronize(self.stream) } else { Ok(()) }
    }

    fn monitor(&self) -> &'a Monitor {
        match self.rings {
            Rings::Runtime(runtime) => &runtime.monitor,
            Rings::Resolved(_, handle) => handle.monitor(),
        }
    }

    /// For the operators that make rings.
    pub(super) fn runtime(&self) -> Result<&'a Runtime> {
        match self.rings {
            Rings::Runtime(runtime) => Ok(runtime),
            Rings::Resolved(..) => Err(error!(Invalid, "a ring cannot be made from a comm stream")),
        }
    }
}
