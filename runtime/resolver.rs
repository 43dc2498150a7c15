//! Making rings and finding them. This is the only code that reads the flag.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::Runtime;
use super::manager::Key;
use crate::bootstrap::{PrefixStore, Store};
use crate::comm::{CommHandle, Ring};
use crate::comm::{Communicator, check_position};
use crate::error::{Error, ErrorKind, Result, count_of_ranks, ensure, error, list};
use crate::flags::Flag;
use crate::monitor::{Label, Monitor, RankSet, WaitKind};

const FLAG: Flag = Flag::DynamicStaticUnifiedComm;

/// Who is in a ring that is being made.
pub(crate) struct RingSpec<'a> {
    /// Such as "ring 0".
    pub(crate) name: String,
    pub(crate) position: usize,
    pub(crate) size: usize,
    /// Their ranks in the job, where the caller knows them.
    members: Option<&'a [usize]>,
}

impl<'a> RingSpec<'a> {
    pub(crate) fn unlisted(name: String, position: usize, size: usize) -> Self {
        Self { name, position, size, members: None }
    }

    pub(super) fn listed(monitor: &Monitor, name: String, members: &'a [usize]) -> Result<Self> {
        let (rank, size) = (monitor.table.rank, monitor.table.size);
        let mut seen = RankSet::default();
        for &member in members {
            ensure!(member < size, "{name} lists rank {member}, but the job has {}", count_of_ranks(size));
            ensure!(!seen.contains(member), "{name} lists rank {member} twice");
            seen.insert(member);
        }
        let position = members.iter().position(|&member| member == rank);
        let position = position.ok_or_else(|| error!(Invalid, "{name} does not list this rank, {rank}"))?;
        Ok(Self { name, position, size: members.len(), members: Some(members) })
    }

    /// The ranks that may be members.
    pub(crate) fn candidates(&self, monitor: &Monitor) -> RankSet {
        self.members.map_or_else(|| monitor.table.others(), |members| members.iter().copied().collect())
    }

    /// Whether all of those are members.
    pub(crate) fn is_known(&self, monitor: &Monitor) -> bool {
        self.members.is_some() || self.size == monitor.table.size
    }

    /// The id that the first member makes and sets under `key`, and the others wait for.
    pub(super) fn pass_id(
        &self,
        monitor: &Monitor,
        store: &dyn Store,
        key: &str,
        make: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        if self.position == 0 {
            let id = make()?;
            return store.set(key, &id).map(|()| id);
        }
        let what = || format!("to make {} (store key `{}{key}`)", self.name, store.scope());
        let waiting_for = || {
            self.members.map_or_else(|| monitor.table.others(), |members| RankSet::from_iter([members[0]]))
        };
        let kind =
            WaitKind::Ranks { what: &what, waiting_for: &waiting_for, all_needed: self.is_known(monitor) };
        let mut id = None;
        monitor.wait(kind, &mut |nap| {
            id = store.get(key, nap)?;
            Ok(id.is_some())
        })?;
        Ok(id.unwrap_or_default())
    }
}

impl Runtime {
    /// The ring with this id, for calls that finish before they return.
    ///
    /// A process group registered for the id wins. Otherwise `FLAGS_dynamic_static_unified_comm`
    /// chooses the context manager or the legacy table.
    pub fn ring(&self, ring_id: u32) -> Result<Ring<'_>> {
        self.resolve(ring_id, &Label::default()).map(Ring::blocking)
    }

    /// Ring 0. Unless it exists, it is made of all ranks, so all must call this.
    pub fn world(&self) -> Result<Ring<'_>> {
        if !self.has_ring(0) {
            self.create_ring(0, &Vec::from_iter(0..self.size()))?;
        }
        self.ring(0)
    }

    /// Makes a ring of `members`, in that order, where the flag points. They all call this.
    pub fn create_ring(&self, ring_id: u32, members: &[usize]) -> Result<()> {
        let spec = RingSpec::listed(&self.monitor, format!("ring {ring_id}"), members)?;
        if let Some(home) = self.find(ring_id).1 {
            let same = Ring::blocking(home).members() == members;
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
        let Some((position, size)) = self.find_on_path(ring_id).1.map(|home| home.geometry()) else {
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
        let _group = self.groups.borrow_mut().remove(&ring_id);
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
        self.groups.borrow().contains_key(&ring_id)
            || self.legacy_table().has(ring_id)
            || self.context_manager().find(&Key::Ring(ring_id)).is_some()
    }

    /// The ring that a call would get now, if any.
    pub(crate) fn find_ring(&self, ring_id: u32) -> Option<CommHandle> {
        self.find(ring_id).1
    }

    #[inline]
    fn find(&self, ring_id: u32) -> (&'static str, Option<CommHandle>) {
        match self.groups.borrow().get(&ring_id) {
            Some(group) => ("a process group", Some(CommHandle::Context(Arc::clone(group)))),
            None => self.find_on_path(ring_id),
        }
    }

    #[inline]
    fn find_on_path(&self, ring_id: u32) -> (&'static str, Option<CommHandle>) {
        if self.flag(FLAG) {
            ("the context manager", self.context_manager().find(&Key::Ring(ring_id)).map(CommHandle::Context))
        } else {
            ("the legacy table", self.legacy_table().find(ring_id).map(CommHandle::Legacy))
        }
    }

    #[inline]
    pub(crate) fn resolve(&self, ring_id: u32, label: &Label) -> Result<CommHandle> {
        let (path, home) = self.find(ring_id);
        let home = home.ok_or_else(|| self.absent(ring_id, path))?;
        tracing::debug!("rank {}: {label}: {path} serves ring {ring_id}", self.rank());
        Ok(home)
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

    pub(super) fn unique_id(&self, size: usize) -> Result<Vec<u8>> {
        Communicator::unique_id(&self.monitor, &*self.backend, size, self.flag(Flag::DeterministicReduce))
            .map(|id| self.checksum.append_to(&id))
    }

    pub(super) fn connect(&self, id: &[u8], spec: &RingSpec<'_>) -> Result<Communicator> {
        let id = self.checksum.verify(id)?;
        Communicator::connect(&self.monitor, &*self.backend, self.calc_stream(), id, spec).inspect_err(
            |cause| {
                // The other members may be waiting for this one, and no ring is left to tell them.
                if cause.kind() != ErrorKind::Invalid {
                    self.abort(cause);
                }
            },
        )
    }

    /// A new ring's id, which its first member makes and the others take from `store`.
    pub(super) fn share_id(&self, store: &dyn Store, key: &str, spec: &RingSpec<'_>) -> Result<Vec<u8>> {
        check_position(&self.monitor, spec.position, spec.size)?;
        let mut generations = self.generations.borrow_mut();
        // A ring that is made again must not meet the id of its earlier self.
        let generation = generations.entry(format!("{}{key}", store.scope())).or_default();
        *generation += 1;
        let key = format!("{key}/{generation}");
        drop(generations);
        spec.pass_id(&self.monitor, store, &key, || self.unique_id(spec.size))
    }
}
