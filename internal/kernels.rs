//! The local phases of the sampler, the losses and a PartialFC step, for a caller that has streams
//! of its own and makes the exchanges between ranks itself.

use std::sync::Arc;

pub use crate::device::Stream;
use crate::device::cuda::CudaDevice;
pub use crate::kernels::centres::{Descent, RowGradient, descend, normalise, normalise_grad};
pub use crate::kernels::loss::{
    ExtendedSummary, Extras, Keep, Kept, Loss, Margin, Shard as LossShard, Summary, Upstream, rescale,
    scratch_bytes,
};
pub use crate::kernels::sample::{Header, Sampler, Shard as SampleShard, describe};
use crate::{Place, Result};

/// The kernels of the CPU or of one GPU. They need no runtime, and allocate nothing on a GPU.
pub struct Kernels(Stream);

impl Kernels {
    /// Those of the GPU with this index, or else the CPU's.
    pub fn open(gpu: Option<u32>) -> Result<Self> {
        let Some(index) = gpu else { return Ok(Self(Stream::cpu())) };
        Ok(Self(Stream::calc(Place::Cuda(index), Arc::new(CudaDevice::open(index)?))))
    }

    /// The same kernels, launched on the caller's CUDA stream.
    ///
    /// # Safety
    /// `handle` is a stream of this GPU's primary context, and lives while the result is used.
    pub unsafe fn on(&self, handle: usize) -> Result<Self> {
        // SAFETY: the caller vouches for the handle.
        let theirs = unsafe { CudaDevice::behind(&self.0)?.borrow_stream(handle) };
        Ok(Self(self.0.sibling_on(Arc::new(theirs))))
    }

    /// What the functions of this module take.
    pub fn stream(&self) -> &Stream {
        &self.0
    }

    /// Whether [`Self::take_fault`] would fail. It does not wait for the GPU.
    pub fn has_fault(&self) -> bool {
        self.0.device().and_then(CudaDevice::of).is_some_and(|gpu| gpu.status.is_reported())
    }

    /// Fails, once, with the first fault that a kernel on the GPU has found in its data.
    pub fn take_fault(&self) -> Result<()> {
        self.0.device().map_or(Ok(()), |device| device.take_error())
    }
}
