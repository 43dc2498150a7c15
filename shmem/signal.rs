//! How ranks signal each other through shared memory. `tests/loom` model-checks this file.
//!
//! Data moves through *slots*. A slot has one writer, which fills it and then sets its [`Stamp`].
//! A stamp mixes the slot's sequence number with the digest of the call, so a reader never takes
//! data of a call that differs from its own: it keeps waiting, and the monitor says why.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use super::sync::{self, AtomicU32, AtomicU64, fence};

/// Slots per rank for collectives: enough for [`Steps`] to post one step ahead.
pub(crate) const COLLECTIVE_SLOTS: usize = 4;
/// Slots from one rank to another.
pub(crate) const CHANNEL_SLOTS: usize = 4;

/// Lets a waiter sleep until another rank has published something.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct EventCount {
    sleepers: AtomicU32,
    notifications: AtomicU32,
}

impl EventCount {
    /// Wakes the sleepers. Call it after publishing, before sleeping or leaving the call.
    #[inline]
    pub(crate) fn notify_all(&self) {
        // With the fence in `sleep`: either we see the sleeper, or it sees what we published.
        fence(SeqCst);
        if self.sleepers.load(Relaxed) != 0 {
            self.notifications.fetch_add(1, Release);
            sync::wake_all(&self.notifications);
        }
    }

    /// For ranks that each publish something and then wait for all: wakes the sleepers if `have_all` holds,
    /// and says if it held. It does for at least one of them, so the rest need not notify.
    pub(crate) fn notify_if_last(&self, have_all: impl FnOnce() -> bool) -> bool {
        // The rank whose fence is the last sees what every rank published before its own.
        fence(SeqCst);
        let have_all = have_all();
        if have_all {
            self.notify_all();
        }
        have_all
    }

    /// Sleeps until it is notified or `limit` passes, unless `ready` holds, and says if it held.
    pub(crate) fn sleep(&self, limit: Duration, ready: impl FnOnce() -> bool) -> bool {
        self.sleepers.fetch_add(1, Relaxed);
        fence(SeqCst);
        let notifications = self.notifications.load(Acquire);
        let ready = ready();
        if !ready {
            sync::sleep(&self.notifications, notifications, limit);
        }
        self.sleepers.fetch_sub(1, Relaxed);
        ready
    }
}

/// The head of a slot. Small messages follow it in the same cache line.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Stamp {
    mark: AtomicU64,
    /// In a collective, the writer's shape. On a channel, how many messages the writer has taken
    /// from the opposite channel.
    extra: AtomicU64,
}

impl Stamp {
    /// Releases the slot's data.
    #[inline]
    pub(crate) fn publish(&self, sequence: u64, digest: u64, extra: u64) {
        self.extra.store(extra, Relaxed);
        self.mark.store(digest.wrapping_add(sequence), Release);
    }

    /// What the writer published beside the data, once that is acquired.
    #[inline]
    pub(crate) fn extra(&self) -> u64 {
        self.extra.load(Relaxed)
    }

    /// If true, acquires the slot's data.
    #[inline]
    pub(crate) fn shows(&self, sequence: u64, digest: u64) -> bool {
        self.mark.load(Acquire) == digest.wrapping_add(sequence)
    }
}

/// Numbers the steps of a ring's collectives. In each step every rank posts one slot and awaits
/// everyone's, which also tells it that they have finished reading older slots.
#[derive(Default)]
pub(crate) struct Steps {
    last: u64,
}

impl Steps {
    /// The slot that a step uses.
    #[inline]
    pub(crate) fn slot(step: u64) -> usize {
        step as usize % COLLECTIVE_SLOTS
    }

    /// Takes `count` step numbers and returns the first.
    #[inline]
    pub(crate) fn take(&mut self, count: usize) -> u64 {
        self.last += count as u64;
        self.last + 1 - count as u64
    }

    /// Runs `count` steps (at least one), posting each before it collects the one before. Both
    /// closures get the index within the call and the step's number.
    ///
    /// A peer that has posted step `s` has collected `s - 2`, so posting `s + 2` may reuse that slot.
    #[inline]
    pub(crate) fn pipeline<E>(
        &mut self,
        count: usize,
        mut post: impl FnMut(usize, u64),
        mut collect: impl FnMut(usize, u64) -> Result<(), E>,
    ) -> Result<(), E> {
        let first = self.take(count);
        post(0, first);
        for index in 0..count {
            let step = first + index as u64;
            if index + 1 < count {
                post(index + 1, step + 1);
            }
            collect(index, step)?;
        }
        Ok(())
    }
}

/// How many messages a channel's reader has taken.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Receipt(AtomicU64);

/// The writer's end of a channel.
#[derive(Default)]
pub(crate) struct Outflow {
    sent: u64,
    /// The last count seen. Replies carry it too, which spares reading the receipt's cache line.
    taken: u64,
}

/// The reader's end of a channel.
#[derive(Default)]
pub(crate) struct Inflow {
    taken: u64,
}

impl Outflow {
    /// The slot for the next message, once its last one has been taken.
    #[inline]
    pub(crate) fn free_slot(&mut self, receipt: &Receipt) -> Option<usize> {
        self.has_at_most(CHANNEL_SLOTS as u64 - 1, receipt).then_some(self.sent as usize % CHANNEL_SLOTS)
    }

    /// Releases the message in the free slot. `replies` is our end of the opposite channel.
    #[inline]
    pub(crate) fn publish(&mut self, stamp: &Stamp, digest: u64, replies: &Inflow) {
        self.sent += 1;
        stamp.publish(self.sent, digest, replies.taken);
    }

    /// Whether the reader has taken everything.
    #[inline]
    pub(crate) fn is_drained(&mut self, receipt: &Receipt) -> bool {
        self.has_at_most(0, receipt)
    }

    #[inline]
    fn has_at_most(&mut self, untaken: u64, receipt: &Receipt) -> bool {
        if self.sent - self.taken > untaken {
            self.taken = self.taken.max(receipt.0.load(Acquire));
        }
        self.sent - self.taken <= untaken
    }
}

impl Inflow {
    /// The slot of the next message.
    #[inline]
    pub(crate) fn slot(&self) -> usize {
        self.taken as usize % CHANNEL_SLOTS
    }

    /// If true, acquires the next message.
    #[inline]
    pub(crate) fn has_arrived(&self, stamp: &Stamp, digest: u64) -> bool {
        stamp.shows(self.taken + 1, digest)
    }

    /// Gives the slot back after reading it. `replies` is our end of the opposite channel.
    #[inline]
    pub(crate) fn take(&mut self, stamp: &Stamp, receipt: &Receipt, replies: &mut Outflow) {
        replies.taken = replies.taken.max(stamp.extra());
        self.taken += 1;
        receipt.0.store(self.taken, Release);
    }
}
