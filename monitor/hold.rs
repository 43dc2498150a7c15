//! Keeps a failed call's output from a program that reads device memory without asking us.
//!
//! A framework's program waits for its streams itself. Aborting an engine would let such a wait end, with
//! arbitrary values in the output. So these rules hold for its calls:
//!
//! - A rank does not launch a call that differs from what a peer has posted, so the peer's side cannot end.
//! - A failed call stays in its stream until the program has been given the error. A program that does
//!   not come for it is taken to be blocked on that stream, and its process ends.
//! - An aborted engine passes arbitrary data on, so the abort also waits for the peers' programs.

use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use super::RingControl;
use crate::error::Error;

/// How long a program has to make a call or a wait that returns the error.
const REPORT_LIMIT: Duration = Duration::from_secs(5);
/// By then a peer has been given the error or has ended, unless it is stopped.
const PEER_LIMIT: Duration = Duration::from_secs(6);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Returns once the engine of the failed `ring` may be aborted. `unreported` gives the error that the
/// program has yet to get.
pub(super) fn until_reported(rank: usize, ring: &RingControl, unreported: impl Fn() -> Option<Error>) {
    let start = Instant::now();
    while let Some(cause) = unreported() {
        if start.elapsed() > REPORT_LIMIT {
            end_process(rank, &cause);
        }
        thread::sleep(POLL_INTERVAL);
    }
    ring.close();
    while ring.has_peer_in_flight() && start.elapsed() < PEER_LIMIT {
        thread::sleep(POLL_INTERVAL);
    }
}

fn end_process(rank: usize, cause: &Error) -> ! {
    let message = format!(
        "ringops: {cause}\nringops: rank {rank} ends here, so that it cannot use that call's output on the GPU. \
         To handle such an error, wait with a barrier, or a wait with a timeout, before reading the output.\n"
    );
    // The lock stays held, so that other rings' threads do not repeat it.
    let mut stderr = io::stderr().lock();
    let _ = stderr.write_all(message.as_bytes());
    // SAFETY: it takes no pointer. Exit handlers are skipped, since CUDA's would wait for the stream.
    unsafe { libc::_exit(1) }
}
