//! How many helper threads a large call should have.

use std::cell::OnceCell;
use std::env;
use std::fs::File;
use std::io::Read;
use std::sync::LazyLock;

use crate::error::{Result, error};
use crate::monitor::RankTable;

const VARIABLE: &str = "RINGOPS_HELPER_THREADS";
/// With more, a thread's part of a slot takes less time than handing it over.
pub(super) const MOST_HELPERS: usize = 7;
/// A thread takes about as long to wake as to copy this.
pub(super) const BYTES_PER_THREAD: usize = 1 << 20;

pub(super) struct HelperChoice {
    /// The user's number, which holds whatever the cores.
    fixed: Option<usize>,
    /// This rank's share of the job's cores, from its first large call.
    cores: OnceCell<usize>,
}

impl HelperChoice {
    pub(super) fn from_env() -> Result<Self> {
        let parse = |text: &str| {
            let count = text.parse().ok().filter(|&count| count <= MOST_HELPERS);
            count.ok_or_else(|| {
                error!(Invalid, "{VARIABLE} is `{text}`, not a number from 0 to {MOST_HELPERS}")
            })
        };
        let given = env::var_os(VARIABLE).filter(|text| !text.is_empty());
        Ok(Self {
            fixed: given.map(|text| parse(&text.to_string_lossy())).transpose()?,
            cores: OnceCell::new(),
        })
    }

    /// The most for a call whose larger buffer has `bytes`.
    pub(super) fn most(&self, bytes: usize, table: &RankTable) -> usize {
        let cores = || *self.cores.get_or_init(|| table.share_of_cores());
        self.fixed.unwrap_or_else(|| ((bytes / BYTES_PER_THREAD).min(cores()) - 1).min(MOST_HELPERS))
    }

    /// The most that find a core at this moment.
    pub(super) fn room(&self) -> usize {
        self.fixed.or_else(idle_cores).unwrap_or(0)
    }
}

/// How many of the host's cores have nothing to run.
fn idle_cores() -> Option<usize> {
    static ONLINE: LazyLock<usize> = LazyLock::new(|| {
        // SAFETY: it only returns a number.
        unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize
    });
    let mut line = [0; 128];
    let length = File::open("/proc/loadavg").ok()?.read(&mut line).ok()?;
    let (running, _) = str::from_utf8(&line[..length]).ok()?.split(' ').nth(3)?.split_once('/')?;
    Some(ONLINE.saturating_sub(running.parse().ok()?))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_kernel_tells_how_many_cores_are_idle() {
        assert!(super::idle_cores().is_some());
    }
}
