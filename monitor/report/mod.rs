//! Says why a job waits: on stderr, in errors, and to `ringops status`.
//!
//! Each rank has a thread, its *reporter*, that sleeps until anyone asks. It then writes a *report* of
//! its rank's waits and stacks to shared memory, and the relay copies that to the other hosts. The one
//! who asked puts all reports together into a [`JobStatus`]. A healthy call has no part in this.

#[cfg(feature = "cli")]
mod json;
mod memory;
mod notes;
mod rank_report;
mod reporter;
pub(crate) mod signals;
mod source;
mod start_notice;
mod status;
mod stragglers;
mod text;
mod waits;

pub(super) use memory::{ReportHead, ReportPages, ReportRecord};
pub(super) use notes::{Mark, Notes};
pub use rank_report::{Interpreter, Stack, read_stacks_with};
pub(super) use reporter::Reporter;
pub(crate) use reporter::print_notice;
pub(crate) use start_notice::StartNotice;
pub(crate) use status::JobStatus;
pub(super) use stragglers::WaitLog;
pub(super) use waits::{LastCall, WaitEntry, WaitList, WaitingCall};
