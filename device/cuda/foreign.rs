//! Follows another library's streams on a GPU, with no stream or memory of our own.

use std::sync::Arc;

use super::api::{self, CUevent_flags, CUresult, CUstream};
use super::driver::Context;
use super::stream::is_capturing;
use super::{CudaEvent, RelaxedCapture};
use crate::error::Result;

pub(crate) struct ForeignGpu(Arc<Context>);

impl ForeignGpu {
    pub(crate) fn open(index: u32) -> Result<Self> {
        Context::retain(index).map(Self)
    }

    pub(crate) fn create_event(&self) -> Result<CudaEvent> {
        let _relaxed = RelaxedCapture::begin();
        CudaEvent::new(&self.0, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// # Safety
    /// `stream` is 0 or a live stream of this GPU.
    #[inline]
    pub(crate) unsafe fn is_capturing(&self, stream: usize) -> bool {
        // SAFETY: the caller's.
        unsafe { is_capturing(stream as CUstream) }
    }

    /// Records one of this GPU's events on `stream`, and says whether that worked.
    ///
    /// # Safety
    /// As for [`Self::is_capturing`].
    #[inline]
    pub(crate) unsafe fn record(&self, event: &CudaEvent, stream: usize) -> bool {
        let Ok(_current) = self.0.make_current() else { return false };
        // SAFETY: both handles live.
        unsafe { api::cuEventRecord(event.handle.0, stream as CUstream) == CUresult::CUDA_SUCCESS }
    }
}
