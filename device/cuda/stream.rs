//! CUDA streams and events.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::api::{self, CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags, Handle};
use super::driver::{Context, ContextGuard, checked, obtain};
use super::{CudaDevice, Recording};
use crate::device::{CopyDirection, DeviceEvent, DeviceStream, Epoch, Quarantine, Stream, release};
use crate::error::{Result, error};

pub(crate) struct CudaStream {
    handle: Handle<CUstream>,
    /// False for another library's stream.
    is_owned: bool,
    /// The [`LaunchGuard`]s that have been dropped.
    launches: AtomicU64,
    context: Arc<Context>,
}

/// What queueing work on a stream takes: its handle, with its context current. Keep it until the
/// work has been queued.
pub(crate) struct LaunchGuard<'a> {
    pub(crate) stream: CUstream,
    launches: &'a AtomicU64,
    _current: ContextGuard,
}

impl Drop for LaunchGuard<'_> {
    fn drop(&mut self) {
        self.launches.fetch_add(1, Release);
    }
}

impl CudaStream {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let (_current, flags) = (context.make_current()?, CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the context is current, and the call writes the handle.
        let handle = unsafe { obtain("make a stream", |handle| api::cuStreamCreate(handle, flags)) }?;
        Ok(Self::wrap(context, handle, true))
    }

    pub(super) fn wrap(context: &Arc<Context>, handle: CUstream, is_owned: bool) -> Self {
        Self { handle: Handle(handle), is_owned, launches: AtomicU64::new(0), context: Arc::clone(context) }
    }

    /// While this thread records a graph, the work goes to the capturing stream instead.
    pub(crate) fn begin_launch(&self) -> Result<LaunchGuard<'_>> {
        let stream = Recording::current().map_or(self.handle.0, |recording| recording.stream);
        Ok(LaunchGuard { stream, launches: &self.launches, _current: self.context.make_current()? })
    }

    /// Whether all queued work is done. Asking is quicker than recording an event to ask.
    pub(crate) fn is_idle(&self) -> Result<bool> {
        if Recording::current().is_some() {
            return Ok(true);
        }
        let _current = self.context.make_current()?;
        // SAFETY: the stream lives.
        is_finished(unsafe { api::cuStreamQuery(self.handle.0) })
    }
}

impl Stream {
    /// Another library's CUDA stream on the same GPU as this one.
    ///
    /// # Safety
    /// `handle` is 0 for the default stream, or a stream of that GPU's primary context that lives
    /// while the result is used.
    unsafe fn foreign(&self, handle: usize) -> Result<CudaStream> {
        // SAFETY: the caller's.
        Ok(unsafe { CudaDevice::behind(self)?.borrow_stream(handle) })
    }

    /// Makes this stream's later work wait for the work that another library has queued on `theirs`.
    ///
    /// # Safety
    /// As for [`Stream::foreign`].
    pub(crate) unsafe fn follow_foreign(&self, theirs: usize) -> Result<()> {
        // SAFETY: the caller's.
        let (theirs, event) = (unsafe { self.foreign(theirs) }?, self.event()?);
        event.native().map_or(Ok(()), |event| theirs.record(event))?;
        self.wait(&event)
    }

    /// Drops the `owner` of memory that another library has lent to this calc stream. If a failed call
    /// may still use it, that is deferred, and the later work on the library's stream waits.
    ///
    /// # Safety
    /// As for [`Stream::foreign`].
    pub(crate) unsafe fn return_foreign_memory(&self, theirs: usize, owner: impl Send + Sync + 'static) {
        if Quarantine::is_active(self.place()) {
            // SAFETY: the caller's.
            let _ = unsafe { self.foreign(theirs) }
                .and_then(|theirs| self.mark()?.native().map_or(Ok(()), |event| theirs.wait(event)));
            release(self.place(), Epoch::default(), owner);
        }
    }
}

impl CudaDevice {
    /// # Safety
    /// `handle` is a stream of this GPU's primary context, and lives while the result does.
    pub(crate) unsafe fn borrow_stream(&self, handle: usize) -> CudaStream {
        CudaStream::wrap(&self.context, handle as CUstream, false)
    }
}

fn is_finished(status: CUresult) -> Result<bool> {
    if status == CUresult::CUDA_ERROR_NOT_READY {
        return Ok(false);
    }
    checked("finish queued work", status).map(|()| true)
}

impl DeviceStream for CudaStream {
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, direction: CopyDirection) -> Result<()> {
        let launch = self.begin_launch()?;
        // SAFETY: the caller vouches for both ranges; CUDA tells host from device by the address.
        checked("copy", unsafe { api::cuMemcpyAsync(to, from, bytes, launch.stream) })?;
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
            checked("finish a copy", unsafe { api::cuStreamSynchronize(launch.stream) })?;
        }
        Ok(())
    }

    fn record(&self, event: &dyn DeviceEvent) -> Result<()> {
        if Recording::current().is_some() {
            return Ok(());
        }
        let _current = self.context.make_current()?;
        // SAFETY: both handles live.
        checked("record an event", unsafe { api::cuEventRecord(CudaEvent::handle_of(event)?, self.handle.0) })
    }

    fn wait(&self, event: &dyn DeviceEvent) -> Result<()> {
        if Recording::current().is_some() {
            return Ok(());
        }
        let (launch, event) = (self.begin_launch()?, CudaEvent::handle_of(event)?);
        // SAFETY: both handles live.
        checked("order two streams", unsafe { api::cuStreamWaitEvent(launch.stream, event, 0) })
    }

    fn launch_count(&self) -> Option<u64> {
        (self.is_owned && Recording::current().is_none()).then(|| self.launches.load(Acquire))
    }

    fn is_capturing(&self) -> bool {
        // SAFETY: the stream lives.
        !self.is_owned && unsafe { is_capturing(self.handle.0) }
    }
}

/// # Safety
/// `stream` is null or lives.
#[inline]
pub(super) unsafe fn is_capturing(stream: CUstream) -> bool {
    // CUDA cannot capture the default stream.
    !stream.is_null()
        // SAFETY: the caller's, and the call writes the status.
        && unsafe { obtain("query a stream", |status| api::cuStreamIsCapturing(stream, status)) }
            .is_ok_and(|status| status != api::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// CUDA reads pinned memory after a copy call has returned, and ordinary memory before.
fn is_pinned(address: u64) -> bool {
    let mut flags = 0;
    // SAFETY: the call only looks the address up, and fails for memory that it did not pin.
    unsafe { api::cuMemHostGetFlags(&mut flags, address as *mut _) == CUresult::CUDA_SUCCESS }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        if self.is_owned {
            let _current = self.context.make_current();
            // SAFETY: made in `new`. Queued work still finishes.
            unsafe { api::cuStreamDestroy_v2(self.handle.0) };
        }
    }
}

pub(crate) struct CudaEvent {
    pub(super) handle: Handle<CUevent>,
    context: Arc<Context>,
}

impl CudaEvent {
    pub(super) fn new(context: &Arc<Context>, flags: CUevent_flags) -> Result<Self> {
        let _current = context.make_current()?;
        // SAFETY: the context is current, and the call writes the handle.
        let handle = unsafe { obtain("make an event", |handle| api::cuEventCreate(handle, flags as u32)) }?;
        Ok(Self { handle: Handle(handle), context: Arc::clone(context) })
    }

    fn handle_of(event: &dyn DeviceEvent) -> Result<CUevent> {
        let event = (event as &dyn Any).downcast_ref::<Self>();
        Ok(event.ok_or_else(|| error!(Invalid, "the event is not CUDA's"))?.handle.0)
    }

    /// The seconds from `earlier` to this event. Both are timed events, and done.
    pub(crate) fn seconds_since(&self, earlier: &Self) -> Result<f64> {
        let (_current, elapsed) = (self.context.make_current()?, api::driver()?.cuEventElapsedTime);
        // SAFETY: both handles live, and the call writes the time.
        let milliseconds =
            unsafe { obtain("time two events", |time| elapsed(time, earlier.handle.0, self.handle.0)) }?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl DeviceEvent for CudaEvent {
    fn is_done(&self) -> Result<bool> {
        let _current = self.context.make_current()?;
        // SAFETY: the event lives.
        is_finished(unsafe { api::cuEventQuery(self.handle.0) })
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        let _current = self.context.make_current();
        // SAFETY: made in `new`. Streams that wait for it are not disturbed.
        unsafe { api::cuEventDestroy_v2(self.handle.0) };
    }
}
