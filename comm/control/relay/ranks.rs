//! Copies ranks' records on the board between hosts.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use serde::{Deserialize, Serialize};

use crate::comm::control::Board;
use crate::comm::control::board::Fate;
use crate::comm::control::stall_record::{Pulse, StallCopy};
use crate::error::Error;

/// The part of a record that is cheap to compare.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Summary {
    fate: Fate,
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
    pub(super) fn news(&mut self, board: &Board, rank: usize) -> Option<RankUpdate> {
        let record = board.record(rank);
        // In the opposite order to the one that a rank writes them in.
        let (fate, has_failed) = (record.fate(), record.failure.is_set());
        let (pulse, stall) = record.stall.copy_since(self.0.pulse);
        let meetings = record.meetings.load(Acquire);
        let ballots = record.ballots.each_ref().map(|ballot| ballot.load(Relaxed));
        let summary = Summary { fate, has_failed, meetings, ballots, pulse };
        let before = std::mem::replace(&mut self.0, summary);
        let failure = (has_failed && !before.has_failed).then(|| record.failure.get()).flatten();
        (summary != before).then_some(RankUpdate { rank, summary, failure, stall })
    }
}

impl RankUpdate {
    pub(super) fn apply(&self, board: &Board) {
        let (record, summary) = (board.record(self.rank), &self.summary);
        record.ballots.iter().zip(summary.ballots).for_each(|(to, from)| to.store(from, Relaxed));
        record.meetings.store(summary.meetings, Release);
        record.stall.replay(summary.pulse, self.stall.as_ref());
        self.failure.iter().for_each(|cause| record.failure.put(self.rank, cause));
        record.seal(summary.fate);
    }
}
