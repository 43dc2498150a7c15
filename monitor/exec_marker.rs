//! Tells `ringops exec` that a process of its job has made a ring, so that there were calls to check.

use std::env;
use std::fs::File;
use std::io::{self, Write};
use std::sync::Once;

/// Names an empty file that the command has made.
pub(crate) const VARIABLE: &str = "RINGOPS_EXEC_MARKER";

fn open() -> io::Result<File> {
    File::options().append(true).open(env::var_os(VARIABLE).unwrap_or_default())
}

/// Whether this process is under a `ringops exec` that it can tell.
pub(crate) fn is_present() -> bool {
    open().is_ok()
}

pub(crate) fn set() {
    static SET: Once = Once::new();
    SET.call_once(|| _ = open().and_then(|mut file| file.write_all(b"1")));
}
