//! Under `ringops exec --share-gpu`, has NCCL take the ranks that stay with it for hosts on loopback.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, process};

use crate::engine::nccl::shared_gpu_environment;
use crate::monitor::print_notice;

/// The number of GPUs that the job sees.
pub(crate) const VARIABLE: &str = "RINGOPS_EXEC_SHARE_GPU";

/// The process that NCCL's variables were set for. A forked rank needs its own.
static PREPARED: AtomicU32 = AtomicU32::new(0);

fn is_asked() -> bool {
    env::var_os(VARIABLE).is_some_and(|count| !count.is_empty())
}

/// Call it before NCCL makes an id or a communicator.
pub(super) fn prepare() {
    if is_asked() && PREPARED.swap(process::id(), Relaxed) != process::id() {
        for (name, value) in shared_gpu_environment("ringops-exec", process::id() as usize) {
            // SAFETY: it races only with C code that reads the environment on another thread. That
            // cannot be ruled out, but NCCL is about to do the same for its configuration files.
            unsafe { env::set_var(name, value) };
        }
    }
}

/// NCCL's own error would not name the cause.
pub(super) fn explain_several_ranks() {
    if is_asked() {
        print_notice(
            "under --share-gpu each rank needs a process of its own, and this one asks NCCL for several, \
             as nn.DataParallel does; use a launcher, or --share-gpu=1",
        );
    }
}
