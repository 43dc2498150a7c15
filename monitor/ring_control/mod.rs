//! What a ring's members share besides data: who they are, the calls that each has posted, and the
//! ring's first failure.

mod describe;
mod observed;
mod partings;
mod peers;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

pub(super) use partings::Parting;
use partings::Partings;
pub(crate) use peers::Peers;

use super::history::BLOCK;
use super::lanes::Log;
use super::report::WaitLog;
use super::ring_memory::RingMemory;
use super::{Label, Lane, RankTable, RingShape, Signature, SiteId, quoted};
use crate::device::Stream;
use crate::error::{Error, ErrorKind, Result, error};

/// What the monitor needs of a ring's engine.
pub(crate) trait Abortable: Send + Sync {
    /// Asks for errors that the engine met in the background, unless it is in a call.
    fn poll(&self) -> Result<()>;

    /// Stops the engine's work, once no thread is inside it.
    fn abort(&self);
}

pub(crate) struct RingControl {
    /// Such as "ring 0".
    pub(crate) name: String,
    pub(crate) position: usize,
    pub(crate) size: usize,
    pub(crate) engine: OnceLock<Weak<dyn Abortable>>,
    /// Its comm stream on the CPU, whose queued calls have yet to be posted.
    pub(crate) comm_stream: OnceLock<Stream>,
    /// While the comm stream waits for a call on another ring, says whether that is still running.
    pub(crate) is_held_up: Mutex<Option<Box<dyn Fn() -> bool + Send>>>,
    /// Replaces the rank's timeout for calls on this ring.
    pub(crate) timeout: Mutex<Option<Duration>>,
    /// Whether the other members had given up before this one joined.
    pub(crate) is_late: bool,
    /// Whether a CUDA graph holds one of its calls. A replay posts nothing.
    pub(super) is_in_graph: AtomicBool,

    /// If another library runs its calls, the last one that has ended. Otherwise 0.
    ended: AtomicU64,
    used: Box<[AtomicBool]>,
    /// The first error, as this rank met it.
    failure: OnceLock<Error>,
    /// Set once the rank has gone on without the ring, whose error then no longer counts as the rank's.
    is_abandoned: AtomicBool,
    partings: Mutex<Partings>,
    wait_log: Mutex<WaitLog>,
    memory: RingMemory,
    table: Arc<RankTable>,
}

impl RingControl {
    /// Takes a position in a ring.
    pub(crate) fn join(
        table: &Arc<RankTable>,
        shape: RingShape,
        name: String,
        position: usize,
    ) -> Result<Self> {
        let (memory, size) = (RingMemory::open(table, shape)?, shape.size);
        let used = (0..Lane::count(size)).map(|_| AtomicBool::new(false)).collect();
        let (engine, comm_stream, timeout, failure) = Default::default();
        let ring = Self {
            name: quoted(&name),
            position,
            size,
            engine,
            comm_stream,
            is_held_up: Mutex::default(),
            timeout,
            is_late: memory.failure().is_set(),
            is_in_graph: AtomicBool::new(false),

            ended: AtomicU64::new(0),
            used,
            failure,
            is_abandoned: AtomicBool::new(false),
            partings: Mutex::default(),
            wait_log: Mutex::default(),
            memory,
            table: Arc::clone(table),
        };
        ring.memory.claim(&ring.name, position, table.rank).map_err(|cause| ring.fail(cause))?;
        ring.memory.replicate(table, &ring.name).map_err(|cause| ring.fail(cause))?;
        Ok(ring)
    }

    /// The same on all members, and on no other ring of the job.
    pub(crate) fn id(&self) -> u64 {
        self.memory.shape.offset
    }

    /// The rank in the job of the member at `position`, once it has joined.
    pub(crate) fn rank_at(&self, position: usize) -> Option<usize> {
        self.memory.rank_at(position)
    }

    /// The ranks in the job of the members that have joined, in ring order.
    pub(crate) fn joined(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter_map(|position| self.rank_at(position))
    }

    fn rank_of(&self, position: usize) -> usize {
        self.rank_at(position).unwrap_or(position)
    }

    #[inline]
    fn log(&self, position: usize, lane: Lane) -> &Log {
        self.memory.log(position, lane)
    }

    fn used_lanes(&self) -> impl Iterator<Item = Lane> {
        self.used
            .iter()
            .enumerate()
            .filter(|(_, used)| used.load(Acquire))
            .map(|(index, _)| Lane::from_index(index))
    }

    /// Whether `lane` can take `entries` more.
    #[inline]
    pub(crate) fn has_room(&self, lane: Lane, entries: usize) -> bool {
        !self.used[lane.index()].load(Relaxed)
            || self.log(self.position, lane).unfinished().count() + entries <= self.memory.depth(lane)
    }

    /// Whether `peer` has posted a send to us that we have posted no receive for.
    pub(crate) fn has_unmatched_send(&self, peer: usize) -> bool {
        let posted = |position, lane| self.log(position, lane).posted.load(Acquire);
        posted(peer, Lane::To(self.position)) > posted(self.position, Lane::From(peer))
    }

    /// Posts one signature of the ring's `call`-th call.
    #[inline(always)]
    pub(crate) fn post(
        &self,
        lane: Lane,
        call: u64,
        signature: &Signature,
        label: &Label,
        site: SiteId,
    ) -> Result<()> {
        if !self.used[lane.index()].load(Relaxed) {
            self.open_lane(lane)?;
        }
        let log = self.log(self.position, lane);
        if lane == Lane::Collective {
            let number = log.posted.load(Relaxed);
            if number.is_multiple_of(BLOCK) && number > 0 {
                self.end_block();
            }
            self.memory.history(self.position).record(number, site);
        }
        log.post(self.memory.depth(lane), call, signature, label, site);
        self.table.last_ring.store(self.id(), Relaxed);
        self.memory.member(self.position).last_lane.store(lane.index() as u32 + 1, Release);
        Ok(())
    }

    #[cold]
    fn open_lane(&self, lane: Lane) -> Result<()> {
        if lane == Lane::Collective {
            self.memory.commit_collectives()?;
        } else {
            for (position, lane) in lane.facing(self.position, self.size).chain([(self.position, lane)]) {
                self.memory.commit(position, lane)?;
            }
        }
        if !self.used[lane.index()].swap(true, Release) {
            self.memory.list_lane(self.position, lane);
        }
        Ok(())
    }

    /// Marks the one unfinished collective of a blocking engine as done and agreed.
    #[inline]
    pub(crate) fn finish_collective(&self) {
        let log = self.log(self.position, Lane::Collective);
        log.finished.store(log.posted.load(Relaxed), Release);
    }

    /// Marks the calls up to `call` as done and agreed.
    pub(crate) fn finish(&self, call: u64) {
        self.advance(call, |log| &log.finished);
    }

    /// Marks the calls up to `call` as having reached the head of their streams.
    pub(super) fn start(&self, call: u64) {
        self.advance(call, |log| &log.started);
    }

    fn advance(&self, call: u64, counter: impl Fn(&Log) -> &AtomicU64) {
        for lane in self.used_lanes() {
            let log = self.log(self.position, lane);
            let last = log
                .unfinished()
                .take_while(|&number| log.read(number, self.memory.depth(lane)).call <= call)
                .last();
            last.into_iter().for_each(|number| counter(log).store(number + 1, Release));
        }
    }

    fn has_started(&self, log: &Log, number: u64) -> bool {
        log.has_finished(number)
            || if self.memory.shape.queued { &log.started } else { &log.posted }.load(Acquire) > number
    }

    /// Notes that a long transfer has moved more bytes, which restarts the deadlines of the ring's waits.
    #[cfg(feature = "gloo")]
    pub(crate) fn report_data_progress(&self) {
        self.memory.member(self.position).data_progress.fetch_add(1, Relaxed);
        self.table.record(self.table.rank).data_progress.fetch_add(1, Relaxed);
    }

    /// Changes while any member's long transfer moves bytes.
    pub(super) fn data_progress(&self) -> u64 {
        (0..self.size).map(|position| self.memory.member(position).data_progress.load(Relaxed)).sum()
    }

    /// Whether a call has started and not finished, or the comm stream has work that it can start.
    pub(super) fn is_busy(&self) -> bool {
        let running = |lane| {
            let log = self.log(self.position, lane);
            self.has_started(log, log.finished.load(Acquire))
        };
        let is_held_up =
            || crate::device::lock(&self.is_held_up).as_ref().is_some_and(|is_running| is_running());
        (self.comm_stream.get().is_some_and(Stream::has_host_work) && !is_held_up())
            || self.used_lanes().any(running)
    }

    /// Changes whenever one of our calls on the ring gets any further.
    pub(super) fn progress(&self) -> u64 {
        let logs = self.used_lanes().map(|lane| self.log(self.position, lane));
        logs.flat_map(|log| [&log.posted, &log.started, &log.finished])
            .map(|counter| counter.load(Acquire))
            .sum()
    }

    /// Returns the ring's first error, once any member has met one.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if !self.memory.failure().is_set() && self.failure.get().is_none() {
            return Ok(());
        }
        self.first_failure()
    }

    #[cold]
    fn first_failure(&self) -> Result<()> {
        let first = self.failure.get().cloned().or_else(|| self.memory.failure().get());
        first.inspect(|cause| self.post_first_error(cause)).map_or(Ok(()), Err)
    }

    /// Fails the ring, for all members unless this one has abandoned it, and returns its first error.
    #[cold]
    pub(crate) fn fail(&self, cause: Error) -> Error {
        let first = self.check().err().unwrap_or_else(|| self.publish(cause));
        let first = self.failure.get_or_init(|| first);
        self.post_first_error(first);
        self.table.flush_relay();
        first.clone()
    }

    /// Returns once the members can read a failure, which may be another's, so that none finds the ring
    /// closed without one.
    ///
    /// Members that find a mismatch at the same moment each describe it from their own side. They all take
    /// the first description, so that it is known as one error when it comes back through another ring.
    fn publish(&self, cause: Error) -> Error {
        if self.is_abandoned() {
            return cause;
        }
        self.memory.failure().put(self.table.rank, &cause);
        let is_same_mismatch = |first: &Error| [first.kind(), cause.kind()] == [ErrorKind::Mismatch; 2];
        self.memory.failure().get_soon().filter(is_same_mismatch).unwrap_or(cause)
    }

    fn post_first_error(&self, cause: &Error) {
        if !self.is_abandoned() {
            self.table.post_first_error(cause);
        }
    }

    /// Fails the ring for this member alone, which goes on without it.
    pub(crate) fn abandon(&self) {
        let first = self.check().err().unwrap_or_else(|| error!(Invalid, "{} has been shrunk", self.name));
        self.is_abandoned.store(true, Release);
        let _ = self.failure.set(first);
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Acquire)
    }

    /// Closes the ring with receives that were never met. Failing it then ends those, and spares the
    /// peers, whose last sends may not yet be known to be done.
    pub(crate) fn withdraw(&self) {
        self.is_abandoned.store(true, Release);
        self.close();
    }

    /// Tells the members that no more calls will come.
    pub(crate) fn close(&self) {
        self.memory.member(self.position).closed.store(1, Release);
        self.table.wake_relay();
    }
}

impl Drop for RingControl {
    fn drop(&mut self) {
        // A ring that failed to connect has no communicator to close it.
        if self.rank_at(self.position) == Some(self.table.rank) {
            self.close();
        }
    }
}
