//! The `ringops` command.

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs a command line and returns its exit status. This interpreter's executable runs the same
/// command when given `prelude`, which is how `--nproc` starts ranks.
#[pyfunction]
pub fn run_command(py: Python<'_>, prelude: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| ringops::cli::main_in_interpreter(&prelude, arguments))
}

/// For `ringops exec`: processes can make a ring on the CPU if they agree on this.
#[pyfunction]
pub fn cpu_domain() -> String {
    ringops::internal::cpu_domain()
}
