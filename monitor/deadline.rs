//! How long a wait has lasted, and whom it names at its deadline.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use super::report::{JobStatus, Mark, Notes, WaitingCall};
use super::stall::RANKS_SHOWN;
use super::{Monitor, PendingWait, RankSet, RingControl, WaitKind};
use crate::device::lock;
use crate::error::{Error, error};

/// A waiter looks more often than this, unless it is suspended.
const LONGEST_LAP: Duration = Duration::from_millis(500);
/// A rank that stays silent for this many pauses, and two of the host's shortest naps, is in no wait.
const PAUSES: u32 = 20;
const PAUSE: Duration = Duration::from_millis(10);

/// Leaves out time that this process spent suspended, so that a job survives Ctrl-Z.
#[derive(Clone, Copy)]
pub(super) struct Stopwatch {
    last_lap: Instant,
    total: Duration,
    progress: Option<u64>,
}

impl Stopwatch {
    pub(super) fn since(start: Instant) -> Self {
        Self { last_lap: start, total: Duration::ZERO, progress: None }
    }

    /// Starts again from zero if `progress` differs from the last one.
    pub(super) fn restart_on_change(&mut self, progress: u64) {
        if self.progress.replace(progress).is_some_and(|before| before != progress) {
            (self.last_lap, self.total) = (Instant::now(), Duration::ZERO);
        }
    }

    /// The time so far.
    pub(super) fn lap(&mut self) -> Duration {
        let now = Instant::now();
        self.total += LONGEST_LAP.min(now - std::mem::replace(&mut self.last_lap, now));
        self.total
    }
}

impl Monitor {
    /// Changes while bytes move on the ring of a call, or else at a rank that is waited for.
    pub(super) fn data_progress(&self, kind: WaitKind<'_>) -> u64 {
        let ranks = match kind {
            WaitKind::Call(ring) => return ring.data_progress(),
            WaitKind::Ranks { waiting_for, .. } => waiting_for(),
            WaitKind::Members(wait) => (wait.waiting_for)(),
            _ => return 0,
        };
        ranks.iter().map(|rank| self.table.record(rank).data_progress.load(Relaxed)).sum()
    }

    /// How long a call on `ring` may wait.
    pub(super) fn timeout_of(&self, ring: &RingControl) -> Duration {
        lock(&ring.timeout).unwrap_or(self.timeout)
    }

    /// The error for a call on `ring` that has waited for `timeout`.
    pub(crate) fn overdue(&self, ring: &RingControl, timeout: Duration) -> Error {
        let unknown =
            || WaitingCall { what: format!("in a call on {}", ring.name), ..WaitingCall::default() };
        self.timed_out(timeout, &ring.running_call().unwrap_or_else(unknown), Some(ring))
    }

    /// The error for a caller who has waited `timeout` for a call that depends on `pending`.
    pub(crate) fn overdue_behind(&self, pending: &PendingWait, timeout: Duration) -> Error {
        self.timed_out(timeout, &pending.call(), None)
    }

    /// If no rank is late for the `call`, those that take part and do not wait too are at fault.
    pub(super) fn timed_out(
        &self,
        timeout: Duration,
        call: &WaitingCall,
        ring: Option<&RingControl>,
    ) -> Error {
        let (table, mut late) = (&self.table, call.late);
        let request = table.request_reports();
        // Ranks in one cycle time out together, so some stalls end while this one pauses.
        let earlier: Vec<_> = (0..table.size).map(|rank| table.stall_of(rank)).collect();
        let silent = self.silent_ranks();
        let peer_ranks = || call.unfinished.iter();
        if late.is_empty() {
            late.extend(peer_ranks().filter(|&rank| silent.contains(rank)));
        }
        // A late rank may wait for others in turn, and the cause is at the end of that chain.
        let stall_of = |rank: usize| {
            table.stall_of(rank).or_else(|| earlier[rank].clone()).filter(|_| !silent.contains(rank))
        };
        let (mut involved, mut before) = (late.iter().chain(peer_ranks()).collect(), RankSet::default());
        while involved != before {
            before = involved;
            involved.extend(before.iter().filter_map(stall_of).flat_map(|stall| stall.waiting_for.iter()));
        }
        // A rank whose peer stopped inside their call waits for nobody, so the chain breaks off at it.
        let others = |ranks: RankSet| ranks.iter().filter(|&rank| rank != table.rank);
        let breaks_off = others(involved).any(|rank| stall_of(rank).is_none());
        if breaks_off && !involved.iter().any(|rank| silent.contains(rank)) {
            involved.extend(silent.iter().filter(|&rank| !table.has_left(rank)));
        }
        let mut shown: Vec<_> = others(involved).collect();
        shown.sort_by_key(|&rank| (!silent.contains(rank), !late.contains(rank)));
        let (mut notes, only) = (Notes::new(table), |rank| RankSet::from_iter([rank]));
        for ranks in table.silent_hosts(involved).take(RANKS_SHOWN) {
            notes.line(format!("the host of {ranks} is stopped or cut off"));
        }
        for rank in shown.into_iter().take(RANKS_SHOWN) {
            let last_call =
                ring.filter(|_| call.unfinished.contains(rank)).and_then(|ring| ring.last_call_of(rank));
            let state = match stall_of(rank) {
                _ if !table.has_joined(rank) => "has not started".to_owned(),
                Some(stall) => {
                    notes.mark(only(rank), stall.site, Mark::Now);
                    stall.calls
                }
                None => {
                    let state = if silent.contains(rank) { "is busy or stopped" } else { "waits too" };
                    last_call.iter().for_each(|last| notes.mark(only(rank), last.site, Mark::LastCall));
                    last_call.map_or_else(|| state.to_owned(), |last| format!("{state}; it {}", last.text))
                }
            };
            notes.line(format!("rank {rank} {state}"));
        }
        notes.mark(only(table.rank), call.site, Mark::Now);
        let busy = others(involved).filter(|&rank| silent.contains(rank)).collect();
        JobStatus::gather(table, request, Instant::now(), || false).add_stacks(busy, &mut notes);
        ring.iter().flat_map(|ring| ring.partings()).for_each(|parting| notes.parting(&parting));
        let whom = if late.is_empty() { String::new() } else { format!(" for {late}") };
        notes.below(&error!(
            Timeout,
            "timed out after {timeout:?}: rank {} waits{whom} {}", table.rank, call.what
        ))
    }

    /// The ranks that are in no wait. This one keeps its heartbeat up, since others are checking too.
    fn silent_ranks(&self) -> RankSet {
        let table = &self.table;
        let before: Vec<_> = (0..table.size).map(|rank| table.heartbeats_of(rank)).collect();
        for _ in 0..PAUSES {
            table.heartbeat();
            thread::sleep(PAUSE + self.shortest_nap() * 2 / PAUSES);
        }
        (0..table.size).filter(|&rank| table.heartbeats_of(rank) == before[rank]).collect()
    }
}
