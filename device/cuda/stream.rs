//! CUDA streams and events.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::{DriverError, result, sys};

use super::Recording;
use super::driver::{Context, checked};
use crate::device::{CopyDirection, DeviceEvent, DeviceStream};
use crate::error::{Result, error};

pub(crate) struct CudaStream {
    handle: usize,
    context: Arc<Context>,
}

impl CudaStream {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        context.bind()?;
        let handle = result::stream::create(result::stream::StreamKind::NonBlocking);
        Ok(Self { handle: checked("make a stream", handle)? as usize, context: Arc::clone(context) })
    }

    /// Selects the stream's GPU on this thread and returns the handle to queue work on.
    pub(crate) fn bind(&self) -> Result<sys::CUstream> {
        self.context.bind()?;
        Ok(Recording::current().map_or(self.handle as sys::CUstream, |recording| recording.stream))
    }

    /// Whether all queued work is done. Asking is quicker than recording an event to ask.
    pub(crate) fn is_idle(&self) -> Result<bool> {
        if Recording::current().is_some() {
            return Ok(true);
        }
        // SAFETY: the stream lives.
        is_finished(unsafe { sys::cuStreamQuery(self.bind()?) }.result())
    }
}

fn is_finished(answer: Result<(), DriverError>) -> Result<bool> {
    match answer {
        Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
        answer => checked("finish queued work", answer).map(|()| true),
    }
}

impl DeviceStream for CudaStream {
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, direction: CopyDirection) -> Result<()> {
        let stream = self.bind()?;
        // SAFETY: the caller vouches for both ranges; CUDA tells host from device by the address.
        checked("copy", unsafe { sys::cuMemcpyAsync(to, from, bytes, stream) }.result())?;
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
            checked("finish a copy", unsafe { result::stream::synchronize(stream) })?;
        }
        Ok(())
    }

    fn record(&self, event: &dyn DeviceEvent) -> Result<()> {
        if Recording::current().is_some() {
            return Ok(());
        }
        // SAFETY: both handles live.
        checked("record an event", unsafe {
            result::event::record(CudaEvent::handle_of(event)?, self.bind()?)
        })
    }

    fn wait(&self, event: &dyn DeviceEvent) -> Result<()> {
        if Recording::current().is_some() {
            return Ok(());
        }
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both handles live.
        let outcome =
            unsafe { result::stream::wait_event(self.bind()?, CudaEvent::handle_of(event)?, flags) };
        checked("order two streams", outcome)
    }
}

/// CUDA reads pinned memory after a copy call has returned, and ordinary memory before.
fn is_pinned(address: u64) -> bool {
    let mut flags = 0;
    // SAFETY: the call only looks the address up, and fails for memory that it did not pin.
    unsafe { sys::cuMemHostGetFlags(&mut flags, address as *mut _) }.result().is_ok()
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        let _ = self.context.bind();
        // SAFETY: made in `new`. Queued work still finishes.
        let _ = unsafe { result::stream::destroy(self.handle as sys::CUstream) };
    }
}

pub(crate) struct CudaEvent {
    handle: usize,
    context: Arc<Context>,
}

impl CudaEvent {
    pub(super) fn new(context: &Arc<Context>, flags: sys::CUevent_flags) -> Result<Self> {
        context.bind()?;
        let handle = checked("make an event", result::event::create(flags))?;
        Ok(Self { handle: handle as usize, context: Arc::clone(context) })
    }

    fn handle_of(event: &dyn DeviceEvent) -> Result<sys::CUevent> {
        let event = (event as &dyn Any).downcast_ref::<Self>();
        Ok(event.ok_or_else(|| error!(Invalid, "the event is not CUDA's"))?.handle as sys::CUevent)
    }

    /// The seconds from `earlier` to this event. Both are timed events, and done.
    pub(crate) fn seconds_since(&self, earlier: &Self) -> Result<f64> {
        self.context.bind()?;
        // SAFETY: both handles live.
        let elapsed = unsafe { result::event::elapsed(earlier.handle as _, self.handle as _) };
        Ok(f64::from(checked("time two events", elapsed)?) / 1e3)
    }
}

impl DeviceEvent for CudaEvent {
    fn is_done(&self) -> Result<bool> {
        self.context.bind()?;
        // SAFETY: the event lives.
        is_finished(unsafe { result::event::query(self.handle as sys::CUevent) })
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        let _ = self.context.bind();
        // SAFETY: made in `new`. Streams that wait for it are not disturbed.
        let _ = unsafe { result::event::destroy(self.handle as sys::CUevent) };
    }
}
