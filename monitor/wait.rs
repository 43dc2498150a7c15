//! Every wait of a rank: spin, yield, then sleep, looking between naps for a reason to give up.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};
use std::{hint, thread};

use super::deadline::Stopwatch;
use super::pending_wait::PendingWait;
use super::stall::{CycleSearch, Stall};
use super::watchdog::Watchdog;
use super::{RankSet, RankTable, Relay, RingControl, interrupt};
use crate::device::lock;
use crate::error::{Error, ErrorKind, Result, error};
use crate::shmem::{Arena, EventCount};

const SPINS: u32 = 400;
/// A sleep costs tens of microseconds, so it starts only when that no longer matters.
const YIELD_FOR: Duration = Duration::from_millis(2);
/// Naps double up to this, which bounds how late a death is noticed.
const LONGEST_NAP: Duration = Duration::from_millis(25);
/// A device library that is this slow to launch a call is waiting for the peers to make theirs.
const SLOW_LAUNCH: Duration = Duration::from_secs(1);

/// What a wait is for.
#[derive(Clone, Copy)]
pub(crate) enum WaitKind<'a> {
    /// The issuing thread is inside a blocking call on the ring.
    Call(&'a RingControl),
    /// A CPU comm stream's thread is inside a call on the ring.
    Background(&'a RingControl),
    /// A device library is launching a call on the ring.
    Launch(&'a RingControl),
    /// A ring's engine is connecting, now that all members have joined.
    Connecting(&'a RingControl),
    /// A CPU comm stream's job, which has its own deadline.
    Job,
    /// Work on a device. The closure says whether calls in flight hold it up.
    Device(&'a dyn Fn() -> bool),
    /// Other ranks, for an pending wait. Only the issuing thread looks for cycles.
    PendingWait { pending: &'a PendingWait, background: bool },
    /// Other ranks, outside any call. `what` completes "waits for rank 1 ...".
    Ranks {
        what: &'a dyn Fn() -> String,
        waiting_for: &'a dyn Fn() -> RankSet,
        /// False if it is not known which of them are needed, so that one may leave.
        all_needed: bool,
    },
}

pub(crate) struct Monitor {
    pub(crate) table: Arc<RankTable>,
    pub(crate) arena: Arc<Arena>,
    pub(crate) timeout: Duration,
    pub(super) devices: Watchdog,
    /// Present if the job spans hosts.
    pub(crate) relay: Mutex<Option<Relay>>,
    /// Threads that make calls beside the issuing one. While there are any, a wait is no stall.
    pub(crate) extra_issuers: AtomicUsize,
    /// Held by the thread that posts the rank's stall.
    stall_turn: Mutex<()>,
    pub(super) pending: Mutex<Vec<Weak<PendingWait>>>,
    rings: Mutex<Vec<Weak<RingControl>>>,
    crowded: AtomicBool,
    failure: OnceLock<Error>,
}

impl Monitor {
    pub(crate) fn new(table: RankTable, timeout: Duration) -> Arc<Self> {
        let (devices, relay, extra_issuers, stall_turn, pending, rings, failure) = Default::default();
        Arc::new(Self {
            arena: Arena::new(&table.file),
            table: Arc::new(table),
            timeout,
            devices,
            relay,
            extra_issuers,
            stall_turn,
            pending,
            rings,
            crowded: AtomicBool::new(true),
            failure,
        })
    }

    pub(crate) fn watch(&self, ring: &Arc<RingControl>) {
        self.crowded.store(self.table.is_crowded(), Relaxed);
        let mut rings = lock(&self.rings);
        rings.retain(|ring| ring.strong_count() > 0);
        rings.push(Arc::downgrade(ring));
    }

    fn rings(&self) -> Vec<Arc<RingControl>> {
        lock(&self.rings).iter().filter_map(Weak::upgrade).collect()
    }

    /// Ends this rank's part in the job: fails its rings and tells every rank why.
    pub(crate) fn abort(&self, cause: &Error) {
        self.table.post_failure(self.failure.get_or_init(|| cause.clone()));
        self.rings().iter().for_each(|ring| drop(ring.fail(cause.clone())));
        self.abort_in_flight(cause);
    }

    /// The error that this rank was aborted with, or the first of a ring.
    pub(crate) fn first_failure(&self) -> Option<Error> {
        self.failure.get().cloned().or_else(|| self.rings().iter().find_map(|ring| ring.check().err()))
    }

    /// Waits for news in shared memory, whose writer rings `event count`. Rings it too, before pausing.
    #[inline(always)]
    pub(crate) fn wait_at(
        &self,
        wakeup: &EventCount,
        kind: WaitKind<'_>,
        mut ready: impl FnMut() -> bool,
    ) -> Result<()> {
        for _ in 0..if self.crowded.load(Relaxed) { 1 } else { SPINS } {
            if ready() {
                return Ok(());
            }
            hint::spin_loop();
        }
        self.pause_at(wakeup, kind, ready)
    }

    #[cold]
    fn pause_at(
        &self,
        wakeup: &EventCount,
        kind: WaitKind<'_>,
        mut ready: impl FnMut() -> bool,
    ) -> Result<()> {
        wakeup.notify_all();
        self.wait(kind, &mut |nap| Ok(if nap.is_zero() { ready() } else { wakeup.sleep(nap, &mut ready) }))
    }

    /// Waits for something that can only be polled.
    pub(crate) fn wait_polling(
        &self,
        kind: WaitKind<'_>,
        mut ready: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        // A device often answers sooner than a yield returns.
        if matches!(kind, WaitKind::Device(_)) && !self.crowded.load(Relaxed) {
            for _ in 0..SPINS {
                if ready()? {
                    return Ok(());
                }
            }
        }
        self.wait(kind, &mut |nap| {
            thread::sleep(nap / 32);
            ready()
        })
    }

    /// Waits until `attempt` succeeds. It may take as long as it is given.
    #[inline(never)]
    pub(crate) fn wait(
        &self,
        kind: WaitKind<'_>,
        attempt: &mut dyn FnMut(Duration) -> Result<bool>,
    ) -> Result<()> {
        if attempt(Duration::ZERO)? {
            return Ok(());
        }
        let start = Instant::now();
        while start.elapsed() < YIELD_FOR {
            thread::yield_now();
            if attempt(Duration::ZERO)? {
                return Ok(());
            }
        }
        let mut search = CycleSearch::new(&self.table, &self.stall_turn);
        let (mut nap, mut watch) = (YIELD_FOR, Stopwatch::since(start));
        loop {
            watch.restart_on_change(self.data_progress(kind));
            if let Err(cause) = self.find_fault(kind, watch.lap(), &mut search) {
                let between_calls = matches!(kind, WaitKind::Ranks { .. } | WaitKind::PendingWait { .. });
                // A rank may have done its part and ended since the last look.
                if between_calls && attempt(Duration::ZERO)? {
                    return Ok(());
                }
                // Where no one ring keeps the error, the other ranks hear of it from the rank table.
                // An pending wait's other ranks see a lost rank for themselves.
                let is_seen =
                    matches!(kind, WaitKind::PendingWait { .. }) && cause.kind() == ErrorKind::PeerLost;
                if (between_calls && !is_seen) || cause.kind() == ErrorKind::Deadlock {
                    self.abort(&cause);
                }
                return Err(cause);
            }
            let asleep = Instant::now();
            while let Some(rest) = nap.checked_sub(asleep.elapsed()) {
                if attempt(rest)? {
                    return Ok(());
                }
            }
            // The last attempt looked before it slept.
            if attempt(Duration::ZERO)? {
                return Ok(());
            }
            nap = LONGEST_NAP.min(nap * 2);
        }
    }

    fn find_fault(&self, kind: WaitKind<'_>, waited: Duration, search: &mut CycleSearch<'_>) -> Result<()> {
        interrupt::check(self.table.rank).inspect_err(|cause| self.abort(cause))?;
        self.table.wake_relay();
        match kind {
            WaitKind::Call(ring) | WaitKind::Background(ring) | WaitKind::Launch(ring) => {
                ring.inspect()?;
                let timeout = self.timeout_of(ring);
                // A launched call's deadline starts at the head of its stream, and the watchdog keeps it.
                if waited > timeout && !matches!(kind, WaitKind::Launch(_)) {
                    return Err(ring.fail(self.overdue(ring, timeout)));
                }
            }
            WaitKind::Connecting(ring) => {
                ring.inspect()?;
                let what = || format!("to connect {}", ring.name);
                if waited > self.timeout {
                    let members = (0..ring.size).filter_map(|position| ring.rank_at(position));
                    let members: Vec<_> = members.map(|rank| (rank, String::new())).collect();
                    return Err(self.timed_out(self.timeout, RankSet::default(), &what(), &members));
                }
            }
            WaitKind::Ranks { what, waiting_for, all_needed } => {
                self.check_ranks(what, waiting_for, all_needed, waited, self.timeout)?;
            }
            WaitKind::PendingWait {
                pending: PendingWait { what, waiting_for, all_needed, timeout }, ..
            } => {
                self.check_ranks(&|| what.clone(), waiting_for, *all_needed, waited, *timeout)?;
            }
            WaitKind::Device(held) if waited > self.timeout && !held() => {
                return Err(self.timed_out(self.timeout, RankSet::default(), "for work on its device", &[]));
            }
            WaitKind::Job | WaitKind::Device(_) => {}
        }
        if let WaitKind::Background(_) | WaitKind::PendingWait { background: true, .. } = kind {
            return Ok(());
        }
        self.check_in_flight();
        search.look(self.stall(kind, waited)).map_or(Ok(()), Err)
    }

    fn check_ranks(
        &self,
        what: &dyn Fn() -> String,
        waiting_for: &dyn Fn() -> RankSet,
        all_needed: bool,
        waited: Duration,
        timeout: Duration,
    ) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(cause.clone()))?;
        self.find_lost_rank(what, waiting_for, all_needed)?;
        if waited > timeout { Err(self.timed_out(timeout, waiting_for(), &what(), &[])) } else { Ok(()) }
    }

    pub(crate) fn find_lost_rank(
        &self,
        what: &dyn Fn() -> String,
        waiting_for: &dyn Fn() -> RankSet,
        all_needed: bool,
    ) -> Result<()> {
        let lacked = waiting_for();
        let may_leave = !all_needed && lacked.iter().any(|rank| !self.table.has_left(rank));
        // A rank that has already done its part may still fail or die, which dooms the job too.
        for rank in self.table.others().iter() {
            let waiter = || format!("rank {} waits {}", self.table.rank, what());
            if let Some(cause) = self.table.absence(rank, waiter)
                && (!self.table.has_left(rank) || (!may_leave && waiting_for().contains(rank)))
            {
                return Err(cause);
            }
        }
        Ok(())
    }

    /// What this rank is stalled on, unless it can get further without help.
    fn stall(&self, kind: WaitKind<'_>, waited: Duration) -> Option<Stall> {
        let rings = self.rings();
        let progress = rings.iter().map(|ring| ring.progress()).sum();
        let mut waits = self.pending_waits();
        match kind {
            _ if self.extra_issuers.load(Acquire) > 0 => return None,
            WaitKind::Connecting(_) => return None,
            WaitKind::Launch(_) if waited < SLOW_LAUNCH => return None,
            WaitKind::Device(held) if !held() => return None,
            WaitKind::Ranks { what, waiting_for, .. } => {
                waits.push((
                    what(),
                    waiting_for().iter().filter(|&rank| !self.table.has_left(rank)).collect(),
                ));
            }
            _ => {}
        }
        for ring in rings.iter().filter(|ring| ring.is_busy() && ring.check().is_ok()) {
            let (call, waiting_for) = ring.front()?;
            waits.push((format!("in {call}"), waiting_for));
        }
        if waits.is_empty() || waits.iter().any(|(_, waiting_for): &(_, RankSet)| waiting_for.is_empty()) {
            return None;
        }
        let calls: Vec<_> =
            waits.iter().map(|(what, waiting_for)| format!("for {waiting_for} {what}")).collect();
        let waiting_for = waits.iter().flat_map(|(_, waiting_for)| waiting_for.iter()).collect();
        Some(Stall { waiting_for, calls: format!("waits {}", calls.join(", and ")), progress })
    }

    /// Returns when all ranks have come to the same `purpose`, with the union of their `votes`.
    pub(crate) fn job_barrier(&self, purpose: JobBarrier, votes: u32) -> Result<u32> {
        let union = self.gather(purpose, votes)?;
        // A process may exit after the last meeting, and its links with it. Once all have come a
        // second time, no host still needs news of the first, so the second may fail.
        if matches!(purpose, JobBarrier::Finish) && self.table.spans_hosts() {
            let _ = self.gather(purpose, votes);
        }
        Ok(union)
    }

    fn gather(&self, purpose: JobBarrier, votes: u32) -> Result<u32> {
        let table = &self.table;
        let own = table.record(table.rank);
        let meeting = own.meetings.load(Relaxed) + 1;
        // Nobody enters the meeting after next before everybody has read this one's ballots.
        let ballot = |rank| &table.record(rank).ballots[meeting as usize % 2];
        ballot(table.rank).store((purpose as u64) << 32 | u64::from(votes), Relaxed);
        own.meetings.store(meeting, Release);
        table.announce();
        let waiting_for = || {
            (0..table.size)
                .filter(|&rank| table.record(rank).meetings.load(Acquire) < meeting)
                .collect::<RankSet>()
        };
        let what = || JobBarrier::WORDS[purpose as usize].to_owned();
        self.wait_at(
            table.wakeup(),
            WaitKind::Ranks { what: &what, waiting_for: &waiting_for, all_needed: true },
            || waiting_for().is_empty(),
        )?;
        (0..table.size).try_fold(0, |union, rank| {
            let theirs = ballot(rank).load(Relaxed);
            match JobBarrier::WORDS.get((theirs >> 32) as usize) {
                Some(other) if theirs >> 32 != purpose as u64 => Err(error!(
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
