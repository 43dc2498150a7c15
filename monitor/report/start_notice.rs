//! Announces a long wait for ranks that have not come yet, when there is no job to ask.

use std::time::{Duration, Instant};

use super::reporter::{REPEAT_FACTOR, announce_after, print_notice};
use super::text::in_words;
use crate::error::printable;

pub(crate) struct StartNotice {
    rank: usize,
    start: Instant,
    /// How long the wait will have lasted at the next notice. Absent if none is wanted.
    next: Option<Duration>,
}

impl StartNotice {
    pub(crate) fn new(rank: usize) -> Self {
        // A bad value is refused when the reporter starts.
        Self { rank, start: Instant::now(), next: announce_after().ok().flatten() }
    }

    /// Prints if that is due. `what` completes "rank 0 has waited 30 s for ...".
    pub(crate) fn check(&mut self, what: impl FnOnce() -> String) {
        let waited = self.start.elapsed();
        if let Some(next) = self.next.as_mut().filter(|next| waited >= **next) {
            *next = waited.saturating_mul(REPEAT_FACTOR);
            print_notice(format_args!(
                "rank {} has waited {} for {}",
                self.rank,
                in_words(waited),
                printable(&what())
            ));
        }
    }
}
