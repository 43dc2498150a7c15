//! The legacy path: a table of communicators by ring and device.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{RingSpec, Runtime};
use crate::comm::Communicator;
use crate::device::{Place, Stream};
use crate::error::{Result, ensure};

pub(crate) struct LegacyComm {
    pub(crate) communicator: Communicator,
    pub(crate) stream: Stream,
}

/// By ring id and device index.
pub(super) type LegacyComms = BTreeMap<(u32, u32), Arc<LegacyComm>>;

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
        self.0.unique_id(size)
    }

    /// Joins a ring as member `rank`, as `c_comm_init` does. Returns once all members have.
    /// An id that no rank of this job has made is refused.
    pub fn create_comm(&self, id: &[u8], ring_id: u32, rank: usize, size: usize) -> Result<()> {
        self.create(id, ring_id, &RingSpec::unlisted(format!("ring {ring_id}"), rank, size))
    }

    pub(crate) fn create(&self, id: &[u8], ring_id: u32, spec: &RingSpec<'_>) -> Result<()> {
        ensure!(!self.has(ring_id), "the legacy table already has ring {ring_id} on {}", self.0.place());
        let communicator = self.0.connect(id, spec)?;
        let stream = communicator.calc.sibling();
        self.0.legacy.borrow_mut().insert(self.key(ring_id), Arc::new(LegacyComm { communicator, stream }));
        Ok(())
    }

    /// Whether the table has the ring.
    pub fn has(&self, ring_id: u32) -> bool {
        self.find(ring_id).is_some()
    }

    #[inline]
    pub(super) fn find(&self, ring_id: u32) -> Option<Arc<LegacyComm>> {
        self.0.legacy.borrow().get(&self.key(ring_id)).cloned()
    }

    /// Where else the table has a ring that the current place lacks.
    pub(super) fn other_place(&self, ring_id: u32) -> Option<Place> {
        let comms = self.0.legacy.borrow();
        comms.range((ring_id, 0)..=(ring_id, u32::MAX)).next().map(|(_, comm)| comm.stream.place())
    }

    /// Removes a ring, and says whether there was one.
    pub fn release(&self, ring_id: u32) -> bool {
        let removed = self.0.legacy.borrow_mut().remove(&self.key(ring_id));
        removed.is_some()
    }
}
