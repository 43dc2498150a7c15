//! Waiting without the GIL, while Python's signal handlers still run.

use std::cell::{Cell, RefCell};

use pyo3::prelude::*;
use ringops::Result;

use crate::error::{Outcome, invalid};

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
