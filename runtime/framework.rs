//! What a framework that brings its own threads, streams and tensors needs of a runtime.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::Runtime;
use crate::device::cuda::CudaDevice;
use crate::device::{Place, Stream, lock};
use crate::error::{Error, Result};

#[doc(hidden)]
impl Runtime {
    /// Whether this build has an engine for a ring of `members` on the CPU.
    pub fn serves_on_cpu(&self, members: &[usize]) -> bool {
        let table = &self.monitor.table;
        cfg!(feature = "gloo") || members.iter().all(|&rank| rank < table.size && table.is_local(rank))
    }

    /// For a program that reads device memory without waiting here. A failed call then blocks its
    /// stream until an error has been returned for it, and the process ends if none is within seconds.
    pub fn hold_failed_calls(&self) {
        self.monitor.hold_failed_calls();
    }

    /// The framework's stream with this handle.
    ///
    /// # Safety
    /// `handle` is 0 or a `CUstream` on that GPU, which lives until the rank has left its job.
    pub unsafe fn cuda_stream(&self, gpu: u32, handle: usize) -> Result<Stream> {
        match lock(&self.framework_streams).entry((gpu, handle)) {
            Entry::Occupied(known) => Ok(known.get().clone()),
            Entry::Vacant(entry) => {
                let calc = self.open(Place::Cuda(gpu))?;

                // SAFETY: the caller vouches for the handle.
                let native = unsafe { CudaDevice::behind(&calc)?.borrow_stream(handle) };
                Ok(entry.insert(calc.sibling_on(Arc::new(native))).clone())
            }
        }
    }

    /// Makes a device stream's later work wait for what `other` has queued.
    pub fn order_streams(&self, stream: &Stream, other: &Stream) -> Result<()> {
        self.monitor.follow(stream, other, &stream.event()?)
    }

    /// Blocks until a stream is idle, and all ranks agree on every call on it.
    pub fn synchronize_stream(&self, stream: &Stream) -> Result<()> {
        self.monitor.synchronize(stream)
    }

    /// Returns why calls on a device were aborted, unless a call or a wait has already.
    pub fn take_device_error(&self) -> Result<()> {
        self.monitor.take_unreported()
    }

    /// Notes that the program has been given `cause`, so that calls on a device may be aborted for it.
    pub fn mark_reported(&self, cause: &Error) {
        self.monitor.mark_reported(cause);
    }

    /// Leaves the job now, though a garbage collector may keep the runtime for longer. Close its
    /// rings first.
    pub fn leave(&self) {
        let rings = std::mem::take(&mut *lock(&self.rings));
        drop(rings);
        self.membership.leave();
        self.engines.close();
        lock(&self.framework_streams).clear();
    }
}
