//! Logs of the signatures that a rank has posted on a ring.
//!
//! A member has one lane for its collectives, and one for its sends to and its receives from each
//! peer. The n-th entries of lanes that face each other must agree.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use serde::{Deserialize, Serialize};

use super::history::History;
use super::{Label, Signature, Site, SiteId};
use crate::shmem::Shareable;
use crate::shmem::sync::{AtomicU32, AtomicU64, fence};
use crate::tensor::ShapeCode;

/// The most unfinished entries in a lane.
pub(crate) const LANE_DEPTH: usize = 256;

/// An entry has 32 bits for where its call comes from: a position in a program, or with this bit a site.
/// The low 24 lie above the packed signature, and the others above the count.
const IS_SITE: u32 = 1 << 31;
const COUNT_BITS: u32 = 56;

/// One of a member's lanes; peers are positions in the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Lane {
    Collective,
    To(usize),
    From(usize),
}

impl Lane {
    pub(super) fn count(size: usize) -> usize {
        1 + 2 * size
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        match self {
            Self::Collective => 0,
            Self::To(peer) => 1 + 2 * peer,
            Self::From(peer) => 2 + 2 * peer,
        }
    }

    pub(super) fn from_index(index: usize) -> Self {
        match index {
            0 => Self::Collective,
            _ if index % 2 == 1 => Self::To(index / 2),
            _ => Self::From(index / 2 - 1),
        }
    }

    /// The other side of a send or a receive.
    pub(super) fn peer(self) -> Option<usize> {
        match self {
            Self::Collective => None,
            Self::To(peer) | Self::From(peer) => Some(peer),
        }
    }

    /// The members, and the lane of each, that face this lane of member `own`.
    #[inline]
    pub(super) fn facing(self, own: usize, size: usize) -> impl Iterator<Item = (usize, Lane)> {
        let (peers, lane) = match self {
            Self::Collective => (0..size, self),
            Self::To(peer) => (peer..peer + 1, Self::From(own)),
            Self::From(peer) => (peer..peer + 1, Self::To(own)),
        };
        peers.filter(move |&peer| peer != own).map(move |peer| (peer, lane))
    }
}

/// What was posted for one call.
#[derive(Clone, Copy)]
pub(super) struct CallRecord {
    /// Counts the owner's calls on the ring; a group's entries share it.
    pub(super) call: u64,
    pub(super) signature: Signature,
    pub(super) label: Label,
    pub(super) site: SiteId,
}

#[repr(C, align(64))]
struct Entry {
    call: AtomicU64,
    packed: AtomicU64,
    count: AtomicU64,
    shape: AtomicU64,
    name: [AtomicU64; 4],
}

impl Entry {
    fn words(&self) -> [&AtomicU64; 8] {
        let [a, b, c, d] = &self.name;
        [&self.call, &self.packed, &self.count, &self.shape, a, b, c, d]
    }
}

/// A [`Log`]'s counters at one time.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Counters {
    posted: u64,
    started: u64,
    finished: u64,
}

/// What has changed in a [`Log`], on its way to another host.
#[derive(Serialize, Deserialize)]
pub(super) struct LogCopy {
    counters: Counters,
    /// The last that were posted, newest first.
    entries: Vec<[u64; 8]>,
    /// For the lane of collectives, the new entries of its member's [`History`].
    history: Vec<u64>,
}

/// A lane's memory. Only its owner writes it. Entries are numbered from 0, and the counters say
/// how many have reached each stage.
#[repr(C, align(128))]
pub(super) struct Log {
    pub(super) posted: AtomicU64,
    /// On a device: at the head of their stream. Kept up only while the owner waits.
    pub(super) started: AtomicU64,
    /// Done, and found to agree with every peer.
    pub(super) finished: AtomicU64,
    /// The index of the lane that its owner opened before this one, plus one.
    pub(super) previous_lane: AtomicU32,
    entries: [Entry; LANE_DEPTH],
}
// SAFETY: only atomics.
unsafe impl Shareable for Log {}

impl Log {
    /// How much of it a lane of this depth touches.
    pub(super) fn bytes(depth: usize) -> usize {
        std::mem::offset_of!(Self, entries) + depth * size_of::<Entry>()
    }

    /// The caller keeps the unfinished entries within `depth`, a power of two.
    #[inline]
    pub(super) fn post(&self, depth: usize, call: u64, signature: &Signature, label: &Label, site: SiteId) {
        let origin = u64::from(if label.position == 0 { site.0 | IS_SITE } else { label.position });
        let number = self.posted.load(Relaxed);
        let entry = self.entry(number, depth);
        // With the fence in `read`: whoever sees the new contents sees the old entry finished.
        fence(Release);
        entry.call.store(call, Relaxed);
        entry.packed.store(signature.pack() | origin << 40, Relaxed);
        entry.count.store(signature.count as u64 | origin >> 24 << COUNT_BITS, Relaxed);
        entry.shape.store(signature.info.shape.0, Relaxed);
        entry.name.iter().zip(label.name).for_each(|(to, from)| to.store(from, Relaxed));
        self.posted.store(number + 1, Release);
    }

    /// A posted entry. It is intact if the entry is still unfinished afterwards.
    pub(super) fn read(&self, number: u64, depth: usize) -> CallRecord {
        let entry = self.entry(number, depth);
        let [packed, count] = [&entry.packed, &entry.count].map(|word| word.load(Relaxed));
        let origin = (packed >> 40 | count >> COUNT_BITS << 24) as u32;
        let [position, site] = if origin & IS_SITE == 0 { [origin, 0] } else { [0, origin & !IS_SITE] };
        let record = CallRecord {
            call: entry.call.load(Relaxed),
            signature: Signature::unpack(
                packed,
                count & ((1 << COUNT_BITS) - 1),
                ShapeCode(entry.shape.load(Relaxed)),
            ),
            label: Label {
                name: entry.name.each_ref().map(|word| word.load(Relaxed)),
                position,
                site: Site::Unknown,
            },
            site: SiteId(site),
        };
        fence(Acquire);
        record
    }

    /// Whether both logs have posted one signature from one site as their entry with this `number`.
    #[inline]
    pub(super) fn has_same_call(&self, other: &Self, number: u64, depth: usize) -> bool {
        let words =
            |entry: &Entry| [&entry.packed, &entry.count, &entry.shape].map(|word| word.load(Relaxed));
        words(self.entry(number, depth)) == words(other.entry(number, depth))
    }

    #[inline]
    fn entry(&self, number: u64, depth: usize) -> &Entry {
        &self.entries[number as usize & (depth - 1) & (LANE_DEPTH - 1)]
    }

    pub(super) fn has_finished(&self, number: u64) -> bool {
        self.finished.load(Acquire) > number
    }

    #[inline]
    pub(super) fn unfinished(&self) -> std::ops::Range<u64> {
        self.finished.load(Acquire)..self.posted.load(Acquire)
    }

    /// What has changed since the counters stood at `sent`, which is brought up to date.
    pub(super) fn copy_since(
        &self,
        sent: &mut Counters,
        depth: usize,
        history: Option<&History>,
    ) -> Option<LogCopy> {
        let posted = self.posted.load(Acquire);
        // Finished entries are compared no more, but messages name the last one.
        let oldest = sent.posted.max(self.finished.load(Acquire).min(posted.saturating_sub(1)));
        let copy = |number| self.entry(number, depth).words().map(|word| word.load(Relaxed));
        let entries = (oldest..posted).rev().map(copy).collect();
        let history = history.map(|history| history.copy(sent.posted..posted)).unwrap_or_default();
        // As in `read`: an entry that was overwritten meanwhile now shows as finished.
        fence(Acquire);
        let [started, finished] =
            [&self.started, &self.finished].map(|count| count.load(Acquire).min(posted));
        let counters = Counters { posted, started, finished };
        (std::mem::replace(sent, counters) != counters).then_some(LogCopy { counters, entries, history })
    }

    /// Writes to the log of a member on another host, in the order that its owner would.
    ///
    /// The copy may be stale, or become so while this thread is stopped. Nothing newer is overwritten.
    pub(super) fn replay(&self, copy: &LogCopy, depth: usize, history: Option<&History>) {
        let LogCopy { counters, entries, .. } = copy;
        history.inspect(|history| history.replay(counters.posted, &copy.history));
        self.finished.fetch_max(counters.finished, Release);
        fence(Release);
        for (number, words) in (0..counters.posted).rev().zip(entries).take(depth) {
            let cells = self.entry(number, depth).words();
            let before = cells.map(|cell| cell.load(Acquire));
            if self.posted.load(Acquire) <= number {
                for ((cell, before), &word) in cells.into_iter().zip(before).zip(words) {
                    let _ = cell.compare_exchange(before, word, Relaxed, Relaxed);
                }
            }
        }
        self.posted.fetch_max(counters.posted, Release);
        self.started.fetch_max(counters.started, Release);
    }
}
