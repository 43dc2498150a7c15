//! Sockets that a forked child, such as a data loader's worker, must not keep open.
//!
//! It would hide its parent's death from the other end of a connection, and keep a listener's name and port taken.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard};

use crate::device::lock;

/// Owns the descriptors of this process's [`CloseOnFork`]s.
static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
/// How many forks lie between this process and the one that made the first.
static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static FORK_GUARD: Cell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { Cell::new(None) };
}

/// A descriptor that is closed in a forked child, which may drop this value but not use it. Dropping waits for
/// any fork on another thread, so the caller must hold no lock that the child needs.
pub(crate) struct CloseOnFork {
    descriptor: RawFd,
    generation: u32,
}

impl CloseOnFork {
    /// No thread forks while `open` runs, so it must not block.
    pub(crate) fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let mut all = lock_with_handlers();
        open().map(|socket| Self::insert(socket, &mut all))
    }

    fn insert(socket: OwnedFd, all: &mut BTreeSet<RawFd>) -> Self {
        let descriptor = socket.into_raw_fd();
        all.insert(descriptor);
        Self { descriptor, generation: GENERATION.load(Relaxed) }
    }

    fn is_own(&self) -> bool {
        self.generation == GENERATION.load(Relaxed)
    }
}

impl From<OwnedFd> for CloseOnFork {
    fn from(socket: OwnedFd) -> Self {
        Self::insert(socket, &mut lock_with_handlers())
    }
}

impl AsFd for CloseOnFork {
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert!(self.is_own(), "a forked child cannot go on with its parent's start-up");
        // SAFETY: in this process, only the drop closes it.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        let mut all = lock(&OPEN);
        if self.is_own() && all.remove(&self.descriptor) {
            // SAFETY: nothing uses it afterwards. The lock is still held, so no child gets it unlisted.
            unsafe { rustix::io::close(self.descriptor) }
        }
    }
}

fn lock_with_handlers() -> MutexGuard<'static, BTreeSet<RawFd>> {
    // A child could inherit a `Once` that is running.
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, Relaxed) {
        // SAFETY: the handlers only take a lock and close descriptors.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    lock(&OPEN)
}

extern "C" fn before_fork() {
    let _ = FORK_GUARD.try_with(|guard| guard.set(Some(lock(&OPEN))));
}

extern "C" fn in_parent() {
    let _ = FORK_GUARD.try_with(Cell::take);
}

extern "C" fn in_child() {
    if let Ok(Some(mut all)) = FORK_GUARD.try_with(Cell::take) {
        GENERATION.fetch_add(1, Relaxed);
        // SAFETY: their owners are of an earlier generation now, and leave them alone.
        std::mem::take(&mut *all).into_iter().for_each(|descriptor| unsafe { rustix::io::close(descriptor) });
    }
}
