//! Whether another thread of this process could make a call, and so break a cycle of waits.

use std::fs;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustix::thread::gettid;

use super::Monitor;
use crate::device::lock;

/// The names of threads that run no code of the program's start with one of these.
const SERVICE_THREADS: [&str; 4] = ["ringops-", "cuda", "gloo", "NCCL"];

/// The kernel's ids of the threads that are in a stalled wait.
static STALLED: Mutex<Vec<i32>> = Mutex::new(Vec::new());
static RANKS: Mutex<Vec<LocalRank>> = Mutex::new(Vec::new());
static INTERPRETER: OnceLock<fn(&[i32]) -> bool> = OnceLock::new();

/// A rank that this process runs.
struct LocalRank {
    /// A forked child inherits the list, but none of the ranks.
    process: u32,
    job: u32,
    monitor: Weak<Monitor>,
}

/// Notes that this process runs a rank of the job that the number `job` stands for.
pub(crate) fn register_rank(monitor: &Arc<Monitor>, job: u32) {
    let (mut ranks, process) = (lock(&RANKS), std::process::id());
    ranks.retain(|rank| rank.process == process && rank.monitor.strong_count() > 0);
    ranks.push(LocalRank { process, job, monitor: Arc::downgrade(monitor) });
}

/// Whether the process waits for something in another job, as on a ring from an id. No search for
/// cycles covers that wait, and whoever sleeps on it may make a call once it ends.
fn waits_in_another_job(own: &Monitor) -> bool {
    let (ranks, process) = (lock(&RANKS), std::process::id());
    let job = ranks.iter().find(|rank| std::ptr::eq(rank.monitor.as_ptr(), own)).map(|rank| rank.job);
    let others = ranks.iter().filter(|rank| rank.process == process && Some(rank.job) != job);
    let others: Vec<_> = others.filter_map(|rank| rank.monitor.upgrade()).collect();
    drop(ranks);
    others.iter().any(|other| other.is_waiting())
}

/// For an interpreter that makes all calls: `may_call` says whether one of its threads could make a
/// call, other than those whose kernel ids it is given. Only the first call counts.
pub fn find_callers_with(may_call: fn(&[i32]) -> bool) {
    INTERPRETER.get_or_init(|| may_call);
}

/// Marks the current thread as stalled, until it is dropped.
pub(super) struct StalledThread(i32);

impl StalledThread {
    pub(super) fn current() -> Self {
        Self::with_id(gettid().as_raw_pid())
    }

    /// Marks the thread with this kernel id instead.
    pub(super) fn with_id(id: i32) -> Self {
        lock(&STALLED).push(id);
        Self(id)
    }
}

impl Drop for StalledThread {
    fn drop(&mut self) {
        lock(&STALLED).retain(|&id| id != self.0);
    }
}

pub(super) fn another_thread_may_call(monitor: &Monitor) -> bool {
    if waits_in_another_job(monitor) {
        return true;
    }
    let stalled = lock(&STALLED).clone();
    match INTERPRETER.get() {
        Some(may_call) => may_call(&stalled),
        // One pass could miss a thread that is woken by one that it has yet to read.
        None => (0..2).any(|_| all_are_asleep(&stalled) != Some(true)),
    }
}

/// Whether every other thread of the program is stalled, or sleeps until another one wakes it.
fn all_are_asleep(stalled: &[i32]) -> Option<bool> {
    for thread in fs::read_dir("/proc/self/task").ok()? {
        let thread = thread.ok()?;
        let read = |file| fs::read_to_string(thread.path().join(file)).ok();
        let (id, name) = (thread.file_name().to_str()?.parse().ok()?, read("comm")?);
        let is_main = id as u32 == std::process::id();
        let is_service = !is_main && SERVICE_THREADS.iter().any(|prefix| name.starts_with(prefix));
        if !(stalled.contains(&id) || is_service || waits_without_timeout(&read("syscall")?)) {
            return Some(false);
        }
    }
    Some(true)
}

/// `system_call` holds a number and its arguments, of which a futex's fourth is the timeout.
fn waits_without_timeout(system_call: &str) -> bool {
    let mut fields = system_call.split(' ');
    fields.next().and_then(|number| number.parse().ok()) == Some(libc::SYS_futex)
        && fields.nth(3) == Some("0x0")
}
