//! Lets an interpreter that embeds this library end a wait, as at Ctrl-C.

use std::sync::OnceLock;
use std::time::Duration;

use crate::error::{Result, error};

/// A wait that the monitor does not look after sleeps for at most this long between checks.
pub(crate) const CHECK_EVERY: Duration = Duration::from_millis(100);

static IS_INTERRUPTED: OnceLock<fn() -> bool> = OnceLock::new();

/// From now on, every thread that has waited for some milliseconds asks `is_interrupted` now and
/// then. A yes ends its wait and aborts its rank. Only the first call counts.
pub fn interrupt_waits_when(is_interrupted: fn() -> bool) {
    IS_INTERRUPTED.get_or_init(|| is_interrupted);
}

/// Fails if this thread, which is `rank`'s, should stop waiting.
pub(crate) fn check(rank: usize) -> Result<()> {
    match IS_INTERRUPTED.get().is_some_and(|is_interrupted| is_interrupted()) {
        true => Err(error!(PeerLost, "rank {rank} was interrupted")),
        false => Ok(()),
    }
}
