//! Keeping a runtime's work on a GPU in the order of the caller's stream.

use ringops::internal::follow_cuda_stream;
use ringops::{Result, Runtime};

/// Another library's CUDA stream.
#[derive(Clone, Copy, PartialEq)]
pub struct CallerStream(usize);

impl CallerStream {
    /// # Safety
    /// `handle` is 0 or a `CUstream` that outlives this, such as torch's `Stream.cuda_stream`.
    pub unsafe fn new(handle: usize) -> Self {
        Self(handle)
    }

    /// Makes the calc stream's later work wait for this stream. The host does not wait.
    pub fn precede(self, runtime: &Runtime) -> Result<()> {
        // SAFETY: as promised to `new`.
        unsafe { follow_cuda_stream(runtime, self.0) }
    }
}
