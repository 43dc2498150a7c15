use super::{Allocator, AllocatorKind, Place, Stream};

/// A stream with the allocators of its place. It holds no workspace, handle, thread or buffer.
pub struct DeviceContext {
    stream: Stream,
    allocators: [Allocator; AllocatorKind::ALL.len()],
}

impl DeviceContext {
    pub(crate) fn new(stream: Stream) -> Self {
        Self { allocators: AllocatorKind::ALL.map(|kind| stream.allocator(kind)), stream }
    }

    /// Where its work runs.
    pub fn place(&self) -> Place {
        self.stream.place()
    }

    /// Its stream.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// One of its five allocators.
    pub fn allocator(&self, kind: AllocatorKind) -> &Allocator {
        &self.allocators[kind as usize]
    }
}
