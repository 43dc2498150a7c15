//! Every wait of a rank: spin, yield, then sleep, looking between naps for a reason to give up.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};
use std::{hint, thread};

use super::deadline::Stopwatch;
use super::pending_wait::PendingWait;
use super::report::{Reporter, WaitEntry, WaitList, signals};
use super::stall::CycleSearch;
use super::watchdog::Watchdog;
use super::{RankSet, RankTable, Relay, RingControl};
use crate::device::{HostQueue, lock};
use crate::error::{Error, ErrorKind, Result};
use crate::shmem::{Arena, EventCount};

const SPINS: u32 = 400;
/// A sleep costs tens of microseconds, so it starts only when that no longer matters.
const YIELD_FOR: Duration = Duration::from_millis(2);
/// Naps double up to a millisecond for each rank of the job, within these bounds. That bounds how late a
/// death is noticed.
const LONGEST_NAP: [usize; 2] = [10, 25];
/// A check for faults takes about 2 µs for each rank of the job. Ranks that share a core nap ten times as long as
/// their checks take, which leaves most of the core to the ranks that they wait for.
const NAP_PER_LOOK: Duration = Duration::from_micros(20);
/// A [`Stopwatch`] would take a much longer one for a suspension.
const LONGEST_CROWDED_NAP: Duration = Duration::from_millis(300);

/// What a wait is for.
#[derive(Clone, Copy)]
pub(crate) enum WaitKind<'a> {
    /// Peers, inside a call that the host runs on the ring.
    Call(&'a RingControl),
    /// A device library is launching a call on the ring.
    Launch(&'a RingControl),
    /// A ring's engine is connecting, now that all members have joined.
    Connecting(&'a RingControl),
    /// Calls that another thread runs, and that have their own deadlines.
    Work,
    /// The same, for a caller who will give up by itself and may then make other calls.
    WorkWithLimit,
    /// Work on a device: calls in flight, which have their own deadlines, or else compute.
    Device { for_calls: bool },
    /// Some members of a ring, outside any call. Other ranks do not matter, and a failure is the
    /// caller's to pass on.
    Members(&'a MemberWait<'a>),
    /// Other ranks, for something that the whole job does. A failure aborts the rank.
    /// `what` completes "waits for rank 1 ...".
    Ranks {
        what: &'a dyn Fn() -> String,
        waiting_for: &'a dyn Fn() -> RankSet,
        /// False if it is not known which of them are needed, so that one may leave.
        all_needed: bool,
    },
}

/// See [`WaitKind::Members`].
pub(crate) struct MemberWait<'a> {
    /// Completes "waits for rank 1 ...".
    pub(crate) what: &'a dyn Fn() -> String,
    pub(crate) waiting_for: &'a dyn Fn() -> RankSet,
    /// The ranks whose death or failure ends the wait.
    pub(crate) members: RankSet,
    /// False if it is not known which of `waiting_for` are needed, so that one may leave.
    pub(crate) all_needed: bool,
    pub(crate) timeout: Duration,
}

/// One rank's watch over its waits, its rings and the other ranks.
pub(crate) struct Monitor {
    pub(crate) table: Arc<RankTable>,
    pub(crate) arena: Arc<Arena>,
    pub(crate) timeout: Duration,
    /// Watches the calls that are in flight on devices.
    pub(super) devices: Watchdog,
    /// Present if the job spans hosts.
    pub(crate) relay: Mutex<Option<Relay>>,
    /// Set if the program has promised that one thread at a time makes this rank's calls.
    pub(crate) is_single_threaded: AtomicBool,
    /// Set if another library runs this rank's calls, which then have no deadline.
    pub(super) is_observer: AtomicBool,
    /// Held by the thread that posts the rank's stall.
    pub(super) stall_writer: Mutex<()>,
    /// Held by the thread that is in a job barrier.
    pub(super) in_job_barrier: Mutex<()>,
    /// Waits that queued calls depend on, such as for a ring that is not yet made.
    pub(super) pending: Mutex<Vec<Weak<PendingWait>>>,
    /// The ranks that this one has gone on without.
    pub(super) left_out: Mutex<RankSet>,
    pub(super) waits: WaitList,
    pub(super) reporter: Mutex<Option<Reporter>>,
    rings: Mutex<Vec<Weak<RingControl>>>,
    /// The host has more ranks than cores, so spinning would only hold up a peer.
    crowded: AtomicBool,
    failure: OnceLock<Error>,
}

impl Monitor {
    pub(crate) fn new(table: RankTable, timeout: Duration) -> Arc<Self> {
        let (devices, relay, is_single_threaded, stall_writer, in_job_barrier, pending, rings, failure) =
            Default::default();
        Arc::new(Self {
            arena: Arena::new(&table.file),
            table: Arc::new(table),
            timeout,
            devices,
            relay,
            is_single_threaded,
            is_observer: AtomicBool::new(false),
            stall_writer,
            in_job_barrier,
            pending,
            left_out: Mutex::default(),
            waits: WaitList::default(),
            reporter: Mutex::default(),
            rings,
            crowded: AtomicBool::new(true),
            failure,
        })
    }

    /// From now on the rank answers requests for reports, and announces its long waits.
    pub(crate) fn start_reporter(self: &Arc<Self>) -> Result<()> {
        Reporter::start(self).map(|reporter| *lock(&self.reporter) = Some(reporter))
    }

    pub(crate) fn watch(&self, ring: &Arc<RingControl>) {
        super::exec_marker::set();
        self.crowded.store(self.table.ranks_per_core() > 1, Relaxed);
        let mut rings = lock(&self.rings);
        rings.retain(|ring| ring.strong_count() > 0);
        rings.push(Arc::downgrade(ring));
    }

    pub(super) fn rings(&self) -> Vec<Arc<RingControl>> {
        lock(&self.rings).iter().filter_map(Weak::upgrade).collect()
    }

    /// Whether this rank has a call that has not ended, or is stalled outside one.
    pub(super) fn is_waiting(&self) -> bool {
        self.rings().iter().any(|ring| ring.is_busy() && ring.check().is_ok())
            || !self.pending_waits().is_empty()
            || self.table.stall_of(self.table.rank).is_some()
    }

    /// Ends this rank's part in the job: fails its rings and tells every rank why.
    pub(crate) fn abort(&self, cause: &Error) {
        self.table.post_failure(self.failure.get_or_init(|| cause.clone()));
        self.rings().iter().for_each(|ring| drop(ring.fail(cause.clone())));
        self.abort_in_flight(cause);
    }

    /// The error that this rank was aborted with, or the first of a ring.
    pub(crate) fn first_failure(&self) -> Option<Error> {
        let mut rings = self.rings().into_iter().filter(|ring| !ring.is_abandoned());
        self.failure.get().cloned().or_else(|| rings.find_map(|ring| ring.check().err()))
    }

    pub(crate) fn check_is_not_aborted(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Waits for news in shared memory, whose writer notifies `wakeup`. Notifies it too, before pausing.
    #[inline(always)]
    pub(crate) fn wait_at(
        &self,
        wakeup: &EventCount,
        kind: WaitKind<'_>,
        mut ready: impl FnMut() -> bool,
    ) -> Result<()> {
        if self.spin_until(&mut ready) {
            return Ok(());
        }
        wakeup.notify_all();
        self.pause_at(wakeup, kind, ready)
    }

    /// Waits until all ranks have published something, as this one has. Each of them must wait here for it.
    /// Only the last to come wakes the others, since all the rest would wake them in vain.
    #[inline(always)]
    pub(crate) fn wait_for_all_at(
        &self,
        wakeup: &EventCount,
        kind: WaitKind<'_>,
        mut have_all: impl FnMut() -> bool,
    ) -> Result<()> {
        if self.spin_until(&mut have_all) {
            wakeup.notify_all();
            return Ok(());
        }
        if wakeup.notify_if_last(&mut have_all) { Ok(()) } else { self.pause_at(wakeup, kind, have_all) }
    }

    #[inline(always)]
    fn spin_until(&self, mut ready: impl FnMut() -> bool) -> bool {
        for _ in 0..if self.crowded.load(Relaxed) { 1 } else { SPINS } {
            if ready() {
                return true;
            }
            hint::spin_loop();
        }
        false
    }

    #[cold]
    fn pause_at(
        &self,
        wakeup: &EventCount,
        kind: WaitKind<'_>,
        mut ready: impl FnMut() -> bool,
    ) -> Result<()> {
        self.wait(kind, &mut |nap| Ok(if nap.is_zero() { ready() } else { wakeup.sleep(nap, &mut ready) }))
    }

    /// Waits for something that can only be polled.
    pub(crate) fn wait_polling(
        &self,
        kind: WaitKind<'_>,
        mut ready: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        // A device often answers sooner than a yield returns.
        if matches!(kind, WaitKind::Device { .. }) && !self.crowded.load(Relaxed) {
            for _ in 0..SPINS {
                if ready()? {
                    return Ok(());
                }
            }
        }
        self.wait(kind, &mut |nap| {
            // Nobody wakes this thread, so it looks many times in a nap.
            thread::sleep(nap / 32);
            ready()
        })
    }

    /// Waits until `attempt` succeeds. It gets the longest time for which it may block.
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
        self.wait_in_naps(kind, start, attempt)
    }

    /// The rest of a wait that began at `start`. Unlike its first part, this allocates.
    #[inline(never)]
    fn wait_in_naps(
        &self,
        kind: WaitKind<'_>,
        start: Instant,
        attempt: &mut dyn FnMut(Duration) -> Result<bool>,
    ) -> Result<()> {
        let (mut search, mut stalled) = (CycleSearch::new(self), None);
        let mut entry = WaitEntry::new(self, kind, start);
        let shortest = self.shortest_nap();
        if shortest > YIELD_FOR && sleep_through(shortest, attempt)? {
            return Ok(());
        }
        let (mut nap, mut watch) = (YIELD_FOR.max(shortest), Stopwatch::since(start));
        loop {
            watch.restart_on_change(self.data_progress(kind));
            // A comm stream's thread has no deadline until a caller waits for it, and that caller
            // is the one who looks for cycles.
            let (is_comm_thread, has_deadline) =
                HostQueue::is_current_awaited().map_or((false, true), |is_awaited| (true, is_awaited));
            if !has_deadline {
                watch = Stopwatch::since(Instant::now());
            }
            entry.update(watch.lap());
            let mut outcome = self.find_fault(kind, watch.lap());
            if outcome.is_ok() && !is_comm_thread {
                outcome = self.find_cycle(kind, watch.lap(), &mut search, &mut stalled);
            }
            if let Err(cause) = outcome {
                // A rank may have done its part and ended since the last attempt.
                if matches!(kind, WaitKind::Ranks { .. } | WaitKind::Members(_)) && attempt(Duration::ZERO)? {
                    return Ok(());
                }
                signals::await_delivery();
                self.table.post_first_error(&cause);
                if matches!(kind, WaitKind::Ranks { .. }) || cause.kind() == ErrorKind::Deadlock {
                    self.abort(&cause);
                }
                return Err(cause);
            }
            if sleep_through(nap, attempt)? {
                return Ok(());
            }
            let longest = self.table.size.clamp(LONGEST_NAP[0], LONGEST_NAP[1]);
            nap = Duration::from_millis(longest as u64).min(nap * 2).max(shortest);
        }
    }

    /// 0 unless ranks share cores.
    pub(super) fn shortest_nap(&self) -> Duration {
        let looks = self.table.size * (self.table.ranks_per_core() - 1);
        (NAP_PER_LOOK * looks as u32).min(LONGEST_CROWDED_NAP)
    }

    /// Blocks until a CPU comm stream has run the callback with `sequence`.
    pub(super) fn wait_for_queue(&self, queue: &HostQueue, sequence: u64) -> Result<()> {
        queue.mark_awaited(sequence);
        self.wait(WaitKind::Work, &mut |nap| {
            if !nap.is_zero() {
                queue.sleep_until(sequence, nap);
            }
            Ok(queue.has_finished(sequence))
        })
        // The callback uses the caller's tensors, and ends soon now that its ring has failed.
        .inspect_err(|_| queue.sleep_until(sequence, self.timeout))
    }
}

/// Makes attempts that block until one succeeds or `nap` has passed, and says which.
fn sleep_through(nap: Duration, attempt: &mut dyn FnMut(Duration) -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    while let Some(rest) = nap.checked_sub(start.elapsed()) {
        if attempt(rest)? {
            return Ok(true);
        }
    }
    // The last attempt looked before it slept.
    attempt(Duration::ZERO)
}
