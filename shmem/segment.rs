//! The one memory file that a job's ranks share, and the pieces that are mapped from it.
//!
//! It is a memfd: it has no name to leak, does not count against /dev/shm, and ends with the job.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, fstat, memfd_create};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use super::{EventCount, Receipt, Stamp};
use crate::error::{Error, Result, ensure, error};

/// Pieces start on a multiple of this, which every page size divides.
const GRANULE: u64 = 64 << 10;

/// Each host hands out offsets from a range this long, so a piece can have one offset on all hosts.
const HOST_RANGE: u64 = 1 << 52;

/// A type that can lie in memory that other processes write.
///
/// # Safety
/// It holds only atomics, so any bytes are a valid value and a shared reference allows writes.
pub(crate) unsafe trait Shareable: Sync {}
// SAFETY: atomic.
unsafe impl Shareable for AtomicU64 {}
// SAFETY: two atomics.
unsafe impl Shareable for EventCount {}
// SAFETY: two atomics.
unsafe impl Shareable for Stamp {}
// SAFETY: one atomic.
unsafe impl Shareable for Receipt {}

pub(crate) struct SharedFile {
    file: OwnedFd,
    /// Starts with the number of granules handed out.
    first: MmapRaw,
}

impl SharedFile {
    /// The offset of the first piece that is reserved.
    pub(crate) const START: u64 = GRANULE;

    /// What /proc shows as the target of its descriptor.
    #[cfg(feature = "cli")]
    pub(crate) const LINK: &str = "/memfd:ringops (deleted)";

    pub(crate) fn create() -> Result<Arc<Self>> {
        let file = memfd_create("ringops", MemfdFlags::CLOEXEC)
            .map_err(|cause| Error::io("make shared memory", cause))?;
        grow(&file, 1)?;
        Self::adopt(file)
    }

    /// Takes over the file that another rank made.
    pub(crate) fn adopt(file: OwnedFd) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { first: map(&file, 0, GRANULE as usize)?, file }))
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    fn handed_out(&self) -> &AtomicU64 {
        // SAFETY: the first page is committed, and holds just this counter.
        unsafe { &*self.first.as_ptr().cast::<AtomicU64>() }
    }

    /// Makes this the file of one of several hosts. Later pieces differ from any other host's, and
    /// theirs can be mapped here.
    pub(crate) fn partition(&self, host: usize, hosts: usize) -> Result<()> {
        self.handed_out().fetch_add(host as u64 * (HOST_RANGE / GRANULE), Ordering::Relaxed);
        grow(&self.file, hosts as u64 * HOST_RANGE)
    }

    /// Sets `bytes` of zeros aside and returns their offset. They cost memory only once committed,
    /// and are never handed out again.
    pub(crate) fn reserve(&self, bytes: usize) -> Result<u64> {
        let granules = (bytes as u64).div_ceil(GRANULE);
        let offset = Self::START + GRANULE * self.handed_out().fetch_add(granules, Ordering::Relaxed);
        grow(&self.file, offset + bytes as u64)?;
        Ok(offset)
    }

    /// Maps a piece that some rank has reserved.
    pub(crate) fn map(self: &Arc<Self>, offset: u64, bytes: usize) -> Result<Mapping> {
        let size =
            fstat(&self.file).map_err(|cause| Error::io("measure shared memory", cause))?.st_size as u64;
        let reserved = offset >= Self::START
            && offset.is_multiple_of(GRANULE)
            && offset.saturating_add(bytes as u64) <= size;
        ensure!(reserved, "the ring's id does not belong to this job");
        Ok(Mapping { pages: map(&self.file, offset, bytes)?, offset, file: Arc::clone(self) })
    }
}

fn map(file: &OwnedFd, offset: u64, bytes: usize) -> Result<MmapRaw> {
    let pages = MmapOptions::new().offset(offset).len(bytes).map_raw(file);
    pages.map_err(|cause| Error::io(format_args!("map {bytes} bytes of shared memory"), cause))
}

/// Unlike truncation, this never shrinks the file, so ranks may race.
fn grow(file: &OwnedFd, size: u64) -> Result<()> {
    // Past this limit, the kernel would end the process with SIGXFSZ.
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < size) {
        return Err(error!(
            OutOfMemory,
            "cannot grow shared memory to {size} bytes: the file size limit (ulimit -f) is {limit} bytes"
        ));
    }
    commit(file, size - 1, 1)
}

fn commit(file: &OwnedFd, offset: u64, bytes: usize) -> Result<()> {
    retry_on_intr(|| fallocate(file, FallocateFlags::empty(), offset, bytes as u64)).map_err(|cause| {
        match cause {
            Errno::NOSPC | Errno::NOMEM => {
                error!(OutOfMemory, "out of memory: cannot get {bytes} bytes of shared memory")
            }
            _ => Error::io("get shared memory", cause),
        }
    })
}

/// A piece of the job's file, in this process.
pub(crate) struct Mapping {
    pages: MmapRaw,
    offset: u64,
    file: Arc<SharedFile>,
}

impl Mapping {
    /// Backs a range with memory before its first use, so that a shortage is an error, not SIGBUS.
    pub(crate) fn commit(&self, offset: usize, bytes: usize) -> Result<()> {
        commit(&self.file.file, self.offset + offset as u64, bytes)
    }

    /// Commits `count` ranges that every rank needs. `done` counts them for all, so that no rank repeats
    /// another's work, nor waits for it.
    pub(crate) fn commit_together(
        &self,
        done: &AtomicU64,
        count: usize,
        range: impl Fn(usize) -> (usize, usize),
    ) -> Result<()> {
        while let index = done.load(Ordering::Acquire) as usize
            && index < count
        {
            let (offset, bytes) = range(index);
            self.commit(offset, bytes)?;
            done.fetch_max(index as u64 + 1, Ordering::Release);
        }
        Ok(())
    }

    /// Gives the memory of whole pages back. They read as zeros afterwards.
    pub(crate) fn release(&self, offset: usize, bytes: usize) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(&self.file.file, flags, self.offset + offset as u64, bytes as u64);
    }

    /// The address of `bytes` from `offset` on.
    #[inline]
    pub(crate) fn range(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset <= self.pages.len() && bytes <= self.pages.len() - offset);
        self.pages.as_mut_ptr().wrapping_add(offset)
    }

    #[inline]
    pub(crate) fn at<T: Shareable>(&self, offset: usize) -> &T {
        let value = self.range(offset, size_of::<T>()).cast::<T>();
        assert!(value.is_aligned());
        // SAFETY: in bounds and aligned, as checked; `Shareable` vouches for the contents.
        unsafe { &*value }
    }
}

/// A piece that a ring's members share. The last to drop it gives its memory back.
pub(crate) struct Region {
    mapping: Mapping,
    members: u32,
    is_member: bool,
}

#[repr(C, align(128))]
struct RegionHead {
    departed: AtomicU32,
}
// SAFETY: one atomic.
unsafe impl Shareable for RegionHead {}

impl Region {
    /// Where a region's own contents start.
    pub(crate) const HEAD: usize = size_of::<RegionHead>();

    /// Maps `bytes`, and commits the first `committed` of them.
    pub(crate) fn open(
        file: &Arc<SharedFile>,
        offset: u64,
        bytes: usize,
        committed: usize,
        members: usize,
    ) -> Result<Self> {
        let mapping = file.map(offset, bytes)?;
        mapping.commit(0, committed)?;
        Ok(Self { mapping, members: members as u32, is_member: true })
    }

    /// Makes this a mapping that does not count as one of the members'.
    pub(crate) fn set_observer(&mut self) {
        self.is_member = false;
    }

    /// Counts members that never map it, since they are on other hosts, as having dropped it.
    pub(crate) fn depart_for(&self, members: usize) {
        let members = members as u32;
        if self.at::<RegionHead>(0).departed.fetch_add(members, Ordering::AcqRel) + members == self.members {
            self.release(0, self.pages.len().next_multiple_of(GRANULE as usize));
        }
    }
}

impl std::ops::Deref for Region {
    type Target = Mapping;

    #[inline]
    fn deref(&self) -> &Mapping {
        &self.mapping
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.is_member {
            self.depart_for(1);
        }
    }
}
