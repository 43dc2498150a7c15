//! Asks the kernel whether another rank's process runs.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open, test_kill_process};

/// What is needed to watch a process.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(crate) struct ProcessId {
    pub(super) pid: u32,
    /// A pid means nothing in another pid namespace.
    pub(super) namespace: u64,
}

impl ProcessId {
    pub(crate) fn own() -> Self {
        let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |link| link.ino());
        Self { pid: getpid().as_raw_pid() as u32, namespace }
    }

    /// They differ between any two processes of a host.
    pub(crate) fn words(self) -> [u64; 2] {
        [self.pid.into(), self.namespace]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ProcessState {
    Running,
    /// By a signal, such as Ctrl-Z's.
    Stopped,
    Ended,
}

/// Readable from the moment the process ends. Linux has it since 5.3, and some sandboxes do not.
pub(super) fn open_pidfd(pid: Pid) -> Option<OwnedFd> {
    pidfd_open(pid, PidfdFlags::empty()).ok()
}

pub(super) fn state_of(pid: Pid) -> ProcessState {
    match open_pidfd(pid) {
        Some(pidfd)
            if poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1) =>
        {
            ProcessState::Ended
        }
        _ => state_without_pidfd(pid),
    }
}

fn state_without_pidfd(pid: Pid) -> ProcessState {
    const PF_EXITING: u64 = 4;
    if test_kill_process(pid) == Err(Errno::SRCH) {
        return ProcessState::Ended;
    }
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).unwrap_or_default();
    // Numbered as in proc_pid_stat(5); the second is a name in brackets, which may hold anything.
    let field = |number: usize| stat.rsplit_once(") ")?.1.split_whitespace().nth(number - 3);
    let number = |index| field(index).and_then(|text| text.parse::<u64>().ok()).unwrap_or(0);
    let (flags, threads, exit_status) = (number(9), number(20), number(52));
    let state = match field(3) {
        // Its parent has not collected it. While other threads live, only the main one has ended.
        Some("Z" | "X") if threads <= 1 => ProcessState::Ended,
        // It has been killed, and may take seconds to release its memory and devices.
        _ if flags & PF_EXITING != 0 && exit_status != 0 => ProcessState::Ended,
        Some("T") => ProcessState::Stopped,
        _ => return ProcessState::Running,
    };
    // /proc may be that of another pid namespace.
    let is_ours = std::fs::read_link("/proc/self").is_ok_and(|own| own == *std::process::id().to_string());
    if is_ours { state } else { ProcessState::Running }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use rustix::process::{Signal, WaitId, WaitIdOptions, kill_process, waitid};

    use super::*;

    #[test]
    fn a_stopped_process_and_a_zombie_are_seen_with_or_without_a_pidfd() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let pid = Pid::from_child(&child);
        let expect = |event, state| {
            waitid(WaitId::Pid(pid), event | WaitIdOptions::NOWAIT).unwrap();
            assert_eq!([state_of(pid), state_without_pidfd(pid)], [state; 2]);
        };
        kill_process(pid, Signal::STOP).unwrap();
        expect(WaitIdOptions::STOPPED, ProcessState::Stopped);
        kill_process(pid, Signal::CONT).unwrap();
        expect(WaitIdOptions::CONTINUED, ProcessState::Running);
        drop(child.stdin.take());
        expect(WaitIdOptions::EXITED, ProcessState::Ended);
        assert!(child.wait().unwrap().success());
    }
}
