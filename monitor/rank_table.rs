//! The job's rank table: who is there, who has gone and why, and who is stalled on whom.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity};
use rustix::time::{ClockId, clock_gettime};

use super::cells::ErrorCell;
use super::process::{self, ProcessId, ProcessState};
use super::relay::RelayMemory;
use super::report::{ReportHead, ReportPages, ReportRecord};
use super::stall_record::StallRecord;
use super::{Hosts, RankSet, SiteId};
use crate::error::{Error, Result, error};
use crate::shmem::{EventCount, Mapping, Shareable, SharedFile};

/// The bounds on the milliseconds between two questions to the kernel about the process of a rank that
/// others wait for. Between them, it is one for each rank of the job.
const PROBE_INTERVAL: [usize; 2] = [2, 50];

/// A digest of the source that defines shared memory and the messages between ranks; see build.rs.
pub(crate) const LAYOUT: &str = env!("RINGOPS_SHARED_LAYOUT");

#[repr(C)]
struct Head {
    /// A checksum of [`LAYOUT`], once the table is set up. It comes first in every build.
    layout: AtomicU32,
    size: AtomicU32,
    /// In nanoseconds since 1970.
    started: AtomicU64,
    reports: ReportHead,
    wakeup: EventCount,
    /// The union of the ranks' CPU affinities.
    cores: [AtomicU64; CpuSet::MAX_CPU / 64],
}
// SAFETY: only atomics.
unsafe impl Shareable for Head {}

/// Whether a rank is still in the job, and if not, why.
#[derive(Clone, Copy, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) enum RankStatus {
    #[default]
    Present,
    Left,
    Died,
    /// The connection to its host has closed, without word of how the rank ended.
    Disconnected,
}

impl RankStatus {
    /// In the order of the variants.
    const ALL: [Self; 4] = [Self::Present, Self::Left, Self::Died, Self::Disconnected];
}

#[repr(C, align(128))]
pub(super) struct RankRecord {
    /// 0 until the rank has joined, and on other hosts.
    pid: AtomicU32,
    host: AtomicU32,
    status: AtomicU32,
    /// The [`ProcessState`] that the last probe found, and the time slot of that probe.
    process: AtomicU32,
    probed_in: AtomicU32,
    namespace: AtomicU64,
    /// Set once all other hosts know that it has left.
    pub(super) exit_acknowledged: AtomicU32,
    /// Grows while a long transfer of its moves bytes, on any ring.
    pub(super) data_progress: AtomicU64,
    /// How many job barriers it has entered, and its purpose and votes in the last two.
    pub(super) barriers: AtomicU64,
    pub(super) barrier_values: [AtomicU64; 2],
    /// Why it was aborted.
    pub(super) failure: ErrorCell,
    /// The first error of any of its rings. It may go on, but this is the likely cause if it does not.
    pub(super) first_error: ErrorCell,
    /// How often it has gone on after a shrink, which clears `first_error`.
    pub(super) recoveries: AtomicU32,
    pub(super) stall: StallRecord,
    pub(super) reports: ReportRecord,
}
// SAFETY: only atomics.
unsafe impl Shareable for RankRecord {}

impl RankRecord {
    pub(super) fn status(&self) -> RankStatus {
        RankStatus::ALL[self.status.load(Acquire) as usize % RankStatus::ALL.len()]
    }

    /// The first status stays.
    pub(super) fn set_status(&self, status: RankStatus) {
        let _ = self.status.compare_exchange(RankStatus::Present as u32, status as u32, Release, Relaxed);
    }
}

pub(crate) struct RankTable {
    pub(crate) file: Arc<SharedFile>,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) hosts: Hosts,
    spans_hosts: bool,
    /// Wakes the host's relay.
    pub(super) relay_eventfd: OnceLock<OwnedFd>,
    /// Whether collectives from different lines are a mismatch.
    pub(crate) is_strict: AtomicBool,
    /// The id of the ring that this rank last posted a call on.
    pub(super) last_ring: AtomicU64,
    /// The sites that this rank has published, by address.
    pub(super) sites: Mutex<HashMap<usize, SiteId>>,
    mapping: Mapping,
    pub(crate) own: ProcessId,
}

impl RankTable {
    /// The rank table's share of the job's file, whose first piece it is.
    pub(crate) fn bytes(size: usize) -> usize {
        Self::pages_offset(size, size)
    }

    fn pages_offset(size: usize, rank: usize) -> usize {
        Self::relay_offset(size) + size_of::<RelayMemory>() + rank * size_of::<ReportPages>()
    }

    fn relay_offset(size: usize) -> usize {
        size_of::<Head>() + size * size_of::<RankRecord>()
    }

    fn map(file: Arc<SharedFile>, rank: usize, hosts: Hosts) -> Result<Self> {
        let (size, spans_hosts, own) = (hosts.ranks(), hosts.count() > 1, ProcessId::own());
        let mapping = file.map(SharedFile::START, Self::bytes(size))?;
        let (relay_eventfd, is_strict, last_ring, sites) = Default::default();
        Ok(Self {
            file,
            rank,
            size,
            hosts,
            spans_hosts,
            relay_eventfd,
            is_strict,
            last_ring,
            sites,
            mapping,
            own,
        })
    }

    /// For a process outside the job, which sees it as the host's first rank does. Absent while the
    /// file is being set up.
    #[cfg(feature = "cli")]
    pub(crate) fn observe(file: Arc<SharedFile>) -> Result<Option<Self>> {
        let Ok(first) = file.map(SharedFile::START, size_of::<Head>()) else { return Ok(None) };
        let head = first.at::<Head>(0);
        let (layout, size) = (head.layout.load(Acquire), head.size.load(Relaxed) as usize);
        if layout == 0 {
            return Ok(None);
        } else if layout != crc32fast::hash(LAYOUT.as_bytes()) || size > super::MAX_RANKS {
            return Err(error!(Mismatch, "the job runs another build of ringops; use that build's command"));
        }
        let records = file.map(SharedFile::START, Self::relay_offset(size))?;
        let record =
            |rank: usize| records.at::<RankRecord>(size_of::<Head>() + rank * size_of::<RankRecord>());
        let hosts = (0..size).map(|rank| (record(rank).host.load(Relaxed) as usize % size) as u16).collect();
        let hosts = Hosts::new(hosts, std::net::Ipv4Addr::LOCALHOST.into());
        let leader = (0..size).find(|&rank| record(rank).pid.load(Acquire) != 0);
        leader.map(|leader| Self::map(file, leader, hosts)).transpose()
    }

    pub(crate) fn open(file: Arc<SharedFile>, rank: usize, hosts: Hosts) -> Result<Self> {
        let table = Self::map(file, rank, hosts)?;
        let relay_bytes = if table.spans_hosts { RelayMemory::HEAD_BYTES } else { 0 };
        table.mapping.commit(0, Self::relay_offset(table.size) + relay_bytes)?;
        if table.hosts.leader_of(rank) == rank {
            (0..table.size)
                .for_each(|rank| table.record(rank).host.store(table.hosts.of(rank) as u32, Relaxed));
            table.head().size.store(table.size as u32, Relaxed);
            table.head().started.store(UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64, Relaxed);
            table.head().layout.store(crc32fast::hash(LAYOUT.as_bytes()), Release);
        }
        let allowed = sched_getaffinity(None).unwrap_or_default();
        for core in (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)) {
            table.head().cores[core / 64].fetch_or(1 << (core % 64), Relaxed);
        }
        Ok(table)
    }

    fn head(&self) -> &Head {
        self.mapping.at(0)
    }

    pub(super) fn record(&self, rank: usize) -> &RankRecord {
        self.mapping.at(size_of::<Head>() + rank * size_of::<RankRecord>())
    }

    /// Notified of every change that is not about one ring's data.
    pub(crate) fn wakeup(&self) -> &EventCount {
        &self.head().wakeup
    }

    /// When the job's memory on this host was set up.
    pub(super) fn started(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_nanos(self.head().started.load(Relaxed))
    }

    pub(super) fn report_head(&self) -> &ReportHead {
        &self.head().reports
    }

    pub(super) fn report_pages(&self, rank: usize) -> &ReportPages {
        self.mapping.at(Self::pages_offset(self.size, rank))
    }

    /// Backs a part of the rank's [`Self::report_pages`] with memory.
    pub(super) fn commit_report_pages(&self, rank: usize, part: &[AtomicU8]) -> Result<()> {
        let offset = part.as_ptr().addr() - std::ptr::from_ref(self.report_pages(rank)).addr();
        self.mapping.commit(Self::pages_offset(self.size, rank) + offset, part.len())
    }

    /// Only for a job on several hosts.
    pub(super) fn relay(&self) -> &RelayMemory {
        self.mapping.at(Self::relay_offset(self.size))
    }

    pub(super) fn commit_relay_memory(&self, offset: usize, bytes: usize) -> Result<()> {
        self.mapping.commit(Self::relay_offset(self.size) + offset, bytes)
    }

    /// Wakes the waiters on every host, after a change to this rank's record.
    pub(super) fn announce(&self) {
        self.wakeup().notify_all();
        self.flush_relay();
    }

    pub(crate) fn spans_hosts(&self) -> bool {
        self.spans_hosts
    }

    /// Whether `rank` is on this host.
    pub(crate) fn is_local(&self, rank: usize) -> bool {
        self.hosts.of(rank) == self.hosts.of(self.rank)
    }

    pub(crate) fn others(&self) -> RankSet {
        (0..self.size).filter(|&rank| rank != self.rank).collect()
    }

    /// How many of this host's ranks share a core, rounded up.
    pub(super) fn ranks_per_core(&self) -> usize {
        let (ranks, cores) = self.local_ranks_and_cores();
        ranks.div_ceil(cores)
    }

    /// How many threads this one may keep busy, itself included, without taking a core from another rank.
    pub(crate) fn share_of_cores(&self) -> usize {
        let (ranks, cores) = self.local_ranks_and_cores();
        let allowed = sched_getaffinity(None).unwrap_or_default().count() as usize;
        // If it is lower, it is a container's quota, which is for all the ranks.
        let available = thread::available_parallelism().map_or(1, usize::from);
        ((if available < allowed { available } else { cores }) / ranks).min(allowed).max(1)
    }

    fn local_ranks_and_cores(&self) -> (usize, usize) {
        let cores: usize =
            self.head().cores.iter().map(|word| word.load(Relaxed).count_ones() as usize).sum();
        (self.hosts.ranks_on(self.hosts.of(self.rank)).count(), cores.max(1))
    }

    pub(crate) fn admit(&self, rank: usize, identity: ProcessId) {
        self.record(rank).namespace.store(identity.namespace, Relaxed);
        self.record(rank).pid.store(identity.pid, Release);
    }

    /// Other hosts' ranks have all been at the rendezvous.
    pub(crate) fn has_joined(&self, rank: usize) -> bool {
        !self.is_local(rank) || self.record(rank).pid.load(Acquire) != 0
    }

    /// Publishes why this one cannot go on.
    pub(crate) fn post_failure(&self, cause: &Error) {
        self.record(self.rank).failure.put(self.rank, cause);
        self.announce();
    }

    pub(super) fn post_first_error(&self, cause: &Error) {
        self.record(self.rank).first_error.put(self.rank, cause);
    }

    /// The error for a rank that went while it was needed.
    pub(super) fn departure(&self, rank: usize, how: &str, wanted_by: &str) -> Error {
        self.after_first_error(rank, error!(PeerLost, "rank {rank} {how} while {wanted_by}"))
    }

    /// Puts the first error that `rank` has met, if any, before the loss of that rank.
    pub(crate) fn after_first_error(&self, rank: usize, loss: Error) -> Error {
        let cause = self.record(rank).first_error.get();
        cause.map(|cause| error!(PeerLost, "{cause}\n  after that, {loss}")).unwrap_or(loss)
    }

    pub(crate) fn leave(&self) {
        self.record(self.rank).set_status(RankStatus::Left);
        self.announce();
    }

    /// Why a rank will make no more calls, if so. `wanted_by` completes "... while ...".
    ///
    /// Whatever the rank published before it went is visible afterwards.
    pub(super) fn absence(&self, rank: usize, wanted_by: impl FnOnce() -> String) -> Option<Error> {
        let (ended, status) = (self.has_ended(rank), self.record(rank).status());
        let how = match (self.record(rank).failure.get(), status) {
            (Some(failure), _) => return Some(failure),
            (None, RankStatus::Present | RankStatus::Disconnected) if self.is_unreachable(rank) => {
                return Some(
                    self.loss(rank, &wanted_by(), |host| format!("the host of {host} does not answer")),
                );
            }
            (None, RankStatus::Present) if !ended => return None,
            (None, RankStatus::Present | RankStatus::Died) => "died",
            (None, RankStatus::Left) => "left the job",
            (None, RankStatus::Disconnected) => {
                let is_lost = |&rank: &usize| self.record(rank).status() == RankStatus::Disconnected;
                return Some(self.loss(rank, &wanted_by(), |host| {
                    let lost: RankSet = host.iter().filter(is_lost).collect();
                    format!("the link to the host of {host} closed, so {lost} probably died")
                }));
            }
        };
        Some(self.departure(rank, how, &wanted_by()))
    }

    /// The error for a rank whose whole host is lost. `why` gets that host's ranks.
    fn loss(&self, rank: usize, wanted_by: &str, why: impl FnOnce(RankSet) -> String) -> Error {
        let why = why(self.hosts.ranks_on(self.hosts.of(rank)).collect());
        error!(PeerLost, "rank {rank} was lost while {wanted_by}: {why}")
    }

    pub(super) fn is_present(&self, rank: usize) -> bool {
        self.record(rank).status() == RankStatus::Present
    }

    /// Whether it dropped its runtime with no failure.
    pub(super) fn has_left(&self, rank: usize) -> bool {
        let record = self.record(rank);
        record.status() == RankStatus::Left && !record.failure.is_set()
    }

    pub(crate) fn has_ended(&self, rank: usize) -> bool {
        self.probe(rank) == ProcessState::Ended as u32
    }

    pub(super) fn is_stopped(&self, rank: usize) -> bool {
        self.probe(rank) == ProcessState::Stopped as u32
    }

    /// For a rank on another host.
    pub(super) fn set_stopped(&self, rank: usize, is_stopped: bool) {
        let state = if is_stopped { ProcessState::Stopped } else { ProcessState::Running };
        self.record(rank).process.store(state as u32, Release);
    }

    #[cfg(feature = "cli")]
    pub(super) fn visible_pid(&self, rank: usize) -> Option<u32> {
        self.pid_of(rank).map(|pid| pid.as_raw_pid() as u32)
    }

    pub(super) fn open_pidfd(&self, rank: usize) -> Option<OwnedFd> {
        self.pid_of(rank).filter(|_| self.is_present(rank)).and_then(process::open_pidfd)
    }

    /// The pid of another process that this one can see.
    fn pid_of(&self, rank: usize) -> Option<Pid> {
        let record = self.record(rank);
        let pid = record.pid.load(Acquire);
        let is_visible = pid != self.own.pid && record.namespace.load(Relaxed) == self.own.namespace;
        Pid::from_raw(pid as i32).filter(|_| is_visible)
    }

    /// The rank's [`ProcessState`]. One rank asks the kernel for all in each time slot, or many ranks
    /// on few cores would do nothing else.
    fn probe(&self, rank: usize) -> u32 {
        let record = self.record(rank);
        if let Some(pid) = self.pid_of(rank) {
            let now = clock_gettime(ClockId::Monotonic);
            let interval = self.size.clamp(PROBE_INTERVAL[0], PROBE_INTERVAL[1]) as i64;
            let slot = ((now.tv_sec * 1000 + now.tv_nsec / 1_000_000) / interval) as u32;
            if record.probed_in.swap(slot, Relaxed) != slot {
                let state = process::state_of(pid) as u32;
                let unless_ended = |before| (before != ProcessState::Ended as u32).then_some(state);
                let _ = record.process.fetch_update(Release, Relaxed, unless_ended);
            }
        }
        record.process.load(Acquire)
    }
}
