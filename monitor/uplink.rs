//! A rank's line to its host's relay.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use serde::{Deserialize, Serialize};

use super::{Lane, RingShape};

/// How soon the relay looks at its host's memory unasked.
#[derive(Clone, Copy)]
pub(super) enum Pace {
    Now,
    Soon,
    Idle,
}

/// The relay's [`Pace`], in shared memory. Either a rank that has published something sees the
/// pace that the relay has set, or the relay's next look sees what was published.
#[repr(C)]
pub(super) struct PaceCell(AtomicU32);

impl PaceCell {
    pub(super) fn set(&self, pace: Pace) {
        self.0.store(pace as u32, Relaxed);
        fence(SeqCst);
    }

    pub(super) fn is_slower_than(&self, pace: Pace) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed) > pace as u32
    }
}

/// What the relay cannot see by looking at the memory that it knows.
#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    Look,
    /// The sender has added this entry to the store.
    Stored(usize),
    Claim {
        shape: RingShape,
        name: String,
        position: usize,
    },
    /// The sender is about to use a lane for the first time.
    Lane {
        ring: u64,
        position: usize,
        lane: Lane,
    },
}

impl Notice {
    pub(super) const MAX_BYTES: usize = 1024;

    /// The name is only for messages, so a long one is cut.
    pub(super) fn claim(shape: RingShape, name: &str, position: usize) -> Self {
        Self::Claim { shape, name: name.chars().take(Self::MAX_BYTES / 8).collect(), position }
    }
}

/// A rank's socket to the relay. Each end learns from its closing that the other has gone.
pub(crate) struct Uplink {
    pub(crate) socket: OwnedFd,
    pub(crate) timeout: Duration,
}

impl Uplink {
    pub(super) fn send(&self, notice: &Notice) -> Result<usize, Errno> {
        let bytes = postcard::to_stdvec(notice).unwrap_or_default();
        send(&self.socket, &bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
    }

    pub(super) fn poll(&self, events: PollFlags, limit: Duration) -> PollFlags {
        let mut wanted = [PollFd::new(&self.socket, events)];
        let _ = poll(&mut wanted, Timespec::try_from(limit).ok().as_ref());
        wanted[0].revents()
    }
}
