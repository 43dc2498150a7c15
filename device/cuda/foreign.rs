//! Follows another library's streams on a GPU, with no stream or memory of our own.

use std::sync::Arc;

use super::api::{CUevent_flags, CUstream};
use super::driver::Context;
use super::{CudaEvent, CudaStream, RelaxedCapture};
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
    /// `handle` is 0 or a stream of this GPU, which lives while the result does.
    pub(crate) unsafe fn stream(&self, handle: usize) -> CudaStream {
        CudaStream::wrap(&self.0, handle as CUstream, false)
    }
}
