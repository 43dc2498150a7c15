//! What a kind of hardware supplies. CUDA implements these traits, and so can other crates.

use std::any::Any;
use std::sync::Arc;

use crate::error::Result;

/// One accelerator. Its addresses are opaque to the host, apart from adding byte offsets.
///
/// # Safety
/// Safe code reads and writes tensors through it, so it keeps the promises that its methods make,
/// and so do its streams and events. Allocations do not overlap, and are aligned to 64 bytes.
pub unsafe trait Device: Any + Send + Sync {
    /// The stream that compute runs on; the same one on every call.
    fn calc_stream(&self) -> Arc<dyn DeviceStream>;

    /// Makes a stream that is not ordered with any other.
    fn create_stream(&self) -> Result<Arc<dyn DeviceStream>>;

    /// Makes an event. Until it is recorded it counts as done.
    fn create_event(&self) -> Result<Box<dyn DeviceEvent>>;

    /// Returns the address of `bytes` (never 0) for work queued on the calc stream from now on.
    fn allocate(&self, bytes: usize) -> Result<u64>;

    /// Gives memory back, without blocking. Work that the calc stream has queued, or waits for, may
    /// still use it, so it must stay valid for that work.
    ///
    /// # Safety
    /// `address` and `bytes` are those of one call to [`Device::allocate`], and are freed once.
    unsafe fn free(&self, address: u64, bytes: usize);

    /// Takes the error that finished work has left behind, if any. Called after each wait.
    fn take_error(&self) -> Result<()> {
        Ok(())
    }
}

/// Which ends of a copy are host pointers. There will be no other kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyDirection {
    /// From the host. The source must have been read when the call returns.
    Upload,
    /// To the host. The destination must have been written when the call returns.
    Download,
    /// Within the device.
    Within,
}

/// An in-order queue of device work.
pub trait DeviceStream: Any + Send + Sync {
    /// Copies `bytes` (never 0) after the work queued so far.
    ///
    /// # Safety
    /// Both ranges are valid, lie where `direction` says, and do not overlap.
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, direction: CopyDirection) -> Result<()>;

    /// Makes `event` stand for the work queued so far.
    fn record(&self, event: &dyn DeviceEvent) -> Result<()>;

    /// Holds later work back until what `event` now stands for is done. Does not block the host.
    fn wait(&self, event: &dyn DeviceEvent) -> Result<()>;

    /// A number that grows after any work or wait is queued, if the stream can know that. While it
    /// stays the same, the last event that was recorded is used again instead of a new one.
    fn launch_count(&self) -> Option<u64> {
        None
    }

    /// Whether its owner is capturing a graph, so that queued work is recorded and does not run.
    #[doc(hidden)]
    fn is_capturing(&self) -> bool {
        false
    }
}

/// A point in a stream.
pub trait DeviceEvent: Any + Send + Sync {
    /// Whether the work before that point is done. Does not block.
    fn is_done(&self) -> Result<bool>;
}
