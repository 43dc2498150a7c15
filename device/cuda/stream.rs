//! CUDA streams and events.

use std::any::Any;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::api::{self, CUevent, CUstream, Status, cuda};
use super::driver::{Context, checked, obtain};
use super::{CudaDevice, Recording};
use crate::device::{CopyDirection, DeviceEvent, DeviceStream, Stream};
use crate::error::{Result, error};

pub(crate) struct CudaStream {
    handle: CUstream,
    is_ours: bool,
    context: Arc<Context>,
}

impl CudaStream {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        context.bind()?;
        // SAFETY: the GPU is selected, and the call writes the handle.
        let handle = obtain("make a stream", |handle| unsafe {
            cuda!(cuStreamCreate, handle, api::CU_STREAM_NON_BLOCKING)
        })?;
        Ok(Self { handle, is_ours: true, context: Arc::clone(context) })
    }

    /// Selects the stream's GPU on this thread and returns the handle to queue work on.
    pub(crate) fn bind(&self) -> Result<CUstream> {
        self.context.bind()?;
        Ok(Recording::current().map_or(self.handle, |recording| recording.stream))
    }

    /// Whether all queued work is done. Asking is quicker than recording an event to ask.
    pub(crate) fn is_idle(&self) -> Result<bool> {
        if Recording::current().is_some() {
            return Ok(true);
        }
        // SAFETY: the stream lives.
        is_finished(unsafe { cuda!(cuStreamQuery, self.bind()?) })
    }
}

impl Stream {
    /// Makes this stream's later work wait for the work that another library has queued on `theirs`.
    ///
    /// # Safety
    /// `theirs` is a live `CUstream` on the same GPU, or 0 for its default stream.
    pub(crate) unsafe fn follow_foreign(&self, theirs: usize) -> Result<()> {
        let event = self.event()?;
        self.native::<CudaStream>()?.bind()?;
        let handle = event.native().map(CudaEvent::handle_of).transpose()?.unwrap_or_default();
        // SAFETY: the event lives, and the caller vouches for the stream.
        checked("record an event", unsafe { cuda!(cuEventRecord, handle, CUstream(theirs)) })?;
        self.wait(&event)
    }
}

impl CudaDevice {
    /// # Safety
    /// `handle` is a stream of this GPU's primary context, and lives while the result does.
    pub(crate) unsafe fn borrow_stream(&self, handle: usize) -> CudaStream {
        CudaStream { handle: CUstream(handle), is_ours: false, context: Arc::clone(&self.context) }
    }
}

fn is_finished(answer: Status) -> Result<bool> {
    match answer {
        api::CUDA_ERROR_NOT_READY => Ok(false),
        answer => checked("finish queued work", answer).map(|()| true),
    }
}

impl DeviceStream for CudaStream {
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, direction: CopyDirection) -> Result<()> {
        let stream = self.bind()?;
        // SAFETY: the caller vouches for both ranges; CUDA tells host from device by the address.
        checked("copy", unsafe { cuda!(cuMemcpyAsync, to, from, bytes, stream) })?;
        if !matches!(direction, CopyDirection::Within) {
            self.context.host_steps.fetch_add(1, Relaxed);
        }
        let host_still_in_use = match direction {
            CopyDirection::Upload => is_pinned(from),
            CopyDirection::Download => true,
            CopyDirection::Within => false,
        };
        if host_still_in_use {
            // SAFETY: the stream lives.
            checked("finish a copy", unsafe { cuda!(cuStreamSynchronize, stream) })?;
        }
        Ok(())
    }

    fn record(&self, event: &dyn DeviceEvent) -> Result<()> {
        if Recording::current().is_some() {
            return Ok(());
        }
        // SAFETY: both handles live.
        checked("record an event", unsafe {
            cuda!(cuEventRecord, CudaEvent::handle_of(event)?, self.bind()?)
        })
    }

    fn wait(&self, event: &dyn DeviceEvent) -> Result<()> {
        if Recording::current().is_some() {
            return Ok(());
        }
        // SAFETY: both handles live.
        let outcome = unsafe { cuda!(cuStreamWaitEvent, self.bind()?, CudaEvent::handle_of(event)?, 0) };
        checked("order two streams", outcome)
    }
}

/// CUDA reads pinned memory after a copy call has returned, and ordinary memory before.
fn is_pinned(address: u64) -> bool {
    let mut flags = 0;
    // SAFETY: the call only looks the address up, and fails for memory that it did not pin.
    unsafe { cuda!(cuMemHostGetFlags, &mut flags, address as *mut _) == api::CUDA_SUCCESS }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        if !self.is_ours {
            return;
        }
        let _ = self.context.bind();
        // SAFETY: made in `new`. Queued work still finishes.
        unsafe { cuda!(cuStreamDestroy_v2, self.handle) };
    }
}

pub(crate) struct CudaEvent {
    handle: CUevent,
    context: Arc<Context>,
}

impl CudaEvent {
    pub(super) fn new(context: &Arc<Context>, flags: c_int) -> Result<Self> {
        context.bind()?;
        // SAFETY: the GPU is selected, and the call writes the handle.
        let handle = obtain("make an event", |handle| unsafe { cuda!(cuEventCreate, handle, flags) })?;
        Ok(Self { handle, context: Arc::clone(context) })
    }

    fn handle_of(event: &dyn DeviceEvent) -> Result<CUevent> {
        let event = (event as &dyn Any).downcast_ref::<Self>();
        Ok(event.ok_or_else(|| error!(Invalid, "the event is not CUDA's"))?.handle)
    }

    /// The seconds from `earlier` to this event. Both are timed events, and done.
    pub(crate) fn seconds_since(&self, earlier: &Self) -> Result<f64> {
        self.context.bind()?;
        // SAFETY: both handles live.
        let milliseconds = obtain("time two events", |time| unsafe {
            cuda!(cuEventElapsedTime, time, earlier.handle, self.handle)
        })?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl DeviceEvent for CudaEvent {
    fn is_done(&self) -> Result<bool> {
        self.context.bind()?;
        // SAFETY: the event lives.
        is_finished(unsafe { cuda!(cuEventQuery, self.handle) })
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        let _ = self.context.bind();
        // SAFETY: made in `new`. Streams that wait for it are not disturbed.
        unsafe { cuda!(cuEventDestroy_v2, self.handle) };
    }
}
