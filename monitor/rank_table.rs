//! The job's rank table: who is there, who has gone and why, and who is stalled on whom.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open, test_kill_process};
use rustix::thread::{CpuSet, sched_getaffinity};
use rustix::time::{ClockId, clock_gettime};

use super::cells::ErrorCell;
use super::stall_record::StallRecord;
use super::uplink::PaceCell;
use super::{Hosts, RankSet, Uplink};
use crate::error::{Error, Result, error};
use crate::shmem::{EventCount, Mapping, Shareable, SharedFile};

/// How often the kernel is asked whether a rank that others wait for has ended.
const ROUNDS_PER_SECOND: i64 = 20;

/// What is needed to watch a process.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct ProcessId {
    pid: u32,
    /// A pid means nothing in another pid namespace.
    namespace: u64,
}

impl ProcessId {
    pub(crate) fn own() -> Self {
        let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |link| link.ino());
        Self { pid: getpid().as_raw_pid() as u32, namespace }
    }

    /// They differ between any two processes of a host.
    pub(crate) fn words(self) -> [u64; 2] {
        [self.pid.into(), self.namespace]
    }
}

#[repr(C)]
struct Head {
    wakeup: EventCount,
    pace: PaceCell,
    /// The union of the ranks' CPU affinities.
    cores: [AtomicU64; CpuSet::MAX_CPU / 64],
}
// SAFETY: only atomics.
unsafe impl Shareable for Head {}

/// Whether a rank can still be heard from, and if not, why.
#[derive(Clone, Copy, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) enum RankStatus {
    #[default]
    Present,
    Left,
    Died,
    /// The link to its host was closed, stopped answering, or carried nonsense.
    Closed,
    Cut,
    Garbled,
    /// This host's relay has gone.
    OutOfReach,
}

impl RankStatus {
    /// In the order of the variants.
    const ALL: [Self; 7] =
        [Self::Present, Self::Left, Self::Died, Self::Closed, Self::Cut, Self::Garbled, Self::OutOfReach];
}

#[repr(C, align(128))]
pub(super) struct RankRecord {
    /// 0 until the rank has joined, and on other hosts.
    pid: AtomicU32,
    status: AtomicU32,
    /// Set by whoever finds that its process has ended.
    ended: AtomicU32,
    /// The round in which some rank last asked the kernel about that.
    asked_in: AtomicU32,
    namespace: AtomicU64,
    /// For a host's first rank: when this host last had a sign of its relay.
    pub(super) relay_heard: AtomicU64,
    /// How many job-wide meetings it has entered, and what it brought to the last two.
    pub(super) meetings: AtomicU64,
    pub(super) ballots: [AtomicU64; 2],
    pub(super) failure: ErrorCell,
    pub(super) stall: StallRecord,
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
    /// Present if the job spans hosts.
    pub(super) uplink: Option<Uplink>,
    mapping: Mapping,
    namespace: u64,
}

impl RankTable {
    /// The rank table's share of the job's file, whose first piece it is.
    pub(crate) fn bytes(size: usize) -> usize {
        size_of::<Head>() + size * size_of::<RankRecord>()
    }

    pub(crate) fn open(
        file: Arc<SharedFile>,
        rank: usize,
        hosts: Hosts,
        uplink: Option<Uplink>,
    ) -> Result<Self> {
        let size = hosts.ranks();
        let mapping = file.map(SharedFile::START, Self::bytes(size))?;
        mapping.commit(0, Self::bytes(size))?;
        let table = Self { file, rank, size, hosts, uplink, mapping, namespace: ProcessId::own().namespace };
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

    /// Rung for news that is not about one ring's data.
    pub(crate) fn wakeup(&self) -> &EventCount {
        &self.head().wakeup
    }

    pub(super) fn pace(&self) -> &PaceCell {
        &self.head().pace
    }

    /// Tells the waiters on every host that this rank's record has changed.
    pub(super) fn announce(&self) {
        self.wakeup().notify_all();
        self.flush_relay();
    }

    pub(crate) fn spans_hosts(&self) -> bool {
        self.uplink.is_some()
    }

    /// Whether `rank` is on this host.
    pub(crate) fn is_local(&self, rank: usize) -> bool {
        self.hosts.of(rank) == self.hosts.of(self.rank)
    }

    pub(crate) fn others(&self) -> RankSet {
        (0..self.size).filter(|&rank| rank != self.rank).collect()
    }

    /// Whether the ranks outnumber their cores, so that spinning would keep a peer from running.
    pub(super) fn is_crowded(&self) -> bool {
        let cores = self.head().cores.iter().map(|word| word.load(Relaxed).count_ones() as usize).sum();
        self.hosts.ranks_on(self.hosts.of(self.rank)).count() > cores
    }

    pub(crate) fn admit(&self, rank: usize, identity: ProcessId) {
        self.record(rank).namespace.store(identity.namespace, Relaxed);
        self.record(rank).pid.store(identity.pid, Release);
    }

    /// Other hosts' ranks have all been at the rendezvous.
    pub(crate) fn has_joined(&self, rank: usize) -> bool {
        !self.is_local(rank) || self.record(rank).pid.load(Acquire) != 0
    }

    /// Tells all ranks why this one cannot go on.
    pub(crate) fn post_failure(&self, cause: &Error) {
        self.record(self.rank).failure.put(self.rank, cause);
        self.announce();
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
            (None, RankStatus::Present) if !ended => return None,
            (None, RankStatus::Present | RankStatus::Died) => "died",
            (None, RankStatus::Left) => "left the job",
            (None, _) => return Some(self.loss(rank, status, &wanted_by())),
        };
        Some(error!(PeerLost, "rank {rank} {how} while {}", wanted_by()))
    }

    /// The error for a rank on a host that this one hears no more.
    fn loss(&self, rank: usize, status: RankStatus, wanted_by: &str) -> Error {
        let lost: RankSet = self.hosts.ranks_on(self.hosts.of(rank)).collect();
        let leader = self.hosts.leader_of(if status == RankStatus::OutOfReach { self.rank } else { rank });
        let gone = if self.has_left(leader) { "left the job" } else { "died" };
        let why = match (status, self.record(leader).failure.get()) {
            (RankStatus::Cut, _) => format!("the host of {lost} does not answer"),
            (RankStatus::Garbled, _) => format!("the host of {lost} sent a message that makes no sense"),
            (_, Some(failure)) => return failure,
            (RankStatus::Closed, _) => {
                format!("the link to the host of {lost} closed, so rank {leader} probably {gone}")
            }
            _ => format!("rank {leader}, which linked this host to the others, {gone}"),
        };
        error!(PeerLost, "rank {rank} was lost while {wanted_by}: {why}")
    }

    /// Whether it dropped its runtime with no failure.
    pub(super) fn has_left(&self, rank: usize) -> bool {
        let record = self.record(rank);
        record.status() == RankStatus::Left && !record.failure.is_set()
    }

    pub(crate) fn has_ended(&self, rank: usize) -> bool {
        let record = self.record(rank);
        // Ranks that are threads of this process end only with it.
        let is_other = |pid: &Pid| pid.as_raw_pid() as u32 != self.record(self.rank).pid.load(Relaxed);
        let pid = Pid::from_raw(record.pid.load(Acquire) as i32).filter(is_other);
        if let Some(pid) = pid.filter(|_| record.namespace.load(Relaxed) == self.namespace) {
            // One rank asks for all in each round, or many ranks on few cores would do nothing else.
            let now = clock_gettime(ClockId::Monotonic);
            let round =
                (now.tv_sec * ROUNDS_PER_SECOND + now.tv_nsec * ROUNDS_PER_SECOND / 1_000_000_000) as u32;
            if record.asked_in.swap(round, Relaxed) != round && is_gone(pid) {
                record.ended.store(1, Release);
            }
        }
        record.ended.load(Acquire) != 0
    }
}

fn is_gone(pid: Pid) -> bool {
    match pidfd_open(pid, PidfdFlags::empty()) {
        // Readable from the moment it ends, even if its parent has not collected it.
        Ok(process) => {
            poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
                || is_dying(pid)
        }
        Err(_) => test_kill_process(pid) == Err(Errno::SRCH),
    }
}

/// Whether the process has been killed. It ends only once its memory and devices are released,
/// which can take seconds.
fn is_dying(pid: Pid) -> bool {
    const EXITING: u64 = 4;
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).unwrap_or_default();
    // Numbered as in proc_pid_stat(5); the second is a name in brackets, which may hold anything.
    let field =
        |number: usize| stat.rsplit_once(") ")?.1.split_whitespace().nth(number - 3)?.parse::<u64>().ok();
    // With a status of 0, it may be just the main thread that ends. And /proc may be another namespace's.
    field(9).is_some_and(|flags| flags & EXITING != 0)
        && field(52).is_some_and(|status| status != 0)
        && std::fs::read_link("/proc/self").is_ok_and(|own| own == *std::process::id().to_string())
}
