//! How a rank's files get written, however the rank ends: by success, failure or a signal.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use crate::Runtime;
use crate::cli::report::{Message, is_launched, tell_launcher};
use crate::cli::signals::{DeferredSignals, LOOK_EVERY, die_of};
use crate::device::lock;
use crate::error::{Error, Result, error};
use crate::graph::trace::Trace;

/// How long an interrupted rank gets to leave the step that it is in, which then shows in the trace.
const LEAVE_STEP: Duration = Duration::from_millis(200);

/// The trace of one rank, and where it goes.
pub(super) struct TraceFile {
    pub(super) trace: Arc<Trace>,
    pub(super) path: PathBuf,
    /// The id that all of the job's ranks know.
    pub(super) job: u64,
}

/// The end of a rank that has started its work.
pub(super) struct Ending<'a> {
    rank: usize,
    trace: Option<&'a TraceFile>,
    traced: OnceLock<Result<()>>,
    /// Set from the start if there is a trace, and else once the output is to be committed.
    signals: OnceLock<Result<DeferredSignals>>,
    phase: Mutex<Phase>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Working,
    Interrupted(i32),
    /// Other ranks may be renaming their outputs, so this one must too.
    Committing,
}

impl<'a> Ending<'a> {
    /// Does `work`, and then writes the trace. A signal that came meanwhile ends the process after that.
    pub(super) fn after(
        runtime: &Runtime,
        trace: Option<&'a TraceFile>,
        work: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let (traced, signals, phase) = (OnceLock::new(), OnceLock::new(), Mutex::new(Phase::Working));
        let ending = Self { rank: runtime.rank(), trace, traced, signals, phase };
        let outcome = thread::scope(|scope| {
            let (_is_working, ended) = mpsc::channel::<()>();
            if trace.is_some() {
                let (ending, signals) = (&ending, ending.defer_signals()?);
                thread::Builder::new()
                    .spawn_scoped(scope, move || ending.watch(signals, runtime, &ended))
                    .map_err(|cause| Error::io("start a thread", cause))?;
            }
            work(&ending)
        });
        // The other ranks need not wait for this one's trace.
        let traced = ending.write_trace(outcome.as_ref().err().inspect(|cause| runtime.abort(cause)));
        match *lock(&ending.phase) {
            Phase::Interrupted(signal) => die_of(signal),
            // The launcher would take a death for a failure, and end ranks that are still committing.
            Phase::Committing if is_launched() && outcome.is_ok() => std::mem::forget(ending.signals),
            _ => {}
        }
        outcome.and(traced)
    }

    /// From now on no signal stops the work, unless it has already aborted the rank.
    pub(super) fn hold_off_signals(&self) -> Result<()> {
        // Said first: a rank that outlives a signal has then told the launcher to wait for it.
        tell_launcher(&Message::Committing);
        self.defer_signals()?;
        let mut phase = lock(&self.phase);
        if *phase == Phase::Working {
            *phase = Phase::Committing;
        }
        Ok(())
    }

    fn defer_signals(&self) -> Result<&DeferredSignals> {
        self.signals.get_or_init(DeferredSignals::new).as_ref().map_err(Error::clone)
    }

    /// Aborts the rank at a signal, and writes its trace if it does not get there by itself.
    fn watch(&self, signals: &DeferredSignals, runtime: &Runtime, ended: &mpsc::Receiver<()>) {
        let goes_on = |time| ended.recv_timeout(time) == Err(mpsc::RecvTimeoutError::Timeout);
        while goes_on(LOOK_EVERY) {
            let mut phase = lock(&self.phase);
            let Some(signal) = (*phase == Phase::Working).then(|| signals.take()).flatten() else { continue };
            let cause = error!(PeerLost, "rank {} was interrupted by signal {signal}", self.rank);
            runtime.abort(&cause);
            *phase = Phase::Interrupted(signal);
            drop(phase);
            if goes_on(LEAVE_STEP) {
                let _ = self.write_trace(Some(&cause));
                die_of(signal);
            }
        }
    }

    fn write_trace(&self, failure: Option<&Error>) -> Result<()> {
        let Some(TraceFile { trace, path, job }) = self.trace else { return Ok(()) };
        let write = || {
            tell_launcher(&Message::Tracing);
            trace.write_to(path, *job, self.rank, failure)
        };
        self.traced.get_or_init(write).clone()
    }
}
