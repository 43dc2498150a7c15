//! A rank's memory for tensors that the other ranks of its host can reach.
//!
//! It grows in chunks of the job's file, which a peer maps whole. No address is handed out twice,
//! so a peer that is still writing after a failed call cannot harm a later tensor.

use std::sync::{Arc, Mutex, Weak};

use super::{JobFile, Mapping};
use crate::device::{HostPages, HostSource, lock};
use crate::error::Result;

/// The least address space in a chunk. Only live tensors take memory.
const CHUNK_BYTES: usize = 256 << 20;

pub(crate) struct Arena {
    file: Arc<JobFile>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    chunks: Vec<Weak<Chunk>>,
    /// The chunk that is being filled.
    current: Option<Arc<Chunk>>,
    filled: usize,
}

struct Chunk {
    offset: u64,
    bytes: usize,
    mapping: Mapping,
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
    /// Smaller messages are staged faster than buffers are lent.
    pub(crate) const WORTHWHILE: usize = 32 << 10;

    pub(super) fn new(file: &Arc<JobFile>) -> Arc<Self> {
        Arc::new(Self { file: Arc::clone(file), state: Mutex::default() })
    }

    pub(crate) fn locate(&self, address: u64, bytes: usize) -> Option<Location> {
        lock(&self.state).chunks.iter().filter_map(Weak::upgrade).find_map(|chunk| {
            let offset = (address as usize).checked_sub(chunk.mapping.range(0, 0).addr())?;
            let location = Location { chunk: chunk.offset, chunk_bytes: chunk.bytes, offset };
            (offset + bytes <= chunk.bytes).then_some(location)
        })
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
