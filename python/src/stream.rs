//! Keeping a runtime's work on a GPU in the order of the caller's stream.

use std::sync::OnceLock;

use pyo3::{Py, PyAny};
use ringops::internal::{follow_cuda_stream, return_cuda_memory};
use ringops::{Result, Runtime, Stream};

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
    /// `owner` belongs to a tensor that the runtime is about to use.
    pub fn precede(self, runtime: &Runtime, owner: &TensorOwner) -> Result<()> {
        // SAFETY: as promised to `new`.
        let calc = unsafe { follow_cuda_stream(runtime, self.0) }?;
        owner.streams.get_or_init(|| (calc, self));
        Ok(())
    }
}

/// Keeps another library's tensor allocated: past its own drop, if a failed call may still use it.
pub struct TensorOwner {
    object: Option<Py<PyAny>>,
    /// The calc stream that has used the tensor, and the library's stream.
    streams: OnceLock<(Stream, CallerStream)>,
}

impl TensorOwner {
    pub fn new(object: Py<PyAny>) -> Self {
        Self { object: Some(object), streams: OnceLock::new() }
    }
}

impl Drop for TensorOwner {
    fn drop(&mut self) {
        if let Some((calc, theirs)) = self.streams.get() {
            // SAFETY: as promised to `CallerStream::new`.
            unsafe { return_cuda_memory(calc, theirs.0, self.object.take()) }
        }
    }
}
