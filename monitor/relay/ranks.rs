//! Copies ranks' records on the rank table between hosts.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::monitor::RankTable;
use crate::monitor::rank_table::RankStatus;
use crate::monitor::stall_record::{Pulse, StallCopy};

/// The part of a record that is cheap to compare.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Summary {
    status: RankStatus,
    has_failed: bool,
    meetings: u64,
    ballots: [u64; 2],
    pulse: Pulse,
}

#[derive(Serialize, Deserialize)]
pub(super) struct RankUpdate {
    pub(super) rank: usize,
    summary: Summary,
    /// Each is sent once.
    failure: Option<Error>,
    stall: Option<StallCopy>,
}

/// What the other hosts have been told of a rank on this one.
#[derive(Default)]
pub(super) struct Told(Summary);

impl Told {
    /// What has changed in the rank's record, which counts as told from now on.
    pub(super) fn news(&mut self, table: &RankTable, rank: usize) -> Option<RankUpdate> {
        let record = table.record(rank);
        // In the opposite order to the one that a rank writes them in.
        let (status, has_failed) = (record.status(), record.failure.is_set());
        let (pulse, stall) = record.stall.copy_since(self.0.pulse);
        let meetings = record.meetings.load(Acquire);
        let ballots = record.ballots.each_ref().map(|ballot| ballot.load(Relaxed));
        let summary = Summary { status, has_failed, meetings, ballots, pulse };
        let before = std::mem::replace(&mut self.0, summary);
        let failure = (has_failed && !before.has_failed).then(|| record.failure.get()).flatten();
        (summary != before).then_some(RankUpdate { rank, summary, failure, stall })
    }
}

impl RankUpdate {
    pub(super) fn apply(&self, table: &RankTable) {
        let (record, summary) = (table.record(self.rank), &self.summary);
        record.ballots.iter().zip(summary.ballots).for_each(|(to, from)| to.store(from, Relaxed));
        record.meetings.store(summary.meetings, Release);
        record.stall.replay(summary.pulse, self.stall.as_ref());
        self.failure.iter().for_each(|cause| record.failure.put(self.rank, cause));
        record.set_status(summary.status);
    }
}
