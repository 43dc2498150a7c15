//! The `ringops` command.

use std::ffi::OsString;
use std::path::{self, PathBuf};

use pyo3::prelude::*;

/// Runs a command line and returns its exit status. This interpreter's executable runs the same
/// command when given `prelude`, which is how `--nproc` starts ranks.
#[pyfunction(pass_module)]
pub fn run_command(
    module: &Bound<'_, PyModule>,
    prelude: Vec<OsString>,
    arguments: Vec<OsString>,
) -> PyResult<u8> {
    let extension = path::absolute(module.filename()?.extract::<PathBuf>()?)?;
    Ok(module.py().detach(|| ringops::cli::main_in_interpreter(&prelude, Some(&extension), arguments)))
}

/// For `ringops exec`: processes can make a ring on the CPU if they agree on this.
#[pyfunction]
pub fn cpu_domain() -> String {
    ringops::internal::cpu_domain()
}
