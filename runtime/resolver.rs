//! Making rings and finding them. This is the only code that reads the flag.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::Runtime;
use super::manager::{Context, Key};
use crate::bootstrap::{PrefixStore, Store, TemporaryKey};
use crate::comm::{CommHandle, Communicator, Ring, RingSpec, check_position};
use crate::device::{Stream, lock};
use crate::engine::Backend;
use crate::error::{Error, Result, ensure, error, list};
use crate::flags::Flag;
use crate::monitor::{Label, Site};

const FLAG: Flag = Flag::DynamicStaticUnifiedComm;

/// Where a runtime keeps its rings. Ending a ring can block, so none is dropped under their lock.
#[derive(Default)]
pub(super) struct RingStores {
    /// The legacy table, by ring id and device index.
    pub(super) legacy: BTreeMap<(u32, u32), CommHandle>,
    /// The context manager.
    pub(super) contexts: BTreeMap<Key, Arc<Context>>,
    /// Process groups, by the ring id that they are registered for.
    pub(super) groups: BTreeMap<u32, CommHandle>,
}

impl Runtime {
    /// The ring with this id, for calls that finish before they return.
    ///
    /// A process group registered for the id wins. Otherwise `FLAGS_dynamic_static_unified_comm`
    /// chooses the context manager or the legacy table.
    pub fn ring(&self, ring_id: u32) -> Result<Ring<'static>> {
        self.resolve(ring_id, &Label::default()).map(Ring::blocking)
    }

    /// Ring 0. Unless it exists, it is made of all ranks, so all must call this.
    #[track_caller]
    pub fn world(&self) -> Result<Ring<'static>> {
        if !self.has_ring(0) {
            let _making = lock(&self.making_world);
            self.create_ring(0, &Vec::from_iter(0..self.size()))?;
        }
        self.ring(0)
    }

    /// Makes a ring of `members`, in that order, where the flag points. They all call this.
    #[track_caller]
    pub fn create_ring(&self, ring_id: u32, members: &[usize]) -> Result<()> {
        let _site = Site::here().enter();
        let spec = RingSpec::listed(&self.monitor, format!("ring {ring_id}"), members)?;
        if let Some(handle) = self.find(ring_id).1 {
            let same = Ring::blocking(handle).members() == members;
            ensure!(same, "ring {ring_id} already exists, with other members than {}", list(members));
            return Ok(());
        }
        self.make_ring(ring_id, &list(members), &spec)
    }

    /// Both halves of making a ring, unless it exists.
    pub(super) fn make_ring(&self, ring_id: u32, group: &str, spec: &RingSpec<'_>) -> Result<()> {
        if self.has_made(ring_id, spec)? {
            return Ok(());
        }
        self.init_ring(ring_id, group, &self.prepare_ring(ring_id, group, spec)?, spec)
    }

    /// Whether the flag's path has the ring. It is an error if it has it in another form.
    fn has_made(&self, ring_id: u32, spec: &RingSpec<'_>) -> Result<bool> {
        let Some((position, size)) =
            self.find_on_path(&lock(&self.rings), ring_id).1.map(|handle| handle.geometry())
        else {
            return Ok(false);
        };
        ensure!(
            (position, size) == (spec.position, spec.size),
            "ring {ring_id} already exists, with this rank as {position} of {size}, not {} of {}",
            spec.position,
            spec.size
        );
        Ok(true)
    }

    /// Removes a ring from both paths, and any process group registered for its id.
    pub fn destroy_ring(&self, ring_id: u32) {
        let _group = lock(&self.rings).groups.remove(&ring_id);
        self.legacy_table().release(ring_id);
        self.context_manager().release(&ring_id.to_string());
    }

    /// The first half of making a ring: on the legacy path, passes its id round. `group` tells
    /// disjoint rings with one id apart. The second half may give the ring another `ring_id`.
    pub(crate) fn prepare_ring(&self, ring_id: u32, group: &str, spec: &RingSpec<'_>) -> Result<Vec<u8>> {
        if self.flag(FLAG) {
            return Ok(Vec::new());
        }
        self.share_id(&PrefixStore::new(group, self.store()), &format!("legacy/{ring_id}"), spec)
    }

    /// The second half: connects, with what the first returned, unless the ring exists.
    pub(crate) fn init_ring(&self, ring_id: u32, group: &str, id: &[u8], spec: &RingSpec<'_>) -> Result<()> {
        if self.has_made(ring_id, spec)? {
            return Ok(());
        }
        if self.flag(FLAG) {
            return self.context_manager().create(
                &PrefixStore::new(group, self.store()),
                &ring_id.to_string(),
                spec,
            );
        }
        ensure!(!id.is_empty(), "the id of ring {ring_id} was made while {} was on", FLAG.name());
        self.legacy_table().create(id, ring_id, spec)
    }

    /// Whether either path, or a process group, has the ring.
    pub(crate) fn has_ring(&self, ring_id: u32) -> bool {
        let rings = lock(&self.rings);
        rings.groups.contains_key(&ring_id)
            || rings.legacy.contains_key(&(ring_id, self.place().index()))
            || rings.contexts.contains_key(&Key::Ring(ring_id))
    }

    /// The ring that a call would get now, if any.
    pub(crate) fn find_ring(&self, ring_id: u32) -> Option<CommHandle> {
        self.find(ring_id).1
    }

    #[inline]
    fn find(&self, ring_id: u32) -> (&'static str, Option<CommHandle>) {
        let rings = lock(&self.rings);
        match rings.groups.get(&ring_id) {
            Some(group) => ("a process group", Some(group.clone())),
            None => self.find_on_path(&rings, ring_id),
        }
    }

    #[inline]
    fn find_on_path(&self, rings: &RingStores, ring_id: u32) -> (&'static str, Option<CommHandle>) {
        if self.flag(FLAG) {
            (
                "the context manager",
                rings.contexts.get(&Key::Ring(ring_id)).map(|context| context.handle.clone()),
            )
        } else {
            ("the legacy table", rings.legacy.get(&(ring_id, self.place().index())).cloned())
        }
    }

    #[inline]
    pub(crate) fn resolve(&self, ring_id: u32, label: &Label) -> Result<CommHandle> {
        let (path, handle) = self.find(ring_id);
        let handle = handle.ok_or_else(|| self.absent(ring_id, path))?;
        tracing::debug!("rank {}: {label}: {path} serves ring {ring_id}", self.rank());
        Ok(handle)
    }

    #[cold]
    fn absent(&self, ring_id: u32, asked: &str) -> Error {
        if !self.has_ring(ring_id) {
            if let Some(place) = self.legacy_table().other_place(ring_id) {
                return error!(
                    Invalid,
                    "the legacy table has ring {ring_id} on {place}, not on {}",
                    self.place()
                );
            }
            return error!(
                Invalid,
                "ring {ring_id} does not exist on this rank; a startup program or a [rings] table makes rings"
            );
        }
        let unified = self.flag(FLAG);
        let holder = if unified { "the legacy table" } else { "the context manager" };
        error!(
            Invalid,
            "ring {ring_id} is in {holder}, but {} is {unified}, which selects {asked}",
            FLAG.name()
        )
    }

    /// The id of a new ring of `size` ranks on `backend`.
    pub(super) fn unique_id(&self, backend: &dyn Backend, size: usize) -> Result<Vec<u8>> {
        Communicator::unique_id(&self.monitor, backend, size, self.flag(Flag::DeterministicReduce))
            .map(|id| self.checksum.append_to(&id))
    }

    /// Makes every ring, whichever store or adapter keeps it. Returns once all members have joined.
    pub(super) fn connect(
        &self,
        backend: &dyn Backend,
        calc: Stream,
        id: &[u8],
        spec: &RingSpec<'_>,
    ) -> Result<Communicator> {
        let key = lock(&self.id_keys).remove(id);
        let mut communicator =
            Communicator::connect(&self.membership, backend, calc, self.checksum.verify(id)?, spec)?;
        communicator.store_keys.extend(key.map(|key| TemporaryKey(Arc::clone(&self.store), key)));
        Ok(communicator)
    }

    /// A new ring's id, which its first member makes and the others take from `store`.
    pub(super) fn share_id(&self, store: &dyn Store, key: &str, spec: &RingSpec<'_>) -> Result<Vec<u8>> {
        check_position(&self.monitor, spec.position, spec.size)?;
        // A ring that is made again must not meet the id of its earlier self.
        let key = format!("{key}/{}", self.next_generation(format!("{}{key}", store.scope())));
        let id = spec.share_id(&self.monitor, store, &key, || self.unique_id(&*self.backend, spec.size))?;
        // No two ids are equal, so this tells whether `store` is the job's own. Any other keeps its keys.
        let key = format!("{}{key}", store.scope());
        if spec.position == 0 && self.store.get(&key, Duration::ZERO)?.as_ref() == Some(&id) {
            lock(&self.id_keys).insert(id.clone(), key);
        }
        Ok(id)
    }

    /// Counts this rank's uses of `key`, from 1.
    pub(super) fn next_generation(&self, key: String) -> u64 {
        *lock(&self.generations).entry(key).and_modify(|generation| *generation += 1).or_insert(1)
    }
}
