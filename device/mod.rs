//! Where tensors live and work is queued: places, memory, streams and events.

mod allocator;
mod context;
pub(crate) mod cuda;
mod event;
mod host_queue;
mod place;
mod quarantine;
mod stream;
mod vendor;

pub use allocator::{Allocator, AllocatorKind};
pub(crate) use allocator::{HostPages, HostSource, Memory};
pub use context::DeviceContext;
pub(crate) use event::Event;
pub(crate) use host_queue::{HostCallback, HostQueue};
pub use place::Place;
pub(crate) use quarantine::{Epoch, Quarantine, release};
pub use stream::Stream;
pub use vendor::{CopyDirection, Device, DeviceEvent, DeviceStream};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose data stays consistent even if a holder panicked.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
