//! Threads that share a large call's copies and sums, on cores that the job would leave idle.
//!
//! They only move data. The caller's thread does all signalling and waiting, so ranks need not agree on
//! how many they have. It takes back a part that no helper has begun, so a helper without a core delays nothing.

use std::fs::File;
use std::io::Read;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicUsize};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use super::call_slots::Piece;
use super::copy::Stager;

/// With more, a thread's part of a slot takes less time than handing it over.
const MOST_THREADS: usize = 8;
/// A thread takes about as long to wake as to copy this.
const BYTES_PER_THREAD: usize = 1 << 20;
/// How long a helper waits for its next part before it sleeps.
const SPIN_FOR: Duration = Duration::from_micros(100);

const IDLE: u8 = 0;
const POSTED: u8 = 1;
const TAKEN: u8 = 2;

/// Does the part with an index.
type Job<'a> = &'a dyn Fn(usize, &Stager);

#[repr(align(128))]
struct Mailbox {
    state: AtomicU8,
    job: AtomicPtr<Job<'static>>,
}

static MAILBOXES: [Mailbox; MOST_THREADS - 1] =
    [const { Mailbox { state: AtomicU8::new(IDLE), job: AtomicPtr::new(ptr::null_mut()) } }; _];
/// The threads of the first mailboxes. One call at a time has them.
static THREADS: Mutex<Vec<Thread>> = Mutex::new(Vec::new());
/// For tests: unless it is 0, every large call has this many helpers, whatever the cores.
pub(crate) static FORCED_HELPERS: AtomicUsize = AtomicUsize::new(0);

/// The helpers of one call, of which there may be none.
pub(super) struct Helpers<'a> {
    threads: Option<MutexGuard<'static, Vec<Thread>>>,
    count: usize,
    /// The calling thread's.
    stager: &'a Stager,
}

/// One thread's part of the work.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    index: usize,
    count: usize,
    pub(super) stager: &'a Stager,
}

impl Part<'_> {
    #[inline(always)]
    pub(super) fn of(self, piece: Piece) -> Piece {
        if self.count == 1 { piece } else { piece.share(self.index, self.count) }
    }
}

impl<'a> Helpers<'a> {
    /// For a call whose larger buffer has `bytes`. `cores` gives this rank's share of the job's.
    #[inline]
    pub(super) fn for_call(bytes: usize, stager: &'a Stager, cores: impl FnOnce() -> usize) -> Self {
        let mut helpers = Self { threads: None, count: 0, stager };
        if bytes >= 2 * BYTES_PER_THREAD {
            helpers.enlist((bytes / BYTES_PER_THREAD).min(MOST_THREADS).min(cores()) - 1);
        }
        helpers
    }

    #[inline(never)]
    fn enlist(&mut self, wanted: usize) {
        let wanted = match FORCED_HELPERS.load(Relaxed) {
            0 if wanted == 0 => return,
            0 => wanted.min(idle_cores().unwrap_or(0)),
            forced => forced.min(MAILBOXES.len()),
        };
        let Ok(mut threads) = THREADS.try_lock() else { return };
        for index in threads.len()..wanted {
            match thread::Builder::new().name("ringops-helper".into()).spawn(move || serve(index)) {
                Ok(started) => threads.push(started.thread().clone()),
                Err(_) => break,
            }
        }
        (self.count, self.threads) = (wanted.min(threads.len()), Some(threads));
    }

    /// Runs `work` for each thread's part, and returns when all are done.
    ///
    /// # Safety
    /// `work` may run on other threads, for several parts at once, and does not panic.
    #[inline(always)]
    pub(super) unsafe fn split(&self, work: impl Fn(Part<'_>)) {
        let count = self.count + 1;
        if count == 1 {
            return work(Part { index: 0, count: 1, stager: self.stager });
        }
        // SAFETY: the caller's.
        unsafe { self.run(&move |index, stager| work(Part { index, count, stager })) }
    }

    #[inline(never)]
    unsafe fn run(&self, job: Job<'_>) {
        let mailboxes = &MAILBOXES[..self.count];
        for mailbox in mailboxes {
            mailbox.job.store((&raw const job).cast_mut().cast(), Relaxed);
            mailbox.state.store(POSTED, Release);
        }
        self.threads.iter().flat_map(|threads| &threads[..self.count]).for_each(Thread::unpark);
        job(0, self.stager);
        for (index, mailbox) in mailboxes.iter().enumerate() {
            if mailbox.claim(IDLE) {
                job(index + 1, self.stager);
            }
        }
        for mailbox in mailboxes {
            while !spin_until(|| mailbox.state.load(Acquire) == IDLE) {
                thread::yield_now();
            }
        }
    }
}

impl Mailbox {
    /// Says whether this thread has got the part that was posted.
    fn claim(&self, state: u8) -> bool {
        self.state.load(Relaxed) == POSTED
            && self.state.compare_exchange(POSTED, state, Acquire, Relaxed).is_ok()
    }
}

fn serve(index: usize) {
    let (mailbox, stager) = (&MAILBOXES[index], Stager::default());
    loop {
        if spin_until(|| mailbox.claim(TAKEN)) {
            // SAFETY: the job lives until this mailbox is idle, and may run here by the contract of `split`.
            unsafe { (*mailbox.job.load(Relaxed))(index + 1, &stager) };
            mailbox.state.store(IDLE, Release);
        } else {
            thread::park();
        }
    }
}

/// Says whether `ready` has held within [`SPIN_FOR`].
fn spin_until(ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return true;
            }
            hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > SPIN_FOR {
            return false;
        }
    }
}

/// How many of the host's cores have nothing to run at this moment.
fn idle_cores() -> Option<usize> {
    // SAFETY: it only returns a number.
    static ONLINE: LazyLock<usize> =
        LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize);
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
