//! What `ringops exec` puts into a job's processes, and how it stands between the job and its caller.

mod child;
mod files;
mod weaken;

pub(crate) use child::run_to_end;
pub(crate) use files::Files;
