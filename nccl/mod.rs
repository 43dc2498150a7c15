//! NCCL's C interface with the core's checks around it, for jobs under `ringops exec`.
//!
//! The auditor sends a program's calls here, and gives us NCCL's own functions. NCCL still does all the
//! work, on its own handles. Beside each communicator stands a ring that has no engine, and only takes
//! the calls' signatures. Whatever has no such ring is passed on unchanged.

mod calls;
mod communicators;
mod functions;
mod group;
mod rings;
pub(crate) mod shared_gpu;

use std::cell::Cell;
use std::sync::OnceLock;

pub use functions::Functions;
use functions::Status;

use crate::monitor::Site;

const SUCCESS: Status = 0;
const REMOTE_ERROR: Status = 6;
/// A non-blocking communicator is still at work on the call.
const IN_PROGRESS: Status = 7;

struct Library {
    real: &'static Functions,
    checked: Functions,
    find_site: Option<fn() -> Site>,
}

static LIBRARY: OnceLock<Library> = OnceLock::new();

thread_local! {
    /// NCCL calls some of its own functions by their symbols, which lead here too.
    static IS_IN_NCCL: Cell<bool> = const { Cell::new(false) };
}

/// The functions that a program gets in place of the `real` ones. Only the first call counts.
///
/// `find_site` gives the line of an interpreter's code that the calling thread is in.
#[inline(never)]
pub fn check_nccl(real: &'static Functions, find_site: Option<fn() -> Site>) -> &'static Functions {
    let install = || {
        shared_gpu::prepare();
        let mut checked = *real;
        calls::install(&mut checked);
        communicators::install(&mut checked);
        group::install(&mut checked);
        Library { real, checked, find_site }
    };
    &LIBRARY.get_or_init(install).checked
}

fn library() -> &'static Library {
    LIBRARY.get().expect("only the table in it leads here")
}

/// Finding it may wait for an interpreter's lock, so the caller holds none of ours.
fn site() -> Site {
    library().find_site.map_or(Site::Unknown, |find| find())
}

/// Runs a call of NCCL's own function.
fn forward(call: impl FnOnce(&Functions) -> Status) -> Status {
    let was_in_nccl = IS_IN_NCCL.replace(true);
    let status = call(library().real);
    IS_IN_NCCL.set(was_in_nccl);
    status
}

fn is_accepted(status: Status) -> bool {
    status == SUCCESS || status == IN_PROGRESS
}

/// Defines functions of NCCL's interface, and `install`, which puts them in a table. Each body is
/// unsafe, with NCCL's rules for its arguments. `$real` passes those on to NCCL.
macro_rules! intercept {
    ($($name:ident($($argument:ident: $type:ty),*) |$real:ident| $body:expr;)+) => {
        $(
            #[allow(non_snake_case, unused_variables, unused_unsafe, clippy::macro_metavars_in_unsafe)]
            unsafe extern "C" fn $name($($argument: $type),*) -> $crate::nccl::Status {
                // SAFETY: the caller keeps NCCL's rules.
                unsafe {
                    let $real = move || $crate::nccl::forward(|real| (real.$name)($($argument),*));
                    if $crate::nccl::IS_IN_NCCL.get() { $real() } else { $body }
                }
            }
        )+

        pub(super) fn install(table: &mut $crate::nccl::Functions) {
            $(table.$name = $name;)+
        }
    };
}
use intercept;
