//! `ringops exec`, on programs that know nothing of it.

mod command;
mod nccl;
mod share_gpu;

use std::path::Path;
use std::process::{Command, Output};

const RINGOPS: &str = env!("CARGO_BIN_EXE_ringops");
const NOTHING_SEEN: &str = "ringops: no call was seen, so nothing was checked\n";

/// `ringops exec`, with a cache apart from the user's.
fn exec() -> Command {
    let mut command = Command::new(RINGOPS);
    command.arg("exec").env("XDG_CACHE_HOME", Path::new(env!("CARGO_TARGET_TMPDIR")).join("exec-cache"));
    command
}

fn stdout(output: &Output) -> String {
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}
