//! A barrier of all of a job's ranks, which needs no ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{MemberWait, Monitor, RankSet, RankTable, WaitKind};
use crate::device::lock;
use crate::error::{Result, error};

/// Why all of a job's ranks meet.
#[derive(Clone, Copy)]
pub(crate) enum JobBarrier {
    Start,
    Plan,
    Finish,
}

impl JobBarrier {
    const WORDS: [&'static str; 3] = ["to start the job", "to build a plan", "to finish"];
}

impl RankTable {
    /// Publishes this rank's part in the next round, and returns that round's number.
    pub(super) fn enter_job_barrier(&self, purpose: JobBarrier, votes: u32) -> u64 {
        let own = self.record(self.rank);
        let round = own.barriers.load(Relaxed) + 1;
        // The round comes first, so that the relay can keep the newer of two values.
        let value = round << 34 | (purpose as u64) << 32 | u64::from(votes);
        // Nobody enters the round after next before everybody has read this one's values.
        own.barrier_values[round as usize % 2].store(value, Relaxed);
        own.barriers.store(round, Release);
        round
    }
}

impl Monitor {
    /// Returns when all ranks have come to the same `purpose`, with the union of their `votes`.
    pub(crate) fn job_barrier(&self, purpose: JobBarrier, votes: u32) -> Result<u32> {
        let _alone = self.in_job_barrier.try_lock().map_err(|_| {
            let what = JobBarrier::WORDS[purpose as usize];
            error!(
                Invalid,
                "a thread is about {what} while another waits for the whole job; do one at a time"
            )
        })?;
        let union = self.barrier_round(purpose, votes)?;
        // A process may exit after the last barrier, and its links with it. Once all have come a
        // second time, no host still needs news of the first, so the second may fail.
        if matches!(purpose, JobBarrier::Finish) && self.table.spans_hosts() {
            let _ = self.barrier_round(purpose, votes);
        }
        Ok(union)
    }

    fn barrier_round(&self, purpose: JobBarrier, votes: u32) -> Result<u32> {
        let table = &self.table;
        let round = table.enter_job_barrier(purpose, votes);
        table.flush_relay();
        let left_out =
            if matches!(purpose, JobBarrier::Finish) { *lock(&self.left_out) } else { RankSet::default() };
        let members: RankSet = (0..table.size).filter(|&rank| !left_out.contains(rank)).collect();
        let waiting_for = || {
            members
                .iter()
                .filter(|&rank| table.record(rank).barriers.load(Acquire) < round)
                .collect::<RankSet>()
        };
        let what = || JobBarrier::WORDS[purpose as usize].to_owned();
        let wait = MemberWait {
            what: &what,
            waiting_for: &waiting_for,
            members,
            all_needed: true,
            timeout: self.timeout,
        };
        self.wait_for_all_at(table.wakeup(), WaitKind::Members(&wait), || waiting_for().is_empty())
            .inspect_err(|cause| self.abort(cause))?;
        members.iter().try_fold(0, |union, rank| {
            let theirs = table.record(rank).barrier_values[round as usize % 2].load(Relaxed);
            let their_purpose = (theirs >> 32 & 3) as usize;
            match JobBarrier::WORDS.get(their_purpose) {
                Some(other) if their_purpose != purpose as usize => Err(error!(
                    Mismatch,
                    "rank {} is about {}, but rank {rank} is about {other}",
                    table.rank,
                    what()
                )),
                _ => Ok(union | theirs as u32),
            }
        })
    }
}
