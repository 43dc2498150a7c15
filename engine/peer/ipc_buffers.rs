//! The GPU memory of a ring's slots: getting it at first use, and giving it back when that is safe.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{mem, thread};

use super::counters::{Counters, Direction};
use crate::device::cuda::{CudaDevice, IpcMemory};
use crate::device::lock;
use crate::engine::Call;
use crate::error::Result;

/// How long a runtime that ends waits for its peers to close its memory.
const CLOSE_LIMIT: Duration = Duration::from_millis(200);

/// The slots that one member of a ring has allocated or opened.
pub(super) struct IpcBuffers {
    memory: HashMap<Option<Direction>, IpcMemory>,
    counters: Arc<Counters>,
    pending_frees: Arc<PendingFrees>,
}

impl IpcBuffers {
    pub(super) fn new(counters: &Arc<Counters>, pending_frees: &Arc<PendingFrees>) -> Self {
        Self {
            memory: HashMap::new(),
            counters: Arc::clone(counters),
            pending_frees: Arc::clone(pending_frees),
        }
    }

    /// The address of a channel's slots, or without a channel of the collectives' slots. Whoever needs
    /// them first allocates them, so nobody waits for a rank that has yet to make its call.
    pub(super) fn obtain(
        &mut self,
        call: &Call<'_>,
        channel: Option<Direction>,
        bytes: usize,
    ) -> Result<u64> {
        if let Some(memory) = self.memory.get(&channel) {
            return Ok(memory.address);
        }
        let (gpu, export) = (CudaDevice::behind(call.stream)?, self.counters.export(channel));
        let memory = if export.claimed.swap(1, AcqRel) == 0 {
            let (memory, handle) = gpu.allocate_ipc(bytes)?;
            export.handle.iter().zip(handle).for_each(|(word, value)| word.store(value, Relaxed));
            export.ready.store(1, Release);
            memory
        } else {
            call.wait(|| Ok(export.ready.load(Acquire) != 0))?;
            gpu.open_ipc(export.handle.each_ref().map(|word| word.load(Relaxed)))?
        };
        Ok(self.memory.entry(channel).or_insert(memory).address)
    }
}

impl Drop for IpcBuffers {
    fn drop(&mut self) {
        let memory = self.memory.drain().map(|(_, memory)| memory).collect();
        lock(&self.pending_frees.0).push(EndedRing {
            memory,
            has_closed: false,
            counters: Arc::clone(&self.counters),
        });
    }
}

/// The slots of a runtime's ended rings.
///
/// Freeing them stops the process's launches until its streams are idle, and one of those may
/// wait for a peer that waits for such a launch. So they stay until no call is in flight.
#[derive(Default)]
pub(super) struct PendingFrees(Mutex<Vec<EndedRing>>);

struct EndedRing {
    memory: Vec<IpcMemory>,
    has_closed: bool,
    counters: Arc<Counters>,
}

impl PendingFrees {
    /// Closes the peers' memory, and frees what they have all closed. Returns whether nothing is left.
    pub(super) fn free_closed(&self) -> bool {
        let mut rings = lock(&self.0);
        rings.retain_mut(|EndedRing { memory, has_closed, counters }| {
            let closed = &counters.header().closed;
            if !mem::replace(has_closed, true) {
                memory.retain(|memory| memory.is_owned);
                closed.fetch_add(1, AcqRel);
            }
            !memory.is_empty() && (closed.load(Acquire) as usize) < counters.size
        });
        rings.is_empty()
    }
}

impl Drop for PendingFrees {
    fn drop(&mut self) {
        let start = Instant::now();
        while !self.free_closed() && start.elapsed() < CLOSE_LIMIT {
            thread::sleep(CLOSE_LIMIT / 200);
        }
        lock(&self.0).drain(..).flat_map(|ring| ring.memory).for_each(IpcMemory::leak);
    }
}
