//! Who is in a ring that is being made, and how they wait for each other meanwhile.

#![forbid(unsafe_code)]

use std::time::Duration;

use crate::bootstrap::Store;
use crate::error::{Error, Result, count_of_ranks, ensure, error};
use crate::monitor::{MemberWait, Monitor, RankSet, WaitKind};

pub(crate) struct RingSpec<'a> {
    /// Such as "ring 0".
    pub(crate) name: String,
    pub(crate) position: usize,
    pub(crate) size: usize,
    /// Replaces the rank's timeout.
    pub(crate) timeout: Option<Duration>,
    /// Their ranks in the job, where the caller knows them.
    members: Option<&'a [usize]>,
}

impl<'a> RingSpec<'a> {
    pub(crate) fn unlisted(name: String, position: usize, size: usize) -> Self {
        Self { name, position, size, timeout: None, members: None }
    }

    pub(crate) fn listed(monitor: &Monitor, name: String, members: &'a [usize]) -> Result<Self> {
        let (rank, size) = (monitor.table.rank, monitor.table.size);
        let mut seen = RankSet::default();
        for &member in members {
            ensure!(member < size, "{name} lists rank {member}, but the job has {}", count_of_ranks(size));
            ensure!(!seen.contains(member), "{name} lists rank {member} twice");
            seen.insert(member);
        }
        let position = members.iter().position(|&member| member == rank);
        let position = position.ok_or_else(|| error!(Invalid, "{name} does not list this rank, {rank}"))?;
        Ok(Self { members: Some(members), ..Self::unlisted(name, position, members.len()) })
    }

    /// The ranks that may be members.
    pub(super) fn candidates(&self, monitor: &Monitor) -> RankSet {
        self.members.map_or_else(|| monitor.table.others(), |members| members.iter().copied().collect())
    }

    /// Describes a wait for some members. `what` completes "waits for rank 1 ...".
    pub(crate) fn wait_for<'w>(
        &self,
        monitor: &Monitor,
        what: &'w dyn Fn() -> String,
        waiting_for: &'w dyn Fn() -> RankSet,
    ) -> MemberWait<'w> {
        let all_needed = self.members.is_some() || self.size == monitor.table.size;
        let (members, timeout) = (self.candidates(monitor), self.timeout.unwrap_or(monitor.timeout));
        MemberWait { what, waiting_for, members, all_needed, timeout }
    }

    /// The ring's id, which the first member makes and sets under `key`, and the others wait for.
    pub(crate) fn share_id(
        &self,
        monitor: &Monitor,
        store: &dyn Store,
        key: &str,
        make: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        Self::sharing_failure(store, key, |check| {
            if self.position == 0 {
                let id = check().and_then(|()| make())?;
                return store.set(key, &id).map(|()| id);
            }
            let what = || format!("to make {} (store key `{}{key}`)", self.name, store.scope());
            let first =
                || self.members.map_or_else(|| monitor.table.others(), |all| RankSet::from_iter([all[0]]));
            let mut id = None;
            monitor.wait(WaitKind::Members(&self.wait_for(monitor, &what, &first)), &mut |nap| {
                id = store.get(key, nap)?;
                if id.is_none() && !nap.is_zero() {
                    check()?;
                }
                Ok(id.is_some())
            })?;
            Ok(id.unwrap_or_default())
        })
    }

    /// Runs a step that comes before the ring has shared memory to keep an error in. Its failure goes
    /// to the store beside `key`, and the function that it gets returns another member's.
    pub(crate) fn sharing_failure<T>(
        store: &dyn Store,
        key: &str,
        step: impl FnOnce(&dyn Fn() -> Result<()>) -> Result<T>,
    ) -> Result<T> {
        let key = format!("{key}/failure");
        let check = || {
            let stored = store.get(&key, Duration::ZERO)?;
            stored.and_then(|bytes| postcard::from_bytes::<Error>(&bytes).ok()).map_or(Ok(()), Err)
        };
        step(&check).inspect_err(|cause| {
            let _ = check().and_then(|()| store.set(&key, &postcard::to_stdvec(cause).unwrap_or_default()));
        })
    }
}

pub(crate) fn check_position(monitor: &Monitor, position: usize, size: usize) -> Result<()> {
    let ranks = monitor.table.size;
    ensure!((1..=ranks).contains(&size), "a job of {} cannot have a ring of {size}", count_of_ranks(ranks));
    ensure!(position < size, "there is no position {position} in a ring of {size}");
    Ok(())
}
