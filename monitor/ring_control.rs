//! One ring's part of the control channel: its members, their lanes, and its first failure.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use super::lanes::{CallRecord, Log};
use super::ring_memory::RingMemory;
use super::{Label, Lane, RankSet, RankTable, RingShape, Signature};
use crate::device::Stream;
use crate::error::{Error, Result, error};
use crate::tensor::ShapeCode;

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
    /// Replaces the rank's timeout for calls on this ring.
    pub(crate) timeout: Mutex<Option<Duration>>,
    /// Whether the other members had given up before this one joined.
    pub(crate) is_late: bool,
    used: Box<[AtomicBool]>,
    /// The first error, as this rank met it.
    failure: OnceLock<Error>,
    memory: RingMemory,
    table: Arc<RankTable>,
}

/// One of our unfinished entries, beside the log of a peer that must meet it.
struct Pairing<'a> {
    lane: Lane,
    number: u64,
    ours: CallRecord,
    peer: usize,
    their_lane: Lane,
    theirs: &'a Log,
}

/// Whose side of a call is waited for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Peers {
    All,
    OnThisHost,
}

/// A member's position, and what it has posted in one of its lanes.
type Side = (usize, Lane, CallRecord);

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
            name,
            position,
            size,
            engine,
            comm_stream,
            timeout,
            is_late: memory.failure().is_set(),
            used,
            failure,
            memory,
            table: Arc::clone(table),
        };
        ring.memory.claim(&ring.name, position, table.rank).map_err(|cause| ring.fail(cause))?;
        ring.memory.replicate(table, &ring.name).map_err(|cause| ring.fail(cause))?;
        table.wakeup().notify_all();
        Ok(ring)
    }

    /// The rank in the job of the member at `position`, once it has joined.
    pub(crate) fn rank_at(&self, position: usize) -> Option<usize> {
        self.memory.rank_at(position)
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
    pub(crate) fn post(&self, lane: Lane, call: u64, signature: &Signature, label: &Label) -> Result<()> {
        if !self.used[lane.index()].load(Relaxed) {
            self.open_lane(lane)?;
        }
        self.log(self.position, lane).post(self.memory.depth(lane), call, signature, label);
        self.memory.member(self.position).last_lane.store(lane.index() as u32 + 1, Release);
        Ok(())
    }

    #[cold]
    fn open_lane(&self, lane: Lane) -> Result<()> {
        for (position, lane) in lane.facing(self.position, self.size).chain([(self.position, lane)]) {
            self.memory.commit(position, lane)?;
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

    /// Our unfinished entries up to `call`, each with every peer that has not finished its own.
    fn pairings(&self, call: u64) -> impl Iterator<Item = Pairing<'_>> {
        self.used_lanes().flat_map(move |lane| {
            let log = self.log(self.position, lane);
            let entries =
                log.unfinished().map(move |number| (number, log.read(number, self.memory.depth(lane))));
            // A comm stream's thread may finish an entry, and reuse it, while we read it.
            let entries = entries.filter(|&(number, _)| !log.has_finished(number));
            entries.take_while(move |(_, ours)| ours.call <= call).flat_map(move |(number, ours)| {
                let peers = lane.facing(self.position, self.size);
                let pairings = peers.map(move |(peer, their_lane)| Pairing {
                    lane,
                    number,
                    ours,
                    peer,
                    their_lane,
                    theirs: self.log(peer, their_lane),
                });
                pairings.filter(|pairing| !pairing.theirs.has_finished(pairing.number))
            })
        })
    }

    /// Whether every peer has posted its side of our calls up to `call`. A difference is an error.
    pub(crate) fn agrees(&self, call: u64) -> Result<bool> {
        self.agrees_with(call, Peers::All)
    }

    /// As [`Self::agrees`], but only `peers` need to have posted.
    pub(crate) fn agrees_with(&self, call: u64, peers: Peers) -> Result<bool> {
        let mut all_have_posted = true;
        // Two shapes that both agree with ours can still disagree with each other.
        let mut other_shapes = Vec::<(u64, Side)>::new();
        for Pairing { lane, number, ours, peer, their_lane, theirs } in self.pairings(call) {
            if theirs.posted.load(Acquire) <= number {
                all_have_posted &= peers == Peers::OnThisHost && !self.table.is_local(self.rank_of(peer));
                continue;
            }
            let record = theirs.read(number, self.memory.depth(lane));
            if theirs.has_finished(number) {
                continue;
            }
            let (side, shape) = ((peer, their_lane, record), record.signature.info.shape);
            self.compare((self.position, lane, ours), side)?;
            if lane == Lane::Collective && shape != ours.signature.info.shape && shape != ShapeCode::FLAT {
                other_shapes.retain(|&(earlier, (.., other))| {
                    earlier == number && other.signature.info.shape != shape
                });
                other_shapes.iter().try_for_each(|&(_, other)| self.compare(other, side))?;
                other_shapes.push((number, side));
            }
        }
        Ok(all_have_posted)
    }

    fn compare(&self, first: Side, second: Side) -> Result<()> {
        let Some(field) = first.2.signature.disagreement(&second.2.signature) else { return Ok(()) };
        let sides = if first.0 < second.0 { [first, second] } else { [second, first] };
        let [first, second] = sides.map(|(position, lane, record)| {
            format!(
                "rank {} is in {}",
                self.rank_of(position),
                self.describe(lane, &record, field == "shape")
            )
        });
        Err(error!(Mismatch, "ranks disagree on the {field} on {}: {first}, but {second}", self.name))
    }

    fn describe(&self, lane: Lane, record: &CallRecord, with_shape: bool) -> String {
        let transfer = match lane {
            Lane::Collective => None,
            Lane::To(peer) => Some(format!("to rank {}", self.rank_of(peer))),
            Lane::From(peer) => Some(format!("from rank {}", self.rank_of(peer))),
        };
        let call = record.signature.describe(transfer.as_deref(), with_shape);
        if record.label.is_empty() { call } else { format!("{}, {call}", record.label) }
    }

    fn whereabouts(&self, pairing: &Pairing<'_>) -> String {
        format!("{} on {}", self.describe(pairing.lane, &pairing.ours, false), self.name)
    }

    /// Looks for a reason why our unfinished calls cannot finish, and fails the ring with it.
    pub(super) fn inspect(&self) -> Result<()> {
        self.check()?;
        self.agrees(u64::MAX).and_then(|_| self.find_lost_peer()).map_err(|cause| self.fail(cause))
    }

    fn find_lost_peer(&self) -> Result<()> {
        if self.engine.get().is_none() {
            return self.find_lost_member();
        }
        let mut present = RankSet::default();
        for pairing in self.pairings(u64::MAX) {
            if present.contains(pairing.peer) {
                continue;
            }
            let rank = self.rank_of(pairing.peer);
            let waiter =
                || format!("rank {} waits for it in {}", self.table.rank, self.whereabouts(&pairing));
            let closed = self.memory.member(pairing.peer).closed.load(Acquire) != 0;
            let gone = self.table.absence(rank, waiter);
            match gone.or_else(|| closed.then(|| self.table.departure(rank, "closed the ring", &waiter()))) {
                Some(cause) if !pairing.theirs.has_finished(pairing.number) => return Err(cause),
                Some(_) => {}
                None => present.insert(pairing.peer),
            }
        }
        Ok(())
    }

    /// While the ring connects, it needs every member. One that has left has done its part.
    fn find_lost_member(&self) -> Result<()> {
        let waiter = || format!("rank {} waits to connect {}", self.table.rank, self.name);
        let members = (0..self.size).filter_map(|position| self.rank_at(position));
        let lost = |rank| self.table.absence(rank, waiter).filter(|_| !self.table.has_left(rank));
        members.filter(|&rank| rank != self.table.rank).find_map(lost).map_or(Ok(()), Err)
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

    /// The call that is running on this ring, and the ranks that have not started their side.
    pub(super) fn front(&self) -> Option<(String, RankSet)> {
        let running =
            |pairing: &Pairing<'_>| self.has_started(self.log(self.position, pairing.lane), pairing.number);
        let (late, punctual): (Vec<_>, Vec<_>) = self
            .pairings(u64::MAX)
            .filter(running)
            .partition(|pairing| !self.has_started(pairing.theirs, pairing.number));
        let text = self.whereabouts(late.first().or(punctual.first())?);
        Some((text, late.iter().map(|pairing| self.rank_of(pairing.peer)).collect()))
    }

    /// Whether each of these ranks has an unfinished call on this ring. Whatever its other threads
    /// issue here then queues behind that call.
    pub(super) fn are_all_in_calls(&self, ranks: RankSet) -> bool {
        (0..self.size).filter(|&position| ranks.contains(self.rank_of(position))).all(|position| {
            let last_lane = self.memory.member(position).last_lane.load(Acquire).checked_sub(1);
            last_lane.is_some_and(|lane| {
                !self.log(position, Lane::from_index(lane as usize)).unfinished().is_empty()
            })
        })
    }

    /// Whether a call has started and not finished, or the comm stream has work.
    pub(super) fn is_busy(&self) -> bool {
        let running = |lane| {
            let log = self.log(self.position, lane);
            self.has_started(log, log.finished.load(Acquire))
        };
        self.comm_stream.get().and_then(Stream::host_queue).is_some_and(|queue| !queue.is_idle())
            || self.used_lanes().any(running)
    }

    /// Changes whenever one of our calls on the ring gets any further.
    pub(super) fn progress(&self) -> u64 {
        let logs = self.used_lanes().map(|lane| self.log(self.position, lane));
        logs.flat_map(|log| [&log.posted, &log.started, &log.finished])
            .map(|counter| counter.load(Acquire))
            .sum()
    }

    /// The ranks that have not finished their side of our unfinished calls, each with what it last
    /// posted on this ring.
    pub(super) fn laggards(&self) -> Vec<(usize, String)> {
        let peers: RankSet = self.pairings(u64::MAX).map(|pairing| pairing.peer).collect();
        let last_call = |peer| {
            let Some(index) = self.memory.member(peer).last_lane.load(Acquire).checked_sub(1) else {
                return format!("has made no call on {}", self.name);
            };
            let lane = Lane::from_index(index as usize);
            // A send or a receive is copied only to the host of its other side.
            let is_local = |position| self.table.is_local(self.rank_of(position));
            if let Some(other) = lane.peer().filter(|&other| !is_local(peer) && !is_local(other)) {
                return format!("last had a transfer with rank {} on {}", self.rank_of(other), self.name);
            }
            let log = self.log(peer, lane);
            let number = log.posted.load(Acquire).saturating_sub(1);
            let state = if log.has_finished(number) { "last finished" } else { "last entered" };
            format!(
                "{state} {} on {}",
                self.describe(lane, &log.read(number, self.memory.depth(lane)), false),
                self.name
            )
        };
        peers.iter().map(|peer| (self.rank_of(peer), last_call(peer))).collect()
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
        first.inspect(|cause| self.table.post_first_error(cause)).map_or(Ok(()), Err)
    }

    /// Fails the ring for all members, and returns its first error.
    #[cold]
    pub(crate) fn fail(&self, cause: Error) -> Error {
        let first = self.check().err().unwrap_or(cause);
        let first = self.failure.get_or_init(|| first);
        self.memory.failure().put(self.table.rank, first);
        self.table.post_first_error(first);
        self.table.flush_relay();
        first.clone()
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
