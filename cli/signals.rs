//! Putting off the signals that would end this process, while it has files to finish.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{fs, io, process};

use rustix::process::Signal;
use signal_hook::consts::*;
use signal_hook::{flag, low_level};

use crate::monitor::with_programs_handlers;
use crate::{Error, Result};

/// How often those who wait look for a signal.
pub(super) const LOOK_EVERY: Duration = Duration::from_millis(20);

/// The signals that end a process, less those that report its own faults.
const ENDING: [i32; 12] = [
    SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGXCPU, SIGXFSZ, SIGVTALRM,
    SIGPROF,
];

/// Linux's further ones. `signal_hook` cannot raise them again, so they become an exit status.
fn ending_on_linux() -> impl Iterator<Item = i32> {
    const REAL_TIME: std::ops::RangeInclusive<i32> = 35..=64;
    [Signal::IO, Signal::POWER, Signal::STKFLT].map(Signal::as_raw).into_iter().chain(REAL_TIME)
}

/// Handlers cannot be removed, so they stay, and act as the default does when nothing is put off.
struct Handlers {
    end_at_once: Arc<AtomicBool>,
    caught: Arc<AtomicUsize>,
}

static HANDLERS: LazyLock<Result<Handlers>> = LazyLock::new(|| {
    with_programs_handlers(Handlers::install).map_err(|cause| Error::io("catch signals", cause))
});

impl Handlers {
    fn install() -> io::Result<Self> {
        let handlers = Self { end_at_once: Arc::new(AtomicBool::new(true)), caught: Arc::default() };
        let taken = ignored_or_handled();
        for signal in
            ENDING.into_iter().chain(ending_on_linux()).filter(|signal| taken >> (signal - 1) & 1 == 0)
        {
            let end_at_once = Arc::clone(&handlers.end_at_once);
            if ENDING.contains(&signal) {
                flag::register_conditional_default(signal, end_at_once)?;
            } else {
                flag::register_conditional_shutdown(signal, 128 + signal, end_at_once)?;
            }
            flag::register_usize(signal, Arc::clone(&handlers.caught), signal as usize)?;
        }
        Ok(handlers)
    }
}

/// A bit for each signal that `nohup` or an embedding program has taken for itself.
fn ignored_or_handled() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let masks =
        status.lines().filter_map(|line| line.strip_prefix("SigIgn:").or(line.strip_prefix("SigCgt:")));
    masks.filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok()).fold(0, |all, mask| all | mask)
}

/// While it lives, a signal that would end the process is only noted. A process has one at a time.
pub(super) struct DeferredSignals(&'static Handlers);

impl DeferredSignals {
    pub(super) fn new() -> Result<Self> {
        let handlers = HANDLERS.as_ref().map_err(Error::clone)?;
        handlers.end_at_once.store(false, SeqCst);
        Ok(Self(handlers))
    }

    /// The last signal that came since this was last asked.
    pub(super) fn take(&self) -> Option<i32> {
        Some(self.0.caught.swap(0, SeqCst) as i32).filter(|&signal| signal != 0)
    }
}

impl Drop for DeferredSignals {
    /// A signal that nobody has taken ends the process now.
    fn drop(&mut self) {
        self.0.end_at_once.store(true, SeqCst);
        self.take().inspect(|&signal| die_of(signal));
    }
}

/// Ends the process as the signal would have, which is how a shell learns to stop its script.
pub(super) fn die_of(signal: i32) -> ! {
    // The first process of a container cannot signal itself, and the attempt would end in an abort.
    if process::id() != 1 {
        let _ = low_level::emulate_default_handler(signal);
    }
    process::exit(128 + signal)
}
