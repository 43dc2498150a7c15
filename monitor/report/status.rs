//! All ranks' reports, put together: who waits for whom, and who is at the end of the chain.

use std::thread;
use std::time::{Duration, Instant};

use super::rank_report::RankReport;
use super::stragglers::{self, Straggler};
use super::waits::{LONG, LastCall, Wait};
use crate::monitor::rank_table::RankStatus;
use crate::monitor::ring_control::Parting;
use crate::monitor::{RankSet, RankTable};

const POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Running,
    Waiting,
    Stopped,
    /// It has not answered in time.
    Silent,
    NotStarted,
    Failed,
    Left,
    Died,
}

/// A job at one moment.
pub(crate) struct JobStatus<'a> {
    pub(super) table: &'a RankTable,
    /// By rank.
    pub(super) reports: Vec<Option<RankReport>>,
    pub(super) states: Vec<State>,
    /// The ranks that are in a long wait, and those that they wait for.
    pub(super) waiters: RankSet,
    pub(super) waiting_for: RankSet,
}

/// Why a rank cannot answer, if that is known.
fn absence(table: &RankTable, rank: usize) -> Option<State> {
    match table.record(rank).status() {
        _ if !table.has_joined(rank) => Some(State::NotStarted),
        RankStatus::Left => Some(State::Left),
        RankStatus::Died | RankStatus::Disconnected => Some(State::Died),
        RankStatus::Present if table.has_ended(rank) => Some(State::Died),
        RankStatus::Present => table.is_stopped(rank).then_some(State::Stopped),
    }
}

impl<'a> JobStatus<'a> {
    /// How long the ranks get to answer.
    pub(crate) const PATIENCE: Duration = Duration::from_millis(700);

    /// Waits for the answers to a [request](RankTable::request_reports), until `deadline` or until
    /// `goes_on` says no.
    pub(crate) fn gather(
        table: &'a RankTable,
        request: u64,
        deadline: Instant,
        mut goes_on: impl FnMut() -> bool,
    ) -> Self {
        let mut reports: Vec<Option<RankReport>> = (0..table.size).map(|_| None).collect();
        loop {
            let is_last = !goes_on() || Instant::now() >= deadline;
            for (rank, report) in reports.iter_mut().enumerate() {
                if report.is_none() && table.answered_by(rank) >= request {
                    *report = table.read_report(rank).and_then(|bytes| postcard::from_bytes(&bytes).ok());
                }
            }
            // Word that a rank on another host is stopped may be out of date, so it gets its time.
            let is_out = |rank| {
                absence(table, rank).is_some_and(|state| state != State::Stopped || table.is_local(rank))
            };
            if is_last || (0..table.size).all(|rank| reports[rank].is_some() || is_out(rank)) {
                return Self::new(table, reports);
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn new(table: &'a RankTable, reports: Vec<Option<RankReport>>) -> Self {
        let (states, waiters, waiting_for) = Default::default();
        let mut status = Self { table, reports, states, waiters, waiting_for };
        status.waiters = (0..table.size).filter(|&rank| !status.waits_of(rank).is_empty()).collect();
        status.waiting_for = status.waits().flat_map(|(_, wait)| status.blamed(wait).iter()).collect();
        let state = |rank| match &status.reports[rank] {
            _ if table.record(rank).failure.is_set() => State::Failed,
            Some(_) if status.waiters.contains(rank) => State::Waiting,
            Some(_) => State::Running,
            None => absence(table, rank).unwrap_or(State::Silent),
        };
        status.states = (0..table.size).map(state).collect();
        status
    }

    /// Its long waits, the longest first.
    pub(super) fn waits_of(&self, rank: usize) -> &[Wait] {
        let waits = self.reports[rank].as_ref().map_or(&[][..], |report| &report.waits);
        &waits[..waits.partition_point(|wait| wait.waited >= LONG)]
    }

    pub(super) fn waits(&self) -> impl Iterator<Item = (usize, &Wait)> {
        self.waiters.iter().flat_map(|rank| self.waits_of(rank).iter().map(move |wait| (rank, wait)))
    }

    pub(crate) fn longest_wait(&self) -> Duration {
        self.waits().map(|(_, wait)| wait.waited).max().unwrap_or_default()
    }

    /// If no rank is late, those that have entered the call and do not wait in it are at fault.
    pub(super) fn blamed(&self, wait: &Wait) -> RankSet {
        let idle = || wait.call.unfinished.iter().filter(|&rank| !self.waiters.contains(rank)).collect();
        let blamed: RankSet = if wait.call.late.is_empty() { idle() } else { wait.call.late };
        blamed.iter().filter(|&rank| rank < self.table.size).collect()
    }

    /// The ranks that are waited for, and wait for nobody.
    pub(super) fn holding_up(&self) -> RankSet {
        self.waiting_for.iter().filter(|&rank| !self.waiters.contains(rank)).collect()
    }

    /// Stays the same while the job waits in the same place.
    pub(super) fn subject(&self) -> u32 {
        let sites: std::collections::BTreeSet<_> = self.waits().map(|(_, wait)| wait.call.site).collect();
        crc32fast::hash(&postcard::to_stdvec(&(self.holding_up(), sites)).unwrap_or_default())
    }

    /// By its own account, or else by that of a rank that waits for it.
    pub(super) fn last_call_of(&self, rank: usize) -> Option<&LastCall> {
        let seen = || self.waits().flat_map(|(_, wait)| &wait.last_calls).find(|last| last.rank == rank);
        self.reports[rank].as_ref().map_or_else(seen, |report| report.last_call.as_ref())
    }

    /// For each ring with a long wait, those that its first waiter knows.
    pub(super) fn partings(&self) -> Vec<&Parting> {
        let mut partings = Vec::<&Parting>::new();
        for (_, wait) in self.waits() {
            if wait
                .partings
                .first()
                .is_some_and(|first| partings.iter().all(|known| known.ring != first.ring))
            {
                partings.extend(&wait.partings);
            }
        }
        partings
    }

    pub(super) fn stragglers(&self) -> Vec<Straggler> {
        let reports =
            || self.reports.iter().enumerate().filter_map(|(rank, report)| Some((rank, report.as_ref()?)));
        let logs =
            reports().flat_map(|(rank, report)| report.recent_waits.iter().map(move |log| (rank, log)));
        stragglers::find(logs, reports().map(|(rank, _)| rank).collect())
    }

    /// Whether no rank will make another call.
    #[cfg(feature = "cli")]
    pub(crate) fn is_over(&self) -> bool {
        (0..self.table.size).all(|rank| {
            matches!(absence(self.table, rank), Some(State::Left | State::Died | State::NotStarted))
        })
    }
}
