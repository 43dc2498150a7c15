//! Waiting without the GIL, while Python's signal handlers still run.

use std::cell::{Cell, RefCell};
use std::sync::{TryLockError, TryLockResult};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use ringops::Result;

use crate::error::{Outcome, invalid};

/// The longest pause between two attempts at a lock.
const LONGEST_NAP: Duration = Duration::from_millis(5);

thread_local! {
    static IS_DETACHED: Cell<bool> = const { Cell::new(false) };
    /// What a signal handler has raised during the wait.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs `work` without the GIL. If a signal handler raises meanwhile, as Ctrl-C's does, the
/// library's waits end and abort their rank, and that exception is the outcome.
///
/// A wait of your own in `work` must ask [`is_interrupted`] every few tens of milliseconds.
pub fn detach<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> Outcome<T> {
    struct Reset;
    impl Drop for Reset {
        fn drop(&mut self) {
            IS_DETACHED.set(false);
        }
    }

    if IS_DETACHED.replace(true) {
        return Err(
            invalid("a signal handler cannot make a call while the one that it interrupts waits").into()
        );
    }
    let reset = Reset;
    let result = py.detach(work);
    drop(reset);
    RAISED.take().map_or(Ok(()), Err)?;
    // A terminal sends Ctrl-C to all ranks, and a peer's end may be seen first.
    result.or_else(|cause| py.check_signals().map_err(Into::into).and(Err(cause.into())))
}

/// Runs the handlers of pending signals, and says whether one has raised since [`detach`] began.
/// On a thread that is not inside it, the answer is no.
pub fn is_interrupted() -> bool {
    IS_DETACHED.get()
        && (RAISED.with_borrow(Option::is_some)
            || Python::try_attach(|py| py.check_signals().map_err(|raised| RAISED.set(Some(raised))))
                .is_some_and(|outcome| outcome.is_err()))
}

/// Takes a lock inside [`detach`], unless this thread is interrupted first. Whoever holds the lock
/// is in a call with a deadline, so this wait has one too.
#[inline]
pub fn lock_unless_interrupted<G>(try_lock: impl Fn() -> TryLockResult<G>) -> Option<G> {
    let mut start = None;
    loop {
        match try_lock() {
            Ok(guard) => return Some(guard),
            Err(TryLockError::Poisoned(guard)) => return Some(guard.into_inner()),
            Err(TryLockError::WouldBlock) => {}
        }
        let nap = LONGEST_NAP.min(start.get_or_insert_with(Instant::now).elapsed() / 8);
        if nap == LONGEST_NAP && is_interrupted() {
            return None;
        }
        thread::sleep(nap);
    }
}

/// Whether a Python thread could make a call, other than those with these kernel ids.
pub fn another_thread_may_call(stalled: &[i32]) -> bool {
    let ask = |py: Python<'_>| {
        py.import("ringops._threads")?.call_method1("another_may_call", (stalled,))?.is_truthy()
    };
    // A signal's handler can run, and raise, in any Python code.
    let keep = |raised| RAISED.set(Some(raised).filter(|_| IS_DETACHED.get()));
    Python::try_attach(|py| ask(py).map_err(keep).ok()).flatten().unwrap_or(true)
}
