//! Replicates ranks' records in the rank table.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::monitor::RankTable;
use crate::monitor::rank_table::RankStatus;
use crate::monitor::stall_record::{Stall, StallCounters};

/// The part of a record that is cheap to compare.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Summary {
    status: RankStatus,
    has_failed: bool,
    data_progress: u64,
    has_first_error: bool,
    recoveries: u32,
    barriers: u64,
    barrier_values: [u64; 2],
    counters: StallCounters,
}

#[derive(Serialize, Deserialize)]
pub(super) struct RankUpdate {
    rank: usize,
    summary: Summary,
    /// Each is sent once.
    failure: Option<Error>,
    first_error: Option<Error>,
    stall: Option<Stall>,
}

/// What one other host has been sent of a rank on this one.
pub(super) struct SentRank {
    rank: usize,
    summary: Summary,
    /// The frame that said that it has left or died.
    pub(super) final_frame: Option<u64>,
}

impl SentRank {
    pub(super) fn new(rank: usize) -> Self {
        Self { rank, summary: Summary::default(), final_frame: None }
    }

    /// Notes the frame that carries the changes so far.
    pub(super) fn was_sent_in(&mut self, frame: u64) {
        if self.summary.status != RankStatus::Present {
            self.final_frame.get_or_insert(frame);
        }
    }

    /// What has changed in the rank's record since the last call.
    pub(super) fn changes(&mut self, table: &RankTable) -> Option<RankUpdate> {
        let (rank, record) = (self.rank, table.record(self.rank));
        // In the opposite order to the one that a rank writes them in.
        let (status, has_failed) = (record.status(), record.failure.is_set());
        let recoveries = record.recoveries.load(Acquire);
        let has_first_error = record.first_error.is_set();
        let (counters, stall) = record.stall.copy_since(self.summary.counters);
        let barriers = record.barriers.load(Acquire);
        let barrier_values = record.barrier_values.each_ref().map(|value| value.load(Relaxed));
        let data_progress = record.data_progress.load(Relaxed);
        let summary = Summary {
            status,
            has_failed,
            has_first_error,
            recoveries,
            data_progress,
            barriers,
            barrier_values,
            counters,
        };
        let before = std::mem::replace(&mut self.summary, summary);
        let failure = (has_failed && !before.has_failed).then(|| record.failure.get()).flatten();
        let was_sent = before.has_first_error && before.recoveries == recoveries;
        let first_error = (has_first_error && !was_sent).then(|| record.first_error.get()).flatten();
        (summary != before).then_some(RankUpdate { rank, summary, failure, first_error, stall })
    }
}

impl RankUpdate {
    pub(super) fn is_final(&self) -> bool {
        self.summary.status != RankStatus::Present
    }

    /// A `host` speaks only for its own ranks.
    pub(super) fn apply(&self, table: &RankTable, host: usize) {
        if self.rank >= table.size || table.hosts.of(self.rank) != host {
            return;
        }
        let (record, summary) = (table.record(self.rank), &self.summary);
        record
            .barrier_values
            .iter()
            .zip(summary.barrier_values)
            .for_each(|(to, from)| _ = to.fetch_max(from, Relaxed));
        record.barriers.fetch_max(summary.barriers, Release);
        record.data_progress.fetch_max(summary.data_progress, Relaxed);
        record.stall.replay(summary.counters, self.stall.as_ref());
        if record.recoveries.fetch_max(summary.recoveries, AcqRel) < summary.recoveries {
            record.first_error.clear();
        }
        self.first_error.iter().for_each(|cause| record.first_error.put(self.rank, cause));
        self.failure.iter().for_each(|cause| record.failure.put(self.rank, cause));
        record.set_status(summary.status);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::monitor::Hosts;
    use crate::monitor::job_barrier::JobBarrier;
    use crate::shmem::SharedFile;

    #[test]
    fn a_late_update_does_not_put_back_an_old_vote() {
        let [near, far] = [0, 1].map(|rank| {
            let file = SharedFile::create().unwrap();
            file.reserve(RankTable::bytes(2)).unwrap();
            RankTable::open(file, rank, Hosts::new(vec![0, 1], Ipv4Addr::LOCALHOST.into())).unwrap()
        });
        let mut sent = SentRank::new(1);
        let rounds = [(JobBarrier::Finish, u32::MAX), (JobBarrier::Plan, 7), (JobBarrier::Plan, 5)];
        let updates = rounds.map(|(purpose, votes)| {
            far.enter_job_barrier(purpose, votes);
            sent.changes(&far).unwrap()
        });
        [0, 1, 2, 0].into_iter().for_each(|index| updates[index].apply(&near, 1));
        let votes = near.record(1).barrier_values.each_ref().map(|value| value.load(Relaxed) as u32);
        assert_eq!(votes, [7, 5]);
    }
}
