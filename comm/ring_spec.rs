//! Who is in a ring that is being made, and how they wait for each other meanwhile.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::bootstrap::Store;
use crate::device::lock;
use crate::error::{Error, Result, count_of_ranks, ensure, error};
use crate::monitor::{MemberWait, Monitor, RankSet, RingControl, RingShape, WaitKind};

/// A member that has waited this long for the others to join asks [`RingSpec::check`], which reads the store.
const CHECK_AFTER: Duration = Duration::from_millis(5);

pub(crate) struct RingSpec<'a> {
    /// Such as "ring 0".
    pub(crate) name: String,
    pub(crate) position: usize,
    pub(crate) size: usize,
    /// Replaces the rank's timeout.
    pub(crate) timeout: Option<Duration>,
    /// Fails if a member that has yet to join never will.
    pub(crate) check: &'a dyn Fn() -> Result<()>,
    /// Their ranks in the job, where the caller knows them.
    members: Option<&'a [usize]>,
}

impl<'a> RingSpec<'a> {
    pub(crate) fn unlisted(name: String, position: usize, size: usize) -> Self {
        Self { name, position, size, timeout: None, check: &|| Ok(()), members: None }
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

    /// Takes this member's position in the ring's shared memory, and returns once every member has.
    pub(crate) fn join(&self, monitor: &Monitor, shape: RingShape) -> Result<Arc<RingControl>> {
        let control = RingControl::join(&monitor.table, shape, self.name.clone(), self.position);
        // The other members are waiting for this one, and it has no ring to tell them through.
        let control = Arc::new(control.inspect_err(|cause| monitor.abort(cause))?);
        *lock(&control.timeout) = self.timeout;
        monitor.watch(&control);
        let waiting_for = || {
            let present: RankSet = control.joined().collect();
            self.candidates(monitor).iter().filter(|&rank| !present.contains(rank)).collect()
        };
        let what = || format!("to join {}", self.name);
        let start = Instant::now();
        let is_over = || {
            if start.elapsed() > CHECK_AFTER
                && let Err(cause) = (self.check)()
                && control.joined().count() < self.size
            {
                control.fail(cause);
            }
            control.joined().count() == self.size || control.check().is_err()
        };
        let wait = self.wait_for(monitor, &what, &waiting_for);
        monitor
            .wait_for_all_at(monitor.table.wakeup(), WaitKind::Members(&wait), is_over)
            .map_err(|cause| control.fail(cause))?;
        // A failure after all have joined is that of a quicker member's first call. It is left for our
        // first call to return, unless the others had given up before we came.
        if control.is_late || control.joined().count() < self.size {
            control.check()?;
        }
        Ok(control)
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
        step(&|| Self::check_for_failure(store, key))
            .inspect_err(|cause| Self::share_failure(store, key, cause))
    }

    /// Tells the members that take such a step, unless another has failed before.
    pub(crate) fn share_failure(store: &dyn Store, key: &str, cause: &Error) {
        if Self::check_for_failure(store, key).is_ok() {
            let _ = store.set(&format!("{key}/failure"), &postcard::to_stdvec(cause).unwrap_or_default());
        }
    }

    pub(crate) fn check_for_failure(store: &dyn Store, key: &str) -> Result<()> {
        let stored = store.get(&format!("{key}/failure"), Duration::ZERO)?;
        stored.and_then(|bytes| postcard::from_bytes::<Error>(&bytes).ok()).map_or(Ok(()), Err)
    }
}

pub(crate) fn check_position(monitor: &Monitor, position: usize, size: usize) -> Result<()> {
    let ranks = monitor.table.size;
    ensure!((1..=ranks).contains(&size), "a job of {} cannot have a ring of {size}", count_of_ranks(ranks));
    ensure!(position < size, "there is no position {position} in a ring of {size}");
    Ok(())
}
