//! Text and errors that lie in shared memory.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind};
use crate::shmem::sync::{AtomicU8, AtomicU32};

/// Text that one rank writes and others read. What does not fit is cut.
#[repr(C)]
pub(super) struct SharedText<const BYTES: usize> {
    len: AtomicU32,
    bytes: [AtomicU8; BYTES],
}

impl<const BYTES: usize> SharedText<BYTES> {
    pub(super) fn write(&self, text: &str) {
        self.bytes.iter().zip(text.bytes()).for_each(|(to, from)| to.store(from, Relaxed));
        self.len.store(text.len().min(BYTES) as u32, Release);
    }

    pub(super) fn read(&self) -> String {
        let written = self.bytes.iter().take(self.len.load(Acquire) as usize);
        String::from_utf8_lossy(&written.map(|byte| byte.load(Relaxed)).collect::<Vec<_>>()).into_owned()
    }
}

/// Holds the first error that is put into it.
#[repr(C)]
pub(super) struct ErrorCell {
    claimed: AtomicU32,
    /// Written last: an index into `KINDS` plus one.
    kind: AtomicU32,
    message: SharedText<8000>,
}

/// The kinds that concern every rank alike. Other ranks see any other as the loss of a peer.
const KINDS: [ErrorKind; 4] =
    [ErrorKind::PeerLost, ErrorKind::Mismatch, ErrorKind::Deadlock, ErrorKind::Timeout];

impl ErrorCell {
    /// Stores `cause`, which `rank` met, as other ranks should see it.
    pub(super) fn put(&self, rank: usize, cause: &Error) {
        if self.claimed.swap(1, AcqRel) == 0 {
            let shared = KINDS.iter().position(|&kind| kind == cause.kind());
            match shared {
                Some(_) => self.message.write(&cause.to_string()),
                None => self.message.write(&format!("rank {rank} failed: {cause}")),
            }
            self.kind.store(shared.unwrap_or(0) as u32 + 1, Release);
        }
    }

    /// Makes room for another error.
    pub(super) fn clear(&self) {
        self.kind.store(0, Release);
        self.claimed.store(0, Release);
    }

    #[inline]
    pub(super) fn is_set(&self) -> bool {
        self.kind.load(Acquire) != 0
    }

    /// As [`Self::get`], but gives a rank that is putting an error a moment to finish.
    pub(super) fn get_soon(&self) -> Option<Error> {
        let start = Instant::now();
        while !self.is_set() && start.elapsed() < Duration::from_millis(100) {
            thread::yield_now();
        }
        self.get()
    }

    pub(super) fn get(&self) -> Option<Error> {
        let kind = KINDS.get(self.kind.load(Acquire).checked_sub(1)? as usize)?;
        Some(Error::new(*kind, self.message.read()))
    }
}
