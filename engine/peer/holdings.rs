//! The GPU memory of a ring's slots: getting it at first use, and giving it back when that is safe.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{mem, thread};

use super::counters::{Counters, Direction};
use crate::device::cuda::{CudaDevice, SharedMemory};
use crate::device::lock;
use crate::engine::Call;
use crate::error::Result;

/// How long a runtime that ends waits for its peers to close its memory.
const PATIENCE: Duration = Duration::from_millis(200);

/// The slots that one member of a ring has allocated or opened.
pub(super) struct Holdings {
    memory: HashMap<Option<Direction>, SharedMemory>,
    counters: Arc<Counters>,
    leftovers: Arc<Leftovers>,
}

impl Holdings {
    pub(super) fn new(counters: &Arc<Counters>, leftovers: &Arc<Leftovers>) -> Self {
        Self { memory: HashMap::new(), counters: Arc::clone(counters), leftovers: Arc::clone(leftovers) }
    }

    /// The address of a channel's slots, or else of the collectives'. Whoever needs them first
    /// allocates them, so nobody waits for a rank that has yet to make its call.
    pub(super) fn obtain(
        &mut self,
        call: &Call<'_>,
        channel: Option<Direction>,
        bytes: usize,
    ) -> Result<u64> {
        if let Some(memory) = self.memory.get(&channel) {
            return Ok(memory.address);
        }
        let (gpu, posting) = (CudaDevice::behind(call.stream)?, self.counters.posting(channel));
        let memory = if posting.claimed.swap(1, AcqRel) == 0 {
            let (memory, handle) = gpu.allocate_shared(bytes)?;
            posting.handle.iter().zip(handle).for_each(|(word, value)| word.store(value, Relaxed));
            posting.ready.store(1, Release);
            memory
        } else {
            call.wait(|| Ok(posting.ready.load(Acquire) != 0))?;
            gpu.open_shared(posting.handle.each_ref().map(|word| word.load(Relaxed)))?
        };
        Ok(self.memory.entry(channel).or_insert(memory).address)
    }
}

impl Drop for Holdings {
    fn drop(&mut self) {
        let memory = self.memory.drain().map(|(_, memory)| memory).collect();
        lock(&self.leftovers.0).push(Leftover {
            memory,
            has_closed: false,
            counters: Arc::clone(&self.counters),
        });
    }
}

/// What a runtime's ended rings still hold.
///
/// Giving it back stops the process's launches until its streams are idle, and one of those may
/// wait for a peer that waits for such a launch. So it stays until no call is in flight.
#[derive(Default)]
pub(super) struct Leftovers(Mutex<Vec<Leftover>>);

struct Leftover {
    memory: Vec<SharedMemory>,
    has_closed: bool,
    counters: Arc<Counters>,
}

impl Leftovers {
    /// Closes the peers' memory, and frees what they have all closed. Says whether that was all.
    pub(super) fn sweep(&self) -> bool {
        let mut rings = lock(&self.0);
        rings.retain_mut(|Leftover { memory, has_closed, counters }| {
            let closed = &counters.head().closed;
            if !mem::replace(has_closed, true) {
                memory.retain(|memory| memory.is_own);
                closed.fetch_add(1, AcqRel);
            }
            !memory.is_empty() && (closed.load(Acquire) as usize) < counters.size
        });
        rings.is_empty()
    }
}

impl Drop for Leftovers {
    fn drop(&mut self) {
        let start = Instant::now();
        while !self.sweep() && start.elapsed() < PATIENCE {
            thread::sleep(PATIENCE / 200);
        }
        lock(&self.0).drain(..).flat_map(|ring| ring.memory).for_each(SharedMemory::abandon);
    }
}
