//! The legacy path: a table of communicators by ring and device.

#![forbid(unsafe_code)]

use super::Runtime;
use crate::comm::{CommHandle, RingSpec};
use crate::device::{Place, lock};
use crate::error::{Result, ensure};

/// The table that serves rings while `FLAGS_dynamic_static_unified_comm` is off.
///
/// A ring's first member makes an id, the caller passes it round, and every member creates its
/// communicator from it. All calls concern the runtime's current place.
#[derive(Clone, Copy)]
pub struct LegacyTable<'rt>(pub(super) &'rt Runtime);

impl LegacyTable<'_> {
    fn key(&self, ring_id: u32) -> (u32, u32) {
        (ring_id, self.0.place().index())
    }

    /// Makes the id for one new ring of `size` ranks, as `c_gen_nccl_id` does.
    pub fn unique_id(&self, size: usize) -> Result<Vec<u8>> {
        self.0.unique_id(&*self.0.backend, size)
    }

    /// Joins a ring as member `rank`, as `c_comm_init` does. Returns once all members have.
    /// An id that no rank of this job has made is refused.
    pub fn create_comm(&self, id: &[u8], ring_id: u32, rank: usize, size: usize) -> Result<()> {
        self.create(id, ring_id, &RingSpec::unlisted(format!("ring {ring_id}"), rank, size))
    }

    pub(crate) fn create(&self, id: &[u8], ring_id: u32, spec: &RingSpec<'_>) -> Result<()> {
        ensure!(!self.has(ring_id), "the legacy table already has ring {ring_id} on {}", self.0.place());
        let calc = self.0.calc_stream();
        let handle =
            CommHandle::new(self.0.connect(&*self.0.backend, calc.clone(), id, spec)?, calc.sibling(), None);
        let _replaced = lock(&self.0.rings).legacy.insert(self.key(ring_id), handle);
        Ok(())
    }

    /// Whether the table has the ring.
    pub fn has(&self, ring_id: u32) -> bool {
        lock(&self.0.rings).legacy.contains_key(&self.key(ring_id))
    }

    /// Where else the table has a ring that the current place lacks.
    pub(super) fn other_place(&self, ring_id: u32) -> Option<Place> {
        let rings = lock(&self.0.rings);
        rings
            .legacy
            .range((ring_id, 0)..=(ring_id, u32::MAX))
            .next()
            .map(|(_, handle)| handle.calc_stream().place())
    }

    /// Removes a ring, and says whether there was one.
    pub fn release(&self, ring_id: u32) -> bool {
        let removed = lock(&self.0.rings).legacy.remove(&self.key(ring_id));
        removed.is_some()
    }
}
