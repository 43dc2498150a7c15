//! Which ranks are lost, and what a rank forgets when it goes on without them.

use std::sync::atomic::Ordering::AcqRel;

use super::rank_table::RankStatus;
use super::{Monitor, RankSet, RankTable};
use crate::device::lock;

impl RankTable {
    /// Whether it has died, failed or left, or its host does not answer.
    pub(crate) fn is_lost(&self, rank: usize) -> bool {
        self.is_known_to_be_gone(rank) || self.is_unreachable(rank)
    }

    /// As [`Self::is_lost`], but a silent host's ranks may be alive, also once TCP has given it up.
    pub(crate) fn is_known_to_be_gone(&self, rank: usize) -> bool {
        let record = self.record(rank);
        record.failure.is_set()
            || match record.status() {
                RankStatus::Present => self.has_ended(rank),
                RankStatus::Left | RankStatus::Died => true,
                RankStatus::Disconnected => !self.is_unreachable(rank),
            }
    }
}

impl Monitor {
    /// Notes that a group of `members` has shrunk. The errors that led to it no longer count as this
    /// rank's, and the end of the job does not wait for those that are left out.
    pub(crate) fn recover(&self, members: &[usize], survivors: RankSet) {
        let left_out = {
            let mut left_out = lock(&self.left_out);
            left_out.extend(members.iter().copied().filter(|&rank| !survivors.contains(rank)));
            *left_out
        };
        for ring in self.rings() {
            if ring.check().is_err() && ring.joined().any(|rank| left_out.contains(rank)) {
                ring.abandon();
            }
        }
        let _dealt_with = self.take_unreported();
        let record = self.table.record(self.table.rank);
        record.first_error.clear();
        record.recoveries.fetch_add(1, AcqRel);
        self.table.flush_relay();
    }
}
