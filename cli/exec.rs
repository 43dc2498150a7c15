//! `ringops exec`

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use super::report::complain;
use super::signals::die_of;
use crate::exec::{Files, run_to_end};
use crate::monitor::exec_marker;

/// Tells the start-up hook of Python processes to leave Gloo alone.
const KEEP_GLOO_VARIABLE: &str = "RINGOPS_EXEC_KEEP_GLOO";

#[derive(clap::Args)]
pub(super) struct Exec {
    /// Leave torch's and Paddle's groups with Gloo, unchecked
    #[arg(long)]
    keep_gloo: bool,
    /// A launcher or one rank, with its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Exec {
    pub(super) fn execute(&self) -> anyhow::Result<u8> {
        let files = Files::install()?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).envs(self.keep_gloo.then_some((KEEP_GLOO_VARIABLE, "1")));
        prepend(&mut command, "PYTHONPATH", files.python_folder().as_os_str());
        // Under another `ringops exec`, that one reports for the whole job.
        let marker = (!exec_marker::is_present()).then(|| files.new_marker()).transpose()?;
        command.envs(marker.as_ref().map(|marker| (exec_marker::VARIABLE, marker.path())));

        let status = match run_to_end(command) {
            Ok(status) => status,
            Err(cause) => {
                complain("error", format_args!("cannot run `{}`: {cause}", self.command[0].display()))?;
                return Ok(if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 });
            }
        };
        if marker.is_some_and(|marker| !marker.is_set()) {
            let _ = io::stderr().write_all(b"ringops: no call was seen, so nothing was checked\n");
        }
        drop(files);
        status.signal().inspect(|&signal| die_of(signal));
        Ok(status.code().unwrap_or(1) as u8)
    }
}

/// Puts `first` at the start of a variable that holds a list with colons, unless it is in that list.
fn prepend(command: &mut Command, variable: &str, first: &OsStr) {
    match env::var_os(variable).filter(|list| !list.is_empty()) {
        Some(list) if env::split_paths(&list).any(|entry| entry == first) => command,
        Some(list) => command.env(variable, [first, &list].join(OsStr::new(":"))),
        None => command.env(variable, first),
    };
}
