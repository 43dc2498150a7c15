//! Runs a command so that its caller can treat this process as the command itself.

use std::ffi::c_int;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::{io, mem, ptr};

use rustix::process::{
    Resource, Rlimit, Signal, WaitOptions, getpid, getppid, getrlimit, set_parent_process_death_signal,
    setrlimit, wait,
};

/// A shell must see this process stop, and a fault of its own must end it.
const NOT_PASSED_ON: [c_int; 7] =
    [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];

/// Passes signals on to the command until it has ended. If this process is killed, so is the command.
///
/// The process must have no other thread, since one would take the signals.
pub(crate) fn run_to_end(mut command: Command) -> io::Result<ExitStatus> {
    // SAFETY: zeros are a valid set, all pointers are to locals, and no handler is set.
    let (passed_on, callers_mask, callers_action) = unsafe {
        let (mut passed_on, mut callers_mask) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&raw mut passed_on);
        NOT_PASSED_ON.into_iter().for_each(|signal| _ = libc::sigdelset(&raw mut passed_on, signal));
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const passed_on, &raw mut callers_mask);
        // If the caller ignores this signal, the kernel would discard the command's status.
        (passed_on, callers_mask, libc::signal(libc::SIGCHLD, libc::SIG_DFL))
    };
    let own = getpid();
    // SAFETY: between fork and exec it only makes system calls, which restore what the caller had set.
    unsafe {
        command.pre_exec(move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            libc::signal(libc::SIGCHLD, callers_action);
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const callers_mask, ptr::null_mut());
            if getppid() == Some(own) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        })
    };
    let child = command.spawn()?.id() as libc::pid_t;
    // To end by the command's signal must not replace the command's core file.
    setrlimit(Resource::Core, Rlimit { current: Some(0), ..getrlimit(Resource::Core) })?;
    // SAFETY: it only returns a number. That is 0 where the leader is outside this pid namespace, or is the
    // kernel, which rustix's `getsid` cannot represent.
    let leads_session = unsafe { libc::getsid(0) } == own.as_raw_pid();
    loop {
        // As the first process of a container, this one inherits the job's orphans.
        while let Some((ended, status)) = wait(WaitOptions::NOHANG)? {
            if ended.as_raw_pid() == child {
                return Ok(ExitStatus::from_raw(status.as_raw()));
            }
        }
        // SAFETY: zeros are valid for `info`, which the call fills. The child's pid is not yet free.
        unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            let signal = libc::sigwaitinfo(&raw const passed_on, &raw mut info);
            // A terminal signals its whole foreground group, but tells only the leader of a hang-up.
            let is_for_group = info.si_code == libc::SI_KERNEL && !(signal == libc::SIGHUP && leads_session);
            let group = libc::getpgid(child);
            if signal > 0 && signal != libc::SIGCHLD && !(is_for_group && group == libc::getpgrp()) {
                // A command such as `timeout` makes a group of its own, which is not in the foreground.
                libc::kill(if is_for_group && group == child { -group } else { child }, signal);
            }
        }
    }
}
