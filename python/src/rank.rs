//! A runtime that Python's threads take turns on.

use std::sync::{Mutex, MutexGuard, TryLockError};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use ringops::internal::Aborter;
use ringops::{Error, ErrorKind, Result, Runtime, RuntimeOptions};

use crate::error::{Outcome, invalid};
use crate::fork::Unforked;
use crate::waiting::{detach, is_interrupted};

/// How long a thread yields for its turn, before it naps.
const YIELD_FOR: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(200);
const NAPS_PER_CHECK: u32 = 100;

/// One rank. It is `Sync`. A forked child gets an error from it, and dropping it there does nothing.
pub struct Rank(Unforked<Shared>);

struct Shared {
    /// Absent once closed.
    runtime: Mutex<Option<Runtime>>,
    aborter: Aborter,
    number: usize,
}

impl Rank {
    /// Joins the job, as [`detach`] waits.
    pub fn start(py: Python<'_>, options: RuntimeOptions) -> Outcome<Self> {
        let runtime = detach(py, || options.start())?;
        let (aborter, number) = (Aborter::new(&runtime), runtime.rank());
        Ok(Self(Unforked::new(Shared { runtime: Mutex::new(Some(runtime)), aborter, number })))
    }

    /// Runs `work` inside [`detach`], when it is this thread's turn.
    #[inline]
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Runtime) -> Result<T> + Send,
    ) -> Outcome<T> {
        detach(py, || self.enter(work))
    }

    /// As [`Rank::run`], for a thread that does not hold the GIL.
    #[inline]
    pub fn enter<T>(&self, work: impl FnOnce(&Runtime) -> Result<T>) -> Result<T> {
        work(self.0.get()?.turn()?.as_ref().ok_or_else(|| invalid("this rank has left its job"))?)
    }

    /// Fails the rank's rings, which also ends a call that another thread is in. It needs no turn.
    pub fn abort(&self, cause: &Error) -> Result<()> {
        self.0.get().map(|shared| shared.aborter.abort(cause))
    }

    /// Aborts the rank if another thread is inside a call.
    pub fn abort_if_busy(&self) {
        if let Some(shared) = self.0.get().ok().filter(|shared| shared.try_turn().is_none()) {
            let cause = format!("rank {} ended while one of its threads was in a call", shared.number);
            shared.aborter.abort(&Error::new(ErrorKind::PeerLost, cause));
        }
    }

    /// Leaves the job now, instead of when dropped. In a forked child it does nothing.
    pub fn close(&self, py: Python<'_>) -> Outcome<()> {
        self.close_after(py, || {})
    }

    /// As [`Rank::close`], and in the same turn first ends what borrows the runtime.
    pub fn close_after(&self, py: Python<'_>, release: impl FnOnce() + Send) -> Outcome<()> {
        let Ok(shared) = self.0.get() else { return Ok(()) };
        detach(py, || {
            let mut runtime = shared.turn()?;
            release();
            *runtime = None;
            Ok(())
        })
    }
}

impl Shared {
    fn try_turn(&self) -> Option<MutexGuard<'_, Option<Runtime>>> {
        match self.runtime.try_lock() {
            Ok(turn) => Some(turn),
            Err(TryLockError::Poisoned(turn)) => Some(turn.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline]
    fn turn(&self) -> Result<MutexGuard<'_, Option<Runtime>>> {
        self.try_turn().map_or_else(|| self.await_turn(), Ok)
    }

    /// The other thread's call has a deadline, and so this wait has one too.
    #[cold]
    fn await_turn(&self) -> Result<MutexGuard<'_, Option<Runtime>>> {
        let start = Instant::now();
        while !is_interrupted() {
            for _ in 0..NAPS_PER_CHECK {
                if let Some(turn) = self.try_turn() {
                    return Ok(turn);
                }
                if start.elapsed() < YIELD_FOR { thread::yield_now() } else { thread::sleep(NAP) }
            }
        }
        let cause = Error::new(ErrorKind::PeerLost, format!("rank {} was interrupted", self.number));
        self.aborter.abort(&cause);
        Err(cause)
    }
}
