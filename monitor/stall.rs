//! Finds ranks that wait for each other in a cycle.
//!
//! A rank is *stalled* while a thread of it waits and each of its running calls needs a peer to
//! make the matching one. It then publishes whom it waits for, under an epoch that changes whenever it makes
//! progress, and counts a heartbeat each time that it checks again. If all the ranks that it depends
//! on have two heartbeats in one epoch, none of their calls can end first. A stopped rank has no
//! heartbeats, so it is left to the deadline. An epoch is odd during a stall, and even otherwise.
//!
//! A rank on another host may only seem to wait for us, because our state is still on its way. So
//! each also publishes in which epochs it has seen those that it waits for, and these must be current.
//!
//! Another thread could still break such a cycle with a new call. The cycle is a deadlock only if
//! no rank has such a thread, or if that call would queue behind one that is stuck.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::report::{Mark, Notes, print_notice};
use super::stall_record::Stall;
use super::{Monitor, RankSet, RankTable};
use crate::error::{Error, error};

/// The most ranks that a message describes.
pub(super) const RANKS_SHOWN: usize = 8;
/// How long a cycle that another thread could break stands before it is printed.
const WARN_AFTER: Duration = Duration::from_secs(1);

fn hash_epochs(ranks: RankSet, epoch: impl Fn(usize) -> u64) -> u64 {
    ranks
        .iter()
        .fold(1, |hash: u64, rank| (hash.rotate_left(29) ^ epoch(rank)).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// A stalled rank's counters at one time.
#[derive(Clone, Copy)]
struct Snapshot {
    rank: usize,
    epoch: u64,
    heartbeats: u64,
}

/// One wait's search for a cycle. Dropping it ends the stall.
pub(super) struct CycleSearch<'a> {
    monitor: &'a Monitor,
    table: &'a RankTable,
    /// A rank has one record, which only the holder of this lock writes.
    writer: Option<MutexGuard<'a, ()>>,
    /// What the record says, with the rank's count of progress at the time.
    published: Option<(Stall, u64)>,
    /// A hash of the epochs of the ranks that this one waits for. It is published one check late, after
    /// the wait has looked again for anything that they sent before those epochs.
    seen_epochs: u64,
    /// The ranks of a possible cycle, as they first appeared in their present epochs.
    suspects: Vec<Snapshot>,
    /// When this wait first seemed to be in a cycle.
    suspected_since: Option<Instant>,
    has_warned: bool,
}

impl<'a> CycleSearch<'a> {
    pub(super) fn new(monitor: &'a Monitor) -> Self {
        let table = &*monitor.table;
        let (writer, published, seen_epochs, suspects, suspected_since, has_warned) = Default::default();
        Self { monitor, table, writer, published, seen_epochs, suspects, suspected_since, has_warned }
    }

    /// Whether it is worth finding out about the rank's other threads.
    pub(super) fn suspects_a_cycle(&self) -> bool {
        self.suspected_since.is_some()
    }

    /// Whether the rank's record describes this wait.
    pub(super) fn is_published(&self) -> bool {
        self.published.is_some()
    }

    /// Publishes this rank's stall and progress, and returns the deadlock once it is certain.
    pub(super) fn check(&mut self, stall: Option<(Stall, u64)>) -> Option<Error> {
        if stall.is_some() && self.writer.is_none() {
            self.writer = self.monitor.stall_writer.try_lock().ok();
        }
        self.publish(stall);
        self.table.heartbeat();
        let waiting_for = self.published.as_ref().map(|(stall, _)| stall.waiting_for).unwrap_or_default();
        self.seen_epochs = hash_epochs(waiting_for, |rank| self.table.record(rank).stall.epoch.load(SeqCst));
        let current = self.published.as_ref().and_then(|_| self.dependencies()).unwrap_or_default();
        let pairs = || current.iter().zip(&self.suspects);
        let is_unchanged = current.len() == self.suspects.len()
            && pairs().all(|(now, before)| (now.rank, now.epoch) == (before.rank, before.epoch));
        let is_stuck = is_unchanged && pairs().all(|(now, before)| now.heartbeats >= before.heartbeats + 2);
        if !is_unchanged {
            self.suspects = current;
        }
        if self.suspects.is_empty() {
            return None;
        }
        let since = *self.suspected_since.get_or_insert_with(Instant::now);
        is_stuck.then(|| self.judge(since.elapsed())).flatten()
    }

    fn publish(&mut self, stall: Option<(Stall, u64)>) {
        let record = &self.table.record(self.table.rank).stall;
        if self.writer.is_none() {
            return;
        } else if stall == self.published {
            return record.seen_epochs.store(self.seen_epochs, SeqCst);
        }
        if self.published.is_some() {
            record.epoch.fetch_add(1, SeqCst);
        }
        if let Some((stall, _)) = &stall {
            record.write(stall);
            record.epoch.fetch_add(1, SeqCst);
        }
        self.published = stall;
    }

    /// This rank and all that it waits for, directly or not, if every one of them is stalled and
    /// has seen that those it waits for are.
    fn dependencies(&self) -> Option<Vec<Snapshot>> {
        let mut ranks = vec![self.table.rank];
        let mut known = RankSet::from_iter([self.table.rank]);
        let (mut snapshots, mut views) = (Vec::new(), Vec::new());
        let mut epochs = vec![0; self.table.size];
        while let Some(&rank) = ranks.get(snapshots.len()) {
            let (seen_in, record) = (epochs.get_mut(rank)?, &self.table.record(rank).stall);
            let (heartbeats, epoch) = (record.heartbeats.load(SeqCst), record.epoch.load(SeqCst));
            *seen_in = epoch;
            if epoch.is_multiple_of(2) {
                return None;
            }
            snapshots.push(Snapshot { rank, epoch, heartbeats });
            let waiting_for = record.waiting_for();
            views.push((waiting_for, record.seen_epochs.load(SeqCst)));
            let first_new = ranks.len();
            ranks.extend(waiting_for.iter().filter(|&other| !known.contains(other)));
            known.extend(ranks[first_new..].iter().copied());
        }
        let is_current = |(waiting_for, seen)| seen == hash_epochs(waiting_for, |rank| epochs[rank]);
        views.into_iter().all(is_current).then_some(snapshots)
    }

    /// Returns the suspects' cycle if it is a deadlock. Otherwise their first rank prints it, once.
    fn judge(&mut self, suspected_for: Duration) -> Option<Error> {
        let read =
            |&Snapshot { rank, epoch, .. }| Some((rank, self.table.record(rank).stall.read_in(epoch)?));
        let mut stalls: Vec<_> = self.suspects.iter().map(read).collect::<Option<_>>()?;
        let is_certain = stalls.iter().all(|(_, stall)| stall.is_only_caller)
            || stalls.iter().all(|(_, stall)| stall.is_behind_queued_calls);
        let is_first = stalls.iter().all(|&(rank, _)| rank >= self.table.rank);
        let describe = |summary: &str| {
            let (mut notes, hidden) =
                (Notes::new(self.table), stalls.split_off(RANKS_SHOWN.min(stalls.len())).len());
            stalls.sort_by_key(|&(rank, _)| rank);
            for (rank, stall) in stalls {
                notes.line(format!("rank {rank} {}", stall.calls));
                notes.mark(RankSet::from_iter([rank]), stall.site, Mark::Now);
            }
            (hidden > 0).then(|| notes.line(format!("and {hidden} more")));
            let rings =
                self.monitor.rings().into_iter().filter(|ring| ring.is_busy() && ring.check().is_ok());
            rings.flat_map(|ring| ring.partings()).take(2).for_each(|parting| notes.parting(&parting));
            notes.below(&error!(Deadlock, "{summary}"))
        };
        if is_certain {
            return Some(describe("deadlock: ranks wait for each other"));
        } else if is_first && suspected_for > WARN_AFTER && !self.has_warned {
            let warning = describe(match self.monitor.is_observer.load(SeqCst) {
                true => "ranks wait for each other, and will hang unless one starts another call",
                false => "ranks wait for each other, and will time out unless another thread makes a call",
            });
            print_notice(warning);
            self.has_warned = true;
        }
        None
    }
}

impl Drop for CycleSearch<'_> {
    fn drop(&mut self) {
        self.publish(None);
    }
}

impl RankTable {
    /// What a rank says that it waits for, if it is stalled.
    pub(super) fn stall_of(&self, rank: usize) -> Option<Stall> {
        let record = &self.record(rank).stall;
        (record.epoch.load(SeqCst) % 2 == 1).then(|| record.read())
    }

    pub(super) fn heartbeat(&self) {
        self.record(self.rank).stall.heartbeats.fetch_add(1, SeqCst);
        self.wake_relay();
    }

    /// Grows while the rank is in a long wait, and stands still if it is suspended or in the program's own code.
    pub(super) fn heartbeats_of(&self, rank: usize) -> u64 {
        self.record(rank).stall.heartbeats.load(SeqCst)
    }
}
