//! What a rank publishes about its stall, for the [search for cycles](super::stall).

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use serde::{Deserialize, Serialize};

use super::cells::SharedText;
use super::{MAX_RANKS, RankSet, SiteId};
use crate::shmem::sync::{AtomicU8, AtomicU32, AtomicU64, fence};

/// A wait that only other ranks can end.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Stall {
    pub(super) waiting_for: RankSet,
    /// Completes "rank 0 ...".
    pub(super) calls: String,
    /// Where the first of those calls was made.
    pub(super) site: SiteId,
    /// No other thread of this rank could make a call.
    pub(super) is_only_caller: bool,
    /// Each rank that it waits for is in a call on the same ring, so no new call of theirs helps.
    pub(super) is_behind_queued_calls: bool,
}

#[repr(C)]
pub(super) struct StallRecord {
    /// Odd while the rank is stalled. It changes whenever the stall does.
    pub(super) epoch: AtomicU64,
    /// How often the rank has checked on a long wait.
    pub(super) heartbeats: AtomicU64,
    /// A hash of the epochs of the ranks that it waits for, as it saw them before its last check.
    pub(super) seen_epochs: AtomicU64,
    waiting_for: [AtomicU64; MAX_RANKS / 64],
    flags: [AtomicU8; 2],
    site: AtomicU32,
    calls: SharedText<1200>,
}

/// A [`StallRecord`]'s counters at one time.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct StallCounters {
    epoch: u64,
    heartbeats: u64,
    seen_epochs: u64,
}

impl StallRecord {
    pub(super) fn waiting_for(&self) -> RankSet {
        RankSet(self.waiting_for.each_ref().map(|word| word.load(Relaxed)))
    }

    /// Valid if the epoch is the same odd number before and after.
    pub(super) fn read(&self) -> Stall {
        let [is_only_caller, is_behind_queued_calls] =
            self.flags.each_ref().map(|flag| flag.load(Relaxed) != 0);
        let stall = Stall {
            waiting_for: self.waiting_for(),
            calls: self.calls.read(),
            site: SiteId(self.site.load(Relaxed)),
            is_only_caller,
            is_behind_queued_calls,
        };
        fence(Acquire);
        stall
    }

    /// The stall of this epoch, unless it has ended.
    pub(super) fn read_in(&self, epoch: u64) -> Option<Stall> {
        let is_current = || self.epoch.load(SeqCst) == epoch;
        is_current().then(|| self.read()).filter(|_| is_current())
    }

    /// Only while the epoch is even.
    pub(super) fn write(&self, stall: &Stall) {
        // With the fence in `read`: whoever sees the new contents sees that the old epoch has ended.
        fence(Release);
        self.seen_epochs.store(0, SeqCst);
        self.waiting_for.iter().zip(stall.waiting_for.0).for_each(|(to, from)| to.store(from, Relaxed));
        self.flags[0].store(stall.is_only_caller.into(), Relaxed);
        self.flags[1].store(stall.is_behind_queued_calls.into(), Relaxed);
        self.site.store(stall.site.0, Relaxed);
        self.calls.write(&stall.calls);
    }

    /// Its counters, and the stall if that has begun since they stood at `sent`.
    pub(super) fn copy_since(&self, sent: StallCounters) -> (StallCounters, Option<Stall>) {
        let epoch = self.epoch.load(SeqCst);
        let stall = (epoch % 2 == 1 && epoch != sent.epoch).then(|| self.read());
        let (heartbeats, seen_epochs) = (self.heartbeats.load(SeqCst), self.seen_epochs.load(SeqCst));
        fence(SeqCst);
        if self.epoch.load(SeqCst) == epoch {
            (StallCounters { epoch, heartbeats, seen_epochs }, stall)
        } else {
            (StallCounters { epoch: epoch.next_multiple_of(2), heartbeats, seen_epochs }, None)
        }
    }

    /// Writes to the record of a rank on another host, in the order that it would.
    pub(super) fn replay(&self, counters: StallCounters, stall: Option<&Stall>) {
        if let Some(stall) = stall {
            self.epoch.store(counters.epoch & !1, SeqCst);
            self.write(stall);
        }
        self.epoch.store(counters.epoch, SeqCst);
        self.seen_epochs.store(counters.seen_epochs, SeqCst);
        self.heartbeats.store(counters.heartbeats, SeqCst);
    }
}
