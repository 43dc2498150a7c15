//! What a rank posts about its stall, for the [search for cycles](super::stall).

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use serde::{Deserialize, Serialize};

use super::cells::SharedText;
use super::{MAX_RANKS, RankSet};

#[repr(C)]
pub(super) struct StallRecord {
    /// Odd while the rank is stalled.
    pub(super) epoch: AtomicU64,
    pub(super) beats: AtomicU64,
    /// The hash of the lacked ranks' epochs that it had before it last found itself still stalled.
    pub(super) view: AtomicU64,
    waiting_for: [AtomicU64; MAX_RANKS / 64],
    pub(super) calls: SharedText<500>,
}

/// A [`StallRecord`]'s counters at one time.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Pulse {
    epoch: u64,
    beats: u64,
    view: u64,
}

/// The rest of a [`StallRecord`].
pub(super) type StallCopy = (RankSet, String);

impl StallRecord {
    pub(super) fn waiting_for(&self) -> RankSet {
        RankSet(self.waiting_for.each_ref().map(|word| word.load(Relaxed)))
    }

    /// Only while the epoch is even.
    pub(super) fn describe(&self, waiting_for: RankSet, calls: &str) {
        self.view.store(0, SeqCst);
        self.waiting_for.iter().zip(waiting_for.0).for_each(|(to, from)| to.store(from, Relaxed));
        self.calls.write(calls);
    }

    /// Its counters, and the stall if that has begun since they stood at `sent`.
    pub(super) fn copy_since(&self, sent: Pulse) -> (Pulse, Option<StallCopy>) {
        let epoch = self.epoch.load(SeqCst);
        let stall = (epoch % 2 == 1 && epoch != sent.epoch).then(|| (self.waiting_for(), self.calls.read()));
        let pulse = Pulse { epoch, beats: self.beats.load(SeqCst), view: self.view.load(SeqCst) };
        fence(SeqCst);
        if self.epoch.load(SeqCst) == epoch {
            (pulse, stall)
        } else {
            (Pulse { epoch: epoch.next_multiple_of(2), ..pulse }, None)
        }
    }

    /// Writes to the record of a rank on another host, in the order that it would.
    pub(super) fn replay(&self, pulse: Pulse, stall: Option<&StallCopy>) {
        if let Some((waiting_for, calls)) = stall {
            self.epoch.store(pulse.epoch & !1, SeqCst);
            self.describe(*waiting_for, calls);
        }
        self.epoch.store(pulse.epoch, SeqCst);
        self.view.store(pulse.view, SeqCst);
        self.beats.store(pulse.beats, SeqCst);
    }
}
