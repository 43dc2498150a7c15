//! Going on with the ranks that are left.

#![forbid(unsafe_code)]

use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use super::manager::Context;
use super::survivors::{Agreement, PostedKeys};
use super::{ProcessGroup, Runtime};
use crate::bootstrap::Store;
use crate::comm::{Ring, RingSpec};
use crate::device::lock;
use crate::error::{Result, count_of_ranks, ensure, error, list};
use crate::monitor::RankSet;

/// A group whose members are to agree on who is left.
pub struct ShrinkOptions {
    /// For messages, such as "group 0".
    pub name: String,
    /// The same on all members, and on no other group of the job.
    pub key: String,
    /// Their ranks in the job, in the group's order.
    pub members: Vec<usize>,
    /// Positions in `members` to leave out, whether or not those ranks are lost.
    pub excluded: Vec<usize>,
    /// How long it may wait for a member that is not lost.
    pub timeout: Duration,
}

impl ShrinkOptions {
    /// The members that are not excluded.
    fn candidates(&self, rank: usize) -> Result<RankSet> {
        let Self { name, members, excluded, .. } = self;
        for &position in excluded {
            let size = count_of_ranks(members.len());
            ensure!(position < members.len(), "cannot exclude member {position}: {name} has {size}");
            ensure!(members[position] != rank, "member {position} of {name} cannot exclude itself");
        }
        let kept = members.iter().enumerate().filter(|(position, _)| !excluded.contains(position));
        Ok(kept.map(|(_, &rank)| rank).collect())
    }

    fn in_order(&self, ranks: RankSet) -> Vec<usize> {
        self.members.iter().copied().filter(|&rank| ranks.contains(rank)).collect()
    }
}

impl Runtime {
    /// Ends `ring`, and returns a group of its members that have not died, failed or left, in their
    /// old order. They all call this, and all get the same members, also if more are lost meanwhile.
    ///
    /// Calls on `ring` that have not ended fail. A member that is lost at the last moment may still be
    /// in the group, whose first call then fails; shrink it in turn.
    ///
    /// ```
    /// use ringops::{ErrorKind, Reduction, Runtime};
    ///
    /// let runtime = Runtime::from_env()?;
    /// let mut ring = runtime.world()?;
    /// let mut count = [1];
    /// while let Err(cause) = ring.all_reduce(&mut count, Reduction::Sum) {
    ///     assert_eq!(cause.kind(), ErrorKind::PeerLost);
    ///     (ring, count) = (runtime.shrink(&ring)?.ring(), [1]);
    /// }
    /// assert_eq!(count, [ring.size() as i32]);
    /// # Ok::<(), ringops::Error>(())
    /// ```
    pub fn shrink(&self, ring: &Ring<'_>) -> Result<ProcessGroup<'static>> {
        self.shrink_excluding(ring, &[])
    }

    /// As [`Runtime::shrink`], but also without the members at these positions, such as one that is
    /// stuck. Those take no part.
    pub fn shrink_excluding(&self, ring: &Ring<'_>, excluded: &[usize]) -> Result<ProcessGroup<'static>> {
        let communicator = ring.handle().communicator();
        let control = &communicator.control;
        ensure!(Arc::ptr_eq(&communicator.monitor, &self.monitor), "{} is of another job", control.name);
        let options = ShrinkOptions {
            name: control.name.clone(),
            key: format!("ring/{:x}", control.id()),
            members: ring.members(),
            excluded: excluded.to_vec(),
            timeout: lock(&control.timeout).unwrap_or(self.monitor.timeout),
        };
        let (candidates, mut keys) = (options.candidates(self.rank())?, self.begin_shrink()?);
        ring.handle().abandon();
        let mut survivors = self.agreement(&options).run(candidates, None, &mut keys)?.survivors;
        loop {
            // A death can fail the connection on some members only, so they agree on that too.
            let (agreement, members) = (self.agreement(&options), options.in_order(survivors));
            let name = format!("the group of ranks {}", list(&members));
            let mut spec = RingSpec::listed(&self.monitor, name, &members)?;
            spec.timeout = Some(options.timeout);
            let made = Context::create(self, self.store(), &format!("{}/id", agreement.key), &spec);
            let view = agreement.run(survivors, made.as_ref().err().cloned(), &mut keys);
            match (made, view) {
                (Ok(context), Ok(view)) if view.survivors == survivors && view.failure.is_none() => {
                    self.monitor.recover(&options.members, survivors);
                    return Ok(ProcessGroup::new(self, context));
                }
                (made, view) => {
                    made.iter().for_each(|context| context.handle.abandon());
                    let view = view?;
                    if let Some((rank, cause)) = view.failure.filter(|_| view.survivors == survivors) {
                        return Err(cause.within(format_args!("rank {rank}")));
                    }
                    survivors = view.survivors;
                }
            }
        }
    }

    /// The agreement of [`Runtime::shrink`], for a group of [`LazyRing`](super::LazyRing)s. Returns the
    /// survivors' ranks in the job.
    ///
    /// The caller has closed the rings that end with the group. Each of their keys is one of the prefixes
    /// in `closed`, a slash, and more.
    #[doc(hidden)]
    pub fn agree_on_survivors(&self, options: &ShrinkOptions, closed: &[String]) -> Result<Vec<usize>> {
        RingSpec::listed(&self.monitor, options.name.clone(), &options.members)?;
        let (candidates, mut keys) = (options.candidates(self.rank())?, self.begin_shrink()?);
        // Whoever shrinks has seen the failure, and a device's failed calls hold their streams until this is taken.
        let _ = self.monitor.take_unreported();
        let notice = (&options.name, closed);
        self.store.set(&closed_key(self.rank()), &postcard::to_stdvec(&notice).unwrap_or_default())?;
        let survivors = self.agreement(options).run(candidates, None, &mut keys)?.survivors;
        self.monitor.recover(&options.members, survivors);
        Ok(options.in_order(survivors))
    }

    /// Fails if a shrink has made `rank` close the lazy ring with this key, which it has never joined.
    /// `what` completes "waits for rank 1 ...".
    pub(super) fn check_will_join(&self, rank: usize, key: &str, what: &str) -> Result<()> {
        let Some(notice) = self.store.get(&closed_key(rank), Duration::ZERO)? else { return Ok(()) };
        let (name, closed): (&str, Vec<&str>) = postcard::from_bytes(&notice).unwrap_or_default();
        if !closed.iter().any(|start| key.strip_prefix(start).is_some_and(|rest| rest.starts_with('/'))) {
            return Ok(());
        }
        let cause = error!(
            PeerLost,
            "rank {rank} began to shrink {name} while rank {} waits for it {what}",
            self.rank()
        );
        Err(self.monitor.table.after_first_error(rank, cause))
    }

    fn begin_shrink(&self) -> Result<MutexGuard<'_, PostedKeys>> {
        ensure!(!self.membership.has_left(), "this rank has left its job");
        self.monitor.check_is_not_aborted()?;
        let busy = |_| error!(Invalid, "another thread of this rank is shrinking a group; do one at a time");
        self.shrink_keys.try_lock().map_err(busy)
    }

    /// The group's next agreement on who is left.
    fn agreement<'a>(&'a self, options: &'a ShrinkOptions) -> Agreement<'a> {
        let group_key = format!("shrink/{}", options.key);
        let key = format!("{group_key}/{}", self.next_generation(group_key.clone()));
        let members = options.members.iter().copied().collect();
        Agreement { runtime: self, name: &options.name, members, group_key, key, timeout: options.timeout }
    }
}

fn closed_key(rank: usize) -> String {
    format!("shrink/closed/{rank}")
}
