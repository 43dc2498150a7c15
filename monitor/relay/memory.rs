//! The relay's state in its host's shared memory, and how ranks wake it.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::error::{Result, ensure};
use crate::monitor::{MAX_RANKS, RankSet, RankTable, RingShape};
use crate::shmem::Shareable;

/// The most rings that a host's ranks can be in at a time, in a job on several hosts.
const MAX_RINGS: usize = 1 << 16;
/// A host that has sent nothing for this long is stopped or cut off.
const SILENCE: Duration = Duration::from_secs(2);

#[repr(C)]
pub(in crate::monitor) struct RelayMemory {
    term: AtomicU64,
    /// Grows while the relay runs.
    pub(super) iterations: AtomicU64,
    next_poll: AtomicU32,
    /// Where the store's log lies in the file, and how many bytes have been appended to it.
    pub(super) log_offset: AtomicU64,
    pub(super) log_length: AtomicU64,
    /// Grows whenever a rank of this host joins a ring, and when a ring is taken off the list.
    pub(super) rings_version: AtomicU64,
    /// How many of `rings` have ever been used.
    rings_used: AtomicU64,
    pub(super) hosts: [HostRecord; MAX_RANKS],
    /// The packed shape of each ring that has members on this host, or 0. Committed as it is used.
    rings: [AtomicU64; MAX_RINGS],
}
// SAFETY: only atomics.
unsafe impl Shareable for RelayMemory {}

/// What this host knows of its connection to another.
#[repr(C)]
pub(super) struct HostRecord {
    /// When a frame last arrived, by [`clock_millis`].
    pub(super) last_received: AtomicU64,
    /// Set while its kernel does not acknowledge what is sent.
    pub(super) unreachable: AtomicU32,
    /// How much of this host's store log it has applied, and how much of its log this host has.
    pub(super) log_acknowledged: AtomicU64,
    pub(super) log_applied: AtomicU64,
}

impl HostRecord {
    pub(super) fn is_silent(&self) -> bool {
        self.last_received.load(Relaxed) + (SILENCE.as_millis() as u64) < clock_millis()
    }
}

/// One rank's time as the relay: a number that grows with each takeover, and the rank plus one.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Term(u64);

impl Term {
    pub(super) fn number(self) -> u64 {
        self.0 >> 16
    }

    /// Absent if nobody is the relay.
    pub(super) fn rank(self) -> Option<usize> {
        usize::from(self.0 as u16).checked_sub(1)
    }
}

/// When the relay next reads its host's memory without being woken.
#[derive(Clone, Copy)]
pub(super) enum NextPoll {
    Now,
    Soon,
    AtHeartbeat,
}

impl RelayMemory {
    /// The part that is committed from the start.
    pub(in crate::monitor) const HEAD_BYTES: usize = std::mem::offset_of!(Self, rings);

    pub(super) fn term(&self) -> Term {
        Term(self.term.load(Acquire))
    }

    /// Makes `rank` the relay, unless `current` has already ended.
    pub(super) fn take_over(&self, current: Term, rank: usize) -> Option<Term> {
        let next = (current.number() + 1) << 16 | (rank as u64 + 1);
        self.iterations.fetch_add(1, Relaxed);
        self.term.compare_exchange(current.0, next, AcqRel, Acquire).ok().map(|_| Term(next))
    }

    pub(super) fn resign(&self, term: Term) {
        let _may_be_replaced = self.term.compare_exchange(term.0, term.number() << 16, AcqRel, Acquire);
    }

    /// With the fence in [`Self::polls_later_than`]: either a rank that has published something sees
    /// this value, or the relay's next poll sees what was published.
    pub(super) fn set_next_poll(&self, next: NextPoll) {
        self.next_poll.store(next as u32, Relaxed);
        fence(SeqCst);
    }

    pub(super) fn polls_later_than(&self, next: NextPoll) -> bool {
        fence(SeqCst);
        self.next_poll.load(Relaxed) > next as u32
    }

    pub(super) fn ring_slots(&self) -> &[AtomicU64] {
        &self.rings[..self.rings_used.load(Acquire) as usize]
    }
}

/// On one host, these do nothing.
impl RankTable {
    /// Has the relay send what this rank has published, at once.
    #[inline]
    pub(crate) fn flush_relay(&self) {
        self.poll_relay_by(NextPoll::Now);
    }

    /// Has the relay send what this rank has published, within some milliseconds.
    pub(in crate::monitor) fn wake_relay(&self) {
        self.poll_relay_by(NextPoll::Soon);
    }

    #[inline]
    fn poll_relay_by(&self, next: NextPoll) {
        if self.spans_hosts() && self.relay().polls_later_than(next) {
            self.relay().set_next_poll(NextPoll::Now);
            self.signal_relay();
        }
    }

    /// Ends the relay's wait for its sockets.
    pub(super) fn signal_relay(&self) {
        if let Some(eventfd) = self.relay_eventfd.get() {
            let _ = rustix::io::write(eventfd, &1_u64.to_ne_bytes());
        }
    }

    /// Adds a ring to those that the relay replicates.
    pub(in crate::monitor) fn list_ring(&self, shape: RingShape) -> Result<()> {
        let relay = self.relay();
        let take = |slot: &AtomicU64| slot.compare_exchange(0, shape.pack(), Release, Relaxed).is_ok();
        while !relay.ring_slots().iter().any(|slot| slot.load(Relaxed) == 0 && take(slot)) {
            let used = relay.ring_slots().len();
            ensure!(used < MAX_RINGS, "the ranks of a host can be in at most {MAX_RINGS} rings at a time");
            self.commit_relay_memory(RelayMemory::HEAD_BYTES + used * size_of::<u64>(), size_of::<u64>())?;
            relay.rings_used.fetch_max(used as u64 + 1, Release);
        }
        Ok(())
    }

    /// Has the relay tell the other hosts that this rank has joined a listed ring.
    pub(in crate::monitor) fn announce_member(&self) {
        self.relay().rings_version.fetch_add(1, Release);
        self.flush_relay();
    }

    /// Whether the network no longer reaches `rank`'s host. That may pass.
    pub(in crate::monitor) fn is_unreachable(&self, rank: usize) -> bool {
        self.spans_hosts() && self.relay().hosts[self.hosts.of(rank)].unreachable.load(Relaxed) != 0
    }

    /// The ranks of each host that has one of `ranks`, is still connected, and sends nothing.
    pub(in crate::monitor) fn silent_hosts(&self, ranks: RankSet) -> impl Iterator<Item = RankSet> {
        let remote = ranks.iter().filter(|&rank| !self.is_local(rank) && self.is_present(rank));
        let hosts: RankSet = remote.map(|rank| self.hosts.of(rank)).collect();
        hosts
            .iter()
            .filter(|&host| self.relay().hosts[host].is_silent())
            .map(|host| self.hosts.ranks_on(host).collect())
    }
}

/// The same in all processes of a host.
pub(in crate::monitor) fn clock_millis() -> u64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).map_or(0, |time| time.as_millis() as u64)
}
