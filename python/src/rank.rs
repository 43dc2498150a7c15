//! A runtime that Python's threads share, and that can be closed before it is dropped.

use std::sync::{RwLock, TryLockError, TryLockResult};

use pyo3::prelude::*;
use ringops::internal::Aborter;
use ringops::{Error, ErrorKind, Result, Runtime, RuntimeOptions};

use crate::caller;
use crate::error::{Outcome, invalid};
use crate::fork::Unforked;
use crate::waiting::{detach, lock_unless_interrupted};

/// One rank. A forked child gets an error from it, and dropping it there does nothing.
pub struct Rank(Unforked<Shared>);

struct Shared {
    /// Absent once closed.
    runtime: RwLock<Option<Runtime>>,
    aborter: Aborter,
    number: usize,
}

impl Rank {
    /// Joins the job, as [`detach`] waits.
    pub fn start(py: Python<'_>, options: RuntimeOptions) -> Outcome<Self> {
        let runtime = detach(py, || options.start())?;
        let (aborter, number) = (Aborter::new(&runtime), runtime.rank());
        Ok(Self(Unforked::new(Shared { runtime: RwLock::new(Some(runtime)), aborter, number })))
    }

    /// Runs `work` inside [`detach`].
    #[inline]
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Runtime) -> Result<T> + Send,
    ) -> Outcome<T> {
        let _site = caller::enter(py);
        detach(py, || self.enter(work))
    }

    /// As [`Rank::run`], for a thread that does not hold the GIL.
    #[inline]
    pub fn enter<T>(&self, work: impl FnOnce(&Runtime) -> Result<T>) -> Result<T> {
        let shared = self.0.get()?;
        work(
            self.lock(|| shared.runtime.try_read())?
                .as_ref()
                .ok_or_else(|| invalid("this rank has left its job"))?,
        )
    }

    /// Takes a lock that another thread may hold for a call. An interrupt meanwhile aborts the rank.
    #[inline]
    pub fn lock<G>(&self, try_lock: impl Fn() -> TryLockResult<G>) -> Result<G> {
        lock_unless_interrupted(try_lock).ok_or_else(|| {
            let number = self.0.get().map_or(0, |shared| shared.number);
            let cause = Error::new(ErrorKind::PeerLost, format!("rank {number} was interrupted"));
            // That also ends the call that the other thread is in.
            self.0.get().map(|shared| shared.aborter.abort(&cause)).err().unwrap_or(cause)
        })
    }

    /// Aborts the rank if another thread is inside a call.
    pub fn abort_if_busy(&self) {
        if let Some(shared) = self
            .0
            .get()
            .ok()
            .filter(|shared| matches!(shared.runtime.try_write(), Err(TryLockError::WouldBlock)))
        {
            let cause = format!("rank {} ended while one of its threads was in a call", shared.number);
            shared.aborter.abort(&Error::new(ErrorKind::PeerLost, cause));
        }
    }

    /// Leaves the job now, once `release` has ended what borrows the runtime. In a forked child it does nothing.
    pub fn close_after(&self, py: Python<'_>, release: impl FnOnce() + Send) -> Outcome<()> {
        let Ok(shared) = self.0.get() else { return Ok(()) };
        detach(py, || {
            let mut runtime = self.lock(|| shared.runtime.try_write())?;
            release();
            *runtime = None;
            Ok(())
        })
    }
}
