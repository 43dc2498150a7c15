//! Allocators, and the memory that they hand out.

use std::alloc::{self, Layout};
use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapRaw};

use super::cuda::{CudaDevice, Pinned};
use super::{Device, Epoch, Place, release};
use crate::error::{Result, ensure, error};

/// Host buffers start on a cache line.
const ALIGNMENT: usize = 64;
/// From this size on, host buffers are mapped, so that pages are zeroed only when touched.
const MAPPED_FROM: usize = 256 << 10;
/// Linux starts a mapping on a huge page only if its length is a multiple of this.
const HUGE_PAGE: usize = 2 << 20;

/// The five allocators of a [`DeviceContext`](super::DeviceContext).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AllocatorKind {
    /// Memory on the context's place.
    Device,
    /// Ordinary host memory.
    Host,
    /// Empty tensors on the context's place, which hold no memory.
    Zero,
    /// Empty tensors on the host.
    HostZero,
    /// Host memory that a GPU reaches directly; ordinary host memory on other places.
    Pinned,
}

impl AllocatorKind {
    pub(super) const ALL: [Self; 5] = [Self::Device, Self::Host, Self::Zero, Self::HostZero, Self::Pinned];
}

/// Host memory other than the process's own.
pub(crate) trait HostSource: Send + Sync {
    /// Zeroed pages, or none if ordinary memory serves a buffer of this size as well.
    fn take(&self, bytes: usize) -> Result<Option<Box<dyn HostPages>>>;
}

/// What a [`HostSource`] hands out, until it is dropped.
pub(crate) trait HostPages: Send + Sync {
    fn start(&self) -> *mut u8;
}

/// A source of memory for [`Tensor::zeros_in`](crate::Tensor::zeros_in).
#[derive(Clone)]
pub struct Allocator {
    kind: AllocatorKind,
    place: Place,
    device: Option<Arc<dyn Device>>,
    source: Option<Arc<dyn HostSource>>,
}

impl Allocator {
    pub(crate) const HOST: Self =
        Self { kind: AllocatorKind::Host, place: Place::Cpu, device: None, source: None };

    pub(crate) fn drawing_on(source: Arc<dyn HostSource>) -> Self {
        Self { source: Some(source), ..Self::HOST }
    }

    pub(super) fn new(kind: AllocatorKind, place: Place, device: Option<Arc<dyn Device>>) -> Self {
        let on_device = matches!(kind, AllocatorKind::Device | AllocatorKind::Zero);
        Self { kind, place: if on_device { place } else { Place::Cpu }, device, source: None }
    }

    /// Where its memory lies.
    #[inline]
    pub fn place(&self) -> Place {
        self.place
    }

    /// The device that holds its memory, unless the host does.
    pub(crate) fn device(&self) -> Option<&Arc<dyn Device>> {
        self.device.as_ref().filter(|_| self.place != Place::Cpu)
    }

    /// Host memory comes zeroed; device memory holds anything.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Memory> {
        if bytes == 0 {
            return Ok(Memory::NONE);
        }
        let empty_only = matches!(self.kind, AllocatorKind::Zero | AllocatorKind::HostZero);
        ensure!(!empty_only, "a zero-size allocator cannot give {bytes} bytes");
        if let Some(device) = self.device() {
            let (place, epoch, address) = (self.place, Epoch::now(), device.allocate(bytes)?);
            let allocation = DeviceAllocation { device: Arc::clone(device), place, epoch, address, bytes };
            return Ok(Memory {
                start: address as *mut u8,
                bytes,
                owner: Owner::Device(Box::new(allocation)),
            });
        }
        if let Some(pages) = self.source.as_ref().map_or(Ok(None), |source| source.take(bytes))? {
            return Ok(Memory { start: pages.start(), bytes, owner: Owner::Source { _pages: pages } });
        }
        match self.device.as_ref().and_then(CudaDevice::of) {
            Some(gpu) if self.kind == AllocatorKind::Pinned => {
                let pinned = gpu.allocate_pinned(bytes)?;
                Ok(Memory { start: pinned.start(), bytes, owner: Owner::Pinned { _pages: pinned } })
            }
            _ => Memory::on_host(bytes)
                .ok_or_else(|| error!(OutOfMemory, "out of memory: cannot allocate {bytes} bytes")),
        }
    }
}

/// An owned buffer on any place.
pub(crate) struct Memory {
    start: *mut u8,
    bytes: usize,
    owner: Owner,
}

enum Owner {
    Nobody,
    Heap(Layout),
    Mapping { _pages: MmapRaw },
    Pinned { _pages: Pinned },
    Source { _pages: Box<dyn HostPages> },
    Device(Box<DeviceAllocation>),
    Shared(Arc<Memory>),
}

struct DeviceAllocation {
    device: Arc<dyn Device>,
    place: Place,
    epoch: Epoch,
    address: u64,
    bytes: usize,
}

impl Drop for DeviceAllocation {
    fn drop(&mut self) {
        // SAFETY: this address and size came from this device, and are freed only here.
        unsafe { self.device.free(self.address, self.bytes) }
    }
}

// SAFETY: the buffer is owned, like a `Vec<u8>`, and every owner can free it from any thread.
unsafe impl Send for Memory {}
// SAFETY: a shared reference gives out only the address.
unsafe impl Sync for Memory {}

impl Memory {
    pub(crate) const NONE: Self =
        Self { start: std::ptr::without_provenance_mut(ALIGNMENT), bytes: 0, owner: Owner::Nobody };

    fn on_host(bytes: usize) -> Option<Self> {
        if bytes >= MAPPED_FROM {
            let mapped = if bytes < HUGE_PAGE { bytes } else { bytes.checked_next_multiple_of(HUGE_PAGE)? };
            let pages = MmapRaw::from(MmapMut::map_anon(mapped).ok()?);
            // Only a hint: a kernel without huge pages refuses it. A last one must be at least half full.
            let advised = if mapped - bytes > HUGE_PAGE / 2 { mapped - HUGE_PAGE } else { mapped };
            let _ = pages.advise_range(Advice::HugePage, 0, advised);
            return Some(Self { start: pages.as_mut_ptr(), bytes, owner: Owner::Mapping { _pages: pages } });
        }
        let layout = Layout::from_size_align(bytes, ALIGNMENT).ok()?;
        // SAFETY: the only caller has dealt with size 0.
        let start = unsafe { alloc::alloc_zeroed(layout) };
        (!start.is_null()).then(|| Self { start, bytes, owner: Owner::Heap(layout) })
    }

    /// Another handle on `bytes` of this buffer from `offset` on. The buffer lives as long as any handle.
    pub(crate) fn part(&mut self, offset: usize, bytes: usize) -> Result<Self> {
        ensure!(offset.saturating_add(bytes) <= self.bytes, "a view lies outside its buffer");
        let (start, len) = (self.start, self.bytes);
        let whole = match &self.owner {
            Owner::Shared(whole) => Arc::clone(whole),
            _ => Arc::new(std::mem::replace(self, Self::NONE)),
        };
        *self = Self { start, bytes: len, owner: Owner::Shared(Arc::clone(&whole)) };
        Ok(Self { start: start.wrapping_add(offset), bytes, owner: Owner::Shared(whole) })
    }

    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        matches!(self.owner, Owner::Shared(_))
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.owner, Owner::Nobody) {
            // SAFETY: allocated with this layout in `on_host`.
            Owner::Heap(layout) => unsafe { alloc::dealloc(self.start, layout) },
            Owner::Device(allocation) => release(allocation.place, allocation.epoch, allocation),
            Owner::Nobody
            | Owner::Shared(_)
            | Owner::Mapping { .. }
            | Owner::Pinned { .. }
            | Owner::Source { .. } => {}
        }
    }
}
