//! Every wait of a rank: spin, yield, then sleep, looking between naps for a reason to give up.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};
use std::{hint, thread};

use super::deadline::Stopwatch;
use super::errand::Errand;
use super::stall::{CycleSearch, Stall};
use super::watchdog::Supervision;
use super::{Arena, Bell, Board, RankSet, Relay, RingControl, interrupt};
use crate::device::lock;
use crate::error::{Error, ErrorKind, Result, error};

const SPINS: u32 = 400;
/// A sleep costs tens of microseconds, so it starts only when that no longer matters.
const YIELD_FOR: Duration = Duration::from_millis(2);
/// Naps double up to this, which bounds how late a death is noticed.
const LONGEST_NAP: Duration = Duration::from_millis(25);
/// A device library that is this slow to launch a call is waiting for the peers to make theirs.
const SLOW_LAUNCH: Duration = Duration::from_secs(1);

/// What a wait is for.
#[derive(Clone, Copy)]
pub(crate) enum Subject<'a> {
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
    /// Other ranks, for an errand. Only the issuing thread looks for cycles.
    Errand { errand: &'a Errand, background: bool },
    /// Other ranks, outside any call. `what` completes "waits for rank 1 ...".
    Ranks {
        what: &'a dyn Fn() -> String,
        lacks: &'a dyn Fn() -> RankSet,
        /// False if it is not known which of them are needed, so that one may leave.
        all_needed: bool,
    },
}

pub(crate) struct Monitor {
    pub(crate) board: Arc<Board>,
    pub(crate) arena: Arc<Arena>,
    pub(crate) timeout: Duration,
    pub(super) devices: Supervision,
    /// In the first rank of each host, if there are several.
    pub(crate) relay: Mutex<Option<Relay>>,
    /// Threads that make calls beside the issuing one. While there are any, a wait is no stall.
    pub(crate) extra_issuers: AtomicUsize,
    /// Held by the thread that posts the rank's stall.
    stall_turn: Mutex<()>,
    pub(super) errands: Mutex<Vec<Weak<Errand>>>,
    rings: Mutex<Vec<Weak<RingControl>>>,
    crowded: AtomicBool,
    failure: OnceLock<Error>,
}

impl Monitor {
    pub(crate) fn new(board: Board, timeout: Duration) -> Arc<Self> {
        let (devices, relay, extra_issuers, stall_turn, errands, rings, failure) = Default::default();
        Arc::new(Self {
            arena: Arena::new(&board.file),
            board: Arc::new(board),
            timeout,
            devices,
            relay,
            extra_issuers,
            stall_turn,
            errands,
            rings,
            crowded: AtomicBool::new(true),
            failure,
        })
    }

    pub(crate) fn watch(&self, ring: &Arc<RingControl>) {
        self.crowded.store(self.board.is_crowded(), Relaxed);
        let mut rings = lock(&self.rings);
        rings.retain(|ring| ring.strong_count() > 0);
        rings.push(Arc::downgrade(ring));
    }

    fn rings(&self) -> Vec<Arc<RingControl>> {
        lock(&self.rings).iter().filter_map(Weak::upgrade).collect()
    }

    /// Ends this rank's part in the job: fails its rings and tells every rank why.
    pub(crate) fn abort(&self, cause: &Error) {
        self.board.post_failure(self.failure.get_or_init(|| cause.clone()));
        self.rings().iter().for_each(|ring| drop(ring.fail(cause.clone())));
        self.abandon_flights(cause);
    }

    /// The error that this rank was aborted with, or the first of a ring.
    pub(crate) fn first_failure(&self) -> Option<Error> {
        self.failure.get().cloned().or_else(|| self.rings().iter().find_map(|ring| ring.check().err()))
    }

    /// Waits for news in shared memory, whose writer rings `bell`. Rings it too, before pausing.
    #[inline(always)]
    pub(crate) fn wait_at(
        &self,
        bell: &Bell,
        subject: Subject<'_>,
        mut ready: impl FnMut() -> bool,
    ) -> Result<()> {
        for _ in 0..if self.crowded.load(Relaxed) { 1 } else { SPINS } {
            if ready() {
                return Ok(());
            }
            hint::spin_loop();
        }
        self.pause_at(bell, subject, ready)
    }

    #[cold]
    fn pause_at(&self, bell: &Bell, subject: Subject<'_>, mut ready: impl FnMut() -> bool) -> Result<()> {
        bell.ring();
        self.wait(subject, &mut |nap| Ok(if nap.is_zero() { ready() } else { bell.sleep(nap, &mut ready) }))
    }

    /// Waits for something that can only be polled.
    pub(crate) fn wait_polling(
        &self,
        subject: Subject<'_>,
        mut ready: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        // A device often answers sooner than a yield returns.
        if matches!(subject, Subject::Device(_)) && !self.crowded.load(Relaxed) {
            for _ in 0..SPINS {
                if ready()? {
                    return Ok(());
                }
            }
        }
        self.wait(subject, &mut |nap| {
            thread::sleep(nap / 32);
            ready()
        })
    }

    /// Waits until `attempt` succeeds. It may take as long as it is given.
    #[inline(never)]
    pub(crate) fn wait(
        &self,
        subject: Subject<'_>,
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
        let mut search = CycleSearch::new(&self.board, &self.stall_turn);
        let (mut nap, mut watch) = (YIELD_FOR, Stopwatch::since(start));
        loop {
            if let Err(cause) = self.find_fault(subject, watch.lap(), &mut search) {
                let between_calls = matches!(subject, Subject::Ranks { .. } | Subject::Errand { .. });
                // A rank may have done its part and ended since the last look.
                if between_calls && attempt(Duration::ZERO)? {
                    return Ok(());
                }
                // Where no one ring keeps the error, the other ranks hear of it from the board.
                // An errand's other ranks see a lost rank for themselves.
                let is_seen =
                    matches!(subject, Subject::Errand { .. }) && cause.kind() == ErrorKind::PeerLost;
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

    fn find_fault(&self, subject: Subject<'_>, waited: Duration, search: &mut CycleSearch<'_>) -> Result<()> {
        interrupt::check(self.board.rank).inspect_err(|cause| self.abort(cause))?;
        self.board.rouse();
        match subject {
            Subject::Call(ring) | Subject::Background(ring) | Subject::Launch(ring) => {
                ring.inspect()?;
                let timeout = self.timeout_of(ring);
                if waited > timeout {
                    return Err(ring.fail(self.overdue(ring, timeout)));
                }
            }
            Subject::Connecting(ring) => {
                ring.check()?;
                let what = || format!("to connect {}", ring.name);
                self.find_lost_rank(&what, &RankSet::default, true)?;
                if waited > self.timeout {
                    let members = (0..ring.size).filter_map(|position| ring.rank_at(position));
                    let members: Vec<_> = members.map(|rank| (rank, String::new())).collect();
                    return Err(self.timed_out(self.timeout, RankSet::default(), &what(), &members));
                }
            }
            Subject::Ranks { what, lacks, all_needed } => {
                self.check_ranks(what, lacks, all_needed, waited, self.timeout)?;
            }
            Subject::Errand { errand: Errand { what, lacks, all_needed, timeout }, .. } => {
                self.check_ranks(&|| what.clone(), lacks, *all_needed, waited, *timeout)?;
            }
            Subject::Device(held) if waited > self.timeout && !held() => {
                return Err(self.timed_out(self.timeout, RankSet::default(), "for work on its device", &[]));
            }
            Subject::Job | Subject::Device(_) => {}
        }
        if let Subject::Background(_) | Subject::Errand { background: true, .. } = subject {
            return Ok(());
        }
        self.supervise();
        search.look(self.stall(subject, waited)).map_or(Ok(()), Err)
    }

    fn check_ranks(
        &self,
        what: &dyn Fn() -> String,
        lacks: &dyn Fn() -> RankSet,
        all_needed: bool,
        waited: Duration,
        timeout: Duration,
    ) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(cause.clone()))?;
        self.find_lost_rank(what, lacks, all_needed)?;
        if waited > timeout { Err(self.timed_out(timeout, lacks(), &what(), &[])) } else { Ok(()) }
    }

    pub(crate) fn find_lost_rank(
        &self,
        what: &dyn Fn() -> String,
        lacks: &dyn Fn() -> RankSet,
        all_needed: bool,
    ) -> Result<()> {
        self.board.check_relay();
        let lacked = lacks();
        let may_leave = !all_needed && lacked.iter().any(|rank| !self.board.has_left(rank));
        // A rank that has already done its part may still fail or die, which dooms the job too.
        for rank in self.board.others().iter() {
            let waiter = || format!("rank {} waits {}", self.board.rank, what());
            if let Some(cause) = self.board.absence(rank, waiter)
                && (!self.board.has_left(rank) || (!may_leave && lacks().contains(rank)))
            {
                return Err(cause);
            }
        }
        Ok(())
    }

    /// What this rank is stalled on, unless it can get further without help.
    fn stall(&self, subject: Subject<'_>, waited: Duration) -> Option<Stall> {
        let rings = self.rings();
        let progress = rings.iter().map(|ring| ring.progress()).sum();
        let mut waits = self.errand_waits();
        match subject {
            _ if self.extra_issuers.load(Acquire) > 0 => return None,
            Subject::Connecting(_) => return None,
            Subject::Launch(_) if waited < SLOW_LAUNCH => return None,
            Subject::Device(held) if !held() => return None,
            Subject::Ranks { what, lacks, .. } => {
                waits.push((what(), lacks().iter().filter(|&rank| !self.board.has_left(rank)).collect()));
            }
            _ => {}
        }
        for ring in rings.iter().filter(|ring| ring.is_busy() && ring.check().is_ok()) {
            let (call, lacks) = ring.front()?;
            waits.push((format!("in {call}"), lacks));
        }
        if waits.is_empty() || waits.iter().any(|(_, lacks): &(_, RankSet)| lacks.is_empty()) {
            return None;
        }
        let calls: Vec<_> = waits.iter().map(|(what, lacks)| format!("for {lacks} {what}")).collect();
        let lacks = waits.iter().flat_map(|(_, lacks)| lacks.iter()).collect();
        Some(Stall { lacks, calls: format!("waits {}", calls.join(", and ")), progress })
    }

    /// Returns when all ranks have come to the same `purpose`, with the union of their `votes`.
    pub(crate) fn meet(&self, purpose: Purpose, votes: u32) -> Result<u32> {
        let union = self.gather(purpose, votes)?;
        // A process may exit after the last meeting, and its links with it. Once all have come a
        // second time, no host still needs news of the first, so the second may fail.
        if matches!(purpose, Purpose::Finish) && self.board.spans_hosts() {
            let _ = self.gather(purpose, votes);
        }
        Ok(union)
    }

    fn gather(&self, purpose: Purpose, votes: u32) -> Result<u32> {
        let board = &self.board;
        let own = board.record(board.rank);
        let meeting = own.meetings.load(Relaxed) + 1;
        // Nobody enters the meeting after next before everybody has read this one's ballots.
        let ballot = |rank| &board.record(rank).ballots[meeting as usize % 2];
        ballot(board.rank).store((purpose as u64) << 32 | u64::from(votes), Relaxed);
        own.meetings.store(meeting, Release);
        board.announce();
        let lacks = || {
            (0..board.size)
                .filter(|&rank| board.record(rank).meetings.load(Acquire) < meeting)
                .collect::<RankSet>()
        };
        let what = || Purpose::WORDS[purpose as usize].to_owned();
        self.wait_at(board.bell(), Subject::Ranks { what: &what, lacks: &lacks, all_needed: true }, || {
            lacks().is_empty()
        })?;
        (0..board.size).try_fold(0, |union, rank| {
            let theirs = ballot(rank).load(Relaxed);
            match Purpose::WORDS.get((theirs >> 32) as usize) {
                Some(other) if theirs >> 32 != purpose as u64 => Err(error!(
                    Mismatch,
                    "rank {} is about {}, but rank {rank} is about {other}",
                    board.rank,
                    what()
                )),
                _ => Ok(union | theirs as u32),
            }
        })
    }
}

/// Why all of a job's ranks meet.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Start,
    Plan,
    Finish,
}

impl Purpose {
    const WORDS: [&'static str; 3] = ["to start the job", "to build a plan", "to finish"];
}
