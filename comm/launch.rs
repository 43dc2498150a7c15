//! Queues a ring's calls on a device's streams, or in a graph that a framework captures.

#![forbid(unsafe_code)]

use super::Communicator;
use crate::device::Stream;
use crate::engine::Engine;
use crate::error::{Result, ensure};

/// A ring's calls run in the order issued, whichever stream they name. A graph cannot be ordered with
/// work outside it, so its calls have an order of their own.
#[derive(Default)]
pub(super) struct LastStreams {
    /// The stream of the last call that was queued to run.
    pub(super) queued: Option<Stream>,
    /// The stream of the last call that was captured.
    pub(super) captured: Option<Stream>,
}

impl Communicator {
    #[cold]
    pub(super) fn check_is_capturable(&self, engine: &dyn Engine) -> Result<()> {
        ensure!(
            self.control.size == 1 || engine.is_capturable(),
            "a CUDA graph can hold calls only on the nccl engine, which {} does not use; ranks that share \
             a GPU get it with RINGOPS_GPU_ENGINE=nccl-loopback",
            self.control.name
        );
        Ok(())
    }

    /// Has `run` queue the ring's call with this `number` on `stream`.
    #[inline(never)]
    pub(super) fn launch(
        &self,
        streams: &mut LastStreams,
        stream: &Stream,
        number: u64,
        is_captured: bool,
        run: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (control, monitor) = (&self.control, &self.monitor);
        let last = if is_captured { &mut streams.captured } else { &mut streams.queued };
        if last.as_ref().is_none_or(|last| !last.is(stream))
            && let Some(last) = last.replace(stream.clone())
            && last.is_capturing() == is_captured
        {
            monitor.follow(stream, &last, &stream.event()?)?;
        }
        let run = || run().map_err(|cause| monitor.fail_with_root_cause(control, cause));
        if control.size == 1 {
            return run();
        }
        // The monitor retires a ring's calls in order, so a captured one stands behind the last queued one.
        let queued = streams.queued.get_or_insert_with(|| self.calc.clone());
        monitor.track_launch(queued, control, number, is_captured, run)
    }
}
