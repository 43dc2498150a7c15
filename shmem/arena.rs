//! A rank's memory for tensors that the other ranks of its host can reach.
//!
//! It grows in chunks of the job's file, which a peer maps whole. No address is handed out twice.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Weak};

use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap_anonymous, mremap_fixed};

use super::{Mapping, SharedFile};
use crate::device::{HostPages, HostSource, lock};
use crate::error::Result;

/// The least address space in a chunk. Only live tensors take memory.
const CHUNK_BYTES: usize = 256 << 20;

pub(crate) struct Arena {
    file: Arc<SharedFile>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    chunks: Vec<Weak<Chunk>>,
    /// The chunk that is being filled.
    current: Option<Arc<Chunk>>,
    filled: usize,
    /// Set once some pages have been withdrawn. No buffer is shared with peers afterwards.
    is_closed: bool,
}

struct Chunk {
    offset: u64,
    bytes: usize,
    mapping: Mapping,
}

impl Chunk {
    fn locate(&self, address: u64, bytes: usize) -> Option<Location> {
        let offset = (address as usize).checked_sub(self.mapping.range(0, 0).addr())?;
        (offset + bytes <= self.bytes).then_some(Location {
            chunk: self.offset,
            chunk_bytes: self.bytes,
            offset,
        })
    }
}

/// Where a buffer lies, in terms that any rank of the host can use. The default is nowhere.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub(crate) struct Location {
    /// The chunk's offset in the job's file.
    pub(crate) chunk: u64,
    pub(crate) chunk_bytes: usize,
    /// Within the chunk.
    pub(crate) offset: usize,
}

impl Arena {
    /// Smaller messages are staged faster than peers can map the buffers.
    pub(crate) const WORTHWHILE: usize = 32 << 10;

    pub(crate) fn new(file: &Arc<SharedFile>) -> Arc<Self> {
        Arc::new(Self { file: Arc::clone(file), state: Mutex::default() })
    }

    pub(crate) fn locate(&self, address: u64, bytes: usize) -> Option<Location> {
        let state = lock(&self.state);
        state
            .chunks
            .iter()
            .filter(|_| !state.is_closed)
            .filter_map(Weak::upgrade)
            .find_map(|chunk| chunk.locate(address, bytes))
    }

    /// Puts a private copy in the place of a buffer, so that no peer can write it any more.
    pub(crate) fn withdraw(&self, address: u64, bytes: usize) {
        let mut state = lock(&self.state);
        let holds = |chunk: Arc<Chunk>| chunk.locate(address, bytes).is_some();
        if bytes == 0 || !state.chunks.iter().filter_map(Weak::upgrade).any(holds) {
            return;
        }
        state.is_closed = true;
        let page = rustix::param::page_size();
        let start = address as usize / page * page;
        let (pages, len) = (start as *mut c_void, (address as usize + bytes).next_multiple_of(page) - start);
        // SAFETY: these are whole pages of a live tensor, and they keep their address and contents.
        unsafe {
            if let Ok(copy) =
                mmap_anonymous(null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)
            {
                copy.copy_from_nonoverlapping(pages, len);
                let _ = mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, pages);
            }
        }
    }

    fn add_chunk(&self, state: &mut State, bytes: usize) -> Result<Arc<Chunk>> {
        let offset = self.file.reserve(bytes)?;
        let chunk = Arc::new(Chunk { offset, bytes, mapping: self.file.map(offset, bytes)? });
        state.chunks.retain(|chunk| chunk.strong_count() > 0);
        state.chunks.push(Arc::downgrade(&chunk));
        (state.current, state.filled) = (Some(Arc::clone(&chunk)), 0);
        Ok(chunk)
    }
}

impl HostSource for Arena {
    fn take(&self, bytes: usize) -> Result<Option<Box<dyn HostPages>>> {
        if bytes < Self::WORTHWHILE {
            return Ok(None);
        }
        let (bytes, mut state) = (bytes.next_multiple_of(rustix::param::page_size()), lock(&self.state));
        let chunk = match state.current.clone() {
            Some(chunk) if bytes <= chunk.bytes - state.filled => chunk,
            _ => self.add_chunk(&mut state, bytes.max(CHUNK_BYTES))?,
        };
        let pages = Pages { chunk, offset: state.filled, bytes };
        state.filled += bytes;
        pages.chunk.mapping.commit(pages.offset, bytes)?;
        Ok(Some(Box::new(pages)))
    }
}

struct Pages {
    chunk: Arc<Chunk>,
    offset: usize,
    bytes: usize,
}

impl HostPages for Pages {
    fn start(&self) -> *mut u8 {
        self.chunk.mapping.range(self.offset, self.bytes)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.chunk.mapping.release(self.offset, self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_withdrawn_buffer_keeps_its_contents_and_is_out_of_a_peers_reach() {
        const BYTES: usize = Arena::WORTHWHILE;
        let file = SharedFile::create().unwrap();
        let arena = Arena::new(&file);
        let pages = [(); 2].map(|()| arena.take(BYTES).unwrap().unwrap());
        let address = pages[1].start() as u64 + 8;
        let Location { chunk, chunk_bytes, offset } = arena.locate(address, BYTES - 16).unwrap();
        let peer = file.map(chunk, chunk_bytes).unwrap();
        // SAFETY: both are the addresses of a live buffer, which only this thread uses.
        let after_peer_writes = |value| unsafe {
            peer.range(offset, BYTES - 16).write_bytes(value, BYTES - 16);
            [0, 8, BYTES - 9].map(|index| pages[1].start().add(index).read_volatile())
        };
        assert_eq!(after_peer_writes(1), [0, 1, 1]);
        arena.withdraw(address, BYTES - 16);
        assert_eq!(after_peer_writes(2), [0, 1, 1]);
        assert!(arena.locate(address, 1).is_none());
    }
}
