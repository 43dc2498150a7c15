//! `ringops exec`

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

use anyhow::Context;

use super::report::{complain, warn};
use super::signals::die_of;
use crate::exec::{Files, run_to_end};
use crate::monitor::{exec_marker, print_notice};
use crate::nccl::shared_gpu;

/// Tells the start-up hook of Python processes to leave Gloo alone.
const KEEP_GLOO_VARIABLE: &str = "RINGOPS_EXEC_KEEP_GLOO";
const LIBRARY_VARIABLE: &str = "RINGOPS_EXEC_LIBRARY";
const PYTHON_LIBRARY_VARIABLE: &str = "RINGOPS_EXEC_PYTHON_LIBRARY";
/// With an auditor, glibc fixes the room for thread-local data before it has seen the program's libraries.
/// Its spare 512 bytes are too few for jemalloc, for example.
const STATIC_TLS: &str = "glibc.rtld.optional_static_tls=16384";
/// torch refuses to start with more.
const MOST_GPUS: i64 = 16;

#[derive(clap::Args)]
pub(super) struct Exec {
    /// Leave torch's and Paddle's groups with Gloo, unchecked
    #[arg(long)]
    keep_gloo: bool,
    /// Run a job that was written for several GPUs on one, which it sees as this many
    #[arg(long, value_name = "GPUS", num_args = 0..=1, require_equals = true, default_missing_value = "8",
        value_parser = clap::value_parser!(u8).range(1..=MOST_GPUS))]
    share_gpu: Option<u8>,
    /// A launcher or one rank, with its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Exec {
    /// `extension` is the Python package's library, if that runs the command.
    pub(super) fn execute(&self, extension: Option<&Path>) -> anyhow::Result<u8> {
        let files = Files::install()?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).envs(self.keep_gloo.then_some((KEEP_GLOO_VARIABLE, "1")));
        prepend(&mut command, "PYTHONPATH", files.python_folder().as_os_str());
        check_nccl(&mut command, &files, extension)?;
        if let Some(count) = self.share_gpu {
            let auditor = files.gpu_auditor().context("--share-gpu needs a build of ringops for glibc")?;
            add_auditor(command.env(shared_gpu::VARIABLE, count.to_string()), &auditor);
        }
        if extension.is_some() {
            restore_locale(&mut command);
        }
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
            print_notice("no call was seen, so nothing was checked");
        }
        drop(files);
        status.signal().inspect(|&signal| die_of(signal));
        Ok(status.code().unwrap_or(1) as u8)
    }
}

/// Python replaces the C locale as it starts. The command gets what this process was started with.
fn restore_locale(command: &mut Command) {
    let Ok(original) = fs::read("/proc/self/environ") else { return };
    match original.split(|&byte| byte == 0).find_map(|entry| entry.strip_prefix(b"LC_CTYPE=")) {
        Some(value) => command.env("LC_CTYPE", OsStr::from_bytes(value)),
        None => command.env_remove("LC_CTYPE"),
    };
}

/// Has the loader of every process send NCCL's calls to the checks. The auditor reads these variables.
fn check_nccl(command: &mut Command, files: &Files, extension: Option<&Path>) -> anyhow::Result<()> {
    let Some(auditor) = files.auditor() else {
        warn("NCCL runs unchecked, since this build is not for glibc");
        return Ok(());
    };
    if !add_auditor(command, &auditor) {
        return Ok(());
    }
    let library = match extension {
        Some(extension) => files
            .copy_without_python(extension)
            .inspect_err(|cause| warn(format_args!("only Python programs are checked: {cause}")))
            .ok(),
        // Only a job that uses NCCL misses it, so the auditor says if it is absent.
        None => Some(env::current_exe()?.with_file_name("libringops-nccl")).filter(|file| file.exists()),
    };
    command.envs(library.map(|file| (LIBRARY_VARIABLE, file)));
    command.envs(extension.map(|file| (PYTHON_LIBRARY_VARIABLE, file)));
    Ok(())
}

/// Says whether it was added. Under another `ringops exec`, a second copy would redirect the same functions again.
fn add_auditor(command: &mut Command, auditor: &Path) -> bool {
    let present = env::var_os("LD_AUDIT").unwrap_or_default();
    let is_new = env::split_paths(&present).all(|other| other.file_name() != auditor.file_name());
    if is_new {
        prepend(command, "LD_AUDIT", auditor.as_os_str());
        prepend(command, "GLIBC_TUNABLES", STATIC_TLS.as_ref());
    }
    is_new
}

/// Puts `first` at the start of a variable that holds a list with colons, unless it is in that list.
fn prepend(command: &mut Command, variable: &str, first: &OsStr) {
    let given = command.get_envs().find(|(name, _)| *name == variable).and_then(|(_, value)| value);
    match given.map(OsStr::to_owned).or_else(|| env::var_os(variable)).filter(|list| !list.is_empty()) {
        Some(list) if env::split_paths(&list).any(|entry| entry == first) => command,
        Some(list) => command.env(variable, [first, &list].join(OsStr::new(":"))),
        None => command.env(variable, first),
    };
}
